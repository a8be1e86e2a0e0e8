"""Ready middleware for tools and agents.

The code of a tool's middleware is part of its replay key. An edit to the inner functions here
makes stored runs miss, and tests/tracing/test_formats.py will say so.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any

from rejelly_nb.core.events.spans import warn
from rejelly_nb.core.middleware import Middleware, check_function, is_fatal, settle
from rejelly_nb.core.prompting.tool_call import ToolContext
from rejelly_nb.core.runtime.host import host
from rejelly_nb.errors import ApprovalDeniedError, CallTimeoutError, HookError

__all__ = ["require_approval", "retry", "timeout"]

_Next = Callable[[], Awaitable[Any]]
_LONGEST_DELAY_SECONDS = 60


def _name_of(ctx: Any) -> str:
    return str(getattr(ctx, "tool_name", None) or ctx.agent_id)


def _check_number(what: str, value: object, kind: Any = int | float) -> None:
    if callable(value):
        raise HookError(
            "Middleware is not a decorator. Write equip_tool(fn, middleware=[...]), "
            "augment_tool(fn, [...]) or augment_agent(agent, [...])."
        )
    if not isinstance(value, kind) or not 0 <= value < math.inf:
        number = "whole number" if kind is int else "number"
        raise HookError(f"{what} must be a {number}, 0 or more, not {value!r}.")


def retry(
    retries: int = 3,
    *,
    delay: float = 0.5,
    on: type[Exception] | tuple[type[Exception], ...] = Exception,
) -> Middleware:
    """Try again after a failure, doubling `delay` each time. Caps and denials are never retried.

    equip_tool(search, middleware=[retry(3, on=ConnectionError)])
    """
    _check_number("retries", retries, int)
    _check_number("delay", delay)

    async def retrying(ctx: Any, next: _Next) -> Any:
        for attempt in range(retries):
            try:
                return await next()
            except on as error:
                if is_fatal(error) or isinstance(error, ApprovalDeniedError):
                    raise
                warn(f"{_name_of(ctx)} failed with {error!r}; retry {attempt + 1} of {retries}.")
            await asyncio.sleep(min(delay * 2 ** min(attempt, 30), _LONGEST_DELAY_SECONDS))
        return await next()

    return retrying


def timeout(seconds: float) -> Middleware:
    """Give up after this long, with `CallTimeoutError`.

    equip_tool(search, middleware=[timeout(10)])
    """
    _check_number("seconds", seconds)

    async def timed(ctx: Any, next: _Next) -> Any:
        try:
            async with asyncio.timeout(seconds) as deadline:
                return await next()
        except TimeoutError:
            if not deadline.expired():
                raise
            raise CallTimeoutError(f"{_name_of(ctx)} took more than {seconds:g} s.") from None

    return timed


def require_approval(
    ask: Callable[[ToolContext], bool | Awaitable[bool]] | None = None,
) -> Middleware:
    """Run a tool only once it is approved: in the notebook, or by `ask`. With neither, deny it.

    equip_tool(refund, middleware=[require_approval()])
    """
    if ask is not None:
        check_function("ask", ask)

    async def approving(ctx: ToolContext, next: _Next) -> Any:
        if not isinstance(ctx, ToolContext):
            raise HookError("require_approval is for tools: equip_tool(agent, middleware=[...]).")
        if ask:
            approved = await settle(ask(ctx))
        else:
            session = host.session
            approved = session is not None and await session.approve(ctx.tool_name, ctx.input)
        if approved is not True:
            raise ApprovalDeniedError(f"{ctx.tool_name} was not approved, and did not run.")
        return await next()

    return approving
