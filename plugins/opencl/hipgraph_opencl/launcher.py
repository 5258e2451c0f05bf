"""Compiles a part's kernels, and enqueues them."""

import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import pyopencl as cl

from hipgraph import compiler
from hipgraph.compiler import Kernel
from hipgraph.plugin import (
    HOST,
    Arguments,
    GraphView,
    Launcher,
    Memory,
    Region,
    Runner,
    Step,
    Stream,
    TensorInfo,
    raw_bytes,
)
from hipgraph_opencl.queues import Queue, check_process


def build_steps(part: GraphView, queue: Queue) -> list[Step]:
    stages = compiler.fused_stages(part, queue.target)
    kernels = [compiler.c_kernel(stage, queue.target, queue.dialect) for stage in stages]
    programs = compiler.in_parallel(lambda source: program_for(source, queue), (kernel.source for kernel in kernels))
    launcher = Enqueuer(queue, {*part.inputs, *part.outputs})
    return [kernel.step((kernel, programs[kernel.source]), launcher) for kernel in kernels]


@lru_cache(maxsize=1024)
def program_for(source: str, queue: Queue) -> Any:
    context = queue.commands.context

    def compile() -> bytes:
        program = cl.Program(context, source).build(queue.options, cache_dir=False)
        return bytes(program.get_info(cl.program_info.BINARIES)[0])

    binary = compiler.cached(("opencl", *queue.fingerprint, source), compile)
    return cl.Program(context, [queue.native], [binary]).build(queue.options)


class _Launch:
    """One kernel with its arguments set."""

    def __init__(self, kernel: Kernel, program: Any) -> None:
        self.kernel, self.native = kernel, cl.Kernel(program, kernel.name)
        self.global_size, self.local_size = (0,), (kernel.threads,)

    def point(self, place: int, region: Region) -> None:
        self.native.set_arg(2 * place, region.block)
        self.native.set_arg(2 * place + 1, struct.pack("q", region.offset))

    def resize(self, arguments: Arguments) -> None:
        kernel = self.kernel
        self.global_size = (kernel.group_count(arguments) * kernel.threads,)
        for place, packed in enumerate(kernel.packed_params(arguments), 2 * len(kernel.tensors)):
            self.native.set_arg(place, packed)


class Enqueuer(Launcher):
    def __init__(self, queue: Queue, boundary: set[TensorInfo]) -> None:
        self._queue, self._boundary = queue, boundary

    def record(
        self, steps: Sequence[Step], owned: Mapping[TensorInfo, Memory], borrowed: Mapping[TensorInfo, int]
    ) -> Runner:
        commands, on_host = self._queue.commands, self._queue.device is HOST
        launches = [_Launch(*step.work) for step in steps]
        written = {tensor for step in steps for tensor in step.writes}
        # OpenCL may cache host memory, so what the host also touches is lent to it anew for each call.
        lent = [t for t in owned if on_host and t in self._boundary and t.data is None]
        users: dict[TensorInfo, list[tuple[_Launch, int]]] = {tensor: [] for tensor in (*borrowed, *lent)}
        fixed = {t: self._region(memory, t in written) for t, memory in owned.items() if t not in users}
        for launch in launches:
            for place, tensor in enumerate(launch.kernel.tensors):
                if tensor in fixed:
                    launch.point(place, fixed[tensor])
                else:
                    users[tensor].append((launch, place))
        sized_for: list[Arguments | None] = [None]

        def run(memories: Sequence[Memory], arguments: Arguments, stream: Stream) -> None:
            check_process()
            regions = {
                t: self._region(memories[borrowed[t]] if t in borrowed else owned[t], t in written) for t in users
            }
            for tensor, region in regions.items():
                for launch, place in users[tensor]:
                    launch.point(place, region)
            if arguments is not sized_for[0]:
                for launch in launches:
                    launch.resize(arguments)
                sized_for[0] = arguments
            try:
                for launch in launches:
                    cl.enqueue_nd_range_kernel(commands, launch.native, launch.global_size, launch.local_size)
                if on_host:
                    for tensor in written & regions.keys():
                        _return_to_host(commands, regions[tensor].block)
            finally:
                if on_host:
                    commands.finish()

        run.keeps_alive = fixed  # type: ignore[attr-defined]
        return run

    def _region(self, memory: Memory, is_written: bool) -> Region:
        if isinstance(memory, Region):
            return memory
        access = cl.mem_flags.READ_WRITE if is_written else cl.mem_flags.READ_ONLY
        context = self._queue.commands.context
        return Region(cl.Buffer(context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=raw_bytes(memory)), 0)


def _return_to_host(commands: Any, buffer: Any) -> None:
    """Reading a buffer into its own host memory is the specified way to make that memory current."""
    cl.enqueue_copy(commands, buffer.hostbuf, buffer, is_blocking=False)
