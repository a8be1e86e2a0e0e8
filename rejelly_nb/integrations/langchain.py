"""Converting a LangChain tool into a `Tool`."""

import os
from base64 import b64decode
from collections.abc import Callable
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.tools import Tool as SingleInputTool
from langchain_core.utils.function_calling import convert_to_openai_function

from rejelly_nb.core.llm.content import MAX_RESULT_CELLS, Part, ToolContent, to_part
from rejelly_nb.core.llm.data import Encoder
from rejelly_nb.core.tools.definition import Tool, tool
from rejelly_nb.errors import ExternalToolError, ToolDefinitionError
from rejelly_nb.integrations._names import safe_name
from rejelly_nb.integrations._pdfs import pdf_or_note

__all__ = ["from_langchain_tool"]


def from_langchain_tool(
    t: BaseTool, *, name: str | None = None, description: str | None = None
) -> Tool:
    """Make a LangChain tool, sync or async, into one for `equip_tool`.

    equip_tool(from_langchain_tool(search, name="web_search"))
    """
    if not isinstance(t, BaseTool):
        raise ToolDefinitionError(
            f"{t!r:.60} is not a LangChain tool. Pass one instance of BaseTool; "
            "a plain function can go straight to equip_tool."
        )
    definition: Tool = tool(
        _handler_of(t),
        name=name or safe_name(t.name),
        description=t.description if description is None else description,
        parameters=convert_to_openai_function(t)["parameters"],
    )
    return definition


def _handler_of(t: BaseTool) -> Callable[..., Any]:
    """A sync tool gets a sync handler, so that it runs in our threads like any other."""
    to_input = _as_call if _needs_a_call(t) else dict

    def run(**arguments: Any) -> Any:
        return _value_of(t.invoke(to_input(arguments)))

    async def run_async(**arguments: Any) -> Any:
        return _value_of(await t.ainvoke(to_input(arguments)))

    sync_code, async_code = _code_of(t)
    handler: Callable[..., Any] = run_async if async_code else run
    # This puts the tool's own code into the replay key, so that an edited tool runs again.
    vars(handler)["__wrapped__"] = async_code or sync_code
    return handler


def _code_of(t: BaseTool) -> tuple[object, object]:
    if type(t) in (StructuredTool, SingleInputTool):
        return t.func, t.coroutine  # type: ignore[attr-defined]
    inherited = type(t)._arun is BaseTool._arun
    return t._run, None if inherited else t._arun


def _needs_a_call(t: BaseTool) -> bool:
    """Whether to invoke the tool with a LangChain `ToolCall` rather than bare arguments.

    Only then does it report a handled error as an error, and inject the call's id. But it also
    turns the result into a string, which spoils images, frames and models.
    """
    if t.handle_tool_error or t.handle_validation_error:
        return True
    fields = getattr(t.args_schema, "model_fields", {})
    return any(name not in t.args for name in fields)


def _as_call(arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "tool_call", "id": os.urandom(8).hex(), "args": arguments}


def _value_of(result: Any) -> Any:
    if isinstance(result, ToolMessage):
        if result.status == "error":
            raise ExternalToolError(result.text)
        result = result.content
    if type(result) is not list or not all(isinstance(item, str | dict) for item in result):
        return result
    if not any(map(_is_content_block, result)):
        return result
    return ToolContent(map(_part_of, ToolMessage(result, tool_call_id="").content_blocks))


def _is_content_block(item: object) -> bool:
    """Whether this is a content block, and not a row of data that happens to have a `type`."""
    match item:
        case {"type": "text", "text": str(), **rest}:
            return rest.keys() <= {"id", "annotations", "extras", "index", "cache_control"}
        case {"type": "file", "base64": str(), "mime_type": "application/pdf"}:
            return True
        case {"type": "image", **rest}:
            return bool(rest.keys() & {"base64", "url", "source", "source_type"})
        case {"type": "image_url", "image_url": _}:
            return True
    return False


def _part_of(block: Any) -> Part:
    match block:
        case {"type": "text", "text": str(text)}:
            return to_part(text)
        case {"type": "image", "url": url} | {"value": {"image_url": str(url)}}:
            return to_part({"type": "image", "image": {"url": url}})
        case {"type": "image", "base64": data, "mime_type": media_type}:
            return _part_of({"type": "image", "url": f"data:{media_type};base64,{data}"})
        case {"type": "file", "base64": data, "mime_type": "application/pdf"}:
            name = block.get("filename") or block.get("extras", {}).get("filename")
            return pdf_or_note(b64decode(data), name)
        case {"type": kind, "base64": _}:
            return to_part(f"[Left out: {kind} data, which a model can't be sent.]")
        case {"type": "non_standard", "value": value}:
            block = value
    return to_part(Encoder(MAX_RESULT_CELLS).json(block))
