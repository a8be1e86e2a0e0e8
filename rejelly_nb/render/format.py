"""Numbers and values as people read them."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rejelly_nb.core.budget.usage import NANO_PER_UNIT, UsageItem, nano_usd
from rejelly_nb.core.values.wording import counted, format_usd

# Terminal escapes and direction overrides would let a text change what is shown around it.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_UNITS = 5


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r\n", "\n"))


def one_line(value: Any, length: int = 120) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    line = " ".join(text[: length * 4].split())
    return line if len(line) <= length else line[: length - 1].rstrip("… ") + "…"


def keywords(arguments: Any) -> str:
    """Arguments, as in a call."""
    if not isinstance(arguments, dict):
        return one_line(arguments or "")
    return one_line(", ".join(f"{key}={literal(value)}" for key, value in arguments.items()))


def literal(value: Any, length: int = 80) -> str:
    return f'"{one_line(value, length)}"' if isinstance(value, str) else one_line(value, length)


def pretty(value: Any) -> str:
    if isinstance(value, str):
        return value
    compact = json.dumps(value, ensure_ascii=False)
    return compact if len(compact) <= 100 else json.dumps(value, ensure_ascii=False, indent=2)


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"


@dataclass(frozen=True, slots=True)
class Spend:
    """Some usage, added up and worded. `~` marks an estimate, and `≥` a total with a gap."""

    records: int
    token_count: int
    nano_usd: int
    other_units: dict[str, int]
    unpriced: int
    estimated: int
    reused: int
    saved_nano_usd: int

    @classmethod
    def of(cls, items: Iterable[UsageItem]) -> "Spend":
        costs: Counter[str] = Counter()
        records = tokens = unpriced = estimated = reused = saved = 0
        for item in items:
            costs.update(item.costs)
            records, tokens = records + item.count, tokens + item.tokens.total
            unpriced, estimated = unpriced + item.unpriced, estimated + item.estimated
            reused, saved = reused + item.reused, saved + item.saved_nano_usd
        others = {unit: amount for unit, amount in costs.items() if unit not in NANO_PER_UNIT}
        return cls(records, tokens, nano_usd(costs), others, unpriced, estimated, reused, saved)

    @property
    def tokens(self) -> str:
        return f"{'~' * bool(self.estimated)}{self.token_count:,}" if self.token_count else ""

    @property
    def cost(self) -> str:
        if not self.records:
            return ""
        if self.unpriced:
            return f"≥ {format_usd(self.nano_usd)}" if self.nano_usd else "unknown"
        if self.reused == self.records:
            return "reused"
        return "~" * bool(self.estimated and self.nano_usd) + format_usd(self.nano_usd)

    @property
    def notes(self) -> list[str]:
        """What the marks mean, and what the dollar figure leaves out."""
        units = list(self.other_units.items())
        notes = [f"plus {amount:,} {one_line(unit, 40)}" for unit, amount in units[:_MAX_UNITS]]
        if len(units) > _MAX_UNITS:
            notes.append(counted(len(units) - _MAX_UNITS, "more unit"))
        if self.unpriced:
            notes.append(f"{counted(self.unpriced, 'call')} with no known price")
        if self.estimated:
            notes.append(f"~ {counted(self.estimated, 'call')} estimated")
        if self.reused:
            saving = f", saving {format_usd(self.saved_nano_usd)}" * bool(self.saved_nano_usd)
            notes.append(f"{counted(self.reused, 'call')} reused{saving}")
        return notes
