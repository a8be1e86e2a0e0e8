"""Other ecosystems allow tool names that model servers refuse."""

import re
from collections.abc import Container

from rejelly_nb.core.values.json import digest

_LONGEST = 64
_DIGEST_CHARS = 8


def safe_name(name: str, taken: Container[str] = ()) -> str:
    """The name in letters, digits, _ and -. If that is too long or taken, it ends in a digest."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if len(safe) <= _LONGEST and (safe == name or safe not in taken):
        return safe
    return f"{safe[: _LONGEST - _DIGEST_CHARS - 1]}_{digest(name.encode())[:_DIGEST_CHARS]}"
