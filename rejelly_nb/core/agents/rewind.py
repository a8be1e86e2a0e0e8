"""Lets agent middleware such as `retry` call `next` again, by undoing what was equipped."""

from collections.abc import Awaitable, Callable
from copy import copy
from typing import Any

from rejelly_nb.core.middleware import Middleware
from rejelly_nb.core.runtime.context import in_agent

_REWOUND = (
    "systems",
    "instructions",
    "tools",
    "loop_middleware",
    "validators",
    "attributes",
    "prompted",
    "called_policy",
    "called_reborn",
)


def rewinding(layer: Middleware, ctx: Any, next: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
    """Run a middleware layer, resetting the draft before every call of `next` after the first."""
    checkpoint: _Checkpoint | None = None

    async def from_checkpoint() -> Any:
        nonlocal checkpoint
        if checkpoint:
            await checkpoint.restore()
        else:
            checkpoint = _Checkpoint()
        return await next()

    return layer(ctx, from_checkpoint)


class _Checkpoint:
    """A saved copy of everything that the generation has equipped so far."""

    def __init__(self) -> None:
        context, invocation = in_agent("next")
        assert context.draft
        self.context, self.draft, self.account = context, context.draft, invocation.account
        self.fields = {name: copy(getattr(self.draft, name)) for name in _REWOUND}
        self.consumers = len(self.draft.streams.consumers) if self.draft.streams else 0
        self.scope = context.scope
        self.cap, self.listeners = self.account.cap, list(self.account.listeners)

    async def restore(self) -> None:
        if self.draft.streams:
            await self.draft.streams.close(drain=True, keep=self.consumers)
        for name, value in self.fields.items():
            setattr(self.draft, name, copy(value))
        self.context.scope = self.scope
        self.account.cap, self.account.listeners = self.cap, list(self.listeners)
