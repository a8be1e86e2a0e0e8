"""Help on hooks, which an `%%agent` cell uses without importing them."""

import inspect
import io
import tokenize
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_args

import rejelly_nb


def with_hooks(find: Callable[..., Any]) -> Callable[..., Any]:
    """Extend the shell's `_object_find`, through which both `?` and Shift+Tab look up a name."""

    def find_with_hooks(name: str, namespaces: Any = None) -> Any:
        info, first = find(name, namespaces), name.strip().partition(".")[0]
        if info.found or first not in dir(rejelly_nb):
            return info
        return find(name, [("rejelly_nb", {first: getattr(rejelly_nb, first)})])

    return find_with_hooks


def hook_keywords(code: str, namespace: dict[str, Any]) -> list[str]:
    """If `code` ends where an argument of a hook begins, its keywords, each with its `=`."""
    name = _open_call(code) if code.rstrip().endswith(("(", ",")) else ""
    if name in namespace or name not in dir(rejelly_nb):
        return []
    if not callable(hook := getattr(rejelly_nb, name)):
        return []
    parameters = inspect.signature(hook).parameters.values()
    return [f"{keyword}=" for parameter in parameters for keyword in _keywords(parameter)]


def _keywords(parameter: inspect.Parameter) -> list[str]:
    if parameter.kind is parameter.VAR_KEYWORD:  # as in `**options: Unpack[ToolOptions]`
        unpacked = get_args(parameter.annotation)
        return [key for options in unpacked for key in getattr(options, "__annotations__", ())]
    by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    return [parameter.name] if by_name else []


def _open_call(code: str) -> str:
    """The plain name before the innermost bracket that is still open, if that is a call's."""
    opened, name, previous = [], "", ""
    with suppress(tokenize.TokenError, SyntaxError):  # the code is unfinished
        for token in tokenize.generate_tokens(io.StringIO(code).readline):
            if token.string in ("(", "[", "{"):
                opened.append(name if token.string == "(" else "")
            elif token.string in (")", "]", "}") and opened:
                opened.pop()
            name, previous = "" if previous == "." else token.string, token.string
    return opened[-1] if opened else ""
