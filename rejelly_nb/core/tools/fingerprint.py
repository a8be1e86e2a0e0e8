"""What a tool can see: its code, its helpers, the values that these read, and the scope."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from threading import RLock
from types import FunctionType, ModuleType
from typing import Any, Protocol

from rejelly_nb.core.forks import hold_across_forks
from rejelly_nb.core.llm.adapter import ModelAdapter
from rejelly_nb.core.middleware import Middleware
from rejelly_nb.core.values.contents import UNREAD, Content, Reader, is_agent
from rejelly_nb.core.values.functions import digest_code, innermost
from rejelly_nb.core.values.json import dumps
from rejelly_nb.core.values.reach import (
    PLAIN,
    Words,
    closure_of,
    defaults_of,
    globals_of,
    is_installed,
    members_named,
    words_in,
    wrapped_by,
)

Fingerprint = dict[str, str]
"""A digest for each thing that the tool sees, under the name that a message would give it."""

_Variable = tuple[str, object, Callable[[], Any]]
"""Its name, the object that holds it, and how to get its present value."""

_Known = OrderedDict[tuple[str, int], tuple[_Variable, Content]]

MAX_RECORDED_ITEMS = 100_000
_MAX_LOCALS = 256
_MEMORY_HOOK = "rejelly_nb.core.hooks.memory"  # it is in a layer above this one
_MAX_OWN_CHANGES = 20_000

# For each state that tools have brought about themselves, the digest that they first found.
_own_changes: OrderedDict[tuple[str, int, str], str] = OrderedDict()
_lock = RLock()  # a sync tool may run agents in its thread
hold_across_forks(_lock)


class Subject(Protocol):
    """A tool, or something else that is called as one is."""

    @property
    def handler(self) -> Callable[..., Any]: ...

    @property
    def middleware(self) -> tuple[Middleware, ...]: ...


class Watch:
    """Reads each variable once, when a tool first sees it.

    `close` reads them again. What changed meanwhile is the tools' own doing, so from then on this
    process takes the new value for the old one.
    """

    def __init__(self, limit: float = math.inf) -> None:
        self.users = 0
        self._limit, self._reader = limit, Reader(limit)
        self._globals: _Known = OrderedDict()
        self._locals: _Known = OrderedDict()  # bounded, as each row may make its own closures

    def fingerprint(
        self, definition: Subject, scope: Mapping[str, Any], providers: Mapping[str, Any]
    ) -> Fingerprint:
        parts = _code_of(definition)
        with _lock:
            if scope:
                parts["the scope"] = self._reader.read(scope).digest
            functions: dict[Any, None] = {}
            self._add(parts, _roots_of(definition, functions), functions)
            if providers:
                self._add(parts, _resources_of(functions, providers), functions)
        return parts

    def digest(self, value: Any) -> str:
        """Of a value as it is now."""
        return Reader(self._limit).read(value).digest

    def close(self) -> None:
        with _lock:
            reader = Reader(self._limit)
            for variable, found in [*self._globals.values(), *self._locals.values()]:
                _note_own_change(variable, found.digest, reader)

    def _add(
        self, parts: Fingerprint, roots: Iterable[_Variable], visited: dict[Any, None]
    ) -> None:
        """Add these variables, and those of each function and agent that they lead to."""
        for variable in (pending := list(roots)):
            name, content = variable[0], self._content_of(variable)
            parts[f"{name} #{len(parts)}" if name in parts else name] = content.digest
            for each in content.callables:
                if each not in visited:
                    visited[each] = None
                    pending += _setup_of(each) if is_agent(each) else _variables_of(each)

    def _content_of(self, variable: _Variable) -> Content:
        name, holder, get = variable
        known = self._globals if type(holder) is dict and "__name__" in holder else self._locals
        if (key := (name, id(holder))) in known:
            known.move_to_end(key)
            return known[key][1]
        digest, callables = self._reader.read(value := get())
        content = Content(_own_changes.get(_state(variable, value, digest), digest), callables)
        known[key] = variable, content
        if len(self._locals) > _MAX_LOCALS:
            self._locals.popitem(last=False)
        return content


def _code_of(definition: Subject) -> Fingerprint:
    code = getattr(innermost(definition.handler), "__code__", None)
    return {"its code": digest_code(code) if code else ""}


def fingerprint_if_pure(definition: Subject) -> Fingerprint | None:
    """That of a plain function which reads no variable, and so needs no watch."""
    function = definition.handler
    if type(function) is not FunctionType or definition.middleware:
        return None
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__ or vars(function):
        return None
    words, namespace = words_in(function.__code__), function.__globals__
    for name in words.globals:
        if name in namespace and _is_read(name, namespace[name], words):
            return None
    return {"its code": digest_code(function.__code__)}


def _is_read(name: str, value: Any, words: Words) -> bool:
    """A list that a tool only appends to can't change its result."""
    return name in words.read or type(value) not in (list, set, deque)


