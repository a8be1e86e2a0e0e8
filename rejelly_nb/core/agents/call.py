"""Starting an agent call: opening a run if there is none, and letting the caller cancel it."""

import asyncio
from collections.abc import Coroutine, Mapping
from inspect import BoundArguments
from typing import TYPE_CHECKING, Any

from rejelly_nb.core.agents.invocation import invoke
from rejelly_nb.core.runtime.context import Context, current
from rejelly_nb.core.runtime.run import AgentCall, RunOptions
from rejelly_nb.core.runtime.run_with import OpenRun
from rejelly_nb.core.runtime.threads import cap_to_join, joined
from rejelly_nb.errors import AgentExitError

if TYPE_CHECKING:
    from rejelly_nb.core.agents.agent import Agent


def begin_call(
    agent: "Agent[..., Any]", args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Coroutine[Any, Any, Any]:
    """Check the arguments and note the scope now: the coroutine may be awaited much later."""
    try:
        bound = agent.signature.bind(*args, **kwargs)
    except TypeError as error:
        given = f" It was given: {', '.join(kwargs)}." if kwargs else ""
        raise TypeError(f"{agent.id}(): {error}.{given}") from None
    bound.apply_defaults()
    if caller := current.get():
        caller.check_alive()
        caller.children.unstarted += 1
    coroutine: Any = _start(
        agent, AgentCall(agent, args, kwargs), bound, caller, caller.scope if caller else {}
    )
    coroutine.__qualname__ = coroutine.__name__ = agent.id  # shown in "was never awaited" warnings
    return coroutine  # type: ignore[no-any-return]


async def _start(
    agent: "Agent[..., Any]",
    call: AgentCall,
    bound: BoundArguments,
    caller: Context | None,
    scope: Mapping[str, Any],
) -> Any:
    if caller:
        caller.children.unstarted -= 1
    if (parent := current.get()) is None:
        if capped := cap_to_join():
            with joined(capped):
                return await _start(agent, call, bound, None, scope)
        async with (opened := OpenRun(RunOptions(trace={"name": agent.id}))):
            return await _supervised(agent, call, bound, opened.context, opened.context.scope)
    if parent.has_ended():  # its task was created before the parent ended, but starts only now
        raise asyncio.CancelledError
    parent.used_hooks = True
    return await _supervised(
        agent, call, bound, parent, scope if parent is caller else parent.scope
    )


async def _supervised(
    agent: "Agent[..., Any]",
    call: AgentCall,
    bound: BoundArguments,
    parent: Context,
    scope: Mapping[str, Any],
) -> Any:
    """Run the agent so that its parent can cancel it, and record its value on the run."""
    task = asyncio.current_task()
    assert task
    if parent.opens_run:
        parent.run.note_call(call, task)
    adopted = parent.adopt(task)
    in_subtask = _in_subtask(parent, task)
    try:
        value = await invoke(agent, bound, parent, scope)
    except SystemExit as stop:
        if not in_subtask:
            raise
        raise AgentExitError(f"{agent.id} called sys.exit({stop.code!r}).") from stop
    except KeyboardInterrupt as interrupt:
        if not (in_subtask and parent.run.interactive):
            raise
        raise asyncio.CancelledError from interrupt  # an interrupt in a task kills the kernel
    finally:
        if adopted:
            parent.children.tasks.discard(task)
    if parent.opens_run:
        parent.run.run.value = value
    return value


def _in_subtask(parent: Context, task: "asyncio.Task[Any]") -> bool:
    """Whether the call runs in a different asyncio task from the agent or run that made it."""
    return task is not parent.task or (task is parent.run.adopted and parent.invocation is not None)
