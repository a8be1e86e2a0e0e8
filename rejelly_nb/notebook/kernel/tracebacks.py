"""Tracebacks that show the user's lines, and none of the runtime's."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.errors import RejellyError
from rejelly_nb.render.format import printable

_HIDDEN = ("rejelly_nb", "asyncio", "nest_asyncio2", "IPython", "concurrent", "contextlib")
_MAX_FRAMES = 12
_MAX_RELATED = 5
_STOPPED = "Stopped. The trace and what was spent are in last_run()."


def shorten_tracebacks(
    shell: InteractiveShell, was_stopped: Callable[[], bool]
) -> Callable[[], None]:
    """Shorten tracebacks that pass through this package. Returns a function that undoes this.

    `_render_traceback_` alone won't do: IPython skips it for exception groups, and a notebook
    also saves the error's own message, with any secret in it.
    """
    usual = shell.showtraceback

    def show(exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        error = exc_tuple[1] if exc_tuple else sys.exception() or getattr(sys, "last_value", None)
        if error is None or isinstance(error, UsageError | SyntaxError):
            return usual(exc_tuple, *args, **kwargs)
        # Stop may find the cell between two runs, where no frame is ours.
        if not (_is_ours(error) or (isinstance(error, asyncio.CancelledError) and was_stopped())):
            return usual(exc_tuple, *args, **kwargs)
        shown, lines = _sanitized(error), scrub(_render(shell, error))
        for each in (shown, error):  # IPython draws the error again, slowly, for its history
            vars(each)["_render_traceback_"] = lines.copy
        usual((type(error), shown, error.__traceback__), *args, **kwargs)
        vars(sys).update(last_value=error, last_exc=error)  # for %debug
        return None

    shell.showtraceback = show  # type: ignore[method-assign]
    return lambda: setattr(shell, "showtraceback", usual)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_ours(error: BaseException) -> bool:
    frames = (frame for each in _related(error) for frame, _ in walk_tb(each.__traceback__))
    return "rejelly_nb" in map(package_of, frames)


def _related(error: BaseException) -> Iterator[BaseException]:
    """The error, the members of its group, and all that they were raised from."""
    waiting, seen = [error], set[int]()
    for each in waiting:
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            behind = each.__cause__ if each.__suppress_context__ else each.__context__
            # Our own messages already explain the cause.
            if behind and not isinstance(each, RejellyError):
                waiting.append(behind)


def _render(shell: InteractiveShell, error: BaseException) -> list[str]:
    if isinstance(error, asyncio.CancelledError):
        return [_STOPPED]
    _, *related = _related(error)
    others = [e for e in related if not isinstance(e, BaseExceptionGroup | asyncio.CancelledError)]
    lines = _formatted(shell, error)
    for other in others[:_MAX_RELATED]:
        lines += ["\nIt came from:", *_formatted(shell, other)]
    if len(others) > _MAX_RELATED:
        lines.append(f"\n… and {len(others) - _MAX_RELATED:,} more.")
    return lines


def _formatted(shell: InteractiveShell, error: BaseException) -> list[str]:
    frames = _user_frames(error.__traceback__)
    if isinstance(error, RejellyError):  # the last line shows where
        frames = frames[-1:]
    formatter, shown = shell.InteractiveTB, _sanitized(error)
    if not frames:
        return list(formatter.get_exception_only(type(shown), shown))
    return list(formatter.structured_traceback(type(shown), shown, _linked(frames), tb_offset=0))


def _sanitized(error: BaseException) -> Exception:
    """A copy of the error without secrets, terminal escapes or chained errors."""
    try:
        message = str(error)
    except Exception:  # a broken __str__ must not hide the original error
        message = ""
    kind = type(type(error).__name__, (Exception,), {"__module__": "builtins"})
    shown: Exception = kind(printable(scrub(message)))
    for note in getattr(error, "__notes__", ()):
        shown.add_note(printable(scrub(str(note))))
    return shown.with_traceback(error.__traceback__)


def _user_frames(traceback: TracebackType | None) -> list[TracebackType]:
    frames = []
    while traceback:
        frame = traceback.tb_frame
        package = package_of(frame)
        # The cell's own frame holds only IPython's translation of the magic.
        is_cell = frame.f_code.co_name.startswith(("<module>", "<cell line"))  # as in IPython 7
        translated = is_cell and "get_ipython" in frame.f_code.co_names
        if package not in _HIDDEN and not translated and frame.f_code.co_filename != "<magic>":
            frames.append(traceback)
        traceback = traceback.tb_next
    return frames if len(frames) <= _MAX_FRAMES else frames[:2] + frames[2 - _MAX_FRAMES :]


def _linked(frames: list[TracebackType]) -> TracebackType | None:
    linked = None
    for entry in reversed(frames):
        linked = TracebackType(linked, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return linked
