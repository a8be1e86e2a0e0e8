"""One call of an agent: its generations, and its orderly end."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from inspect import BoundArguments, iscoroutine
from typing import TYPE_CHECKING, Any, TypeVar

from rejelly_nb.core.agents.missing_await import check_result
from rejelly_nb.core.agents.paths import with_paths
from rejelly_nb.core.agents.return_type import check_return
from rejelly_nb.core.agents.rewind import rewinding
from rejelly_nb.core.budget.account import NO_CAP, Account
from rejelly_nb.core.events.spans import AnySpan, OpenSpan
from rejelly_nb.core.events.types import (
    AGENT,
    GENERATION,
    REBORN,
    AgentStart,
    GenerationEnd,
    GenerationStart,
    RebornData,
)
from rejelly_nb.core.middleware import run_chain
from rejelly_nb.core.runtime.connection_queue import holding
from rejelly_nb.core.runtime.context import (
    Context,
    Draft,
    Invocation,
    current,
    generations,
    in_agent,
)
from rejelly_nb.core.runtime.memory import take_memory_changes
from rejelly_nb.core.runtime.threads import close_to_threads
from rejelly_nb.core.tasks import Children, is_time_to_yield
from rejelly_nb.core.values.preview import call_key, preview, previews
from rejelly_nb.core.values.secrets import mask_hinted
from rejelly_nb.errors import (
    HookError,
    MaxDepthExceededError,
    MaxRebornsExceededError,
    MissingAwaitError,
)

if TYPE_CHECKING:
    from rejelly_nb.core.agents.agent import Agent

R = TypeVar("R")

MAX_DEPTH = 50
_LOOP_CONNECTIONS = "rejelly_nb.core.runtime.loop_connections"  # it loads all that tools need


@dataclass(frozen=True, slots=True)
class Reborn:
    changes: dict[str, Any]


def reborn(**changes: Any) -> R:  # type: ignore[type-var]  # R fits any handler's return type
    """Return this from a handler to run it again, with these arguments replaced.

    The prompt is cleared; memory, memos, resources and usage are kept.

        if not draft.good:
            return reborn(feedback=draft.critique)
    """
    context, _ = in_agent("reborn")
    if context.in_tool or context.draft is None:
        raise HookError("reborn() was called inside a tool. Return it from the agent's handler.")
    context.draft.called_reborn = True
    return Reborn(changes)  # type: ignore[return-value]


@dataclass(slots=True)
class AgentContext:
    """What agent middleware sees. Changes to `arguments` reach the handler."""

    agent_id: str
    generation: int
    arguments: dict[str, Any]


async def invoke(
    agent: "Agent[..., Any]", bound: BoundArguments, parent: Context, scope: Mapping[str, Any]
) -> Any:
    invocation = _new_invocation(agent, parent, bound.arguments)
    arguments, for_key = previews(bound.arguments)
    base = parent.inside(parent.address_of(call_key(agent.id, parent.cells or for_key)))
    base.invocation, base.account, base.draft = invocation, invocation.account, None
    base.scope, base.children, base.in_tool = scope, Children(), False
    base.task = asyncio.current_task()
    if agent.config.model is not None:
        base.model = agent.config.model
    elif base.model is None:
        base.model = agent.config.default_model
    span = OpenSpan(AGENT, AgentStart(name=agent.id, path=invocation.path, arguments=arguments))
    span.agent_id = agent.id
    if parent.cells and parent.cells != for_key:
        span.data["cells"] = mask_hinted(parent.cells)
    if exchange := invocation.exchange:
        span.data["chat"] = exchange.place
    with span:
        if exchange:
            span.start.earlier = exchange.earlier
        try:
            value = await _generations(agent, base, bound, span)
        finally:
            await _tear_down(base, invocation)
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
    return Invocation(
        agent.config,
        above,
        parent.run,
        account,
        path,
        depth,
        arguments,
        agent.handler,
        parent.exchange,
    )


async def _tear_down(base: Context, invocation: Invocation) -> None:
    """Stop the agent's tasks, and only then close the resources that they may be using."""
    try:
        await base.children.close()
    finally:
        try:
            if invocation.resources:
                await invocation.resources.close()
        finally:
            base.abandoned = True
            close_to_threads(invocation.account)
            # Listeners and resources refer to the invocation, so drop them to break the cycle.
            invocation.account.listeners, invocation.resources = [], None


