"""The array libraries that the core knows: NumPy, PyTorch, and any other through DLPack."""

import sys
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipgraph.errors import ExecutionError, HipgraphError, InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.layout import Shape
from hipgraph.plugin import HOST, ArrayForm, ArrayKind, DataType, Memory, Stream, TensorInfo, raw_bytes
from hipgraph.plugin.device import address_of
from hipgraph.runtime import dlpack
from hipgraph.runtime.discovery import describe_failure, registry
from hipgraph.runtime.transfer import transfer


def bad_argument(message: str) -> ExecutionError:
    return ExecutionError(message, "INVALID_VARIANT_PACK")


class NumpyArrays(ArrayKind):
    def claims(self, array: object) -> bool:
        is_masked = "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray)  # its mask would be ignored
        return isinstance(array, np.ndarray) and not is_masked

    def inspect(self, array: NDArray[Any]) -> tuple[ArrayForm, int, Memory]:
        array = np.asarray(array)
        flags, strides = array.flags, array.strides
        is_reversed = not flags.c_contiguous and min(strides) < 0
        address = address_of(raw_bytes(array) if is_reversed else array)
        return (HOST.id, array.dtype, array.shape, strides, flags.writeable), address, array

    def empty(self, tensor: TensorInfo, like: Any, stream: Stream) -> NDArray[Any]:
        return HOST.empty(tensor)

    def adopt(self, array: Any, device: str, stream: Stream) -> Any:
        if device != HOST.id:
            return None
        try:
            return np.from_dlpack(array)
        except (BufferError, RuntimeError):
            if not hasattr(array, "__array__"):
                raise
        # DLPack cannot carry ml_dtypes' types into NumPy. A direct conversion can, but it may copy and so lose writes.
        converted = np.asarray(array).view()
        converted.flags.writeable = False
        return converted


class TorchTensors(ArrayKind):
    strides_in_bytes = False

    def claims(self, array: object) -> bool:
        return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)

    def inspect(self, array: Any) -> tuple[ArrayForm, int, Memory]:
        if array.is_neg():
            raise bad_argument("it is a lazily negated view; call resolve_neg() on it")
        address = memory = array.data_ptr()
        dim, stride, size = tuple(array.shape), array.stride(), array.itemsize
        room = array.untyped_storage().nbytes() - array.storage_offset() * size if address else 0
        if room < array.nbytes and room < layout.span(Shape(dim, stride)) * size and not array.is_meta:
            raise bad_argument("its storage has been freed or shrunk, or it only wraps other tensors")
        if array.is_cuda:
            device = _gpu_id(array.get_device())
        elif array.is_cpu:
            carrier, dtype = _host_types(array.dtype)
            device, memory = HOST.id, array.view(carrier).numpy().view(dtype)
        else:
            device = str(array.device)
        return (device, array.dtype, dim, stride, True), address, memory

    def empty(self, tensor: TensorInfo, like: Any, stream: Stream) -> Any:
        torch = sys.modules["torch"]
        if min(tensor.stride) < 0:
            raise bad_argument(f"PyTorch cannot hold output {tensor}, whose strides {tensor.stride} are negative")
        if stream is None or not like.is_cuda:
            return torch.empty_strided(
                tensor.dim, tensor.stride, dtype=_torch_type(tensor.data_type), device=like.device
            )
        cuda = torch.cuda
        with cuda.stream(cuda.ExternalStream(stream, like.device) if stream else cuda.default_stream(like.device)):
            return self.empty(tensor, like, None)

    def current_stream(self, array: Any) -> Stream:
        return sys.modules["torch"]._C._cuda_getCurrentRawStream(array.get_device()) if array.is_cuda else None

    def anchor(self, array: Any) -> object:
        return array.untyped_storage()


@cache
def _gpu_id(number: int) -> str:
    return f"{'rocm' if sys.modules['torch'].version.hip else 'cuda'}:{number}"


@cache
def _torch_type(data_type: DataType) -> Any:
    """uint8 for those that it lacks. Its int4 is only a name, with no ops."""
    torch = sys.modules["torch"]
    return torch.uint8 if data_type is DataType.INT4 else getattr(torch, data_type.numpy.name, torch.uint8)


