"""What changed between two runs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.events.types import USAGE
from rejelly_nb.core.llm.content import Content, describe_document
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.runtime.host import host
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.json import digest, same_json
from rejelly_nb.core.values.wording import counted, qualified_name


@dataclass(frozen=True, slots=True)
class Change:
    """`where` is "run", or an agent's path and generation. A side that lacks the field is None."""

    where: str
    field: str
    before: Any
    after: Any


@dataclass(frozen=True, slots=True, repr=False)
class RunDiff:
    """The `changes` from one run to another. As the result of a cell, it shows them."""

    before: Run
    after: Run
    changes: list[Change]

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return host.show(self)

    def __repr__(self) -> str:
        return f"<RunDiff of {counted(len(self.changes), 'change')}>"


def diff_runs(before: Run, after: Run) -> RunDiff:
    """Compare two runs' prompts, tools, schemas, answers, tokens and cost.

    [change.field for change in diff_runs(first, last_run()).changes]
    """
    old, new = _facts(before), _facts(after)
    changes = []
    for where in {**new, **old}:
        if where not in old or where not in new:
            ran = ["ran" if where in side else None for side in (old, new)]
            changes.append(Change(where, "generation", *ran))
            continue
        for field in {**new[where], **old[where]}:
            if not same_json(was := old[where].get(field), now := new[where].get(field)):
                changes.append(Change(where, field, was, now))
    return RunDiff(before, after, changes)


def usage_if_live(run: Run) -> UsageStats:
    """The usage as if nothing had been reused. Otherwise any replay would look like a saving."""
    if run.kind == "job":
        return run.usage
    records = USAGE.data_in(run.events)
    for index, record in enumerate(records):
        if record["reused"]:
            saved = record["saved_nano_usd"]
            costs = None if saved is None else {"nano_usd": saved}
            records[index] = record | {"reused": False, "costs": costs}
    return UsageStats(records)


def _facts(run: Run) -> dict[str, dict[str, Any]]:
    root, usage = run.trace, usage_if_live(run)
    facts = {
        "run": {
            "status": root.status,
            "error": root.error,
            "causes": root.causes or None,
            "answer": root.data.get("value"),
            "tokens": usage.total_tokens,
            "cost": usage.cost_usd,
        }
    }
    calls: Counter[str] = Counter()
    for agent in root.find("agent"):
        calls[path := agent.data["path"]] += 1
        name = path if calls[path] == 1 else f"{path} #{calls[path]}"
        for generation in agent.children:
            if generation.kind == "generation":
                facts[f"{name} · {generation.name}"] = _generation_facts(generation)
    return facts


def _generation_facts(generation: Span) -> dict[str, Any]:
    facts = {"scope": generation.data.get("scope")}
    if not (turns := generation.own("turn")):
        return facts
    first, later = turns[0], turns[1:]
    replies = [turn.data.get("message", {}).get("content") for turn in turns]
    added = [message for turn in later for message in turn.data.get("messages", ())]
    system = [m["content"] for m in first.own_messages if m["role"] == "system"]
    rest = [m["content"] for m in first.own_messages if m["role"] != "system"]
    calls = generation.own("tool:call")
    return facts | {
        **_setup_of(first),
        "system": _as_text(system),
        "earlier messages": _as_text(list(_said_in(first.earlier_messages))),
        "instruction": _as_text(rest),
        "tool calls": [{call.name: call.data.get("arguments")} for call in calls] or None,
        "tool results": _as_text([call.data.get("content", "") for call in calls]),
        "rejected": _as_text([issue for turn in turns for issue in turn.data.get("issues", ())]),
        "later prompts": _as_text([m["content"] for m in added if m["role"] in ("system", "user")]),
        "later setup": _setup_changes(turns) or None,
        "earlier replies": _as_text([reply for reply in replies[:-1] if reply]),
        "reply": replies[-1],
    }


def _said_in(messages: Iterable[Message]) -> Iterator[Content]:
    for message in messages:
        if message["content"]:
            yield message["content"]
        for call in message.get("tool_calls", ()):
            yield f"{call['name']}({call['arguments']})"


def _setup_of(turn: Span) -> dict[str, Any]:
    return {
        "model": qualified_name(turn.data["provider"], turn.data["model"]),
        "settings": turn.given_setup.get("settings") or None,
        "tools": list(turn.given_setup.get("tools", ())) or None,
        "tool choice": turn.given_setup.get("tool_choice"),
        "schema": turn.given_setup.get("schema"),
    }


def _setup_changes(turns: list[Span]) -> list[dict[str, Any]]:
    """What a policy changed from one turn to the next, such as the model."""
    changes = (
        {field: value for field, value in now.items() if value != was[field]}
        for was, now in pairwise(map(_setup_of, turns))
    )
    return [change for change in changes if change]


def _as_text(contents: list[Content]) -> str | None:
    """An image or a PDF becomes a digest, which is enough to tell that it changed."""
    pieces = []
    for content in contents:
        if isinstance(content, str):
            pieces.append(content)
            continue
        for part in content:
            if part["type"] == "text":
                pieces.append(part["text"])
            elif part["type"] == "document":
                mark = digest(part["document"]["url"].encode())[:8]
                pieces.append(f"[{describe_document(part['document'])}, {mark}]")
            else:
                pieces.append(f"[image {digest(part['image']['url'].encode())[:8]}]")
    return "\n\n".join(pieces) or None
