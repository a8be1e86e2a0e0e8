"""Server-sent events, as the HTML standard defines them.

The decoder in httpx2 yields one event at a time. This one returns all the events of a network read
together, so that a burst of deltas can be merged.
"""

from codecs import BOM_UTF8

from rejelly_nb.errors import ModelError

MAX_EVENT_BYTES = 32 * 2**20


class SseDecoder:
    __slots__ = ("_after_cr", "_data", "_name", "_open_line", "_size", "_started")

    def __init__(self) -> None:
        self._open_line = bytearray()
        self._data: list[bytes] = []
        self._name = b""
        self._size = 0
        self._started = self._after_cr = False

    def feed(self, block: bytes) -> list[tuple[bytes, bytes]]:
        """The name and data of each event that these bytes complete."""
        events, data = [], self._data
        for line in self._lines(block):
            if not line:
                if data:
                    events.append((self._name, b"\n".join(data)))
                    data.clear()
                self._name = b""
            elif line[:6] == b"data: ":
                data.append(line[6:])
            else:
                field, _, value = line.partition(b":")
                if field == b"data":
                    data.append(value)
                elif field == b"event":
                    self._name = value.removeprefix(b" ")
        pending = not events and (data or self._open_line)
        self._size = self._size + len(block) if pending else 0
        if self._size > MAX_EVENT_BYTES:
            raise ModelError(
                f"The server sent an event of over {MAX_EVENT_BYTES >> 20} MB, and was cut off.",
                billable=True,
            )
        return events

    def _lines(self, block: bytes) -> list[bytes]:
        if not block:
            return []
        after_cr, self._after_cr = self._after_cr, block[-1] == 13
        if after_cr:
            block = block.removeprefix(b"\n")
        lines = block.splitlines()
        rest = lines.pop() if block and block[-1] not in b"\r\n" else b""
        if lines and self._open_line:
            lines[0] = bytes(self._open_line) + lines[0]
            self._open_line.clear()
        if lines and not self._started:
            lines[0], self._started = lines[0].removeprefix(BOM_UTF8), True
        if rest:
            self._open_line += rest
        return lines
