"""Keeping calls from other threads under a cap.

A new thread has none of its starter's context variables, so its calls would belong to no run.
"""

import contextvars
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from rejelly_nb.core.budget.account import Account
from rejelly_nb.errors import AmbiguousCapError


class Capped(NamedTuple):
    """A run or an agent that has a cap, and the variables that hold inside it."""

    account: Account
    thread: threading.Thread
    variables: contextvars.Context


_open: dict[Account, Capped] = {}


def open_to_threads(account: Account) -> None:
    """Call this from inside the run or agent whose account has a cap."""
    _open[account] = Capped(account, threading.current_thread(), contextvars.copy_context())


def close_to_threads(account: Account) -> None:
    _open.pop(account, None)


def cap_to_join() -> Capped | None:
    """For a call that has no run, the innermost cap that is open in another thread."""
    if not _open or (here := threading.current_thread()) is threading.main_thread():
        return None
    elsewhere = [capped for capped in list(_open.values()) if capped.thread is not here]
    innermost = max(elsewhere, key=lambda capped: len(capped.account.chain), default=None)
    if innermost and any(capped.account not in innermost.account.chain for capped in elsewhere):
        raise AmbiguousCapError(
            "An agent was called from a thread that belongs to no run, while several runs with "
            "caps are open, so we can't tell which cap it is under. Start the work with "
            "asyncio.to_thread or pool.submit(contextvars.copy_context().run, ...), or give it a "
            "cap of its own in the thread, with run_with(budget=...)."
        )
    return innermost


@contextmanager
def joined(capped: Capped) -> Iterator[None]:
    with ExitStack() as undo:
        for variable, value in capped.variables.items():
            undo.callback(variable.reset, variable.set(value))
        yield
