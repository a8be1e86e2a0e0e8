"""A recorded call of an agent, to be made again."""

import inspect
import re
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from rejelly_nb.core.agents.agent import Agent, typed_signature
from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.runtime.exchange import Exchange
from rejelly_nb.core.runtime.run import AgentCall
from rejelly_nb.core.runtime.run_with import OpenRun, run_with
from rejelly_nb.core.values.json import SCALARS, dumps
from rejelly_nb.core.values.secrets import MASK
from rejelly_nb.errors import SnapshotError

# How a trace marks a value that it did not record whole.
_ABRIDGED = re.compile(rf'{MASK}|"…|… [\d,]+ more|"<[^"<>]+>"')


def abridged(arguments: Mapping[str, Any]) -> list[str]:
    """The names of the arguments that the trace does not hold whole."""
    return [name for name, value in arguments.items() if _ABRIDGED.search(dumps(value).decode())]


def typed_call(
    agent: Agent[..., Any], recorded: Mapping[str, Any], given: Mapping[str, Any]
) -> AgentCall:
    """The call, with recorded JSON made the annotated type again, such as a model or a date."""
    signature, arguments = typed_signature(agent), dict(given)
    if unknown := given.keys() - signature.parameters.keys():
        raise TypeError(f"The agent {agent.id} has no parameter `{min(unknown)}`.")
    for name in recorded.keys() - given.keys():
        if (parameter := signature.parameters.get(name)) is None:
            raise SnapshotError(f"The agent {agent.id} no longer has the parameter `{name}`.")
        arguments[name] = _typed(parameter, recorded[name])
    bound = inspect.BoundArguments(signature, arguments)
    return AgentCall(agent, bound.args, bound.kwargs)


def _typed(parameter: inspect.Parameter, value: Any) -> Any:
    """Python enforces no annotation, so the 3 that a `float` parameter was given stays 3."""
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    if is_variadic or parameter.annotation is parameter.empty:
        return value
    try:
        typed = TypeAdapter(parameter.annotation).validate_python(value)
    except PydanticUserError:  # pydantic can't make this type
        return value
    except ValidationError:
        if isinstance(value, dict):  # most likely a record whose class has changed since
            raise
        return value
    return value if _is_plain_json(typed) else typed


def _is_plain_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_plain_json, value))
    return type(value) is float or type(value) in SCALARS


async def repeat(call: AgentCall, recorded: Span | None, opened: OpenRun) -> Any:
    """Make the call in the run, at the place that it had, so that its recorded replies fit."""
    exchange = _exchange_of(recorded) if recorded else None
    async with AsyncExitStack() as runs:
        await runs.enter_async_context(opened)
        if exchange and recorded and recorded.parent is not recorded.tree.roots[0]:
            opened = run_with(trace={"name": recorded.name})  # a chat's turn has a run of its own
            await runs.enter_async_context(opened)
        opened.context.exchange = exchange
        opened.context.cells = recorded.data.get("cells") if recorded else None
        return await call.agent(*call.args, **call.kwargs)


def _exchange_of(call: Span) -> Exchange | None:
    """For an agent's call that was a turn of a conversation, the place that it had there."""
    if (place := call.data.get("chat")) is None:
        return None
    if call.opening.earlier is None:
        raise SnapshotError(
            f"This run is turn {place['turn']} of a conversation whose earlier messages are no "
            "longer in the store. Have the conversation again."
        )
    return Exchange(call.opening.earlier, place["turn"])
