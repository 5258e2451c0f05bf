"""OpenCL and this process: where a runtime's threads run, and what a forked child may not touch."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from hipgraph.errors import ExecutionError
from hipgraph.plugin.parallel import usable_cores

_OPENED_BY = os.getpid()
live: WeakSet[Any] = WeakSet()  # the owners of queues and buffers


def _keep_for_the_parent() -> None:
    """A forked child shares them with its parent, and releasing one there would destroy it for both."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(live)))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_for_the_parent)


def check_process() -> None:
    """OpenCL runtimes hang or crash in a forked child, even with a new context."""
    if os.getpid() != _OPENED_BY:
        raise ExecutionError("OpenCL was opened before this process forked; use the 'spawn' start method")


@contextmanager
def pinning_threads() -> Iterator[None]:
    """Has a PoCL that starts inside give each thread its own core. Linux often wakes two on one, for seconds on end.

    It pins thread n to core n, which is right only if there is one for every core of the machine.
    """
    settings = {"POCL_AFFINITY", "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"}
    if pins := settings.isdisjoint(os.environ) and usable_cores() == os.cpu_count():
        os.environ["POCL_AFFINITY"] = "1"
    try:
        yield
    finally:
        if pins:
            del os.environ["POCL_AFFINITY"]
