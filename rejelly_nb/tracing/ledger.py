"""Every usage record of this process."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rejelly_nb.core.events import Event


class Ledger:
    def __init__(self) -> None:
        self.records: list[dict[str, Any]] = []

    def add(self, event: "Event") -> None:
        self.records.append(event.data)


ledger = Ledger()
