"""Creating and destroying the resources of one agent call."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from rejelly_nb.core.events.spans import AnySpan, OpenSpan, current_span, warn
from rejelly_nb.core.events.types import RESOURCE, ResourceStart
from rejelly_nb.core.middleware import settle
from rejelly_nb.core.tasks import wait_through_cancellation


@dataclass(slots=True, eq=False)
class Resource:
    """One instance. A task of its own makes it, holds it and destroys it.

    So it is destroyed at most once, a caller's cancellation can't cut either step short, and a
    context manager exits in the task that entered it, as anyio demands.
    """

    key: str
    deps: tuple[Any, ...]
    exposed: bool
    value: Any = None
    error: BaseException | None = None
    made: bool = False
    released_in: AnySpan | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    released: asyncio.Event = field(default_factory=asyncio.Event)
    task: "asyncio.Task[None]" = field(init=False)

    async def release(self) -> None:
        self.released_in = current_span.get()
        self.released.set()
        if not self.settled.is_set():
            self.task.cancel()
        await wait_through_cancellation([self.task])


class Resources:
    """The resources of one agent call, in the order that they were made."""

    def __init__(self) -> None:
        self.by_key: dict[str, Resource] = {}
        self.locks: dict[str, asyncio.Lock] = {}
        self.closed = False

    async def own(
        self,
        resource: Resource,
        create: Callable[[], Any],
        destroy: Callable[[Any], Any] | None,
        enter: bool,
    ) -> None:
        exits = AsyncExitStack()
        try:
            with OpenSpan(RESOURCE, ResourceStart(key=resource.key, op="create")):
                made = create()
                resource.value = await (_enter(made, exits) if enter else settle(made))
        except BaseException as error:  # `equip_resource` raises it
            resource.error = error
            return
        finally:
            resource.settled.set()
        resource.made = True
        # Move it to the end, so that it is destroyed before any resource that `create` equipped.
        if not self.closed:
            self.by_key[resource.key] = self.by_key.pop(resource.key)
        if destroy:
            exits.push_async_callback(lambda: settle(destroy(resource.value)))
        try:
            await resource.released.wait()
        finally:
            resource.made = False
            if destroy or enter:
                current_span.set(resource.released_in or current_span.get())
                await _destroy(resource.key, exits)

    async def close(self) -> None:
        self.closed = True
        async with AsyncExitStack() as releases:  # releases in reverse, even if one raises
            for resource in sorted(self.by_key.values(), key=lambda r: not r.settled.is_set()):
                releases.push_async_callback(resource.release)


async def _enter(manager: Any, exits: AsyncExitStack) -> Any:
    if asyncio.iscoroutine(manager):
        manager = await manager
    if isinstance(manager, AbstractAsyncContextManager):
        return await exits.enter_async_context(manager)
    return exits.enter_context(manager)


async def _destroy(key: str, exits: AsyncExitStack) -> None:
    try:
        with OpenSpan(RESOURCE, ResourceStart(key=key, op="destroy")):
            await exits.aclose()
    except (Exception, SystemExit) as error:
        warn(f"Destroying the resource {key!r} failed: {error!r}")
