"""Telling JupyterLab the state of each live view, so that it outlasts a reload or the kernel.

labextension/src/views.ts reads these messages. As the panel's do, they go on a comm that is never
opened, which other front ends ignore.
"""

from functools import cache
from threading import Lock
from time import time
from typing import Any, TypedDict

import comm
from comm.base_comm import BaseComm

COMM_ID = "rejelly_nb.views.1"  # the number changes when the messages do
SECONDS_BETWEEN_STILLS = 1.0
_ENDED_VIEWS_KEPT = 20

Bundle = dict[str, str]

_live: dict[str, dict[str, Any]] = {}
_ended: dict[str, dict[str, Any]] = {}
_lock = Lock()


class Home(TypedDict):
    """The execution of a cell that a view belongs to. `began` is in seconds since 1970."""

    cellId: str
    request: str
    count: int
    began: float


def label(view_id: str, ended: bool = False) -> dict[str, Any]:
    """The metadata by which the page knows a view's output."""
    return {"rejelly_nb": {"view": view_id, "ended": ended}}


def keep_live(
    view_id: str,
    widget_id: str,
    still: Bundle,
    home: Home | None = None,
    stand_in: Bundle | None = None,
) -> None:
    """`still` is what the notebook saves for the widget, and shows if the kernel is lost.

    A reloaded page shows `stand_in`, if the kernel is too busy to give it the widget.
    """
    with _lock:
        _ended.pop(view_id, None)
        _live[view_id] = _send(
            id=view_id, widgetId=widget_id, still=still, home=home, standIn=stand_in
        )


def keep_ended(view_id: str, final: Bundle, home: Home | None) -> None:
    with _lock:
        _live.pop(view_id, None)
        _ended[view_id] = _send(id=view_id, widgetId=None, still=final, home=home, standIn=None)
        if len(_ended) > _ENDED_VIEWS_KEPT:
            del _ended[next(iter(_ended))]


def forget(view_id: str) -> None:
    with _lock:
        _live.pop(view_id, None)


def repeat() -> None:
    """Send them all again, for a page that has just connected."""
    with _lock:
        for view in (*_ended.values(), *_live.values()):
            unopened_comm(COMM_ID).send(view)


def _send(**view: Any) -> dict[str, Any]:
    view["time"] = time()
    unopened_comm(COMM_ID).send(view)
    return view


@cache
def unopened_comm(comm_id: str) -> BaseComm:
    """It is cached, since a garbage-collected comm sends `comm_close`."""
    return comm.create_comm(comm_id=comm_id, target_name=comm_id, primary=False)
