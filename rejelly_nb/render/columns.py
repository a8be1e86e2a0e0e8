"""The token and cost columns of a view, sized for what is in them."""

from collections.abc import Iterable, Sequence

from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.render.format import cost_text, tokens_text

_PIXELS_PER_CHAR = 8  # a digit of the widest usual font
_GAP_PIXELS = 14
_LEAST_CHARS = 8
# An untrusted notebook drops lengths in `ch`, so costs are padded with spaces of the right widths.
_AS_WIDE_AS_A_DIGIT, _AS_WIDE_AS_A_POINT = "\N{FIGURE SPACE}", "\N{PUNCTUATION SPACE}"


class Columns:
    """`tokens` and `cost` are the styles of the cells of each column."""

    def __init__(self, usages: Iterable[UsageStats | None]) -> None:
        known = [usage for usage in usages if usage]
        costs = {cost_text(usage) for usage in known}
        self._decimals = max((len(cost.partition(".")[2]) for cost in costs), default=0)
        self.tokens = _width(map(tokens_text, known))
        self.cost = _width(map(self.aligned, costs))

    def aligned(self, cost: str) -> str:
        """The cost, padded so that its decimal point is under the others."""
        if "$" not in cost or not self._decimals:
            return cost
        _, point, decimals = cost.partition(".")
        padding = _AS_WIDE_AS_A_DIGIT * (self._decimals - len(decimals))
        return cost + ("" if point else _AS_WIDE_AS_A_POINT) + padding


def in_text(usages: Sequence[UsageStats]) -> list[str]:
    """The tokens and cost of each, as lines of plain text with the same columns."""
    columns = Columns(usages)
    tokens = _to_the_right([tokens_text(usage) or "0" for usage in usages], least=9)
    costs = _to_the_right([columns.aligned(cost_text(usage)) for usage in usages], least=11)
    return [f"{count} tokens {cost}".rstrip() for count, cost in zip(tokens, costs, strict=True)]


def _to_the_right(texts: list[str], least: int) -> list[str]:
    width = max([least, *map(len, texts)])
    return [text.rjust(width) for text in texts]


def _width(texts: Iterable[str]) -> str:
    chars = max([_LEAST_CHARS, *map(len, texts)])
    return f"width:{chars * _PIXELS_PER_CHAR + _GAP_PIXELS}px"
