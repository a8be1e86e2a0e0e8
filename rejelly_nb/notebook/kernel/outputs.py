"""A display that stays under its cell, whatever `clear_output()` does.

A front end never says what it shows. So this follows the messages that the kernel sends to it.
"""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from threading import RLock
from time import monotonic
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from IPython.core.interactiveshell import InteractiveShell

_OUTPUTS = frozenset({"stream", "display_data", "execute_result", "error"})
_SECONDS_BETWEEN_RETURNS = 0.1  # so that a fast loop does not double its messages

_areas: WeakValueDictionary[str, "OutputArea"] = WeakValueDictionary()  # by request id
_captures: dict[str, str] = {}  # the request whose outputs each `Output` widget is taking
_in_order = RLock()  # a display and a clearing must be noted in the order in which they are sent


class OutputArea:
    """The outputs of one request to run a cell."""

    def __init__(self, publisher: Any) -> None:
        self._publisher, self._header = publisher, publisher.parent_header
        self.request: str = self._header.get("msg_id", "")
        self.displays: WeakSet[Display] = WeakSet()
        self.clearings = 0
        self._clears_at_next_output = False

    @classmethod
    def of(cls, shell: InteractiveShell) -> "OutputArea | None":
        """The running cell's. Under %%capture and in a terminal, output can't be updated."""
        if not hasattr(shell.display_pub, "pub_socket"):
            return None
        area = cls(shell.display_pub)
        return _areas.setdefault(area.request, area)

    @property
    def captured(self) -> bool:
        return self.request in list(_captures.values())

    def send(self, kind: str, content: Mapping[str, Any]) -> None:
        """Send to this cell, though another may be running by now."""
        publisher = self._publisher
        publisher.session.send(
            publisher.pub_socket, kind, dict(content), self._header, publisher.topic
        )

    def note(self, kind: str, content: Mapping[str, Any]) -> None:
        if self.captured:
            return
        if kind == "clear_output" and content.get("wait"):
            self._clears_at_next_output = True
        elif kind == "clear_output" or (kind in _OUTPUTS and self._clears_at_next_output):
            self.clearings += 1
            self._clears_at_next_output = False


class Display:
    """One output that can be updated, and that `restore` brings back once it has been cleared."""

    def __init__(self, area: OutputArea) -> None:
        self._area = area
        self._content: dict[str, Any] = {}
        self._is_sent = True
        self._id, self._clearings, self.added_at = "", -1, 0.0
        area.displays.add(self)

    def show(self, data: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
        # What was printed comes first, and may set off a clearing that was waiting.
        sys.stdout.flush()
        sys.stderr.flush()
        with _in_order:
            self._content, self._is_sent = {"data": data, "metadata": metadata}, False
            self.restore()

    def restore(self) -> bool:
        """Send what the cell lacks, and return whether there was anything."""
        area = self._area
        with _in_order:
            is_there = self._clearings == area.clearings
            if area.captured or not self._content or (is_there and self._is_sent):
                return False
            if not is_there:
                self._id, self.added_at = os.urandom(8).hex(), monotonic()
            kind = "update_display_data" if is_there else "display_data"
            area.send(kind, self._content | {"transient": {"display_id": self._id}})
            self._clearings, self._is_sent = area.clearings, True
            return True


def follow_outputs(shell: InteractiveShell) -> Callable[[], None]:
    """Follow the kernel's messages, and return the function that stops."""
    if (session := getattr(shell.display_pub, "session", None)) is None:
        return lambda: None
    usual = session.send

    def send(stream: Any, msg_or_type: Any, *args: Any, **kwargs: Any) -> Any:
        kind = msg_or_type if isinstance(msg_or_type, str) else msg_or_type.get("msg_type")
        with _in_order if kind == "clear_output" else nullcontext():
            if kind == "clear_output" and not isinstance(msg_or_type, str):
                _before_clearing(msg_or_type)
            if sent := usual(stream, msg_or_type, *args, **kwargs):
                _note(kind, sent)
            return sent

    session.send = send
    return lambda: setattr(session, "send", usual)


def _area_of(message: Mapping[str, Any]) -> OutputArea | None:
    return _areas.get(message["parent_header"].get("msg_id"))


def _before_clearing(message: Mapping[str, Any]) -> None:
    """A display that came back after `clear_output(wait=True)` would set it off too early."""
    if message["content"].get("wait") and (area := _area_of(message)):
        for display in area.displays:
            if monotonic() - display.added_at > _SECONDS_BETWEEN_RETURNS:
                display.restore()


def _note(kind: str, message: Mapping[str, Any]) -> None:
    match kind, message["content"]:
        case "comm_msg", {"comm_id": widget, "data": {"state": {"msg_id": str(request)}}}:
            if request:
                _captures[widget] = request
            else:
                _captures.pop(widget, None)
        case _, content if area := _area_of(message):
            area.note(kind, content)