def _state(variable: _Variable, value: Any, digest: str) -> tuple[str, int, str]:
    """Many variables may hold the same number, and many closures the same list."""
    name, holder, _ = variable
    return name, id(holder if type(value) in PLAIN else value), digest


def _note_own_change(variable: _Variable, found: str, reader: Reader) -> None:
    value = variable[2]()
    if found == UNREAD or (now := reader.read(value).digest) in (found, UNREAD):
        return
    _own_changes[_state(variable, value, now)] = found
    if len(_own_changes) > _MAX_OWN_CHANGES:
        _own_changes.popitem(last=False)


def _roots_of(definition: Subject, visited: dict[Any, None]) -> Iterator[_Variable]:
    if isinstance(handler := definition.handler, FunctionType):
        visited[handler] = None
        yield from _variables_of(handler)
    else:
        bound = wrapped_by(handler) or [handler]
        yield from (_fixed("what it is bound to", value) for value in bound)
        if isinstance(handler, partial):
            yield _fixed("what it is bound to", " ".join(handler.keywords))
    if definition.middleware:
        yield from _own_layers("its middleware", definition.middleware)


def _own_layers(name: str, middleware: Iterable[Any]) -> Iterator[_Variable]:
    for layer in middleware:
        # A longer timeout, or more retries, is no reason to doubt a result.
        if not is_installed(getattr(layer, "__module__", None)):
            yield _fixed(name, layer)


def _resources_of(callables: Iterable[Any], providers: Mapping[str, Any]) -> list[_Variable]:
    functions = [each for each in callables if type(each) is FunctionType]
    if not any("expect_resource" in (f.__name__, *words_in(f.__code__).names) for f in functions):
        return []
    texts = {text for function in functions for text in words_in(function.__code__).texts}
    keys = texts & providers.keys() or providers  # the key may be computed
    return [_fixed(f"the resource {key}", providers[key]) for key in sorted(keys)]


def _variables_of(function: FunctionType) -> Iterator[_Variable]:
    words, namespace = words_in(function.__code__), function.__globals__
    if namespace.get("__name__") == _MEMORY_HOOK:  # a setter would lead to its whole agent
        return
    found: list[tuple[_Variable, Any]] = []
    if function.__closure__:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
        for name, value in closure_of(function):
            found.append(((name, cells[name], partial(_contents_of, cells[name])), value))
    if not is_installed(namespace.get("__name__")):
        for default in defaults_of(function):
            yield _fixed(f"a default of {function.__name__}", default)
        found += [(_global(namespace, name), value) for name, value in globals_of(function)]
    for variable, value in found:
        if type(value) is ModuleType:
            for module, name in members_named(value, sorted(words.names), set()):
                yield _global(vars(module), name)
        elif _is_read(variable[0], value, words):
            yield variable


def _setup_of(agent: Any) -> Iterator[_Variable]:
    """An agent's content is only its function, but its model and middleware shape its answer."""
    model = agent.config.model or agent.config.default_model
    yield f"the model of {agent.id}", agent, partial(_identity_of, model)
    yield from _own_layers(f"the middleware of {agent.id}", agent.config.middleware)


def _identity_of(model: object) -> object:
    if isinstance(model, ModelAdapter):
        return dumps([*model.fingerprint(), model.behaviour_digest()])
    return model


def _global(namespace: dict[str, Any], name: str) -> _Variable:
    return name, namespace, partial(namespace.get, name)


def _contents_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable was deleted
        return None


def _fixed(name: str, value: Any) -> _Variable:
    return name, value, lambda: value


_job_watch: ContextVar[Watch | None] = ContextVar("rejelly_watch", default=None)
_run_watches: dict[object, Watch] = {}


@contextmanager
def watching_job() -> Iterator[None]:
    """Share one watch among all the tool calls of a job."""
    token = _job_watch.set(watch := Watch())
    try:
        yield
    finally:
        _job_watch.reset(token)
        watch.close()


@contextmanager
def watching_call(run: object, whole: bool) -> Iterator[Watch]:
    """The job's watch, or else one that the run's calls share for as long as they overlap.

    A call that is only recorded, in case of a later replay, needn't read large values `whole`.
    """
    if watch := _job_watch.get():
        yield watch
        return
    with _lock:
        if (watch := _run_watches.get(key := (run, whole))) is None:
            watch = _run_watches[key] = Watch(math.inf if whole else MAX_RECORDED_ITEMS)
        watch.users += 1
    try:
        yield watch
    finally:
        with _lock:
            watch.users -= 1
            if not watch.users:
                _run_watches.pop(key).close()
