"""Calling users' functions: the one middleware chain, and sync-or-async callbacks."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from inspect import isawaitable, iscoroutine, isfunction
from typing import Any, TypeVar

from rejelly_nb.core.values.functions import name_of, signature_of
from rejelly_nb.errors import (
    BudgetError,
    HookError,
    MaxDepthExceededError,
    ModelConfigError,
    NotAFunctionError,
    ResumeError,
    ToolThreadError,
    UncheckedToolError,
)

T = TypeVar("T")

Middleware = Callable[[Any, Callable[[], Awaitable[Any]]], Awaitable[Any]]


def chain(
    middleware: Sequence[Callable[..., Any]], ctx: object, innermost: Callable[..., T]
) -> Callable[..., T]:
    """Wrap `innermost`, first outermost. Each layer gets `ctx`, the call's arguments and `next`."""
    call = innermost
    for layer in reversed(middleware):
        call = partial(_enter, layer, ctx, call)
    return call


def _enter(layer: Callable[..., Any], ctx: object, inner: Callable[..., Any], *args: Any) -> Any:
    return layer(ctx, *args, inner)


def run_chain(
    middleware: Sequence[Callable[..., Any]],
    ctx: object,
    innermost: Callable[..., Awaitable[T]],
    *args: Any,
) -> Awaitable[T]:
    """Call `innermost` inside layers that each give one result."""
    if not middleware:
        return innermost(*args)
    return chain([partial(_settled, layer) for layer in middleware], ctx, innermost)(*args)


async def _settled(layer: Callable[..., Any], *args: Any) -> Any:
    # The layer may have written `return next()` without `await`.
    return await fully_awaited(layer(*args))


async def fully_awaited(value: Any) -> Any:
    while hasattr(value, "__await__") and isawaitable(value):  # the first test is much quicker
        earlier, value = value, await value
        if value is earlier:  # as a Dask collection does
            break
    return value


async def settle(result: T | Awaitable[T]) -> T:
    """Await the result of a callback if it was async."""
    return await result if isawaitable(result) else result


def check_function(what: str, fn: object) -> None:
    """Refuse the result of a call where the function itself is needed."""
    if not callable(fn):
        if iscoroutine(fn):
            fn.close()
        raise NotAFunctionError(
            f"{what} must be a function, not {type(fn).__name__}. "
            "Pass it without calling it, or write `lambda: ...`."
        )


def checked_middleware(
    layers: Iterable[T], parameters: tuple[str, ...] = ("ctx", "next")
) -> tuple[T, ...]:
    """Check the signature of each layer now, so that a mistake fails before a model is paid."""
    if callable(layers):
        raise NotAFunctionError(f"Middleware goes in a list: [{name_of(layers)}].")
    layers = tuple(layers)
    for layer in layers:
        check_function("Middleware", layer)
        if not _takes(layer, len(parameters)):
            raise NotAFunctionError(
                f"{name_of(layer)} is not middleware, which takes ({', '.join(parameters)}). "
                f"If it makes middleware, call it: {name_of(layer)}(...)."
            )
    return layers


def _takes(fn: Any, count: int) -> bool:
    if isfunction(fn) and fn.__code__.co_argcount == count:
        return True
    try:
        signature_of(fn).bind(*range(count))
    except TypeError:
        return False
    return True


_FATAL = (
    BudgetError,
    HookError,
    MaxDepthExceededError,
    ModelConfigError,
    ResumeError,
    ToolThreadError,
    UncheckedToolError,
)
_MARK = "_rejelly_fatal"


def mark_fatal(error: Exception) -> Exception:
    setattr(error, _MARK, True)
    return error


def is_fatal(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_fatal, error.exceptions))
    if not isinstance(error, Exception | SystemExit):
        return True
    return isinstance(error, _FATAL) or hasattr(error, _MARK)
