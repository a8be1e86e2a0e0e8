"""A cache for work on type annotations, which pydantic takes a millisecond over."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

T = TypeVar("T")


def cached_by_spelling(build: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache by value and by repr: `1 == True` and `A | B == B | A`, but their schemas differ."""

    @lru_cache(maxsize=1024)
    def cached(key: Any, spelling: str) -> T:
        return build(key)

    @wraps(build)
    def lookup(key: Any) -> T:
        try:
            hash(key)
        except TypeError:
            return build(key)
        return cached(key, "" if isinstance(key, type) else repr(key))

    return lookup
