"""The OpenCL devices of this machine, each with its context and queue."""

import ctypes
import os
import threading
from functools import cache, cached_property
from typing import Any
from weakref import WeakSet

import pyopencl as cl

from hipgraph.compiler import Dialect, Target
from hipgraph.errors import ExecutionError, NotSupportedError
from hipgraph.plugin import HOST, Bytes, Device, Region, Stream
from hipgraph_opencl.dialect import CPU, GPU

_OPENED_BY = os.getpid()
_lock = threading.Lock()
_live: WeakSet[Any] = WeakSet()  # queues and buffers


def _keep_for_the_parent() -> None:
    """A forked child shares them with its parent, and releasing one there would destroy it for both."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_live)))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_for_the_parent)


def check_process() -> None:
    """OpenCL runtimes hang or crash in a forked child, even with a new context."""
    if os.getpid() != _OPENED_BY:
        raise ExecutionError("OpenCL was opened before this process forked; use the 'spawn' start method")


class Queue:
    def __init__(self, native: Any, device_id: str) -> None:
        self.native, self.name = native, native.name.strip()
        self.is_cpu = bool(native.type & cl.device_type.CPU) and not native.type & cl.device_type.GPU
        self.device: Device = HOST if device_id == HOST.id else OpenclDevice(device_id, self)
        self.has_doubles = bool(native.double_fp_config)
        self.max_buffer_bytes: int = native.max_mem_alloc_size
        self.dialect: Dialect = CPU if self.is_cpu else GPU
        self.target = Target(
            is_gpu=not self.is_cpu,
            cores=native.max_compute_units,
            vector_bytes=max(16, 4 * native.native_vector_width_float) if self.is_cpu else 16,
            max_threads=1 << min(native.max_work_group_size, 256).bit_length() - 1,
        )
        exact_division = native.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self.options = "-w" + " -cl-fp32-correctly-rounded-divide-sqrt" * bool(exact_division)
        self.fingerprint = (native.platform.version, native.name, native.version, native.driver_version, self.options)

    @cached_property
    def _opened(self) -> Any:
        _live.add(self)
        return cl.CommandQueue(cl.Context([self.native]))

    @property
    def commands(self) -> Any:
        """The one in-order queue, made at first use."""
        check_process()
        with _lock:
            return self._opened

    def finish(self) -> None:
        self.commands.finish()


class _Block(cl.Buffer):  # type: ignore[misc]
    """A buffer that weak references can name."""


class OpenclDevice(Device):
    """A device with memory of its own. A CPU needs none: its kernels work on the host's arrays in place."""

    def __init__(self, device_id: str, queue: Queue) -> None:
        self.id, self.name, self._queue = device_id, queue.name, queue
        self.is_discrete = not queue.is_cpu and not queue.native.host_unified_memory

    def allocate(self, nbytes: int) -> Any:
        block = _Block(self._queue.commands.context, cl.mem_flags.READ_WRITE, nbytes)
        _live.add(block)
        return block

    def upload(self, memory: Region, data: Bytes, stream: Stream) -> None:
        cl.enqueue_copy(self._queue.commands, memory.block, data, dst_offset=memory.offset)

    def download(self, memory: Region, data: Bytes, stream: Stream) -> None:
        cl.enqueue_copy(self._queue.commands, data, memory.block, src_offset=memory.offset)

    def synchronize(self, stream: Stream) -> None:
        self._queue.finish()


def queues() -> dict[str, Queue]:
    """By device id, GPUs first. The first CPU is the shared device `cpu`; the others are `opencl:N`."""
    check_process()
    with _lock:
        return _discover()


@cache
def _discover() -> dict[str, Queue]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        raise NotSupportedError("no OpenCL runtime is installed; on Debian, install pocl-opencl-icd") from None
    found: dict[str, Queue] = {}
    for native in (device for platform in platforms for device in _devices_of(platform)):
        is_host = native.type == cl.device_type.CPU and HOST.id not in found
        device_id = HOST.id if is_host else f"opencl:{len(found.keys() - {HOST.id})}"
        found[device_id] = Queue(native, device_id)
    return dict(sorted(found.items(), key=lambda item: not item[1].device.is_discrete))


def _devices_of(platform: Any) -> list[Any]:
    try:
        return [device for device in platform.get_devices() if device.available and device.compiler_available]
    except cl.Error:  # a platform with no device reports that as an error
        return []
