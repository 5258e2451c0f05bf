"""pyopencl's arrays."""

import sys
from typing import Any

import numpy as np

from hipgraph.errors import ExecutionError
from hipgraph.plugin import ArrayForm, ArrayKind, Memory, Region, Stream, TensorInfo, layout
from hipgraph.plugin.view import VECTOR_ALIGNMENT


class OpenclArrays(ArrayKind):
    def claims(self, array: object) -> bool:
        return "pyopencl.array" in sys.modules and isinstance(array, sys.modules["pyopencl.array"].Array)

    def inspect(self, array: Any) -> tuple[ArrayForm, int, Memory]:
        from hipgraph_opencl.contexts import device_for

        cl, buffer, device = sys.modules["pyopencl"], array.base_data, device_for(array.queue or array.context)
        form = device.id, array.dtype, array.shape, array.strides
        if not array.size:
            return (*form, True), 0, None
        if not isinstance(buffer, cl.MemoryObjectHolder):
            raise ExecutionError("it is in shared virtual memory (SVM); make it with the default allocator or a pool")
        reaches = [(dim - 1) * stride for dim, stride in zip(array.shape, array.strides, strict=True)]
        start = int(array.offset + sum(reach for reach in reaches if reach < 0))
        if start < 0 or start + sum(map(abs, reaches)) + array.dtype.itemsize > buffer.size:
            raise ExecutionError(f"its offset and strides reach outside its buffer of {buffer.size:,} bytes")
        memory = Region(device.borrow(buffer, array.events, array.queue), start)
        return (*form, not buffer.flags & cl.mem_flags.READ_ONLY), _address(buffer) + start, memory

    def empty(self, tensor: TensorInfo, like: Any, stream: Stream) -> Any:
        from hipgraph_opencl.contexts import device_for

        cl, size, queue = sys.modules["pyopencl"], tensor.data_type.itemsize, stream or like.queue
        # A pool hands out bytes that work on its own queue may still be using.
        allocator = like.allocator if queue == like.queue else None
        nbytes, owner = tensor.nbytes, queue or like.context
        return cl.array.Array(
            owner,
            tensor.dim,
            tensor.data_type.numpy,
            allocator=allocator,
            data=allocator(nbytes)
            if allocator
            else cl.Buffer(like.context, device_for(owner).queue.buffer_flags, nbytes),
            offset=layout.origin(tensor.shape) * size,
            strides=tuple(stride * size for stride in tensor.stride),
        )

    def current_stream(self, array: Any) -> Stream:
        if array.queue:
            return array.queue
        from hipgraph_opencl.contexts import device_for

        return device_for(array.context).stream(None)


def _address(buffer: Any) -> int:
    """Enough to judge alignment and overlap. OpenCL hides addresses, so each buffer gets a range of its own."""
    if (parent := buffer.associated_memobject) is not None:
        return _address(parent) + int(buffer.offset)
    if not buffer.flags & sys.modules["pyopencl"].mem_flags.USE_HOST_PTR:
        return int(buffer.int_ptr) << 64
    address = int(buffer.get_host_array((1,), np.uint8).ctypes.data)
    if address % VECTOR_ALIGNMENT:  # kernels would see it so, or in an aligned copy, as the runtime likes
        raise ExecutionError(f"its buffer wraps host memory that is not aligned to {VECTOR_ALIGNMENT} bytes")
    return address
