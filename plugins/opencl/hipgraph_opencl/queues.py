"""The OpenCL devices of this machine, each with its traits, its compiler and a queue."""

import threading
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from hipgraph import compiler
from hipgraph.compiler import Dialect, Target
from hipgraph.errors import NotSupportedError
from hipgraph.plugin import HOST, Device
from hipgraph_opencl.caches import alone_in_pocl, kernel_of
from hipgraph_opencl.device import OpenclDevice
from hipgraph_opencl.dialect import CPU, GPU, NVIDIA
from hipgraph_opencl.process import check_process, live, pinning_threads

MAX_PROGRAMS = 128  # that stay loaded with no plan to use them; PoCL keeps up to some megabytes for each
_lock = threading.Lock()
_PROBE = "kernel void probe(global long* x) { x[0] = (long)x; x[1] = exp((float)x[1]); }"
_CURE = (
    "install a runtime that works here, such as Debian's pocl-opencl-icd or conda-forge's pocl, "
    "and pip uninstall pocl-binary-distribution if pyopencl[pocl] brought it"
)
_NO_DEVICE = "it found no device. PoCL has none if it cannot write its cache; set POCL_CACHE_DIR to a writable folder"


class Queue:
    device: Device  # set by whoever gives it an id

    def __init__(self, native: Any, context: Any = None) -> None:
        """Without a `context`, it makes its own at first use."""
        self.native, self._context = native, context
        self.names = native.platform.name.strip(), native.name.strip()
        self.name = ": ".join(self.names)
        self.is_cpu = bool(native.type & cl.device_type.CPU) and not native.type & cl.device_type.GPU
        self.has_doubles = bool(native.double_fp_config)
        self.max_buffer_bytes: int = native.max_mem_alloc_size // 256 * 256
        # PoCL would allocate at first use, and abort if it could not.
        self.buffer_flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if self.is_cpu else 0)
        self.dialect: Dialect = CPU if self.is_cpu else NVIDIA if _is_recent_nvidia(native) else GPU
        self.target = Target(
            is_gpu=not self.is_cpu,
            cores=native.max_compute_units,
            has_byte_dot=True,
            vector_bytes=max(16, 4 * native.native_vector_width_float) if self.is_cpu else 16,
            max_threads=1 << min(native.max_work_group_size, native.max_work_item_sizes[0], 256).bit_length() - 1,
            local_bytes=native.local_mem_size,
            cache_bytes=native.global_mem_cache_size,
        )
        exact_division = native.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self.options = "-w -cl-std=CL1.2" + " -cl-fp32-correctly-rounded-divide-sqrt" * bool(exact_division)
        # Oclgrind misreads some of what its optimizer emits, and two builds at once corrupt its heap.
        is_oclgrind = self.names[0] == "Oclgrind"
        self.options += " -cl-opt-disable" * is_oclgrind
        self._one_at_a_time = threading.Lock() if is_oclgrind else nullcontext()
        self.fingerprint = (native.platform.version, native.name, native.version, native.driver_version, self.options)
        self.program = lru_cache(MAX_PROGRAMS)(self._load)  # not shared, so that it goes when the context does
        self._lock = threading.Lock()

    @cached_property
    def _opened(self) -> Any:
        live.add(self)
        self._context = self._context or cl.Context([self.native])
        return cl.CommandQueue(self._context, self.native)

    @property
    def commands(self) -> Any:
        """An in-order queue, made at first use."""
        check_process()
        with self._lock:
            return self._opened

    def holds(self, context: Any, native: Any) -> bool:
        """It opens nothing to answer."""
        return bool(self._context is not None and self._context == context and self.native == native)

    @cached_property
    def defect(self) -> str | None:
        """Why the device cannot be used. Once a kernel of its runtime is in the cache, asking opens nothing."""
        native = self.native
        if not (native.available and native.compiler_available):
            return "it is switched off or has no compiler"
        if native.profile != "FULL_PROFILE" and "cles_khr_int64" not in native.extensions.split():
            return "it has no 64-bit integers, which kernels need for offsets and sizes"
        try:
            with _quietly():
                self._binary(_PROBE)
        except cl.Error as error:
            lines = [line.strip() for line in str(error).splitlines()]
            cause = next((line for line in lines if "error" in line), lines[0])
            return f"its runtime cannot build an OpenCL 1.2 kernel ({cause}); {_CURE}"
        return None

    @cached_property
    def is_host(self) -> bool:
        """Whether it is a CPU whose kernels see this process's memory at its own addresses."""

        def ask() -> bytes:
            array, commands = HOST.allocate(64).view(np.int64), self.commands
            array.fill(0)
            buffer = cl.Buffer(commands.context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, 0, array)
            kernel_of(self.program(_PROBE), "probe")(commands, (1,), (1,), buffer).wait()
            return bytes([int(array[0]) == array.ctypes.data])

        return self.is_cpu and compiler.cached(("opencl on the host", *self.fingerprint), ask) == b"\1"

    def programs(self, sources: Iterable[str]) -> dict[str, Any]:
        with _quietly():
            return compiler.in_parallel(self.program, sources)

    def _building(self, source: str) -> AbstractContextManager[Any]:
        return alone_in_pocl(source) if self.names[0] == "Portable Computing Language" else self._one_at_a_time

    def _binary(self, source: str) -> bytes:
        def compile() -> bytes:
            with self._building(source):
                program = cl.Program(self.commands.context, source).build(self.options, [self.native], cache_dir=False)
                return bytes(program.binaries[program.devices.index(self.native)])

        return compiler.cached(("opencl binary", *self.fingerprint, source), compile)

    def _load(self, source: str) -> Any:
        binary = self._binary(source)
        with self._building(source):
            return cl.Program(self.commands.context, [self.native], [binary]).build(self.options, [self.native])


