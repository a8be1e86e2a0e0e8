"""Calling users' functions: the one middleware chain, and sync-or-async callbacks."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from inspect import isawaitable
from typing import Any, TypeVar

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


async def settle(result: T | Awaitable[T]) -> T:
    """Await the result of a callback if it was async."""
    return await result if isawaitable(result) else result  # type: ignore[return-value]
