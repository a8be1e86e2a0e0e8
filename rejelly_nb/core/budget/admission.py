"""What a call must pass before it is sent."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rejelly_nb.core.budget.usage import Amount

if TYPE_CHECKING:
    from rejelly_nb.core.budget.account import Account


@dataclass(slots=True)
class Claim:
    """The most that one call may use. An account may lower `output_tokens` to `least_output`.

    `price` gives the call's cost for a number of output tokens, or None if it is unknown.
    """

    model: str
    prompt_tokens: int
    output_tokens: int
    least_output: int
    price: Callable[[int], int | None]
    bounded: bool = False  # whether a cap relies on `output_tokens`
    holds: list[tuple["Account", Amount]] = field(default_factory=list)

    def amount(self, output_tokens: int) -> Amount:
        return Amount(self.price(output_tokens) or 0, self.prompt_tokens + output_tokens, 1)

    def release(self) -> None:
        """Give back what was held. Book the call's real usage first."""
        while self.holds:
            account, amount = self.holds.pop()
            account.release(amount)
