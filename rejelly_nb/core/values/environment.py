"""Telling quickly whether the process's environment variables have changed."""

import os
from collections.abc import Mapping
from typing import Any

# Comparing the dict behind `os.environ` with a copy is a hundred times faster than reading it.
_live: Mapping[Any, Any] = getattr(os.environ, "_data", os.environ)
_copy: dict[Any, Any] = {}


def raw_environment() -> Mapping[Any, Any]:
    """The variables, perhaps as bytes. It is the same object for as long as none changes."""
    global _copy
    if _live != _copy:
        _copy = dict(_live)
    return _copy
