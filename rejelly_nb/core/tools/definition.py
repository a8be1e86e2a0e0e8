"""Tool definitions."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, Generic, Protocol, TypedDict, Unpack, overload
from weakref import WeakKeyDictionary

from pydantic import BaseModel
from typing_extensions import ParamSpec, TypeVar

from rejelly_nb.core.llm.options import ToolSpec
from rejelly_nb.core.middleware import Middleware, checked_middleware
from rejelly_nb.core.tools.docstrings import read_docstring
from rejelly_nb.core.tools.parameters import (
    Parameters,
    explicit_parameters,
    signature_parameters,
)
from rejelly_nb.core.values.functions import check_options, code_digest, innermost, name_of
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.errors import ToolDefinitionError

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)

_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(frozen=True, slots=True)
class _Interface:
    """All that can be known of a tool without calling it."""

    spec: ToolSpec
    parameters: Parameters
    is_async: bool
    spec_digest: str
    code_digest: str


@dataclass(frozen=True, slots=True)
class Tool(Generic[P, R]):
    """A function, as a model sees it."""

    handler: Callable[P, R]
    interface: _Interface
    middleware: tuple[Middleware, ...] = ()
    reuse: bool | None = None
    thread: bool = True

    @property
    def name(self) -> str:
        return self.interface.spec["name"]

    @property
    def description(self) -> str:
        return self.interface.spec["description"]

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON schema of the arguments."""
        return self.interface.spec["parameters"]

    @property
    def version(self) -> str:
        """Changes when the code of the tool or its middleware is edited."""
        own = self.interface.code_digest
        return own + "".join(map(code_digest, self.middleware)) if self.middleware else own

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the bare function, so that `@tool` leaves it usable."""
        return self.handler(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


class ToolOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    parameters: type[BaseModel] | dict[str, Any] | None
    reuse: bool | None
    thread: bool


class _Decorator(Protocol):
    def __call__(self, fn: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool(fn: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> _Decorator: ...
def tool(fn: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Define a tool where a function's own `name`, `description` or `parameters` won't do.

    `reuse` says whether a recorded result may stand in for a call. `thread=False` keeps a sync
    function on the event loop's thread. It also works as a decorator.

        equip_tool(tool(lookup, name="find_order", thread=False))
    """
    check_options("tool", options, ToolOptions)
    if fn is None:
        return functools.partial(tool, **options)
    name, description = options.get("name"), options.get("description")
    given = options.get("parameters")
    parameters = None if given is None else explicit_parameters(given)
    if isinstance(fn, Tool):
        name, description = name or fn.name, fn.description if description is None else description
        interface = _describe(fn.handler, name, description, parameters or fn.interface.parameters)
        base = replace(fn, interface=interface)
    else:
        base = Tool(fn, _describe(fn, name, description, parameters))
    reuse, thread = options.get("reuse", base.reuse), options.get("thread", base.thread)
    return Tool(base.handler, base.interface, base.middleware, reuse, thread)


def augment_tool(fn: Callable[P, R], middleware: Sequence[Middleware]) -> Tool[P, R]:
    """Return the tool inside the middleware, first outermost.

    safe_search = augment_tool(search, [retry(3), timeout(10)])
    """
    definition = to_tool(fn)
    if layers := checked_middleware(middleware):
        return replace(definition, middleware=(*layers, *definition.middleware))
    return definition


# Caches each function's interface. The code is kept too, since %autoreload replaces it in place.
_described: WeakKeyDictionary[object, tuple[CodeType, _Interface]] = WeakKeyDictionary()


def to_tool(fn: Callable[P, R]) -> Tool[P, R]:
    """Return a `Tool` unchanged, or build one from a function's signature and docstring."""
    if isinstance(fn, Tool):
        return fn
    if not inspect.isfunction(fn) or hasattr(fn, "__wrapped__"):
        return Tool(fn, _describe(fn))
    known = _described.get(fn)
    if known is None or known[0] is not fn.__code__:
        known = _described[fn] = fn.__code__, _describe(fn)
    return Tool(fn, known[1])


def _describe(
    fn: Callable[..., Any],
    name: str | None = None,
    description: str | None = None,
    parameters: Parameters | None = None,
) -> _Interface:
    name = name or name_of(fn)
    _check(fn, name)
    inner = innermost(fn)
    doc = inner.__doc__ or (None if isinstance(fn, functools.partial) else fn.__doc__)
    parameters = parameters or signature_parameters(fn, name, doc)
    spec: ToolSpec = {
        "name": name,
        "description": read_docstring(doc)[0] if description is None else description,
        "parameters": parameters.schema,
    }
    is_async = inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(inner)
    return _Interface(spec, parameters, is_async, digest(dumps(spec)), code_digest(fn))


def _check(fn: object, name: str) -> None:
    if not callable(fn):
        many = isinstance(fn, list | tuple)
        advice = (
            "Equip each by itself." if many else "Pass the function itself, without calling it."
        )
        raise ToolDefinitionError(f"{fn!r:.60} is not a function. {advice}")
    if not _VALID_NAME.fullmatch(name):
        raise ToolDefinitionError(
            f"{name!r} can't be a tool's name: servers take up to 64 letters, digits, _ and -. "
            "Give it one with tool(fn, name=...)."
        )
    if inspect.isasyncgenfunction(fn):
        raise ToolDefinitionError(f"{name} can't be a tool: it yields. Return a list instead.")
