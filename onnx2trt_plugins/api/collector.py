"""How often Python's garbage collector runs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

YOUNG_OBJECTS = 500_000
"""The number of new objects at which the collector runs."""


@contextmanager
def rare_collections() -> Iterator[None]:
    """A graph is many long-lived objects: searching them for garbage takes a sixth of a run."""
    before = gc.get_threshold()
    if not 0 < before[0] < YOUNG_OBJECTS:  # the caller's own choice, or another thread's turn
        yield
        return
    gc.set_threshold(YOUNG_OBJECTS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
