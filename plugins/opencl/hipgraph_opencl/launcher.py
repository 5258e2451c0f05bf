"""Enqueues kernels one by one on a device with buffers."""

import struct
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyopencl as cl

from hipgraph.compiler import Kernel
from hipgraph.compiler.grid import grid_of
from hipgraph.errors import ExecutionError
from hipgraph.plugin import Arguments, Launcher, Memory, Runner, Step, Stream, TensorInfo
from hipgraph_opencl.caches import kernel_of

_keeper = ThreadPoolExecutor(1, "hipgraph-opencl")  # holds fragile blocks until their work is done


class Resizer:
    """Hands a call's sizes and scalars to launches, unless they are those of the call before."""

    def __init__(self, launches: Sequence[Any]) -> None:
        self._launches = launches
        self._current: Arguments | None = None

    def __call__(self, arguments: Arguments) -> None:
        if arguments is not self._current:
            self._current = None  # in case one fails
            for launch in self._launches:
                launch.resize(arguments)
            self._current = arguments


class _Launch:
    """One kernel with its arguments set."""

    def __init__(self, kernel: Kernel, program: Any) -> None:
        self.kernel, self.native = kernel, kernel_of(program, kernel.name)
        self.global_size, self.local_size = (0, 0), (kernel.threads, 1)
        self._values: dict[int, bytes] = {}

    def point(self, place: int, buffer: Any, offset: int) -> None:
        self.native.set_arg(2 * place, buffer)
        self._set(2 * place + 1, struct.pack("q", offset))

    def resize(self, arguments: Arguments) -> None:
        kernel = self.kernel
        groups, rows = grid_of(kernel, kernel.group_count(arguments))
        self.global_size = groups * kernel.threads, rows
        for place, packed in enumerate(kernel.packed_params(arguments), 2 * len(kernel.tensors)):
            self._set(place, packed)

    def _set(self, place: int, value: bytes) -> None:
        """pyopencl takes a hundred times longer to set a number than a buffer."""
        if self._values.get(place) != value:
            self.native.set_arg(place, value)
            self._values[place] = value


class _Batch:
    """The launches of consecutive steps."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.written = {tensor for step in steps for tensor in step.writes}
        self.read = {tensor for step in steps for tensor in step.reads}
        self._launches = [_Launch(*step.work) for step in steps]
        self._users: dict[TensorInfo, list[tuple[_Launch, int]]] = {}
        for launch in self._launches:
            for place, tensor in enumerate(launch.kernel.tensors):
                self._users.setdefault(tensor, []).append((launch, place))
        self._buffers: dict[TensorInfo, Any] = {}
        self._resize = Resizer(self._launches)

    def point(self, tensor: TensorInfo, buffer: Any, offset: int = 0) -> None:
        for launch, place in self._users[tensor]:
            launch.point(place, buffer, offset)

    def fix(self, tensor: TensorInfo, buffer: Any, offset: int = 0) -> None:
        """For good. A kernel does not keep its arguments alive."""
        self._buffers[tensor] = buffer
        self.point(tensor, buffer, offset)

    def enqueue(self, commands: Any, arguments: Arguments, awaited: list[Any] | None = None) -> Any:
        """Returns the event of the last kernel."""
        self._resize(arguments)
        is_unordered = commands.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        for launch in self._launches:
            event = cl.enqueue_nd_range_kernel(
                commands, launch.native, launch.global_size, launch.local_size, None, awaited
            )
            awaited = [event] if is_unordered else None
        return event


class DeviceLauncher(Launcher):
    """Enqueues on the call's queue, after the events of the blocks that it touches, and does not wait."""

    def record(
        self, steps: Sequence[Step], owned: Mapping[TensorInfo, Memory], borrowed: Mapping[TensorInfo, int]
    ) -> Runner:
        batch = _Batch(steps)
        for tensor, (block, offset) in owned.items():
            batch.fix(tensor, block.buffer, offset)
        arenas = list({region.block for tensor, region in owned.items() if tensor.data is None})
        results = [slot for tensor, slot in borrowed.items() if tensor in batch.written]

        def run(memories: Sequence[Memory], arguments: Arguments, stream: Stream) -> None:
            blocks = list(arenas)
            for tensor, slot in borrowed.items():
                block, offset = memories[slot]
                if block.is_write_only and tensor in batch.read:
                    raise ExecutionError(
                        f"a kernel reads {tensor}, but its buffer is WRITE_ONLY", "INVALID_VARIANT_PACK"
                    )
                batch.point(tensor, block.buffer, offset)
                blocks.append(block)
            awaited = [event for block in blocks for event in block.events_for(stream)]
            done = batch.enqueue(stream, arguments, awaited)
            stream.flush()  # or another queue might wait for the event for ever
            for block in (*arenas, *(memories[slot].block for slot in results)):
                block.written_by(done, awaited)
            if fragile := [block for block in blocks if block.is_fragile]:
                try:
                    _keeper.submit(lambda _: done.wait(), fragile)
                except RuntimeError:  # it takes no work once the main thread has ended
                    done.wait()

        return run
