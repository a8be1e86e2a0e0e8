"""Keeping a cell's outputs its own, where ipykernel 7.4 would give them to the cell before.

That kernel handles a widget's message in the middle of a cell that awaits, and then makes that cell
the parent of all output again. If the next cell has begun meanwhile, its output goes astray, and
the page never learns that it has ended.
"""

import sys
from collections.abc import Callable
from typing import Any


def loses_parents(kernel: object) -> bool:
    version = getattr(sys.modules.get("ipykernel"), "version_info", ())
    return version[:2] == (7, 4) and hasattr(kernel, "_shell_parent_ident")


def mended_set_parent(kernel: Any) -> Callable[..., None]:
    """A `set_parent` that goes back to the cell which is running now."""
    set_parent = kernel.set_parent

    def mended(ident: Any, parent: Any, channel: str = "shell") -> None:
        if sys._getframe(1).f_code.co_name == "shell_main":
            ident = kernel._get_shell_context_var(kernel._shell_parent_ident)
            parent = kernel.get_parent("shell")
        set_parent(ident, parent, channel)

    return mended
