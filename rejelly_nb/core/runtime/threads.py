"""Keeping calls from other threads under a cap.

A new thread has none of its starter's context variables, so its calls would belong to no run.
"""

import contextvars
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from rejelly_nb.core.runtime.context import current
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.errors import AmbiguousCapError

P = ParamSpec("P")
R = TypeVar("R")

_capped: dict[Run, tuple[threading.Thread, contextvars.Context]] = {}


def open_to_threads(run: Run) -> None:
    """Note a run that has a cap. Call this from inside it."""
    _capped[run] = threading.current_thread(), contextvars.copy_context()


def close_to_threads(run: Run) -> None:
    _capped.pop(run, None)


def capped_run_to_join() -> contextvars.Context | None:
    """The variables of the capped run that a call from here belongs to, if it has no run."""
    if (
        not _capped
        or current.get()
        or (here := threading.current_thread()) is threading.main_thread()
    ):
        return None
    elsewhere = [variables for thread, variables in list(_capped.values()) if thread is not here]
    if len(elsewhere) > 1:
        raise AmbiguousCapError(
            f"An agent was called from a thread that belongs to no run, while {len(elsewhere)} "
            "runs with caps are open, so we can't tell which cap it is under. Start the work with "
            "asyncio.to_thread or pool.submit(contextvars.copy_context().run, ...), or open a "
            "run_with(...) in the thread."
        )
    return elsewhere[0] if elsewhere else None


@contextmanager
def joined(variables: contextvars.Context | None) -> Iterator[None]:
    with ExitStack() as undo:
        for variable, value in (variables or {}).items():
            undo.callback(variable.reset, variable.set(value))
        yield


def joins_capped_run(
    fn: Callable[P, Coroutine[Any, Any, R]],
) -> Callable[P, Coroutine[Any, Any, R]]:
    """For a function that starts a job, which belongs to a capped run as an agent's call does."""

    @wraps(fn)
    async def joining(*args: P.args, **kwargs: P.kwargs) -> R:
        with joined(capped_run_to_join()):
            return await fn(*args, **kwargs)

    return joining
