"""The few CUDA driver calls that CuPy does not wrap: overlapped launches, and shaping and editing a captured graph."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import Structure, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from hipgraph.errors import ExecutionError

LEAST_VERSION = 12030  # captures overlapped launches
_RELAXED_CAPTURE, _REPLACE_TAILS = 2, 1
_SHAPE = [(name, c_uint) for name in ("groups", "groups_y", "groups_z", "threads", "threads_y", "threads_z", "shared")]


class LaunchConfig(Structure):
    _fields_ = [*_SHAPE, ("stream", c_void_p), ("attributes", c_void_p), ("attribute_count", c_uint)]


class KernelNode(Structure):
    _fields_ = [("function", c_void_p), *_SHAPE, ("params", c_void_p), ("unused", c_void_p * 3)]


# CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, and after its padding the value 1.
OVERLAP = (c_int * 18)(6, 0, 1)


@cache
def library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def version() -> int:
    """Such as 12080, or 0 with no driver. Asking opens no device."""
    number = c_int()
    with suppress(OSError):
        library().cuDriverGetVersion(byref(number))
    return number.value


def check(status: int) -> None:
    if status:
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise ExecutionError(f"CUDA driver error {status}: {(text.value or b'unknown').decode()}")


def capture_id(stream: int) -> int:
    number = c_uint64()
    check(library().cuStreamGetCaptureInfo_v2(c_void_p(stream), byref(c_int()), byref(number), None, None, None))
    return number.value


def stream_id(stream: int) -> int:
    """Unlike its handle, which a later stream may get while work is still queued, this is never used again."""
    number = c_uint64()
    check(library().cuStreamGetId(c_void_p(stream), byref(number)))
    return number.value


def capture_tails(stream: int) -> list[int]:
    """The nodes that the next captured one will wait for."""
    nodes, edges, count = ctypes.POINTER(c_void_p)(), c_void_p(), c_size_t()
    query = library().cuStreamGetCaptureInfo_v3
    check(query(c_void_p(stream), byref(c_int()), None, None, byref(nodes), byref(edges), byref(count)))
    return list(nodes[: count.value]) if count.value else []


def set_capture_tails(stream: int, nodes: Sequence[int]) -> None:
    update, array = library().cuStreamUpdateCaptureDependencies_v2, (c_void_p * len(nodes))(*nodes)
    check(update(c_void_p(stream), array, None, c_size_t(len(nodes)), _REPLACE_TAILS))


@contextmanager
def outside_capture() -> Iterator[None]:
    """Lets this thread allocate, free and load code while some stream is being captured."""
    mode = c_int(_RELAXED_CAPTURE)
    check(library().cuThreadExchangeStreamCaptureMode(byref(mode)))
    try:
        yield
    finally:
        library().cuThreadExchangeStreamCaptureMode(byref(mode))
