"""A CUDA or ROCm GPU. Its memory handles are plain addresses, and its streams are raw handles."""

import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

from hipgraph.compiler.grid import folded
from hipgraph.errors import ExecutionError, NotSupportedError
from hipgraph.plugin import Bytes, Device, Memory, Stream, TensorInfo

try:
    import cupy
except ImportError as error:
    message = "CuPy is not usable; install hipgraph-cupy with the extra cuda12, cuda13 or rocm"
    raise NotSupportedError(f"{message} ({str(error).strip().splitlines()[0]})") from error

from hipgraph_cupy import driver
from hipgraph_cupy.arrays import device_id
from hipgraph_cupy.gpu import Binary, Gpu, Job, Program
from hipgraph_cupy.launcher import GpuLauncher, Loaded
from hipgraph_cupy.triton_pool import triton_version

runtime = cupy.cuda.runtime
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_OUT_OF_MEMORY = 2  # in both runtimes
MAX_FUNCTIONS = 1024  # that stay loaded with no plan to use them
_opened = threading.Event()
_forked = threading.Event()
os.register_at_fork(after_in_child=lambda: _forked.set() if _opened.is_set() else None)


def _check_process() -> None:
    if _forked.is_set():
        raise ExecutionError("the GPU was opened before this process forked; use the 'spawn' start method")


class Capture(NamedTuple):
    """The timeline of a stream that the caller is capturing."""

    number: int


class Allocation:
    """Not from CuPy's pool, which would hand the bytes out again while work on another stream still uses them."""

    def __init__(self, device: "GpuDevice", nbytes: int) -> None:
        with device.made_current(), device.outside_capture():
            try:
                self.address: int = runtime.malloc(nbytes)
            except runtime.CUDARuntimeError as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
                _release_idle_memory()
                self.address = runtime.malloc(nbytes)
        weakref.finalize(self, device.free, self.address).atexit = False


def _release_idle_memory() -> None:
    """The pools of array libraries keep all that they ever had."""
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


