"""Making the garbage collector wait longer while many objects are made.

A job's rows in flight, or a trace that is being read, look like a growing heap. Scanning it over
and over can take longer than the work itself.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS_PER_COLLECTION = 250_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """Raise the collector's threshold in this block. If blocks overlap, only the first does."""
    youngest, *older = usual = gc.get_threshold()
    raises = 0 < youngest < _NEW_OBJECTS_PER_COLLECTION
    if raises:
        gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION, *older)
    try:
        yield
    finally:
        # Another value means that the user has set one meanwhile.
        if raises and gc.get_threshold()[0] == _NEW_OBJECTS_PER_COLLECTION:
            gc.set_threshold(*usual)
