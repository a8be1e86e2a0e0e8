"""Tool definitions."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from pydantic import BaseModel

from rejelly_nb.core.chain import Middleware
from rejelly_nb.core.jsonvalue import digest, dumps
from rejelly_nb.core.model import ToolSpec
from rejelly_nb.core.parameters import (
    Parameters,
    explicit_parameters,
    read_docstring,
    signature_parameters,
)
from rejelly_nb.errors import ToolDefinitionError

_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MAX_REMEMBERED = 4096


@dataclass(frozen=True, slots=True)
class _Interface:
    """All that can be known of a tool without calling it. Closures of one function share it."""

    spec: ToolSpec
    parameters: Parameters
    is_async: bool
    spec_digest: str
    code_digest: str


@dataclass(frozen=True, slots=True)
class Tool:
    """A function, as a model sees it."""

    handler: Callable[..., Any]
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
        return self.interface.code_digest + "".join(map(code_digest, self.middleware))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the bare function, so that `@tool` leaves it usable."""
        return self.handler(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


def tool(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    parameters: type[BaseModel] | dict[str, Any] | None = None,
    reuse: bool | None = None,
    thread: bool = True,
) -> Any:
    """Define a tool where a function's own name, docstring or signature won't do.

    `reuse` says whether a recorded result may stand in for a call. `thread=False` keeps a sync
    function on the event loop's thread. It also works as a decorator.

        equip_tool(tool(lookup, name="find_order", thread=False))
    """
    if fn is None:
        options = {"name": name, "description": description, "parameters": parameters}
        return functools.partial(tool, **options, reuse=reuse, thread=thread)  # type: ignore[arg-type]
    if isinstance(fn, Tool):
        spec = fn.interface.spec
        given = explicit_parameters(parameters) if parameters else fn.interface.parameters
        interface = _describe(
            fn.handler, name or spec["name"], description or spec["description"], given
        )
        reuse = fn.reuse if reuse is None else reuse
        return Tool(fn.handler, interface, fn.middleware, reuse, thread and fn.thread)
    if parameters is None:
        return Tool(fn, _interface_of(fn, name, description), (), reuse, thread)
    interface = _describe(fn, name, description, explicit_parameters(parameters))
    return Tool(fn, interface, (), reuse, thread)


def augment_tool(fn: Callable[..., Any] | Tool, middleware: Sequence[Middleware]) -> Tool:
    """Return the tool inside the middleware, first outermost.

    safe_search = augment_tool(search, [retry(3), timeout(10)])
    """
    definition: Tool = fn if isinstance(fn, Tool) else tool(fn)
    if not middleware:
        return definition
    return replace(definition, middleware=(*middleware, *definition.middleware))


_interfaces: dict[object, tuple[object, _Interface]] = {}


def _interface_of(fn: Callable[..., Any], name: str | None, description: str | None) -> _Interface:
    """Describe a function once, although a handler may define it anew in every generation."""
    inner = _innermost(fn)
    if not inspect.isfunction(inner) or isinstance(inspect.unwrap(fn), functools.partial):
        return _describe(fn, name, description, None)
    defaults = (*(inner.__defaults__ or ()), *(inner.__kwdefaults__ or {}).values())
    key = (inner.__code__, type(fn), name or _name_of(fn), description, inner.__doc__)
    # Spelled out, since 1 == True and int | str == str | int, but their schemas differ.
    spelled = [v if type(v) is type else (v, repr(v)) for v in inner.__annotations__.values()]
    shape = spelled, [(type(v), v if type(v) in (str, int, float, bool) else 0) for v in defaults]
    if any(type(v).__name__ == "FieldInfo" for v in defaults):
        shape = spelled, list(defaults)
    known = _interfaces.get(key)
    if known is None or known[0] != shape:
        if len(_interfaces) >= _MAX_REMEMBERED:
            _interfaces.clear()
        known = _interfaces[key] = shape, _describe(fn, name, description, None)
    return known[1]


def _describe(
    fn: Callable[..., Any], name: str | None, description: str | None, given: Parameters | None
) -> _Interface:
    if not callable(fn):
        raise ToolDefinitionError(
            f"{fn!r:.60} is not a function. Pass the function itself, without calling it."
        )
    name, inner = name or _name_of(fn), _innermost(fn)
    if not _VALID_NAME.fullmatch(name):
        raise ToolDefinitionError(
            f"{name!r} can't be a tool's name: servers take up to 64 letters, digits, _ and -. "
            "Give it one with tool(fn, name=...)."
        )
    doc = inner.__doc__ or (None if isinstance(fn, functools.partial) else fn.__doc__)
    parameters = given or signature_parameters(fn, name, doc)
    spec: ToolSpec = {
        "name": name,
        "description": read_docstring(doc)[0] if description is None else description,
        "parameters": parameters.schema,
    }
    is_async = inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(inner)
    return _Interface(spec, parameters, is_async, digest(dumps(spec)), code_digest(fn))


def _name_of(fn: Any) -> str:
    if isinstance(fn, functools.partial):
        return _name_of(fn.func)
    if hasattr(fn, "run_sync"):  # an agent
        return str(fn.id)
    return str(getattr(fn, "__name__", type(fn).__name__))


def _innermost(fn: Any) -> Any:
    """The plain function behind decorators, partials, methods, agents and callable objects."""
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        return _innermost(fn.func)
    if inspect.ismethod(fn):
        return _innermost(fn.__func__)
    if callable(fn) and not isinstance(fn, type) and inspect.isfunction(call := type(fn).__call__):
        return call
    return fn


def code_digest(fn: Callable[..., Any]) -> str:
    code = getattr(_innermost(fn), "__code__", None)
    return _digest_code(code) if code else ""


@functools.lru_cache(maxsize=_MAX_REMEMBERED)
def _digest_code(code: CodeType) -> str:
    """What the code does, and not where it stands: rerunning its cell changes nothing."""
    constants = [
        _digest_code(c)
        if isinstance(c, CodeType)
        else repr(sorted(map(repr, c)) if isinstance(c, frozenset) else c)
        for c in code.co_consts
    ]
    return digest(code.co_code + dumps([constants, code.co_names, code.co_varnames]))