class GpuDevice(Device):
    is_discrete = True

    def __init__(self, number: int) -> None:
        self.number, self.id = number, device_id(number)
        self._properties = runtime.getDeviceProperties(number)
        self.name = self._properties["name"].decode()
        self.memory_bytes = self._properties["totalGlobalMem"]
        # CuPy's HIP builds do not support stream capture.
        self.replays = not runtime.is_hip and runtime.driverGetVersion() >= driver.LEAST_VERSION
        self.outside_capture = nullcontext if runtime.is_hip else driver.outside_capture
        self._launcher = GpuLauncher(self)
        self._context = -1
        self._function = lru_cache(MAX_FUNCTIONS)(self._load_function)

    @property
    def launcher(self) -> GpuLauncher:
        return self._launcher

    @cached_property
    def gpu(self) -> Gpu:
        facts = self._properties
        if runtime.is_hip:
            architecture, shared = facts["gcnArchName"].decode().partition(":")[0], facts["sharedMemPerBlock"]
        else:
            architecture, shared = f"sm_{facts['major']}{facts['minor']}", facts["sharedMemPerBlockOptin"]
        return Gpu(
            cores=facts["multiProcessorCount"],
            cache_bytes=facts["l2CacheSize"],
            architecture=architecture,
            shared_bytes=shared,
            warp_size=facts["warpSize"],
            overlaps=self.replays and facts["major"] >= 9,
        )

    def is_current(self) -> bool:
        if runtime.is_hip:
            return bool(runtime.getDevice() == self.number)
        return bool(cupy.cuda.driver.ctxGetCurrent() == self._context)

    @contextmanager
    def made_current(self) -> Iterator[None]:
        _check_process()
        had_device = runtime.is_hip or cupy.cuda.driver.ctxGetCurrent()
        previous = runtime.getDevice() if had_device else self.number
        runtime.setDevice(self.number)
        self._context = 0 if runtime.is_hip else cupy.cuda.driver.ctxGetCurrent()
        try:
            yield
        finally:
            runtime.setDevice(previous)

    def most_groups(self, threads: int) -> int:
        """Along one axis of a grid. HIP's limit is on the threads."""
        return (2**32 - 1) // threads if runtime.is_hip else 2**31 - 1

    def load(self, program: Program) -> Loaded:
        if program.kernel.groups.hi > self.most_groups(program.kernel.threads):
            kernel = folded(program.kernel, self.gpu, self.gpu.dialect, "blockIdx.y")
            program = Program(kernel, self.gpu.assemble(Job(kernel.source, is_triton=False)))
        return Loaded(program.kernel, self._function(program.binary, program.kernel.name), program.binary.shared_bytes)

    def _load_function(self, binary: Binary, name: str) -> Any:
        with self.made_current(), self.outside_capture():
            module = cupy.cuda.function.Module()
            module.load(binary.code)
            function = module.get_function(name)
            if binary.shared_bytes and not runtime.is_hip:
                attribute = cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cupy.cuda.driver.funcSetAttribute(function.ptr, attribute, binary.shared_bytes)
        return function

    def allocate(self, nbytes: int) -> Allocation:
        return Allocation(self, nbytes)

    def free(self, address: int) -> None:
        if not _forked.is_set():
            with self.made_current(), self.outside_capture():
                runtime.free(address)  # waits for the work that is queued

    def place(self, block: Allocation | int, offset: int, tensor: TensorInfo) -> int:
        return (block.address if isinstance(block, Allocation) else block) + offset

    def upload(self, memory: Memory, data: Bytes, stream: Stream) -> None:
        self._copy(memory, data.ctypes.data, data.nbytes, runtime.memcpyHostToDevice, stream)

    def download(self, memory: Memory, data: Bytes, stream: Stream) -> None:
        self._copy(data.ctypes.data, memory, data.nbytes, runtime.memcpyDeviceToHost, stream)

    def _copy(self, target: int, source: int, nbytes: int, direction: int, stream: Stream) -> None:
        if self.is_recording(self.timeline(stream)):
            raise ExecutionError("data cannot move between host and device while the stream is being captured")
        with self.made_current():
            runtime.memcpyAsync(target, source, nbytes, direction, stream)
            runtime.streamSynchronize(stream)

    def synchronize(self, stream: Stream) -> None:
        with self.made_current():
            runtime.streamSynchronize(stream)

    def stream(self, given: Any) -> int:
        """Takes a CuPy or PyTorch stream, a raw handle, or any object with `__cuda_stream__`."""
        if given is None:
            _check_process()
            return int(cupy.cuda.get_current_stream(self.number).ptr)
        if hasattr(given, "__cuda_stream__"):
            return int(given.__cuda_stream__()[1])
        handle = getattr(given, "cuda_stream", given)
        if type(handle) is not int or handle < 0:
            raise ExecutionError(f"stream= takes a CuPy or PyTorch stream or a raw handle, got {given!r}", "BAD_PARAM")
        return handle

    def new_stream(self) -> object:
        with self.made_current():
            return cupy.cuda.Stream(non_blocking=True)

    def timeline(self, stream: Stream) -> Hashable:
        _check_process()
        if stream <= _LEGACY_STREAM:  # which cannot be captured
            return None
        if runtime.is_hip:
            return (stream, threading.get_ident()) if stream == _PER_THREAD_STREAM else stream
        return Capture(driver.capture_id(stream)) if runtime.streamIsCapturing(stream) else driver.stream_id(stream)

    def is_recording(self, timeline: Hashable) -> bool:
        return isinstance(timeline, Capture)

    def fence(self, stream: Stream) -> Callable[[], None] | None:
        if self.is_recording(self.timeline(stream)):
            return None
        with nullcontext() if self.is_current() else self.made_current():
            event = cupy.cuda.Event(block=True, disable_timing=True)
            runtime.eventRecord(event.ptr, stream)
        return partial(self._wait, event)

    def _wait(self, event: Any) -> None:
        with self.made_current(), self.outside_capture():
            event.synchronize()

    def time(self, run: Callable[[], object], repeats: int) -> float:
        with self.made_current():
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            for _ in range(repeats):
                run()
            end.record()
            end.synchronize()
            return float(cupy.cuda.get_elapsed_time(start, end)) / 1000 / repeats


def library_versions() -> object:
    return cupy.__version__, runtime.runtimeGetVersion(), runtime.driverGetVersion(), triton_version()


def devices() -> Sequence[GpuDevice]:
    _check_process()
    return _discover()


@cache
def _discover() -> Sequence[GpuDevice]:
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise NotSupportedError(f"there is no usable GPU or driver ({error})") from None
    _opened.set()
    return [GpuDevice(number) for number in range(count)]
