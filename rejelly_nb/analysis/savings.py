"""Where a call's money could have been saved, and the change that would save it.

The causes take their turns in the order of `ADVICE`, and each gets only what those before it have
left. So no dollar counts twice, and the sum is what all the changes would save together.
"""

import numpy as np
import pandas as pd

from rejelly_nb.core.budget.usage import LONG_TOKENS, REPEATED, RESENT
from rejelly_nb.core.llm.embedding import EMBEDDING
from rejelly_nb.models.price import STANDARD_TIERS

FAILED, REJECTED, IDENTICAL = "failed attempts", "rejected answers", "identical requests"
TOOL_RESULTS, PREFIX = "tool results sent again", "uncached prefix"
REASONING, LABELLING, BATCHES = "reasoning", "big labelling jobs", "jobs that could be batches"

ADVICE = {
    FAILED: "These were billed, and gave no answer. If replies were cut off, raise the model's "
    "`max_tokens`; if they stalled, raise its `timeout`. `%trace` shows why for any `run_id` in "
    "the usage frame whose `outcome` is failed.",
    REJECTED: "The schema or a validator turned these down. Say in the prompt what the validator "
    "checks, or put it in the answer's type, as a `Literal` or a `Field`, which the model sees.",
    IDENTICAL: "The same request had been answered before. Unless you want several samples, use "
    "`%cache on` for cells that you run again, and `drop_duplicates()` on a job's rows. A job "
    "with `reuse=False` pays again each time.",
    TOOL_RESULTS: "A long tool result is paid for again in every later turn. Return less from the "
    "tool, or let a sub-agent read it: `equip_tool(reader)` passes on only the reader's answer.",
    PREFIX: "Much of each prompt had just been sent, and was not read from the provider's cache. "
    "Put what stays the same first and what changes last, and don't set `prompt_cache=False`.",
    REASONING: "Hidden reasoning is billed as output. Give the model a lower `reasoning_effort`, "
    "or none, and check with `compare` that the answers are as good.",
    LABELLING: "These jobs have many rows and short answers. If the answers are labels, pass "
    "`agree=0.95` to `map_agent`, and a local student answers the easy rows. This amount assumes "
    "half of them; the real share depends on the data.",
    BATCHES: "OpenAI and Anthropic charge half for work that can wait up to a day. Pass "
    "`batch=True` to `map_agent`.",
}
_BATCH_PROVIDERS = ("openai", "anthropic")
_BATCH_DISCOUNT = 0.5
_STUDENTS_SHARE = 0.5
_ANSWERS_OF_A_BIG_JOB = 2_000
_TOKENS_OF_LABELS = 30


class Savings:
    """Takes a ledger in parts, oldest first, and remembers the requests that it has seen."""

    def __init__(self) -> None:
        self._requests = np.array([], np.uint64)
        self._sums: list[pd.DataFrame] = []  # of each part, by agent and job

    def add(
        self,
        usage: pd.DataFrame,
        tokens: pd.DataFrame,
        rates: pd.DataFrame,
        agents: "pd.Series[str]",
    ) -> None:
        is_paid_call = usage["type"].isin(["model"]) & ~usage["reused"]
        cost = usage["cost_usd"].fillna(0).where(is_paid_call, 0)
        is_failed = usage["outcome"].isin(["failed"])
        is_rejected = usage["outcome"].isin(["rejected"])
        is_repeat = self._were_seen(usage, is_paid_call & ~is_failed & ~is_rejected)
        is_needed = is_paid_call & ~(is_failed | is_rejected | is_repeat)
        sums = _prompt_savings(usage, tokens, rates, is_needed)
        sums[REASONING] = tokens["reasoning"] * rates["reasoning"]
        # What is left of a job's cost is shared out in `by_agent`.
        sums["left"] = (cost - sums.sum(axis=1)).clip(lower=0)
        sums["left to batch"] = sums["left"] * _could_be_batched(usage)
        sums["answers"] = is_answer = usage["outcome"].isin(["accepted"]).astype(float)
        sums["answer tokens"] = is_answer * tokens["output"]
        # No change would have saved a call that the user stopped.
        is_stopped = usage["status"].isin(["cancelled"])
        whole = {FAILED: is_failed & ~is_stopped, REJECTED: is_rejected, IDENTICAL: is_repeat}
        sums = sums.mul(is_needed, axis=0).assign(**{k: cost * rows for k, rows in whole.items()})
        jobs = usage["job"].astype("string").fillna("")
        self._sums.append(sums.groupby([agents.rename("agent"), jobs]).sum())

    def by_agent(self) -> pd.DataFrame:
        """The dollars of each cause. A job may span parts, so it is judged only now."""
        sums = pd.concat(self._sums)
        jobs = sums.index.get_level_values("job")
        is_mapped = np.array([job.startswith("map_agent(") for job in jobs], bool)
        students_share = _STUDENTS_SHARE * (is_mapped & jobs.isin(_labelling_jobs(sums)))
        sums[LABELLING] = sums["left"] * students_share
        sums[BATCHES] = sums["left to batch"] * (1 - students_share) * _BATCH_DISCOUNT * is_mapped
        return sums[list(ADVICE)].groupby(level="agent").sum()

    def _were_seen(self, usage: pd.DataFrame, counts: "pd.Series[bool]") -> "pd.Series[bool]":
        """Whether each of the rows that `counts` repeats an earlier one.

        The store is in the key, since one store can't reuse another's replies. So is the prompt's
        size, since middleware may have changed a request after it was hashed.
        """
        key = usage.columns.intersection(["store", "model", "request", "prompt_tokens"])
        known = usage.loc[counts & usage["request"].notna(), key]
        hashes = pd.util.hash_pandas_object(known, index=False)
        earlier = self._requests
        places = np.searchsorted(earlier, hashes).clip(max=len(earlier) - 1)
        is_old = earlier[places] == hashes.to_numpy() if len(earlier) else False
        self._requests = np.sort(np.concatenate([earlier, hashes]), kind="stable")
        return (hashes.duplicated() | is_old).reindex(usage.index, fill_value=False)


