"""Usage frames that users hand back: filtered, joined to their own data, or saved long ago."""

from typing import Any

import pandas as pd

from rejelly_nb.core.budget.usage import REPEATED, RESENT

# The columns that we read, in the order that a usage frame has them.
_READ = [
    *("time", "notebook", "job", "agent", "type", "provider", "model", "tool", "prompt_tokens"),
    *("completion_tokens", "total_tokens", "cache_read_tokens", "cache_write_tokens"),
    *("reasoning_tokens", "quantity", "unit", "cost_usd", "saved_usd", "priced", "estimated"),
    *("reused", "status", "outcome", "tier", "request", "rates", REPEATED, RESENT),
]
_LANDMARK = "cache_write_tokens"  # no user's own column has this name
_NEW_TEXTS = ("notebook", "job", "outcome", "tier", "request", "rates")
_DEFAULTS: dict[str, Any] = dict.fromkeys(_NEW_TEXTS) | {REPEATED: 0, RESENT: 0}
_SIGNS = ("cost_usd", "saved_usd", "priced", "prompt_tokens", "total_tokens", _LANDMARK)


def is_usage(frame: pd.DataFrame) -> bool:
    """A job's answers may have a field with one of our names, so there one sign is not enough."""
    signs_needed = 2 if "run_status" in frame else 1
    return sum(name in frame for name in _SIGNS) >= signs_needed


def completed(frame: pd.DataFrame) -> pd.DataFrame:
    """The same rows, with every column that we read under its own name."""
    lacking = {name: _renamed_by_merge(frame, name) for name in _READ if name not in frame}
    if lost := [name for name, found in lacking.items() if not found and name not in _DEFAULTS]:
        raise ValueError(
            f"This usage frame has no {', '.join(lost)}. Filter its rows, but keep its columns."
        )
    if lacking:
        added = {name: frame[at] if at else _DEFAULTS[name] for name, at in lacking.items()}
        frame = frame.assign(**added)
    # An outer join gives a row with no usage to each of the user's rows that made no call.
    if frame["type"].hasnans:
        frame = frame[frame["type"].notna()]
        frame = frame.astype(dict.fromkeys(["priced", "estimated", "reused"], bool))
    return frame


def _renamed_by_merge(frame: pd.DataFrame, name: str) -> str | None:
    """A merge renames a column that both frames have to `name_x` and `name_y`.

    Our columns stay together and in order, so ours is the first that we meet when we look from
    the landmark in the direction where it belongs.
    """
    columns, names = list(frame.columns), (f"{name}_x", f"{name}_y")
    if _LANDMARK not in columns:
        return None
    at = columns.index(_LANDMARK)
    side = columns[at:] if _READ.index(name) > _READ.index(_LANDMARK) else columns[at::-1]
    return next((column for column in side if column in names), None)


def unit_columns(frame: pd.DataFrame) -> list[str]:
    """The `cost_<unit>` columns. Their place tells them from a user's own `cost_center`."""
    columns = list(frame.columns)
    start, end = columns.index("cost_usd") + 1, columns.index("saved_usd")
    if "ttft_s" in columns and columns[columns.index("ttft_s") - 2] == "status":  # as in 0.1.0
        start, end = columns.index("ttft_s"), len(columns)
    numbers = frame.iloc[:0, start:end].select_dtypes("number")
    return [name for name in numbers.columns if str(name).startswith("cost_")]
