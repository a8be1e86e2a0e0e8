"""Keeping the garbage collector from rescanning what is plainly still in use.

Many agents in flight look like a growing heap, and scanning it again and again took half their CPU.
"""

import gc
from dataclasses import dataclass
from threading import RLock

_NEW_OBJECTS_PER_COLLECTION = 100_000
_HEAVY = 64

_lock = RLock()
_load = 0
_usual: tuple[int, ...] | None = None  # the thresholds to go back to


@dataclass(frozen=True, slots=True)
class _Load:
    """While the work inside all of these is heavy, the collector waits longer."""

    weight: int

    def __enter__(self) -> None:
        global _load, _usual
        with _lock:
            _load += self.weight
            if _load >= _HEAVY and _usual is None:
                _usual = youngest, *older = gc.get_threshold()
                if 0 < youngest < _NEW_OBJECTS_PER_COLLECTION:
                    gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION, *older)

    def __exit__(self, *_: object) -> None:
        global _load, _usual
        with _lock:
            _load -= self.weight
            if _usual and _load < _HEAVY // 2:
                if gc.get_threshold()[0] == _NEW_OBJECTS_PER_COLLECTION:  # else the user set one
                    gc.set_threshold(*_usual)
                _usual = None


one_agent = _Load(1)
bulk_work = _Load(_HEAVY)
