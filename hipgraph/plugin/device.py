"""Devices, which the engines on them share."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipgraph.errors import ExecutionError
from hipgraph.graph import layout
from hipgraph.graph.layout import Shape
from hipgraph.plugin.step import DIRECT, Launcher, Memory, Stream
from hipgraph.plugin.view import TensorInfo

Bytes = NDArray[np.uint8]


class Region(NamedTuple):
    block: Any
    offset: int  # in bytes


class Device(ABC):
    """Memory and a queue. A provider writes the four abstract methods; the others have defaults."""

    id: str  # such as "cuda:0"; engines that return the same id share the device
    name: str = ""
    is_discrete: bool = False  # a GPU with its own memory, which builds choose ahead of the CPU
    max_block_bytes: float = math.inf  # a multiple of 256; arenas and constants are split to keep within it
    memory_bytes: float = math.inf  # in all; a graph that needs more is refused

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A block aligned to at least 64 bytes, which is freed when the last reference to it goes."""

    @abstractmethod
    def upload(self, memory: Memory, data: Bytes, stream: Stream) -> None:
        """Copies `data` to the device, in stream order. `data` may change once this returns."""

    @abstractmethod
    def download(self, memory: Memory, data: Bytes, stream: Stream) -> None:
        """Fills `data` from the device, after the work that is queued."""

    @abstractmethod
    def synchronize(self, stream: Stream) -> None:
        """Waits for the work that is queued."""

    def place(self, block: Any, offset: int, tensor: TensorInfo) -> Memory:
        """The handle that steps get for `tensor`, which starts `offset` bytes into `block`."""
        is_borrowed = isinstance(block, Region)  # a caller's workspace
        return Region(block.block, block.offset + offset) if is_borrowed else Region(block, offset)

    def stream(self, given: object) -> Stream:
        """The handle for what the caller passed as `stream=`, which may be None."""
        if given is not None:
            advice = "build for the stream's device with device="
            raise ExecutionError(f"device {self.id} has no streams, but stream={given!r} was given; {advice}")
        return None

    def new_stream(self) -> object:
        """A value for `stream=` that does not wait for other streams, or None. The conformance kit uses it."""
        return None

    def timeline(self, stream: Stream) -> Hashable:
        """A key that is equal for executions that cannot overlap, so that they may share an arena."""
        return None

    def is_recording(self, timeline: Hashable) -> bool:
        """Whether the caller is capturing this timeline, and so may replay its work at any later time."""
        return False

    def fence(self, stream: Stream) -> Callable[[], object] | None:
        """A callable with which any thread can wait for the work that `stream` has now, and for no later work.

        The core uses it to keep arrays alive. None if the device sees to that itself.
        """
        return None

    def made_current(self) -> AbstractContextManager[None]:
        """Points a library that keeps a current device at this one. Steps of `launcher` already run so."""
        return nullcontext()

    @property
    def launcher(self) -> Launcher:
        """Takes the plain steps of any engine on this device, and replays them with their neighbours if it can."""
        return DIRECT

    def time(self, run: Callable[[], object], repeats: int) -> float:
        """The mean seconds that `run` takes on the default stream."""
        stream = self.stream(None)
        self.synchronize(stream)
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        self.synchronize(stream)
        return (time.perf_counter() - start) / repeats

    def __repr__(self) -> str:
        return f"{self.id} ({self.name})" if self.name else self.id


class HostDevice(Device):
    """The CPU. Its memory handles are NumPy arrays with the tensor's dims, strides and type."""

    id = "cpu"

    def __init__(self) -> None:
        with suppress(AttributeError):  # Windows, which refuses an allocation that it could not back
            self.memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with suppress(OSError, ValueError):  # a container's limit, which reads "max" if there is none
            self.memory_bytes = min(self.memory_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))

    def allocate(self, nbytes: int) -> Bytes:
        if nbytes > self.memory_bytes:  # the system may grant it, and kill the process as it is filled
            raise ExecutionError(f"{self.id} has only {self.memory_bytes:,} bytes of memory", "ALLOC_FAILED")
        block = np.empty(nbytes + 64, np.uint8)
        return block[-address_of(block) % 64 :][:nbytes]

    def place(self, block: NDArray[Any], offset: int, tensor: TensorInfo) -> NDArray[Any]:
        return strided(raw_bytes(block)[offset:], tensor.shape, tensor.data_type.numpy)

    def upload(self, memory: NDArray[Any], data: Bytes, stream: Stream) -> None:
        memory[...] = strided(data, shape_of(memory), memory.dtype)

    def download(self, memory: NDArray[Any], data: Bytes, stream: Stream) -> None:
        data[...] = raw_bytes(memory)

    def synchronize(self, stream: Stream) -> None:
        """Steps on the host are complete when they return."""

    def empty(self, tensor: TensorInfo) -> NDArray[Any]:
        return self.place(self.allocate(tensor.nbytes), 0, tensor)


HOST = HostDevice()


def address_of(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def shape_of(array: NDArray[Any]) -> Shape:
    return Shape(array.shape, tuple(s // array.itemsize for s in array.strides))


def strided(data: Bytes, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A typed view of bytes that start at the tensor's lowest address."""
    size = dtype.itemsize
    return np.ndarray(shape.dim, dtype, data, layout.origin(shape) * size, [s * size for s in shape.stride])


def raw_bytes(array: NDArray[Any]) -> Bytes:
    """The bytes from an array's lowest address to its highest, with no copy."""
    if array.flags.c_contiguous:
        return array.reshape(-1).view(np.uint8)
    lowest = array[tuple(slice(-1, None) if s < 0 else slice(1) for s in array.strides)]
    nbytes = layout.span(shape_of(array)) * array.itemsize
    return np.lib.stride_tricks.as_strided(lowest.reshape(1).view(np.uint8), (nbytes,), (1,))
