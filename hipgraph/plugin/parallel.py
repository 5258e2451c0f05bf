"""Work on all the cores that the process may use, and keep other processes waiting."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from hipgraph.formats.atomic import locked

__all__ = ["in_parallel", "locked", "usable_cores"]

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> dict[T, R]:
    """`function` of each distinct item, on as many threads as there are cores."""
    distinct = list(dict.fromkeys(items))
    pool = ThreadPoolExecutor(usable_cores())
    try:
        try:
            results = pool.map(function, distinct)
        except RuntimeError:  # a pool takes no work once the main thread has ended, though a server's threads go on
            results = map(function, distinct)
        return dict(zip(distinct, results, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
