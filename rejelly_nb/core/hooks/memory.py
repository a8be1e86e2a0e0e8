from collections.abc import Callable
from typing import Any, TypeVar, overload

from rejelly_nb.core.runtime.context import current, in_agent
from rejelly_nb.core.runtime.effects import write_memory
from rejelly_nb.core.values.json import copy_json
from rejelly_nb.core.values.preview import preview

T = TypeVar("T")


@overload
def equip_memory(key: str, initial: None = None) -> tuple[Any, Callable[[Any], None]]: ...
@overload
def equip_memory(key: str, initial: T) -> tuple[T, Callable[[T | Callable[[T], T]], None]]: ...
def equip_memory(key: str, initial: Any = None) -> tuple[Any, Callable[[Any], None]]:
    """Keep a JSON value across reborn. Returns a copy of it, and its setter.

    Give the setter a function to update the latest value atomically.

        notes, set_notes = equip_memory("notes", [])
        set_notes(lambda latest: [*latest, "checked the logs"])
    """
    _, invocation = in_agent("equip_memory")
    memory, name = invocation.memory, f"memory[{key!r}]"

    def write(value: Any) -> None:
        value = copy_json(value, name)
        preview({key: value})  # registers any secrets now, before a prompt can quote them
        write_memory(invocation, key, value)

    def set_value(value: Any) -> None:
        if context := current.get():
            context.used_hooks = True
        with invocation.lock:
            write(value(copy_json(memory[key])) if callable(value) else value)

    with invocation.lock:
        if key not in memory:
            write(initial)
        return copy_json(memory[key]), set_value
