"""One call of an agent: its generations, and its orderly end."""

import asyncio
import inspect
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from rejelly_nb.core.account import NO_CAP, Account
from rejelly_nb.core.chain import chain
from rejelly_nb.core.context import Context, Draft, Invocation, current
from rejelly_nb.core.hooks.memory import take_memory_changes
from rejelly_nb.core.jsonvalue import dumps
from rejelly_nb.core.plain import preview
from rejelly_nb.core.run import AgentCall
from rejelly_nb.core.run_with import OpenRun, RunOptions
from rejelly_nb.core.spans import OpenSpan
from rejelly_nb.core.tasks import Children, out_of_breath
from rejelly_nb.errors import AgentExitError, MaxDepthExceededError, MaxRebornsExceededError

if TYPE_CHECKING:
    from rejelly_nb.core.agent import Agent

R = TypeVar("R")

MAX_DEPTH = 50


@dataclass(frozen=True, slots=True)
class Reborn:
    changes: dict[str, Any]


def reborn(**changes: Any) -> Any:
    """Return this from a handler to run it again, with these arguments replaced.

    The prompt is cleared; memory, memos, resources and usage are kept.

        if not draft.good:
            return reborn(feedback=draft.critique)
    """
    return Reborn(changes)


@dataclass(slots=True)
class AgentContext:
    """What agent middleware sees. Changes to `arguments` reach the handler."""

    agent_id: str
    generation: int
    arguments: dict[str, Any]


