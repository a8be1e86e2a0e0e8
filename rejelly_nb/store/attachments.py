"""Storing a trace's images and PDFs apart from it, once for all the traces that have them."""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable

from rejelly_nb.core.values.json import digest

_DATA = re.compile(rb";base64,([A-Za-z0-9+/]{16000,})")
# JSON lets a slash be escaped, but we never do so elsewhere, and so no text can pose as this.
_REFERENCE = re.compile(rb";base64,\\/(#\w+)\\/")


def detach(trace: bytes) -> tuple[bytes, dict[str, bytes]]:
    """The trace's JSON with an id in place of each large file, and the files by their ids."""
    files: dict[str, bytes] = {}

    def reference(found: re.Match[bytes]) -> bytes:
        data = found[1]
        whole = len(data) - len(data) % 4  # only whole groups come back exactly as they were
        if (id := f"#{digest(data)}") not in files:
            files[id] = b64decode(data[:whole])
        return rb";base64,\/%b\/%b" % (id.encode(), data[whole:])

    return _DATA.sub(reference, trace), files


def attach(trace: bytes, read: Callable[[str], bytes]) -> bytes:
    """The JSON that `detach` was given."""
    return _REFERENCE.sub(lambda found: b";base64," + b64encode(read(found[1].decode())), trace)
