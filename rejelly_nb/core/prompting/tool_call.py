"""Running one tool: validation, middleware, the handler, and what the model is told."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from pydantic import ValidationError
from pydantic_core import from_json

from rejelly_nb.core.events.spans import OpenSpan, describe_error
from rejelly_nb.core.events.types import TOOL_CALL, ToolCallEnd, ToolCallStart
from rejelly_nb.core.llm.answer import describe_faults
from rejelly_nb.core.llm.content import Content, failure_report, result_content
from rejelly_nb.core.llm.messages import ToolCall
from rejelly_nb.core.middleware import fully_awaited, is_fatal, run_chain
from rejelly_nb.core.prompting.sync_tools import run_sync_tool
from rejelly_nb.core.prompting.tool_reuse import Recording
from rejelly_nb.core.runtime.context import Context, current
from rejelly_nb.core.runtime.replay import RESULT_FIELDS, Entry
from rejelly_nb.core.tasks import in_own_task, result_at_once
from rejelly_nb.core.tools.definition import Tool, to_tool
from rejelly_nb.core.tools.returned import entry_for, entry_for_error, restored, restored_error
from rejelly_nb.core.values.functions import never_waits
from rejelly_nb.core.values.json import dumps
from rejelly_nb.core.values.preview import call_key, preview, previews
from rejelly_nb.errors import ToolArgumentsError


@dataclass(slots=True)
class ToolContext:
    """What tool middleware sees. Changes to `input` reach the handler."""

    tool_name: str
    input: dict[str, Any]
    definition: Tool


async def call_tool(fn: Callable[..., Any] | Tool, /, **arguments: Any) -> Any:
    """Run a tool yourself, with its validation and middleware. Returns its value, or raises.

    order = await call_tool(find_order, order_id="A-17")
    """
    definition = to_tool(fn)
    if (outer := current.get()) is None:
        return await _run(definition, _validated(definition, arguments))
    outer.check_alive()
    shown, for_key = previews(arguments)
    key = outer.address_of(call := call_key(definition.name, for_key))
    recording = Recording(outer, definition, key, lambda: call)
    start = ToolCallStart(name=definition.name, arguments=shown)
    with OpenSpan(TOOL_CALL, start) as span, recording.watched(arguments):
        entry = recording.find()
        if entry and (raised := restored_error(entry)):
            span.result.update(_served(entry, recording))
            raise raised
        if entry and (served := restored(definition.handler, entry)):
            span.result.update(_served(entry, recording))
            return served[0]
        current.set(context := _tool_context(outer, key))
        try:
            with recording.running():
                value = await _run(definition, _validated(definition, arguments))
        except Exception as error:
            if _is_tools_own(error):
                entry = entry_for_error(error)
                recording.keep(entry and entry | _failure(error), context.used_hooks)
            raise
        finally:
            current.set(outer)
            outer.used_hooks |= context.used_hooks
        span.result["value"] = preview(value)
        entry = entry_for(definition.handler, value, span.result["value"])
        marks = recording.keep(entry, context.used_hooks)
        span.result.update(cast(ToolCallEnd, (entry or {}) | marks))
        return value


async def answer_call(outer: Context, tools: Mapping[str, Tool], call: ToolCall) -> Content:
    """Run a call that the model made, or serve its recorded result. Failures become content."""
    definition = tools.get(call.name)
    try:
        arguments = from_json(call.arguments, allow_inf_nan=False)
    except ValueError:
        arguments = call.arguments
    version = definition.version if definition else ""
    address = outer.address_of(dumps([call.name, version, call.arguments]))
    data: ToolCallStart = {"name": call.name, "call_id": call.id, "arguments": preview(arguments)}
    with OpenSpan(TOOL_CALL, data) as span:
        try:
            if definition is None:
                known = ", ".join(tools) or "none"
                raise ToolArgumentsError(f"There is no tool {call.name!r}. The tools: {known}.")
            await _recorded_or_run(outer, address, definition, call, span.result)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and outer.run.interactive:
                raise asyncio.CancelledError from error  # an interrupt in a task kills the kernel
            if is_fatal(error):
                raise
            span.fail(error)
            span.result["content"] = _report_of(error)
        return span.result["content"]


async def _recorded_or_run(
    outer: Context, key: str, definition: Tool, call: ToolCall, result: ToolCallEnd
) -> None:
    """Fill `result` with the content, and with its `key` if it may be served again."""
    recording = Recording(outer, definition, key, lambda: dumps([call.name, call.arguments]))
    with recording.watched():
        if entry := recording.find():
            result.update(_served(entry, recording))
            return
        current.set(context := _tool_context(outer, key))
        try:
            with recording.running():
                arguments = _validated(definition, call.arguments)
                value = await _run(definition, arguments, for_model=True)
            result["content"] = result_content(value)
        except Exception as error:
            if _is_tools_own(error):
                recording.keep({"content": _report_of(error)} | _failure(error), context.used_hooks)
            raise
        finally:
            current.set(outer)
    result.update(cast(ToolCallEnd, recording.keep(dict(result), context.used_hooks)))


def _served(entry: Entry, recording: Recording) -> ToolCallEnd:
    result = {name: entry[name] for name in (*RESULT_FIELDS, "status", "error") if name in entry}
    return cast(ToolCallEnd, {**result, **recording.serve(entry), "reused": True})


def _is_tools_own(error: Exception) -> bool:
    return not (is_fatal(error) or isinstance(error, ToolArgumentsError))


def _failure(error: Exception) -> Entry:
    return {"status": "error", "error": describe_error(error)}


def _report_of(error: BaseException) -> str:
    described = describe_error(error)
    kind = "" if isinstance(error, ToolArgumentsError) else f"{described['type']}: "
    return failure_report(kind + described["message"])


def _tool_context(outer: Context, address: str) -> Context:
    context = outer.inside(address)
    context.in_tool = True
    return context


def _validated(definition: Tool, arguments: str | dict[str, Any]) -> dict[str, Any]:
    try:
        valid = definition.interface.parameters.validate(arguments)
    except ValidationError as error:
        faults = "; ".join(describe_faults(error))
        raise ToolArgumentsError(f"Invalid arguments for {definition.name}: {faults}") from None
    return valid if type(valid) is dict else dict(iter(valid))


def _run(definition: Tool, arguments: dict[str, Any], for_model: bool = False) -> Awaitable[Any]:
    ctx = ToolContext(definition.name, arguments, definition)
    return run_chain(definition.middleware, ctx, partial(_handle, definition, ctx, for_model))


async def _handle(definition: Tool, ctx: ToolContext, for_model: bool) -> Any:
    interface, kwargs = definition.interface, dict(ctx.input)
    positional = interface.parameters.positional
    args = [kwargs.pop(name) for name in positional if name in kwargs] if positional else []
    if for_model and never_waits(definition.handler):  # it may be running in its agent's task
        value = result_at_once(definition.handler(*args, **kwargs))
        return await in_own_task(fully_awaited(value)) if hasattr(value, "__await__") else value
    if interface.is_async:
        value = definition.handler(*args, **kwargs)
    else:
        value = await run_sync_tool(definition, args, kwargs, for_model)
    # An async tool may have returned `child(x)` unawaited.
    return await fully_awaited(value) if hasattr(value, "__await__") else value
