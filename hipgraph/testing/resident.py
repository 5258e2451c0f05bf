"""Arrays that stay on any device, with no array library, so that a call copies nothing."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from hipgraph.plugin import HOST, ArrayForm, ArrayKind, Device, Memory, Stream, TensorInfo, raw_bytes
from hipgraph.runtime.discovery import registry

_SPACING = 2**64  # a device's addresses are hidden, so each array claims a range that no other can reach


@dataclass(frozen=True, eq=False)
class ResidentArray:
    device: Device
    tensor: TensorInfo
    block: Any  # keeps the memory allocated
    offset: int = 0  # in bytes


class _ResidentArrays(ArrayKind):
    strides_in_bytes = False

    def claims(self, array: object) -> bool:
        return isinstance(array, ResidentArray)

    def inspect(self, array: ResidentArray) -> tuple[ArrayForm, int, Memory]:
        device, tensor = array.device, array.tensor
        form = device.id, tensor.data_type, tensor.dim, tensor.stride, True
        return form, id(array) * _SPACING + array.offset, device.place(array.block, array.offset, tensor)

    def empty(self, tensor: TensorInfo, like: ResidentArray, stream: Stream) -> Any:
        return resident(like.device, tensor)

    def current_stream(self, array: ResidentArray) -> Stream:
        return array.device.stream(None)


_KIND = _ResidentArrays()


def resident(device: Device, tensor: TensorInfo, contents: NDArray[Any] | None = None) -> Any:
    """An array for `tensor` that plans on `device` take as it is. `contents` must have the tensor's strides."""
    if device is HOST or tensor.is_runtime_scalar:
        return HOST.empty(tensor) if contents is None else contents
    block = device.allocate(tensor.nbytes)
    if contents is not None:
        device.upload(device.place(block, 0, tensor), raw_bytes(contents), device.stream(None))
    return placed(device, block, 0, tensor)


def placed(device: Device, block: Any, offset: int, tensor: TensorInfo) -> Any:
    """The array that starts `offset` bytes into a block of `device`."""
    if device is HOST:
        return HOST.place(block, offset, tensor)
    if _KIND not in registry().array_kinds:
        registry().array_kinds.append(_KIND)
    return ResidentArray(device, tensor, block, offset)
