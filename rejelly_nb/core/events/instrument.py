"""Spans around the methods of a client that we don't own."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from wrapt import ObjectProxy

from rejelly_nb.core.events.spans import AnySpan, OpenSpan, current_span, warn
from rejelly_nb.core.events.types import INSTRUMENT, InstrumentStart

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Operation:
    """A finished call, as `derive` sees it. If it raised, `error` is set and `result` is None."""

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    error: BaseException | None = None


Derive = Callable[[Operation], Mapping[str, Any] | None]


def instrument(
    client: T, *, ops: Iterable[str], name: str | None = None, derive: Derive | None = None
) -> T:
    """Return a stand-in for `client` whose listed methods are spans. The client is unchanged.

    Arguments and results are not recorded; `derive` picks the attributes that are.

        db = instrument(db, name="db", ops=["query"], derive=lambda op: {"rows": len(op.result)})
    """
    label = name or type(client).__name__
    ops = [ops] if isinstance(ops, str) else ops
    methods = {op: staticmethod(_traced(getattr(client, op), label, op, derive)) for op in ops}
    stand_in: T = type("Instrumented", (ObjectProxy,), methods)(client)
    return stand_in


def _traced(
    method: Callable[..., Any], name: str, op: str, derive: Derive | None
) -> Callable[..., Any]:
    def finish(span: AnySpan, call: Operation) -> Any:
        try:
            span.set_attributes((derive and derive(call)) or {})
        except Exception as error:
            if call.error is None:  # otherwise it may only have missed the result
                warn(f"derive failed for {name}.{op}: {error!r}")
        span.end(call.error)
        return call.result

    @contextmanager
    def inside(span: AnySpan, args: Any, kwargs: Any) -> Iterator[None]:
        """Make the span current. It stays open after the block, unless the block raises."""
        outside = current_span.get()
        current_span.set(span)
        try:
            yield
        except BaseException as error:
            finish(span, Operation(op, args, kwargs, None, error))
            raise
        finally:
            current_span.set(outside)

    async def finish_later(span: AnySpan, pending: Awaitable[Any], args: Any, kwargs: Any) -> Any:
        with inside(span, args, kwargs):
            return finish(span, Operation(op, args, kwargs, await pending))

    @functools.wraps(method)
    def traced(*args: Any, **kwargs: Any) -> Any:
        span = OpenSpan(INSTRUMENT, InstrumentStart(name=name, op=op))
        span.begin()
        with inside(span, args, kwargs):
            result = method(*args, **kwargs)
            if inspect.iscoroutine(result):  # even a sync method may return one
                return finish_later(span, result, args, kwargs)
            return finish(span, Operation(op, args, kwargs, result))

    @functools.wraps(method)
    async def traced_async(*args: Any, **kwargs: Any) -> Any:
        return await traced(*args, **kwargs)

    return traced_async if inspect.iscoroutinefunction(method) else traced
