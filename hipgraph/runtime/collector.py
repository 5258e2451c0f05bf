"""Keeps Python's garbage collector from walking a large graph again and again while it is planned."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

MANY_NODES = 2000  # planning fewer sets off at most one or two full collections
_NEVER = 2**31 - 1


@contextmanager
def full_collections_deferred() -> Iterator[None]:
    """They would take half of the time. Young objects are still collected, and one that falls due runs afterwards."""
    thresholds = gc.get_threshold()
    if thresholds[2] == _NEVER:  # another build has deferred them, and will put that right
        yield
        return
    try:
        gc.set_threshold(*thresholds[:2], _NEVER)
        yield
    finally:
        gc.set_threshold(*thresholds)
