"""Keeping the garbage collector from rescanning what is plainly still in use."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS_PER_COLLECTION = 100_000


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Hundreds of rows in flight look like a growing heap, which cost a third of a job's CPU."""
    usual, *older = gc.get_threshold()
    if raised := 0 < usual < _NEW_OBJECTS_PER_COLLECTION:
        gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION, *older)
    try:
        yield
    finally:
        if raised:
            gc.set_threshold(usual, *older)
