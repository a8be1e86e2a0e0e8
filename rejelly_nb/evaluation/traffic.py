"""What an arm sent: to find arms that are the same, and to price it without a prompt cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.budget.usage import Usage, UsageRecord, nano_usd, tokens_in
from rejelly_nb.core.events.types import TURN, USAGE
from rejelly_nb.core.llm.adapter import ModelAdapter, cost_of
from rejelly_nb.core.runtime.context import in_run
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.runtime.run_with import enclosing_model
from rejelly_nb.core.values.json import dumps
from rejelly_nb.core.values.wording import NANO_PER_USD


class _Exchange(NamedTuple):
    """The hashes of one turn."""

    request: int
    reply: int


class Traffic:
    """`cache_savings` has the dollars that a provider's cache took off each row, by position."""

    def __init__(self, agent: Agent[..., Any]) -> None:
        self._agent = agent
        self._exchanges: dict[int, tuple[_Exchange, ...]] = {}
        self.cache_savings: dict[int, float] = {}

    def note_row(self, position: int, run: Run) -> None:
        if run.status == "ok":
            self._exchanges[position] = _exchanges_in(run)
        records = USAGE.data_in(run.events)
        if cached := [r for r in records if r["cache_read_tokens"] or r["cache_write_tokens"]]:
            nano = sum(_cache_saving(self._model_of(record), record) for record in cached)
            self.cache_savings[position] = nano / NANO_PER_USD

    def is_same_as(self, other: "Traffic") -> bool:
        """Whether the arms' requests never differ, except after replies that did."""
        shared = self._exchanges.keys() & other._exchanges.keys()
        pairs = [(self._exchanges[row], other._exchanges[row]) for row in shared]
        return any(_match(*pair) for pair in pairs) and not any(_diverge(*pair) for pair in pairs)

    def _model_of(self, record: UsageRecord) -> ModelAdapter | None:
        run, key = in_run("compare").run, (record["provider"], record["model"])
        if key in run.root.models:
            return run.root.models[key]
        # The row ran on a Dask worker, so only the arm's own model is known here.
        own = self._agent.config.model or enclosing_model()
        model = run.resolve(own) if own else None
        return model if model and (model.provider, model.id) == key else None


def _exchanges_in(run: Run) -> tuple[_Exchange, ...]:
    turns = zip(TURN.start.data_in(run.events), TURN.end.data_in(run.events), strict=False)
    exchanges = []
    for start, end in turns:
        model = start["provider"], start["model"], end.get("behaviour")
        request = dumps([model, start.get("setup"), start.get("messages")])
        exchanges.append(_Exchange(hash(request), hash(dumps(end.get("message")))))
    return tuple(exchanges)


def _match(ours: Sequence[_Exchange], theirs: Sequence[_Exchange]) -> bool:
    return bool(ours) and [each.request for each in ours] == [each.request for each in theirs]


def _diverge(ours: Sequence[_Exchange], theirs: Sequence[_Exchange]) -> bool:
    for our, their in zip(ours, theirs, strict=False):
        if our != their:
            return our.request != their.request
    return len(ours) != len(theirs)


def _cache_saving(model: ModelAdapter | None, record: UsageRecord) -> int:
    """What the call would have cost with no cache, less what it did cost."""
    if not model:
        return 0
    cached = tokens_in(record)
    plain = Usage(cached.prompt_tokens, cached.completion_tokens)
    return nano_usd(cost_of(model, plain) or {}) - nano_usd(cost_of(model, cached) or {})
