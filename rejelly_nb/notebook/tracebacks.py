"""Tracebacks that show the user's lines, and none of the runtime's."""

import asyncio
import copy
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import TypeVar

from IPython.core.getipython import get_ipython

from rejelly_nb.core.secrets import scrub
from rejelly_nb.errors import RejellyError
from rejelly_nb.render.figures import printable

E = TypeVar("E", bound=BaseException)

_MACHINERY = ("rejelly_nb", "asyncio", "nest_asyncio2", "IPython", "concurrent", "contextlib")
_MAX_FRAMES = 12
_STOPPED = "Stopped. The trace and what was spent are in last_run()."


def shorten(error: E) -> E:
    """Have IPython show this error our way."""
    with suppress(AttributeError):  # a frozen exception keeps the long form
        error._render_traceback_ = partial(render_traceback, error)  # type: ignore[attr-defined]
    return error


def render_traceback(error: BaseException) -> list[str]:
    if isinstance(error, asyncio.CancelledError):
        return [_STOPPED]
    shell = get_ipython()
    assert shell
    formatter = shell.InteractiveTB
    frames = _user_frames(error.__traceback__)
    if isinstance(error, RejellyError):  # its message says all, and the last line shows where
        frames = frames[-1:]
    alone = _alone(error)
    if frames:
        lines = formatter.structured_traceback(type(error), alone, _linked(frames), tb_offset=0)
    else:
        lines = formatter.get_exception_only(type(error), alone)
    cause = error.__cause__
    if cause and not isinstance(error, RejellyError):
        lines.append(printable(f"Caused by {type(cause).__name__}: {cause}"))
    # The formatter's colours stay, and escapes in the message go.
    return scrub([line.replace(str(error), printable(str(error))) for line in lines])


def _alone(error: BaseException) -> BaseException:
    """A copy without the errors chained to it, whose tracebacks run through the runtime."""
    try:
        alone = copy.copy(error)
    except Exception:  # its constructor takes other arguments than it keeps
        return error
    return alone if str(alone) == str(error) else error


def _user_frames(traceback: TracebackType | None) -> list[TracebackType]:
    frames = []
    while traceback:
        frame = traceback.tb_frame
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        # The cell's own frame holds only IPython's translation of the magic.
        translated = frame.f_code.co_name == "<module>" and "get_ipython" in frame.f_code.co_names
        if package not in _MACHINERY and not translated and frame.f_code.co_filename != "<magic>":
            frames.append(traceback)
        traceback = traceback.tb_next
    return frames if len(frames) <= _MAX_FRAMES else frames[:2] + frames[2 - _MAX_FRAMES :]


def _linked(frames: list[TracebackType]) -> TracebackType | None:
    linked = None
    for entry in reversed(frames):
        linked = TracebackType(linked, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return linked