def _quietly() -> AbstractContextManager[None]:
    """NVIDIA's compiler has something to say of every kernel, and pyopencl would pass that on as a warning."""
    return warnings.catch_warnings(action="ignore", category=cl.CompilerWarning)


def _is_recent_nvidia(native: Any) -> bool:
    is_nvidia = "cl_nv_device_attribute_query" in native.extensions.split() and "NVIDIA" in native.platform.name
    return is_nvidia and native.compute_capability_major_nv >= 8


class Listed(NamedTuple):
    place: tuple[int, int]  # of the platform and the device, in OpenCL's own lists
    queue: Queue

    def __str__(self) -> str:
        defect = f" is unusable: {self.queue.defect}" if self.queue.defect else ""
        return f"opencl:{self.place[0]}:{self.place[1]} ({self.queue.name}){defect}"


def listed() -> list[Listed]:
    """Every device, whether it works or not."""
    check_process()
    with _lock:
        return _discover()


def queues() -> dict[str, Queue]:
    """Those that work, by device id, with discrete GPUs first."""
    usable = [queue for _, queue in listed() if not queue.defect]
    if not usable:
        raise NotSupportedError("; ".join(map(str, listed())) or _NO_DEVICE)
    return {queue.device.id: queue for queue in sorted(usable, key=lambda queue: not queue.device.is_discrete)}


def queue_of(device: Device) -> Queue:
    if isinstance(device, OpenclDevice):
        return device.queue
    for _, queue in listed():  # each node asks, and `queues` is slower
        if not queue.defect and queue.device is device:
            return queue
    return queues()[device.id]


@cache
def _discover() -> list[Listed]:
    """The first CPU that works on the host's memory is the shared device `cpu`, and the others are `opencl:N`."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        raise NotSupportedError("no OpenCL runtime is installed; on Debian, install pocl-opencl-icd") from None
    with pinning_threads():
        found = [Listed((p, d), queue) for p, each in enumerate(platforms) for d, queue in enumerate(_on(each))]
    usable = [queue for _, queue in found if not queue.defect]
    if host := next((queue for queue in usable if queue.is_host), None):
        host.device = HOST
        usable.remove(host)
    for number, queue in enumerate(usable):
        queue.device = OpenclDevice(f"opencl:{number}", queue)
    return found


def _on(platform: Any) -> list[Queue]:
    try:
        return [Queue(native) for native in platform.get_devices()]
    except cl.Error:  # a platform with no device reports that as an error
        return []
