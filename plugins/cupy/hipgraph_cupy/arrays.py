"""CuPy's arrays, and through them any other library's GPU arrays."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from hipgraph.plugin import SMALL_TYPES, ArrayForm, ArrayKind, Memory, Stream, TensorInfo, layout


@cache
def device_id(number: int) -> str:
    import cupy

    return f"{'rocm' if cupy.cuda.runtime.is_hip else 'cuda'}:{number}"


class CupyArrays(ArrayKind):
    def claims(self, array: object) -> bool:
        return "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray)

    def inspect(self, array: Any) -> tuple[ArrayForm, int, Memory]:
        data, dim, strides = array.data, array.shape, array.strides
        address = data.ptr if array._c_contiguous else data.ptr - layout.origin(layout.Shape(dim, strides))
        return (device_id(data.device_id), array.dtype, dim, strides, True), address, address

    def empty(self, tensor: TensorInfo, like: Any, stream: Stream) -> Any:
        cupy, size, number = sys.modules["cupy"], tensor.data_type.itemsize, like.data.device_id
        if stream is None and number == cupy.cuda.runtime.getDevice():
            memory = cupy.cuda.alloc(tensor.nbytes)
        else:
            with _scope(number, stream):
                memory = cupy.cuda.alloc(tensor.nbytes)
        if min(tensor.stride) < 0:
            memory += layout.origin(tensor.shape) * size
        dtype = "uint8" if tensor.data_type in SMALL_TYPES else tensor.data_type.numpy
        return cupy.ndarray(tensor.dim, dtype, memory, [stride * size for stride in tensor.stride])

    def current_stream(self, array: Any) -> Stream:
        return sys.modules["cupy"].cuda.get_current_stream(array.data.device_id).ptr

    def adopt(self, array: Any, device: str, stream: Stream) -> Any:
        family, _, number = device.partition(":")
        if family not in ("cuda", "rocm"):
            return None
        import cupy

        with _scope(int(number), stream):  # DLPack orders the producer's work before the current stream's
            return cupy.from_dlpack(array)


@contextmanager
def _scope(number: int, stream: Stream) -> Iterator[None]:
    """Makes a device, and a stream if one is given, CuPy's current ones.

    CuPy's own `with` would go back to the enclosing `with`, and so undo a caller's `use()`.
    """
    cuda = sys.modules["cupy"].cuda
    device, previous = cuda.runtime.getDevice(), cuda.get_current_stream(number)
    cuda.runtime.setDevice(number)
    try:
        if stream is not None:
            (cuda.Stream.from_external(_Handle(stream)) if stream else cuda.Stream.null).use()
        yield
    finally:
        previous.use()
        cuda.runtime.setDevice(device)


class _Handle(int):
    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)
