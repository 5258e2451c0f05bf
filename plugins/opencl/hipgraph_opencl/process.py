"""Keeps a forked child away from its parent's OpenCL objects."""

import ctypes
import os
from typing import Any
from weakref import WeakSet

from hipgraph.errors import ExecutionError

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
