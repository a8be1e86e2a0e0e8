"""Spans around the methods of a client that we don't own."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from wrapt import ObjectProxy

from rejelly_nb.core.spans import OpenSpan, warn

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Operation:
    """A finished call, as `derive` sees it."""

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


Derive = Callable[[Operation], Mapping[str, Any] | None]


def instrument(
    client: T, *, ops: Iterable[str], name: str | None = None, derive: Derive | None = None
) -> T:
    """Return a stand-in for `client` whose listed methods are spans. The client is unchanged.

    Arguments and results are not recorded; `derive` picks the attributes that are.

        db = instrument(db, name="db", ops=["query"], derive=lambda op: {"rows": len(op.result)})
    """
    label = name or type(client).__name__
    methods = {op: staticmethod(_traced(getattr(client, op), label, op, derive)) for op in ops}
    stand_in: T = type("Instrumented", (ObjectProxy,), methods)(client)
    return stand_in


def _traced(
    method: Callable[..., Any], name: str, op: str, derive: Derive | None
) -> Callable[..., Any]:
    def open_span() -> OpenSpan:
        return OpenSpan("instrument:op", {"name": name, "op": op})

    def annotate(span: OpenSpan, operation: Operation) -> Any:
        try:
            span.set_attributes((derive and derive(operation)) or {})
        except Exception as error:
            warn(f"derive failed for {name}.{op}: {error!r}")
        return operation.result

    async def finish(pending: Awaitable[Any], args: Any, kwargs: Any) -> Any:
        with open_span() as span:
            return annotate(span, Operation(op, args, kwargs, await pending))

    @functools.wraps(method)
    async def traced_async(*args: Any, **kwargs: Any) -> Any:
        return await finish(method(*args, **kwargs), args, kwargs)

    @functools.wraps(method)
    def traced(*args: Any, **kwargs: Any) -> Any:
        with open_span() as span:
            result = method(*args, **kwargs)
            if inspect.iscoroutine(result):  # a plain method that hands back the real work
                return finish(result, args, kwargs)
            return annotate(span, Operation(op, args, kwargs, result))

    return traced_async if inspect.iscoroutinefunction(inspect.unwrap(method)) else traced
