"""The shapes of usage and money.

`Usage` is the token counts of a call, `UsageRecord` a row of the ledger, `UsageStats` the totals
over some records, and `Amount` what counts against a cap.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from operator import attrgetter
from threading import RLock
from typing import Any, ClassVar, Final, Literal, NamedTuple, TypedDict

from rejelly_nb.core.forks import hold_across_forks
from rejelly_nb.core.values.wording import NANO_PER_USD

NANO_PER_UNIT = {"nano_usd": 1, "micro_usd": 1_000}
PARTLY_PRICED = "partly_priced"  # a unit of `Costs`: the calls whose dollars leave something out
BATCH_TIER = "batch"
LONG_WRITES = "long_cache_write_tokens"
REPEATED, RESENT = "repeated_tokens", "resent_tool_tokens"
LONG_TOKENS = 1_024  # most providers cache no shorter prompt
# A record from an older store or trace file lacks these.
ADDED_IN_FORMAT_2: Final = ("notebook", "job", "prompt_version", "outcome", "request", "rates")

TOKEN_FIELDS: Final = (
    "prompt_tokens",
    "completion_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)


# Sync tools book usage from their threads. A booking spans many accounts, so one lock serves all.
lock = RLock()
hold_across_forks(lock)

Costs = dict[str, int]
CallOutcome = Literal["accepted", "rejected", "tool_turn", "failed"]


@dataclass(slots=True)
class Usage:
    """The token counts of a call. If a model yields several, the last one counts.

    Cached tokens are part of `prompt_tokens`, and reasoning tokens of `completion_tokens`.
    The other fields are what the reply says about its own price:

    - `cost_usd` is a charge that the server itself reported.
    - `long_cache_write_tokens` are those of `cache_write_tokens` kept for an hour or more.
    - `model` and `tier` served the request. A tier is such as "flex", "fast" or "batch".
    - `extras` counts what has a rate of its own, as in `{"web_searches": 2}`. If the rate is not
      known, the cost is marked as partial.
    """

    type: ClassVar = "usage"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost_usd: float | None = None
    long_cache_write_tokens: int = 0
    model: str | None = None
    tier: str | None = None
    extras: dict[str, int] | None = None

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def copy(self) -> "Usage":
        return Usage(*_fields_of_usage(self))


_fields_of_usage = attrgetter(*Usage.__match_args__)


class UsageRecord(TypedDict):
    """A row of the ledger, and the data of a `budget:update` event.

    `costs` is None when the price is unknown. `run_id` is the innermost run and `root_id` the
    outermost. `attributes` are the trace attributes in force at the time.

    The `details` of a model call that had a claim give its `variant`, a hash of its agent's code
    and its model's settings. If the call is `estimated` and its reply was bounded, they also
    give the nano-dollars and tokens that it used `at_most`. Any call's may give its
    `long_cache_write_tokens` and its `tier`, and a long prompt's its `repeated_tokens` and
    `resent_tool_tokens`.

    An answer is booked as "accepted", and a `validation:fail` event changes that to "rejected".
    `request` is the same for identical requests. `rates` are as `rates_of` gives them.
    """

    time: float
    run_id: str
    root_id: str
    cell: int | None
    agent: str | None
    path: str
    generation: int | None
    turn: int | None
    type: Literal["model", "tool"]
    provider: str | None
    model: str | None
    tool: str | None
    prompt_tokens: int
    completion_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    quantity: float | None
    unit: str | None
    details: dict[str, Any] | None
    costs: Costs | None
    saved_nano_usd: int | None
    estimated: bool
    reused: bool
    status: str
    duration_s: float | None
    ttft_s: float | None
    attributes: dict[str, Any]
    notebook: str | None
    job: str | None
    prompt_version: str | None
    outcome: CallOutcome | None
    request: str | None
    rates: str | None


def nano_usd(costs: Mapping[str, int]) -> int:
    """Add up the units that are dollars."""
    return costs.get("nano_usd", 0) + costs.get("micro_usd", 0) * NANO_PER_UNIT["micro_usd"]


def long_writes_in(record: Mapping[str, Any]) -> int:
    """Few calls have any, so they are kept in `details` and not in a field of every record."""
    return int((record["details"] or {}).get(LONG_WRITES, 0)) if record["cache_write_tokens"] else 0


def tokens_in(record: UsageRecord) -> Usage:
    """The counts of a booked call that its price depends on."""
    return Usage(
        record["prompt_tokens"],
        record["completion_tokens"],
        record["cache_read_tokens"],
        record["cache_write_tokens"],
        long_cache_write_tokens=long_writes_in(record),
    )


def usd_to_nano(usd: float | Decimal) -> int:
    return round(Decimal(str(usd)) * NANO_PER_USD)


class Amount(NamedTuple):
    """What counts against a cap."""

    nano_usd: int = 0
    tokens: int = 0
    calls: int = 0

    def plus(self, other: "Amount") -> "Amount":
        if other == NOTHING:
            return self
        return Amount(self[0] + other[0], self[1] + other[1], self[2] + other[2])

    def minus(self, other: "Amount") -> "Amount":
        return Amount(self[0] - other[0], self[1] - other[1], self[2] - other[2])


NOTHING = Amount()


def unconfirmed_in(record: UsageRecord) -> Amount:
    """What a cap counts for a call that has no final count. For any other call, nothing."""
    if not record["estimated"]:
        return NOTHING
    nano, tokens = (record["details"] or {}).get("at_most", (0, 0))
    estimated_tokens = record["prompt_tokens"] + record["completion_tokens"]
    return Amount(max(nano, nano_usd(record["costs"] or {})), max(tokens, estimated_tokens))


def is_costs(costs: object) -> bool:
    """Whether these are whole amounts, 0 or more, in units that can't be mistaken for dollars."""
    if not isinstance(costs, (dict, Mapping)):  # the check for a dict is much quicker
        return False
    for unit, amount in costs.items():
        if type(amount) is not int or amount < 0 or str(unit).lower() == "usd":
            return False
    return True
