"""How much of their start and end two texts or lists share."""

from collections.abc import Sequence
from typing import Any


def shared_start(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Bisects, since comparing slices is much faster than comparing item by item."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def shared_ends(a: Sequence[Any], b: Sequence[Any]) -> tuple[int, int]:
    """The lengths of the start and of the end, which never overlap."""
    start = shared_start(a, b)
    return start, shared_start(a[start:][::-1], b[start:][::-1])
