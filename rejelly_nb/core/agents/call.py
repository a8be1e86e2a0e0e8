"""Starting a call of an agent: its run, and its tie to the caller, who must be able to stop it."""

import asyncio
from collections.abc import Coroutine, Mapping
from inspect import BoundArguments
from typing import Any

from rejelly_nb.core.agents.invocation import invoke
from rejelly_nb.core.runtime.context import Context, current
from rejelly_nb.core.runtime.host import host
from rejelly_nb.core.runtime.run import AgentCall
from rejelly_nb.core.runtime.run_with import OpenRun, RunOptions
from rejelly_nb.errors import AgentExitError


def begin_call(call: AgentCall) -> Coroutine[Any, Any, Any]:
    """Check the arguments and note the scope now: the coroutine may be awaited much later."""
    try:
        bound = call.agent.signature.bind(*call.args, **call.kwargs)
    except TypeError as error:
        given = f" It was given: {', '.join(call.kwargs)}." * bool(call.kwargs)
        raise TypeError(f"{call.agent.id}(): {error}.{given}") from None
    bound.apply_defaults()
    if caller := current.get():
        caller.check_alive()
        caller.children.unstarted += 1
    coroutine: Any = _start(call, bound, caller, caller.scope if caller else {})
    coroutine.__qualname__ = coroutine.__name__ = call.agent.id  # for "was never awaited"
    return coroutine  # type: ignore[no-any-return]


async def _start(
    call: AgentCall, bound: BoundArguments, caller: Context | None, scope: Mapping[str, Any]
) -> Any:
    if caller:
        caller.children.unstarted -= 1
    if (parent := current.get()) is None:
        async with (opened := OpenRun(RunOptions(trace={"name": call.agent.id}))):
            return await _supervised(call, bound, opened.context, opened.context.scope)
    if parent.has_ended():  # scheduled in time, but not started in time
        raise asyncio.CancelledError
    parent.used_hooks = True
    return await _supervised(call, bound, parent, scope if parent is caller else parent.scope)


async def _supervised(
    call: AgentCall, bound: BoundArguments, parent: Context, scope: Mapping[str, Any]
) -> Any:
    """Run the agent so that its parent can cancel it, and its run learns its value."""
    task = asyncio.current_task()
    assert task
    if parent.opens_run:
        parent.run.note_call(call, task)
    adopted = parent.adopt(task)
    in_subtask = _in_subtask(parent, task)
    try:
        value = await invoke(call.agent, bound, parent, scope)
    except SystemExit as stop:
        if not in_subtask:
            raise
        raise AgentExitError(f"{call.agent.id} called sys.exit({stop.code!r}).") from stop
    except KeyboardInterrupt as interrupt:
        if not (in_subtask and host.session):
            raise
        raise asyncio.CancelledError from interrupt  # leaving a task, it would kill the kernel
    finally:
        if adopted:
            parent.children.tasks.discard(task)
    if parent.opens_run:
        parent.run.run.value = value
    return value


def _in_subtask(parent: Context, task: "asyncio.Task[Any]") -> bool:
    """Whether the call left its caller's task, directly or with a run opened inside an agent."""
    return task is not parent.task or (task is parent.run.adopted and parent.invocation is not None)
