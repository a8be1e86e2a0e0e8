"""Names for the arms of a comparison that are short, and still differ."""

from collections.abc import Iterable, Sequence

from rejelly_nb.render.format import one_line
from rejelly_nb.render.overlap import shared_start


def short_names(keys: Sequence[tuple[str, str]]) -> list[str]:
    """Each arm by its agent, its model or both, whichever tells it from the others."""
    for names in zip(*keys, strict=True):
        if len(set(names)) == len(keys) and all(names):
            return list(names)
    return [" · ".join(filter(None, key)) for key in keys]


def fitted_names(names: Iterable[str], length: int = 34) -> list[str]:
    """Shorten the long ones in the middle, or else around the place where they differ."""
    names = [one_line(name, 1_000) for name in names]
    middles = [_without_middle(name, length) for name in names]
    if len(set(middles)) == len(set(names)):
        return middles
    cut = [_from_difference(name, names, length) for name in names]
    if len(set(cut)) == len(set(names)):
        return cut
    return [f"{number}. {name}" for number, name in enumerate(cut, 1)]


def _without_middle(name: str, length: int) -> str:
    if len(name) <= length:
        return name
    last = name.rpartition("/")[2]  # such as the model in "accounts/fireworks/models/llama"
    tail = f"/{last}" if last != name and len(last) < length - 2 else name[-(length * 2 // 3) :]
    head = name[: length - len(tail) - 1]
    return f"{''.join(head.partition(':')[:2])}…{tail}"


def _from_difference(name: str, names: Sequence[str], length: int) -> str:
    if len(name) <= length:
        return name
    shared = max(shared_start(name, other) for other in {*names, ""} - {name})
    start = max(shared - length // 2, 0)
    return one_line(f"…{name[start:]}" if start else name, length)
