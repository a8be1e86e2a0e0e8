"""What the core needs from the layers above it. `rejelly_nb._wiring` supplies it."""

from collections.abc import Awaitable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from rejelly_nb.core.budget.account import Account
    from rejelly_nb.core.events.tree import Span
    from rejelly_nb.core.llm.adapter import ModelAdapter, ModelLike
    from rejelly_nb.core.runtime.replay import ReplaySource
    from rejelly_nb.core.runtime.run import Run


class Services(Protocol):
    def resolve_model(self, spec: str) -> "ModelAdapter": ...

    def build_trace(self, run: "Run") -> "Span": ...

    def show(self, value: object) -> dict[str, str]: ...

    def save(self, run: "Run", path: str | PathLike[str]) -> None: ...


class Session(Protocol):
    """A notebook: the settings that outermost runs start from, and someone who is watching."""

    model: "ModelLike | None"
    scope: dict[str, Any]
    providers: dict[str, Any]
    account: "Account"

    @property
    def cell(self) -> int | None: ...

    @property
    def keeps_text(self) -> bool:
        """Whether prompts and replies may be written to disk."""

    def replay_source(self) -> "ReplaySource | None": ...

    def watch(self, run: "Run") -> AbstractContextManager[object]:
        """Show, record and make interruptible an outermost run, for as long as it lasts."""

    def approve(self, name: str, arguments: Mapping[str, Any]) -> Awaitable[bool]: ...

    def idle_loop(self) -> "AbstractEventLoop | None":
        """The loop that `run_sync` should use when none is running."""


@dataclass(slots=True)
class Host:
    services: Services = None  # type: ignore[assignment]
    session: Session | None = None
    real_models_allowed: bool = True


host = Host()
