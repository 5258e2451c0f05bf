"""Keeps Python's garbage collector from walking a large graph again and again while it is planned."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

MANY_NODES = 2000  # planning fewer sets off at most one or two full collections
_MOST_YOUNG = 100_000  # objects between collections, which bounds the garbage that waits
_NEVER = 2**31 - 1


@contextmanager
def collections_deferred() -> Iterator[None]:
    """They would take half of the time. Young objects are collected seldom, and old ones not until afterwards."""
    thresholds = gc.get_threshold()
    if thresholds[2] == _NEVER:  # another build has deferred them, and will put that right
        yield
        return
    try:
        gc.set_threshold(thresholds[0] and max(thresholds[0], _MOST_YOUNG), thresholds[1], _NEVER)  # 0 is off
        yield
    finally:
        gc.set_threshold(*thresholds)
