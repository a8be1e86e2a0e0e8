"""`%cache on`: stored replies for single runs."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rejelly_nb import store

if TYPE_CHECKING:
    from rejelly_nb.core.runtime.replay import Entry


class CellCache:
    """The replay source of one run. Identical requests in a cell each get their own reply."""

    serves_tools = False

    def __init__(self, requests: Counter[str]) -> None:
        self._requests = requests  # how often the cell has made each request
        self._numbered: dict[str, str] = {}
        self._stored = store.open_store().replay_source("cache", serves_tools=False)

    def _number(self, key: str) -> str:
        if key not in self._numbered:
            self._requests[key] += 1
            self._numbered[key] = f"{key}@{self._requests[key]}"
        return self._numbered[key]

    def get(self, key: str) -> "Entry | None":
        return self._stored.get(self._number(key))

    def put(self, key: str, entry: "Entry") -> None:
        self._stored.put(self._number(key), entry)

    def discard(self, keys: Iterable[str]) -> None:
        self._stored.discard([self._number(key) for key in keys])