def begin_call(
    agent: "Agent[..., R]", args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Coroutine[Any, Any, R]:
    """Check the arguments and note the scope now: the coroutine may be awaited much later."""
    try:
        bound = agent.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{agent.id}(): {error}") from None
    bound.apply_defaults()
    if caller := current.get():
        caller.children.unstarted += 1
    late = caller is not None and caller.children.closed
    coroutine = _call(AgentCall(agent, args, kwargs), bound, caller, caller and caller.scope, late)
    coroutine.__qualname__ = coroutine.__name__ = agent.id  # for "was never awaited"
    return coroutine


async def _call(
    call: AgentCall,
    bound: inspect.BoundArguments,
    caller: Context | None,
    scope: Mapping[str, Any] | None,
    late: bool,
) -> Any:
    if caller:
        caller.children.unstarted -= 1
    if (parent := current.get()) is None:
        async with (opened := OpenRun(RunOptions(trace={"name": call.agent.id}))):
            return await _supervised(call, bound, opened.context, opened.context.scope)
    if parent.children.closed and not late:  # scheduled in time, but its owner has now ended
        raise asyncio.CancelledError
    parent.check_alive()
    parent.used_hooks = True
    return await _supervised(
        call, bound, parent, scope if scope is not None and parent is caller else parent.scope
    )


async def _supervised(
    call: AgentCall, bound: inspect.BoundArguments, parent: Context, scope: Mapping[str, Any]
) -> Any:
    """Run the agent so that its parent can cancel it, and its run learns its value."""
    opened, task = parent.run, asyncio.current_task()
    assert task
    top_level = parent is opened.context
    if top_level:
        opened.top_level_calls += 1
        opened.run.call = call if opened.top_level_calls == 1 else None
        if parent.task is None or parent.task.done():  # a `with run_with()` around `run_sync`
            opened.attach(task)
    detached = task is not parent.task and task not in parent.children.tasks
    if detached:
        parent.children.tasks.add(task)
    try:
        value = await _invoke(call.agent, bound, parent, scope, task)
    except SystemExit as stop:
        if not detached:
            raise
        raise AgentExitError(f"{call.agent.id} called sys.exit({stop.code!r}).") from stop
    finally:
        if detached:
            parent.children.tasks.discard(task)
    if top_level:
        opened.run.value = value
    return value


async def _invoke(
    agent: "Agent[..., Any]",
    bound: inspect.BoundArguments,
    parent: Context,
    scope: Mapping[str, Any],
    task: "asyncio.Task[Any]",
) -> Any:
    invocation = _new_invocation(agent, parent, bound.arguments)
    arguments = preview(bound.arguments)
    base = parent.inside(parent.address_of(dumps([agent.id, arguments])))
    base.invocation, base.account, base.draft = invocation, invocation.account, None
    base.scope, base.children, base.task, base.in_tool = scope, Children(), task, False
    if agent.config.model is not None:
        base.model = agent.config.model
    span = OpenSpan("agent", {"name": agent.id, "path": invocation.path, "arguments": arguments})
    span.agent_id = agent.id
    with span:
        try:
            value = await _generations(base, invocation, bound, span)
        finally:
            try:
                await base.children.close()
            finally:
                try:
                    if invocation.resources:
                        await invocation.resources.close()
                finally:
                    base.abandoned = True
        span.result["value"] = preview(value)
        return value


def _new_invocation(
    agent: "Agent[..., Any]", parent: Context, arguments: dict[str, Any]
) -> Invocation:
    above = parent.invocation
    path, depth = (f"{above.path}/{agent.id}", above.depth + 1) if above else (agent.id, 1)
    if depth > MAX_DEPTH:
        raise MaxDepthExceededError(
            f"Agents are nested more than {MAX_DEPTH} deep (…/{'/'.join(path.split('/')[-3:])}). "
            "Give the recursion a way to stop, or loop with reborn()."
        )
    account = Account(f"the agent {agent.id}", parent.account)
    return Invocation(agent, above, account, path, depth, arguments)


async def _generations(
    base: Context, invocation: Invocation, bound: inspect.BoundArguments, span: OpenSpan
) -> Any:
    agent = invocation.agent
    for number in range(1, agent.config.max_reborns + 2):
        if out_of_breath():
            await asyncio.sleep(0)
        context = base.inside(f"{base.address}#{number}")
        context.draft = draft = Draft(number)
        invocation.account.cap, invocation.account.listeners = NO_CAP, []
        try:
            result = await _generation(context, invocation, draft, bound)
        except BaseException:
            span.merge(draft.attributes)
            raise
        if not isinstance(result, Reborn):
            span.merge(draft.attributes)
            return result
        _replace_arguments(agent.id, bound, result.changes)
        if number <= agent.config.max_reborns:
            span.emit(
                "agent:reborn", {"generation": number + 1, "changes": preview(result.changes)}
            )
    span.merge(draft.attributes)
    raise MaxRebornsExceededError(
        f"{agent.id} was still asking to be reborn after {number} generations. Give it a way to "
        f"finish, or raise max_reborns (now {agent.config.max_reborns})."
    )


async def _generation(
    context: Context, invocation: Invocation, draft: Draft, bound: inspect.BoundArguments
) -> Any:
    agent = invocation.agent
    ctx = AgentContext(agent.id, draft.generation, dict(bound.arguments))

    async def handle() -> Any:
        given = inspect.BoundArguments(bound.signature, ctx.arguments)  # type: ignore[arg-type]
        result = await agent.handler(*given.args, **given.kwargs)
        # `return prompt_agent(T)` can only have been meant with an `await`.
        return await result if inspect.iscoroutine(result) else result

    outside = current.get()
    current.set(context)
    try:
        with OpenSpan("generation", {"generation": draft.generation}) as span:
            try:
                result = await chain(agent.config.middleware, ctx, handle)()
            except BaseException as error:
                if draft.streams:
                    await draft.streams.close(drain=isinstance(error, Exception))
                raise
            else:
                if draft.streams:
                    await draft.streams.close(drain=True)
            finally:
                _describe_generation(span, context, invocation, draft)
            span.result["outcome"] = "reborn" if isinstance(result, Reborn) else "return"
            return result
    finally:
        current.set(outside)


def _describe_generation(
    span: OpenSpan, context: Context, invocation: Invocation, draft: Draft
) -> None:
    span.merge(draft.attributes)
    if context.scope:
        span.result["scope"] = preview(context.scope)
    if invocation.memory_before:
        span.result["memory"] = take_memory_changes(invocation)
    if invocation.account.cap is not NO_CAP:
        span.result["cap"] = invocation.account.cap.to_json()


def _replace_arguments(
    agent_id: str, bound: inspect.BoundArguments, changes: dict[str, Any]
) -> None:
    parameters = bound.signature.parameters
    rest = next((name for name, p in parameters.items() if p.kind is p.VAR_KEYWORD), None)
    for name, value in changes.items():
        if name in parameters and name != rest:
            bound.arguments[name] = value
        elif rest:
            bound.arguments[rest] = {**bound.arguments[rest], name: value}
        else:
            raise TypeError(
                f"reborn({name}=…): {agent_id} has no such parameter. "
                f"It takes: {', '.join(parameters) or 'nothing'}."
            )
