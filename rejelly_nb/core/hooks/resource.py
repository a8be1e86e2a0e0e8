import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, overload

from rejelly_nb.core.events.spans import OpenSpan, current_span, warn
from rejelly_nb.core.middleware import check_function, settle
from rejelly_nb.core.runtime.context import Invocation, in_agent, in_run
from rejelly_nb.core.tasks import wait_through_cancellation
from rejelly_nb.core.values.json import is_numpy_scalar
from rejelly_nb.errors import HookError, ResourceNotFoundError, RunEndedError

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class _Resource:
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
    released_in: OpenSpan | None = None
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
        self.by_key: dict[str, _Resource] = {}
        self.locks: dict[str, asyncio.Lock] = {}
        self.closed = False

    async def own(
        self,
        resource: _Resource,
        create: Callable[[], Any],
        destroy: Callable[[Any], Any] | None,
        enter: bool,
    ) -> None:
        exits = AsyncExitStack()
        try:
            with OpenSpan("resource:op", {"key": resource.key, "op": "create"}):
                made = create()
                resource.value = await (_enter(made, exits) if enter else settle(made))
        except BaseException as error:  # raised by whoever waits for it
            resource.error = error
            return
        finally:
            resource.settled.set()
        resource.made = True
        if not self.closed:  # it goes after the resources that `create` itself equipped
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
        async with AsyncExitStack() as releases:  # last in, first out, whatever is raised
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
        with OpenSpan("resource:op", {"key": key, "op": "destroy"}):
            await exits.aclose()
    except (Exception, SystemExit) as error:
        warn(f"Destroying the resource {key!r} failed: {error!r}")


def _same(a: Any, b: Any) -> bool:
    """JavaScript's `Object.is`: plain values by value, and all else by identity."""
    a, b = (v.item() if is_numpy_scalar(v) else v for v in (a, b))
    if a is b:
        return True
    if type(a) in (int, float) and type(b) in (int, float):
        if a == b == 0:
            return repr(float(a)) == repr(float(b))  # 0 is not -0
        return bool(a == b or (a != a and b != b))
    return type(a) is type(b) and type(a) in (str, bytes, complex) and bool(a == b)


@overload
async def equip_resource(
    key: str,
    create: Callable[[], Awaitable[T]],
    destroy: Callable[[T], object] | None = None,
    deps: Sequence[Any] = (),
    expose: bool = False,
    enter: Literal[False] = False,
) -> T: ...
@overload
async def equip_resource(
    key: str,
    create: Callable[[], T],
    destroy: Callable[[T], object] | None = None,
    deps: Sequence[Any] = (),
    expose: bool = False,
    enter: Literal[False] = False,
) -> T: ...
@overload
async def equip_resource(
    key: str,
    create: Callable[[], Any],
    destroy: Callable[[Any], object] | None = None,
    deps: Sequence[Any] = (),
    expose: bool = False,
    *,
    enter: Literal[True],
) -> Any: ...
async def equip_resource(
    key: str,
    create: Callable[[], Any],
    destroy: Callable[[Any], object] | None = None,
    deps: Sequence[Any] = (),
    expose: bool = False,
    enter: bool = False,
) -> Any:
    """Make something that lasts across reborn, until `deps` change or the agent ends.

    With `enter=True`, `create` returns a context manager. With `expose=True`, sub-agents can
    read the resource through `expect_resource`.

        db = await equip_resource("db", create=connect, destroy=lambda db: db.close(), deps=[url])
    """
    context, invocation = in_agent("equip_resource")
    context.check_alive()
    _check_arguments(create, destroy, deps)
    resources = invocation.resources = invocation.resources or Resources()
    deps = tuple(deps)
    if (held := resources.by_key.get(key)) and held.task is asyncio.current_task():
        raise HookError(f"The resource {key!r} equips itself while it is being made or destroyed.")
    async with resources.locks.setdefault(key, asyncio.Lock()):
        if held := resources.by_key.get(key):
            changed = len(held.deps) != len(deps) or not all(map(_same, held.deps, deps))
            if changed or held.error or held.released.is_set():
                await held.release()
                held = None
        if resources.closed:
            raise RunEndedError(f"The resource {key!r} was equipped after its agent had ended.")
        if held is None:
            held = resources.by_key[key] = _Resource(key, deps, expose)
            held.task = asyncio.create_task(resources.own(held, create, destroy, enter))
            held.task.add_done_callback(lambda _: held.settled.set())  # if cancelled unstarted
        held.exposed = expose
        await held.settled.wait()
    if not held.made:
        raise held.error or asyncio.CancelledError
    return held.value


def _check_arguments(create: object, destroy: object, deps: object) -> None:
    check_function("create", create)
    if destroy is not None:
        check_function("destroy", destroy)
    if not isinstance(deps, list | tuple):
        raise HookError(f"deps is a list, not {type(deps).__name__}. Write deps=[value].")


def expect_resource(key: str, optional: bool = False) -> Any:
    """Return the nearest exposed resource of this name, or else the run's provider.

    db = expect_resource("db")
    """
    context = in_run("expect_resource")
    held = list(_held_above(context.invocation))
    for resources in held:
        if (resource := resources.get(key)) and resource.exposed and resource.made:
            return resource.value
    if key in context.run.providers or optional:
        return context.run.providers.get(key)
    exposed = (
        r.key for resources in held for r in list(resources.values()) if r.exposed and r.made
    )
    known = ", ".join(dict.fromkeys([*exposed, *context.run.providers])) or "none"
    raise ResourceNotFoundError(
        f"There is no resource {key!r} (available: {known}). Provide it with %equip_resource, "
        "run_with(providers=…), or equip_resource(..., expose=True) before calling this agent."
    )


def _held_above(invocation: Invocation | None) -> Iterator[dict[str, _Resource]]:
    """The resources of this agent and of each ancestor, nearest first."""
    while invocation:
        if invocation.resources:
            yield invocation.resources.by_key
        invocation = invocation.parent
