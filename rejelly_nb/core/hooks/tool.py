from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rejelly_nb.core.middleware import Middleware, checked_middleware
from rejelly_nb.core.runtime.context import open_draft
from rejelly_nb.core.tools.definition import Tool, augment_tool
from rejelly_nb.core.tools.loop_middleware import LoopHandler, LoopMiddleware
from rejelly_nb.core.values.functions import name_of
from rejelly_nb.core.values.json import copy_json
from rejelly_nb.errors import DuplicateToolNameError


def equip_tool(fn: Callable[..., Any] | Tool, middleware: Sequence[Middleware] = ()) -> None:
    """Offer the model a function, an agent or a `tool(...)`, for this generation.

    def find_order(order_id: str) -> dict:
        "Look an order up by its id."
        return orders[order_id]

    equip_tool(find_order, middleware=[timeout(5)])
    """
    draft = open_draft("equip_tool")
    definition = augment_tool(fn, middleware)
    if definition.name in draft.tools:
        raise DuplicateToolNameError(
            f"Two tools are named {definition.name!r}. Rename one with tool(fn, name=...)."
        )
    draft.tools[definition.name] = definition


def equip_tool_call_loop_middleware(
    middleware: LoopHandler, name: str | None = None, config: Mapping[str, Any] | None = None
) -> None:
    """Wrap each round of tool calls, first outermost. `name` and `config` show in the trace.

    async def first_only(ctx, calls, next):
        skipped = [ToolOutput(call.id, "One call at a time.") for call in calls[1:]]
        return await next(calls[:1]) + skipped

    equip_tool_call_loop_middleware(first_only)
    """
    draft = open_draft("equip_tool_call_loop_middleware")
    checked_middleware([middleware], ("ctx", "calls", "next"))
    settings = copy_json(dict(config or {}), "config")
    draft.loop_middleware.append(LoopMiddleware(middleware, name or name_of(middleware), settings))
