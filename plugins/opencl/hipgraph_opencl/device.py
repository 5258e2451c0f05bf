"""A device whose memory is OpenCL buffers, and whose streams are pyopencl's queues."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from hipgraph.errors import ExecutionError
from hipgraph.plugin import Bytes, Device, Region, Stream
from hipgraph_opencl.process import check_process, live

if TYPE_CHECKING:
    from hipgraph_opencl.queues import Queue


class Block:
    """A buffer, and the events that its contents wait for. For a caller's array they are the array's own list."""

    def __init__(self, buffer: Any, events: list[Any], home: Any = None) -> None:
        """`home` is the queue of a caller's array."""
        self.buffer, self.events, self._home, flags = buffer, events, home, buffer.flags
        self.is_write_only = bool(flags & cl.mem_flags.WRITE_ONLY)
        # OpenCL keeps a buffer until its work is done. A pool's bytes, or the host's, go with the Python object.
        self.is_fragile = not isinstance(buffer, cl.Buffer) or bool(flags & cl.mem_flags.USE_HOST_PTR)

    def events_for(self, commands: Any) -> list[Any]:
        """A queue may hold work back until it is flushed, and another that waits for that work does not flush it."""
        if self.events and self._home is not None and self._home != commands:
            self._home.flush()
        return self.events

    def written_by(self, event: Any, awaited: Sequence[Any]) -> None:
        """`event` stands in for those that it awaited. pyopencl's `add_event` would block once the list is long.

        Dropping the event of a copy to or from the host blocks too, so those stay.
        """
        self.events[:] = [*(e for e in self.events if e not in awaited or isinstance(e, cl.NannyEvent)), event]


class OpenclDevice(Device):
    """The device `cpu` is not one of these: its kernels work on the host's arrays in place."""

    def __init__(self, device_id: str, queue: "Queue") -> None:
        self.id, self.name, self.queue = device_id, queue.name, queue
        self.is_discrete = not queue.is_cpu and not queue.native.host_unified_memory
        self.max_block_bytes, self.memory_bytes = queue.max_buffer_bytes, queue.native.global_mem_size

    def allocate(self, nbytes: int) -> Block:
        block = Block(cl.Buffer(self.queue.commands.context, self.queue.buffer_flags, nbytes), [])
        live.add(block)
        return block

    def borrow(self, buffer: Any, events: list[Any], home: Any) -> Block:
        """For a caller's array."""
        return Block(buffer, events, home)

    def upload(self, memory: Region, data: Bytes, stream: Stream) -> None:
        block, commands = memory.block, self.stream(stream)
        cl.enqueue_copy(commands, block.buffer, data, dst_offset=memory.offset, wait_for=block.events_for(commands))

    def download(self, memory: Region, data: Bytes, stream: Stream) -> None:
        block, commands = memory.block, self.stream(stream)
        cl.enqueue_copy(commands, data, block.buffer, src_offset=memory.offset, wait_for=block.events_for(commands))

    def synchronize(self, stream: Stream) -> None:
        self.stream(stream).finish()

    def stream(self, given: Any) -> Any:
        if given is None:
            return self.queue.commands
        if not isinstance(given, cl.CommandQueue):
            raise ExecutionError(f"stream= takes a pyopencl CommandQueue on {self.id}, got {given!r}", "BAD_PARAM")
        if not self.queue.holds(given.context, given.device):
            raise ExecutionError(
                f"stream= is a queue of another OpenCL context or device than {self.id}, where the plan runs; "
                "build for that queue with build(device=queue)",
                "BAD_PARAM",
            )
        return given

    def new_stream(self) -> object:
        return cl.CommandQueue(self.stream(None).context, self.queue.native)

    def timeline(self, stream: Stream) -> Hashable:
        check_process()
        return int(stream.int_ptr)
