"""Numbers and values as people read them."""

import json
import math
import re
from typing import Any

from rejelly_nb.core.budget.totals import UsageStats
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


def waiting_text(seconds: float, reason: str) -> str:
    """What follows "waiting". Whole seconds are enough, and change less often."""
    whole = math.ceil(seconds)
    return f"{f'{whole} s' if whole < 60 else duration(whole)} for {one_line(reason)}"


def tokens_text(usage: UsageStats) -> str:
    """The tokens of the calls that were not reused. `~` marks an estimate."""
    if not usage.paid_tokens:
        return ""
    return f"~{usage.paid_tokens:,}" if usage.estimated else f"{usage.paid_tokens:,}"


def dollars_text(usage: UsageStats) -> str | None:
    """`~` marks an estimate, and `≥` a total with unpriced calls. None if no part is known."""
    amount = format_usd(usage.nano_usd)
    if usage.unpriced:
        return f"≥ {amount}" if usage.nano_usd else None
    return f"~{amount}" if usage.estimated and usage.nano_usd else amount


def cost_text(usage: UsageStats) -> str:
    """What a view's cost column says."""
    if not usage.count:
        return ""
    return "reused" if usage.reused == usage.count else dollars_text(usage) or "unknown"


def spend_text(usage: UsageStats) -> str:
    tokens = tokens_text(usage)
    return ", ".join(filter(None, [tokens and f"{tokens} tokens", cost_text(usage)]))


def percent(share: float) -> str:
    """Rounded down, so that only all of something is 100%."""
    return f"{int(round(share * 100, 9))}%" if share >= 0.01 else "<1%"


def cached_text(usage: UsageStats) -> str:
    """The share of prompts that providers read from their caches, in calls that were not reused."""
    cached = usage.tokens.cache_read_tokens - usage.reused_tokens.cache_read_tokens
    prompts = usage.tokens.prompt_tokens - usage.reused_tokens.prompt_tokens
    return f"{percent(cached / prompts)} of prompt tokens were cached" if cached and prompts else ""


def saving_text(usage: UsageStats) -> str:
    return f", saving {format_usd(usage.saved_nano_usd)}" if usage.saved_nano_usd else ""


def unconfirmed_text(amount: str) -> str:
    """What follows the amount that was surely spent."""
    return f", and up to {amount} unconfirmed"


def _bound_text(usage: UsageStats) -> str:
    """Nothing, unless a bound on the estimated calls is known."""
    most = usage.unconfirmed.nano_usd
    return f", at most {format_usd(most)}" if most > usage.nano_usd - usage.spent.nano_usd else ""


def usage_notes(usage: UsageStats) -> list[str]:
    """What the marks mean, and what the dollar figure leaves out."""
    units = list(usage.other_costs.items())
    notes = [f"plus {amount:,} {one_line(unit, 40)}" for unit, amount in units[:_MAX_UNITS]]
    if len(units) > _MAX_UNITS:
        notes.append(counted(len(units) - _MAX_UNITS, "more unit"))
    if usage.unpriced:
        notes.append(f"{counted(usage.unpriced, 'call')} with no known price")
    if usage.estimated:
        notes.append(f"~ {counted(usage.estimated, 'call')} estimated{_bound_text(usage)}")
    if cached := cached_text(usage):
        notes.append(cached)
    if usage.reused:
        notes.append(f"{counted(usage.reused, 'call')} reused{saving_text(usage)}")
    return notes
