"""What the core needs from the layers above it. `rejelly_nb._wiring` supplies it."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.lengths import ReplyLengths
from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.llm.adapter import ModelAdapter, ModelLike
from rejelly_nb.core.runtime.replay import ReplaySource

if TYPE_CHECKING:
    from rejelly_nb.core.runtime.run import Run


@dataclass(slots=True)
class RunDefaults:
    """What an outermost run starts from."""

    model: ModelLike | None = None
    scope: Mapping[str, Any] = field(default_factory=dict)
    providers: Mapping[str, Any] = field(default_factory=dict)
    account: Account | None = None
    cell: int | None = None
    notebook: str | None = None
    attributes: Mapping[str, Any] | None = None


class Session(Protocol):
    """An interactive session: a notebook or an IPython shell."""

    def defaults(self) -> RunDefaults: ...

    def replay_source(self) -> ReplaySource | None: ...

    def watch(self, run: "Run") -> AbstractContextManager[object]:
        """A context manager that is held open while an outermost run lasts."""

    async def approve(self, name: str, arguments: Mapping[str, Any]) -> bool: ...

    def idle_loop(self) -> asyncio.AbstractEventLoop | None:
        """The loop that `run_sync` should use when none is running."""


class Host:
    """The program that runs agents. A script has no `session`."""

    session: Session | None = None
    real_models_allowed = True
    resolve_model: Callable[[str], ModelAdapter]
    reply_lengths: Callable[[UsageRecord], ReplyLengths]
    show: Callable[[Any], dict[str, str]]
    save: Callable[[Any, str | PathLike[str]], None]

    def defaults(self) -> RunDefaults:
        return self.session.defaults() if self.session else RunDefaults()


host = Host()