@cache
def _host_types(torch_type: Any) -> tuple[Any, np.dtype[Any]]:
    """An integer type of the same width, which NumPy can take and autograd ignores, and the type that it stands for."""
    dtype = DataType.parse(torch_type).numpy
    return getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"), dtype


NUMPY = NumpyArrays()
_OWN_KINDS = (NUMPY, TorchTensors())
_kind_by_type: dict[type, ArrayKind] = {}


def native(array: Any, stream: Stream = None) -> tuple[ArrayKind, Any]:
    """The kind of `array`, and the array itself. One known only through DLPack is wrapped, with no copy."""
    if kind := _kind_by_type.get(type(array)):
        return kind, array
    kinds = (*_OWN_KINDS, *registry().array_kinds)
    for kind in kinds:
        if kind.claims(array):
            return _kind_by_type.setdefault(type(array), kind), array
    if not hasattr(array, "__dlpack_device__") or isinstance(array, np.ndarray):
        raise bad_argument(f"expected a NumPy, CuPy, PyTorch or DLPack array, got {type(array).__name__}")
    device = dlpack.device_of(array)
    for kind in kinds:
        if (adopted := kind.adopt(array, device, stream)) is not None:
            return kind, adopted
    raise bad_argument(f"no installed provider takes arrays on {device}")


def is_array(value: object) -> bool:
    """Whether it is meant as one. NumPy's scalars are numbers."""
    if type(value) in _kind_by_type or hasattr(value, "__dlpack_device__"):
        return not isinstance(value, np.generic | type)
    return not isinstance(value, int | float | str | None) and any(
        kind.claims(value) for kind in registry().array_kinds
    )


def in_kind_of(model: Any, result: Any) -> Any:
    """A native result in the library of `model`, an array that came in through DLPack."""
    if not hasattr(model, "__array_namespace__"):
        return result
    namespace = model.__array_namespace__()
    return namespace.asarray(result) if isinstance(result, np.ndarray) else namespace.from_dlpack(result)


def decode(kind: ArrayKind, form: ArrayForm) -> tuple[DataType, Shape]:
    _, dtype, dim, strides, _ = form
    if not getattr(dtype, "isnative", True):
        raise bad_argument(f"its type {dtype} is byte-swapped")
    data_type = DataType.parse(dtype)
    unit = data_type.itemsize if kind.strides_in_bytes else 1
    if any(stride % unit for stride, d in zip(strides, dim, strict=True) if d > 1):
        raise bad_argument(f"its strides of {strides} bytes are not whole elements")
    return data_type, Shape(dim, tuple(stride // unit for stride in strides))


def describe(array: Any) -> tuple[str, TensorInfo]:
    """The device and form of any array."""
    try:
        kind, array = native(array)
        form = kind.inspect(array)[0]
        data_type, shape = decode(kind, form)
    except Exception as error:
        raise HipgraphError(f"cannot use this array: {describe_failure(error)}", "INVALID_VALUE") from error
    return form[0], TensorInfo(*shape, data_type)


def snapshot(array: Any) -> NDArray[Any]:
    """A dense, read-only copy on the host, in the axis order of the original."""
    device_id, tensor = describe(array)
    tensor = tensor if tensor.dim else TensorInfo((1,), (1,), tensor.data_type)  # graphs have no rank 0
    if 0 in tensor.dim:
        raise InvalidGraphError(f"a constant needs at least one element, but its dims are {tensor.dim}")
    kind, array = native(array)
    memory = kind.inspect(array)[2]
    if device_id != HOST.id:
        pairs = registry().on_device(device_id)
        if not pairs:
            raise bad_argument(f"no installed provider reads arrays on {device_id}")
        source, memory = (pairs[0][1], memory, kind.current_stream(array)), HOST.empty(tensor)
        transfer(tensor, source, (HOST, memory, None))
    copy = HOST.empty(TensorInfo(*layout.like(tensor.shape, tensor.dim), tensor.data_type))
    copy[...] = memory
    copy.flags.writeable = False
    return copy