def _prompt_savings(
    usage: pd.DataFrame, tokens: pd.DataFrame, rates: pd.DataFrame, is_needed: "pd.Series[bool]"
) -> pd.DataFrame:
    read, read_rate = tokens["cache reads"], rates["cache reads"]
    unread = ["input", "cache writes"]
    unread_cost = (tokens[unread] * rates[unread]).sum(axis=1)
    unread_rate = (unread_cost / tokens[unread].sum(axis=1)).fillna(0)
    # Old tool results lie in the part of a prompt that is cached, if any is.
    resent_unread = (usage[RESENT] - read).clip(lower=0)
    resent = (usage[RESENT] - resent_unread) * read_rate + resent_unread * unread_rate
    missed = usage[REPEATED] - read - resent_unread
    is_miss = _after_warming(usage, is_needed & (missed >= LONG_TOKENS))
    # For the next turn to read it, a turn must write what is new in it, which can cost extra.
    written = (usage["prompt_tokens"] - usage[REPEATED]) * usage["outcome"].isin(["tool_turn"])
    extra = written * (rates["cache writes"] - unread_rate).clip(lower=0)
    prefix = (missed * (unread_rate - read_rate) - extra).clip(lower=0) * is_miss
    return pd.DataFrame({TOOL_RESULTS: resent, PREFIX: prefix})


def _after_warming(usage: pd.DataFrame, is_miss: "pd.Series[bool]") -> "pd.Series[bool]":
    """A prefix is written only once it has recurred, so the first misses can't be helped."""
    misses = usage[is_miss]
    keys = [misses["job"], misses["agent"], misses["model"], misses["time"].dt.floor("h")]
    earlier = misses.groupby(keys, dropna=False, observed=True).cumcount()
    warming = np.where(misses["job"].isna(), 2, 1)  # in a job, the prefix is marked a call sooner
    return (earlier >= warming).reindex(usage.index, fill_value=False)


def _labelling_jobs(sums: pd.DataFrame) -> list[str]:
    """A ledger doesn't know an answer's type, so a short answer is taken for a label."""
    jobs = sums.groupby(level="job").sum()
    is_big = jobs["answers"] >= _ANSWERS_OF_A_BIG_JOB
    has_labels = jobs["answer tokens"] <= _TOKENS_OF_LABELS * jobs["answers"]
    return [job for job in jobs.index[is_big & has_labels] if ", agree=" not in job]


def _could_be_batched(usage: pd.DataFrame) -> "pd.Series[bool]":
    at_full_price = usage["tier"].isna() | usage["tier"].isin(STANDARD_TIERS)
    is_chat = ~usage["unit"].isin([EMBEDDING])
    return at_full_price & is_chat & usage["provider"].isin(_BATCH_PROVIDERS)
