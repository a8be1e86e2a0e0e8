"""Source for a value whose statement can't be run again: an import, or a literal."""

import ast
import pprint
import sys
from itertools import accumulate
from typing import Any

from rejelly_nb.core.values.recognise import embedded_secrets, is_secret
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.notebook.compiler.flags import UNREADABLE

_MAX_LITERAL_CHARS = 20_000


def importable_from(name: str, value: Any) -> str | None:
    """The public module of a class or function that came by `import *` or `%run`."""
    home = getattr(value, "__module__", None) if callable(value) else None
    if not isinstance(home, str) or home == "__main__":
        return None
    # A package's outermost name for a thing is the one that it promises to keep.
    package = home.partition(".")[0]
    beside = sorted(m for m in list(sys.modules) if m.rpartition(".")[0] == package)
    above = accumulate(home.split("."), "{}.{}".format)
    for module in sorted([*above, *beside], key=lambda m: ("._" in m, m.count("."))):
        offers = getattr(sys.modules.get(module), "__all__", None)
        is_meant = name in offers if offers else f"{home}.".startswith(f"{module}.")
        if (is_meant or module == home) and getattr(sys.modules.get(module), name, None) is value:
            return module
    return None


def literal(name: str, value: Any) -> str | None:
    """Source for small, plain data with no secret in it."""
    if is_secret(name, value) or type(value).__module__ != "builtins":
        return None
    try:
        source = repr(value)
        if len(source) > _MAX_LITERAL_CHARS or ast.literal_eval(source) != value:
            return None
    except UNREADABLE:
        return None
    return None if _holds_secret(value) else pprint.pformat(value, width=92, sort_dicts=False)


def describe(name: str, value: Any) -> str:
    """A copied value's name and size, such as `history (12 items)`."""
    if isinstance(value, list | tuple | set | dict):
        return f"{name} ({len(value):,} {'item' if len(value) == 1 else 'items'})"
    return name


def _holds_secret(value: Any) -> bool:
    if isinstance(value, dict):
        named = (item and is_secret(str(key), item) for key, item in value.items())
        return any(named) or _holds_secret(list(value.items()))
    if isinstance(value, list | tuple | set):
        return any(map(_holds_secret, value))
    text = str(value)
    return scrub(text) != text or ("://" in text and any(embedded_secrets(text)))
