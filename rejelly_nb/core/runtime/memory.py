"""What a generation changed in its agent's memory."""

from typing import Any

from rejelly_nb.core.runtime.context import Invocation
from rejelly_nb.core.values.json import same_json
from rejelly_nb.core.values.preview import preview

NEW = object()


def take_memory_changes(invocation: Invocation) -> dict[str, Any]:
    """Return and reset the memory changes: each key's `after` and, unless it is new, `before`."""
    with invocation.lock:
        earlier, invocation.memory_before = invocation.memory_before, {}
    changes = {}
    for key, before in earlier.items():
        after = invocation.memory[key]
        sides = {"after": after} if before is NEW else {"before": before, "after": after}
        if before is NEW or not same_json(before, after):
            # Previewed under the key, so that a secret is masked.
            changes[str(key)] = {s: preview({key: v}).popitem()[1] for s, v in sides.items()}
    return changes
