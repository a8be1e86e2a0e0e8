import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, TypeVar, overload

from rejelly_nb.core.middleware import check_function
from rejelly_nb.core.runtime.context import in_agent, in_run, lineage
from rejelly_nb.core.runtime.effects import note_unrepeatable
from rejelly_nb.core.runtime.resources import Resource, Resources
from rejelly_nb.core.values.json import is_numpy_scalar
from rejelly_nb.errors import HookError, ResourceNotFoundError, RunEndedError

T = TypeVar("T")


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
    note_unrepeatable(invocation)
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
            held = resources.by_key[key] = Resource(key, deps, expose)
            held.task = asyncio.create_task(resources.own(held, create, destroy, enter))
            # Wake the waiter even if the task is cancelled before it starts.
            held.task.add_done_callback(lambda _: held.settled.set())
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
    held = [(each, each.resources.by_key) for each in lineage(context.invocation) if each.resources]
    for owner, resources in held:
        if (resource := resources.get(key)) and resource.exposed and resource.made:
            context.used_hooks = True  # a replay makes it anew, without what the tool did to it
            note_unrepeatable(owner)
            return resource.value
    if key in context.run.providers or optional:
        return context.run.providers.get(key)
    exposed = (
        r.key for _, resources in held for r in list(resources.values()) if r.exposed and r.made
    )
    known = ", ".join(dict.fromkeys([*exposed, *context.run.providers])) or "none"
    raise ResourceNotFoundError(
        f"There is no resource {key!r} (available: {known}). Provide it with %equip_resource, "
        "run_with(providers=…), or equip_resource(..., expose=True) before calling this agent."
    )
