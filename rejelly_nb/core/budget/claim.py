"""The most that one call may use."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from rejelly_nb.core.budget.lengths import ReplyLengths
from rejelly_nb.core.budget.usage import Amount, UsageRecord


@dataclass(slots=True)
class Claim:
    """A call that asks to be sent. Each cap may lower `output_tokens`, down to `least_output`.

    `price` gives the call's cost for a number of output tokens, or None if it is unknown.
    """

    record: UsageRecord  # an estimate for its prompt, to be booked if nothing more is heard of it
    prompt_tokens: int
    output_tokens: int
    least_output: int
    price: Callable[[int], int | None]
    has_own_limit: bool = False  # whether the user limits the reply, whatever the caps do
    may_call_others: bool = False  # whether its middleware may need room while it is in flight
    offers_tools: bool = False
    in_batch: bool = False  # whether it will wait, perhaps for hours, in a provider's batch
    cut_at: int | None = None  # a bound of ours that cut an earlier attempt at this reply
    price_advice: str = ""  # where to find its model's price, should that be unknown
    # How many open requests it is made inside. They hold their room until it ends, so a call never
    # waits for one of a lesser depth.
    depth: int = 0
    peers: int = 1  # how many calls like it may want to be in flight at once
    rows_left: int = 0  # in the job that it belongs to
    nano_usd_to_finish: float = math.inf  # what those rows are expected to cost, if that is known
    lengths: ReplyLengths = field(default_factory=ReplyLengths)
    bounded: bool = False  # whether a cap relies on the reply being limited to `output_tokens`

    def amount(self, output_tokens: int) -> Amount:
        return Amount(self.price(output_tokens) or 0, self.prompt_tokens + output_tokens, 1)

    def output_within(self, nano_usd: float, tokens: float) -> int:
        """The longest reply that fits in so much, if its price is linear. 0 if none fits."""
        least, most = self.least_output, self.output_tokens
        low, high = self.price(least) or 0, self.price(most) or 0
        if low > nano_usd or self.prompt_tokens + least > tokens:
            return 0
        if high > nano_usd:
            most = least + int(nano_usd - low) * (most - least) // (high - low)
        return int(min(most, tokens - self.prompt_tokens))

    def mark_unconfirmed(self, record: UsageRecord) -> UsageRecord:
        """A copy of a record of this call that says the most that it can have used."""
        details = (self.record["details"] or {}) | (record["details"] or {})
        if self.bounded or self.has_own_limit:
            details["at_most"] = list(self.amount(self.output_tokens)[:2])
        return {**record, "estimated": True, "details": details}
