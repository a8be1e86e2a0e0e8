"""Looking into users' functions: their signatures, names and code."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache, partial, wraps
from types import CodeType, FunctionType
from typing import Any, TypeVar

from typing_extensions import Format

from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.core.values.preview import previews

T = TypeVar("T")

_YIELD = dis.opmap["YIELD_VALUE"]

# From Python 3.14, reading a signature evaluates its annotations, which may name a later class.
_LENIENT: dict[str, Any] = (
    {"annotation_format": Format.FORWARDREF} if sys.version_info >= (3, 14) else {}
)


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(fn, **_LENIENT)


def name_of(fn: object) -> str:
    if isinstance(fn, partial):
        return name_of(fn.func)
    return str(getattr(fn, "__name__", type(fn).__name__))


def check_options(taker: str, given: Iterable[str], options: type) -> None:
    """Raise if a given key is not a field of the TypedDict `options`."""
    known = options.__annotations__
    for key in given:
        if key not in known:
            raise TypeError(f"{taker} has no option {key!r}. It takes: {', '.join(known)}.")


def innermost(fn: Any) -> Any:
    """The plain function behind decorators, partials, methods, agents and callable objects."""
    fn = inspect.unwrap(fn)
    if isinstance(fn, partial):
        return innermost(fn.func)
    if inspect.ismethod(fn):
        return innermost(fn.__func__)
    if not isinstance(fn, type) and inspect.isfunction(call := type(fn).__call__):
        return call
    return fn


def code_digest(fn: Callable[..., Any]) -> str:
    """Changes with the function's code, its defaults, and the arguments that a partial binds."""
    inner = innermost(fn)
    if not inspect.isfunction(inner):
        return ""
    bound = (fn.args, fn.keywords) if isinstance(fn, partial) else None
    if not (bound or inner.__defaults__ or inner.__kwdefaults__):
        return digest_code(inner.__code__)
    _, values = previews([bound, inner.__defaults__, inner.__kwdefaults__])
    return digest(dumps([digest_code(inner.__code__), values]))


@lru_cache(maxsize=4096)
def digest_code(code: CodeType) -> str:
    """Hash the code without its file name or line numbers, which change when a cell is rerun."""
    constants = list(map(_spell, code.co_consts))
    return digest(code.co_code + dumps([constants, code.co_names, code.co_varnames]))


def never_waits(fn: object) -> bool:
    """Whether it is a plain async function with no `await`, `async with` or `async for`."""
    if type(fn) is not FunctionType or not fn.__code__.co_flags & inspect.CO_COROUTINE:
        return False
    return _YIELD not in fn.__code__.co_code[::2]


def _spell(constant: object) -> str:
    if isinstance(constant, CodeType):
        return digest_code(constant)
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def cached_by_spelling(build: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache by value and by repr: `1 == True` and `A | B == B | A`, but their schemas differ."""

    @lru_cache(maxsize=1024)
    def cached(key: Any, spelling: str) -> T:
        return build(key)

    @wraps(build)
    def lookup(key: Any) -> T:
        try:
            hash(key)
        except TypeError:
            return build(key)
        return cached(key, "" if isinstance(key, type) else repr(key))

    return lookup


def digest_of_code_alone(fn: Callable[..., Any] | CodeType) -> str:
    code = fn if isinstance(fn, CodeType) else getattr(innermost(fn), "__code__", None)
    return digest_code(code) if code else name_of(fn)
