"""A change to an agent's memory, in words that grow with the change and not with the memory."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rejelly_nb.render.format import literal
from rejelly_nb.render.overlap import shared_ends

_SHORT_TEXT = 200
_SHORT_COLLECTION = 8
_UNTRACED = re.compile(r"… ([\d,]+) more")  # the last item of a list that the trace abridged


def memory_change(change: Mapping[str, Any], length: int) -> str:
    if "before" not in change:
        return literal(change["after"], length)
    return _difference(change["before"], change["after"], length)


def _difference(before: Any, after: Any, length: int) -> str:
    if before == after and isinstance(after, list | dict | str):
        return "changed where the trace is abridged"
    if isinstance(before, list) and isinstance(after, list):
        if after[: len(before)] == before:
            return f"+ {literal(after[len(before) :], length)}"
        if (added := _untraced(after) - _untraced(before)) > 0 and before[:-1] == after[:-1]:
            return f"+ {added:,} more, where the trace is abridged"
        if len(before) > _SHORT_COLLECTION:
            return _middles(before, after, length)
    elif isinstance(before, str) and isinstance(after, str) and len(before) > _SHORT_TEXT:
        return _middles(before, after, length)
    elif isinstance(before, dict) and isinstance(after, dict):
        return _changed_keys(before, after, length)
    return f"{literal(before, length)} → {literal(after, length)}"


def _untraced(items: list[Any]) -> int:
    count = _UNTRACED.fullmatch(items[-1]) if items and isinstance(items[-1], str) else None
    return int(count[1].replace(",", "")) if count else 0


def _changed_keys(before: dict[str, Any], after: dict[str, Any], length: int) -> str:
    changes = [f"− {key}" for key in before if key not in after]
    for key, value in after.items():
        if key not in before:
            changes.append(f"+ {key}: {literal(value, length)}")
        elif value != before[key] or type(value) is not type(before[key]):
            changes.append(f"{key}: {_difference(before[key], value, length)}")
    return f"{{{', '.join(changes)}}}"


def _middles(before: Sequence[Any], after: Sequence[Any], length: int) -> str:
    """Both sides, without the start and the end that they share."""
    start, end = shared_ends(before, after)
    old, new = (side[start : len(side) - end] for side in (before, after))
    change = f"{literal(old, length)} → " if old else "+ "
    return f"{'… ' if start else ''}{change}{literal(new, length)}{' …' if end else ''}"