async def _generations(
    agent: "Agent[..., Any]", base: Context, bound: BoundArguments, span: AnySpan
) -> Any:
    invocation, number = base.invocation, 1
    assert invocation
    while True:
        if is_time_to_yield() or base.is_cancelled():
            await asyncio.sleep(0)
        context = base.inside(f"{base.address}#{number}")
        context.draft = draft = Draft(number)
        invocation.account.cap, invocation.account.listeners = NO_CAP, []
        generations[id(context)] = context
        try:
            if holding:
                await import_module(_LOOP_CONNECTIONS).wait_for_threads(context)
            result = await _generation(agent, context, invocation, draft, bound)
            if not isinstance(result, Reborn):
                span.merge(draft.attributes)
                return result
            _prepare_next(agent, number, bound, result.changes)
        except BaseException:
            span.merge(draft.attributes)
            raise
        finally:
            generations.pop(id(context), None)
        number += 1
        span.emit(REBORN, RebornData(generation=number, changes=preview(result.changes)))


async def _generation(
    agent: "Agent[..., Any]",
    context: Context,
    invocation: Invocation,
    draft: Draft,
    bound: BoundArguments,
) -> Any:
    ctx = AgentContext(agent.id, draft.generation, dict(bound.arguments))
    layers = [partial(rewinding, layer) for layer in agent.config.middleware]
    outside, drain = current.get(), True
    current.set(context)
    try:
        with OpenSpan(GENERATION, GenerationStart(generation=draft.generation)) as span:
            try:
                result = await run_chain(layers, ctx, partial(_handle, agent, ctx, draft))
                check_result(context, result)
            except BaseException as error:
                drain = isinstance(error, Exception)
                raise
            finally:
                _describe_generation(span, context, invocation, draft)
                if draft.streams:
                    await draft.streams.close(drain)
            span.result["outcome"] = "reborn" if isinstance(result, Reborn) else "return"
            return result
    finally:
        current.set(outside)


async def _handle(agent: "Agent[..., Any]", ctx: AgentContext, draft: Draft) -> Any:
    """Run the handler, and report a forgotten `await` or `return`, which Python would not."""
    given = BoundArguments(agent.signature, ctx.arguments)
    if agent.path_parameters:
        given.arguments = with_paths(ctx.arguments, agent.path_parameters)
    try:
        result = await agent.handler(*given.args, **given.kwargs)
    except (AttributeError, TypeError) as error:
        if "'coroutine'" in str(error) and not hasattr(error, "__notes__"):
            error.add_note("An `await` is missing: agents, prompts, memos and resources need one.")
        raise
    if iscoroutine(result):  # the handler wrote `return prompt_agent(T)` without `await`
        result = await result
    if draft.called_policy and not draft.prompted:
        name = draft.called_policy
        raise MissingAwaitError(f"{agent.id} never awaited its prompt. Write `await {name}(...)`.")
    if result is reborn or (result is None and draft.called_reborn):
        raise HookError(f"{agent.id} must return the call, to start again: `return reborn()`.")
    if not isinstance(result, Reborn):
        check_return(agent.id, agent.handler, result)
    return result


def _describe_generation(
    span: OpenSpan[GenerationStart, GenerationEnd],
    context: Context,
    invocation: Invocation,
    draft: Draft,
) -> None:
    span.merge(draft.attributes)
    if context.scope:
        span.result["scope"] = preview(context.scope)
    if invocation.memory_before:
        span.result["memory"] = take_memory_changes(invocation)
    if invocation.account.cap is not NO_CAP:
        span.result["cap"] = invocation.account.cap.to_json()


def _prepare_next(
    agent: "Agent[..., Any]", number: int, bound: BoundArguments, changes: dict[str, Any]
) -> None:
    if number > agent.config.max_reborns:
        raise MaxRebornsExceededError(
            f"{agent.id} was still asking to be reborn after {number} generations. Give it a "
            f"way to finish, or raise max_reborns (now {agent.config.max_reborns})."
        )
    parameters = bound.signature.parameters
    rest = next((name for name, p in parameters.items() if p.kind is p.VAR_KEYWORD), None)
    for name, value in changes.items():
        if name in parameters and name != rest:
            bound.arguments[name] = value
        elif rest:
            bound.arguments[rest] = {**bound.arguments[rest], name: value}
        else:
            raise TypeError(
                f"reborn({name}=…): {agent.id} has no such parameter. "
                f"It takes: {', '.join(parameters) or 'nothing'}."
            )
