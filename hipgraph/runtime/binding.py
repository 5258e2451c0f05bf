"""Matches a call's keys and arrays to a plan's tensors."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from hipgraph.errors import ExecutionError
from hipgraph.graph import layout
from hipgraph.graph.layout import Shape
from hipgraph.graph.tensor import Tensor
from hipgraph.plugin import ArrayForm, ArrayKind, Memory, Stream, TensorInfo
from hipgraph.runtime.arrays import bad_argument, decode, native
from hipgraph.runtime.discovery import describe_failure

Key = Tensor | int | str


class Directory:
    """Finds some of a plan's tensors by Tensor, uid or name."""

    def __init__(self, role: str, tensors: Sequence[TensorInfo], originals: Sequence[Tensor]) -> None:
        self.role, self.tensors = role, tensors
        self._by_object = WeakKeyDictionary({tensor: slot for slot, tensor in enumerate(originals)})
        self._by_label: dict[object, list[int]] = {}
        for slot, tensor in enumerate(tensors):
            for label in (tensor.uid, tensor.name):
                self._by_label.setdefault(label, []).append(slot)

    def slot(self, key: Key) -> int:
        if isinstance(key, Tensor):
            slots = [self._by_object[key]] if key in self._by_object else []
        else:
            slots = self._by_label.get(key, []) if isinstance(key, str | int | np.integer) else []
        if len(slots) == 1:
            return slots[0]
        if slots:
            uids = ", ".join(str(self.tensors[slot].uid) for slot in slots)
            raise bad_argument(f"the name {key!r} is ambiguous: use one of the uids {uids}")
        known = ", ".join(str(tensor) for tensor in self.tensors[:20]) + (", ..." * (len(self.tensors) > 20))
        raise bad_argument(f"{key!r} is not among the plan's {self.role}: {known or 'it has none'}")

    def label(self, tensor: TensorInfo) -> Any:
        """Its name, or its uid if the name is empty or shared."""
        return tensor.name if tensor.name and len(self._by_label[tensor.name]) == 1 else tensor.uid

    def arrange(self, *sources: Mapping[Any, Any]) -> list[Any]:
        """The values of `sources` by slot. Every tensor must get exactly one."""
        values: list[Any] = [None] * len(self.tensors)
        for source in sources:
            for key, value in source.items():
                slot = self.slot(key)
                if values[slot] is not None:
                    raise bad_argument(f"tensor {self.tensors[slot]} is given twice")
                values[slot] = value
        missing = [str(tensor) for tensor, value in zip(self.tensors, values, strict=True) if value is None]
        if missing:
            raise bad_argument(f"nothing was given for {', '.join(missing)}")
        return values


class Results(Mapping[Any, Any]):
    """A call's outputs, found by Tensor, uid or name."""

    def __init__(self, directory: Directory, arrays: Sequence[Any]) -> None:
        self._directory, self._arrays = directory, arrays

    def __getitem__(self, key: Key) -> Any:
        try:
            return self._arrays[self._directory.slot(key)]
        except ExecutionError as error:
            raise UnknownOutputError(str(error), error.status) from None

    def __iter__(self) -> Iterator[Any]:
        return map(self._directory.label, self._directory.tensors)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Results({dict(self)!r})"


class UnknownOutputError(ExecutionError, KeyError):
    __str__ = ExecutionError.__str__


class Bound(NamedTuple):
    """One array of a call."""

    kind: ArrayKind
    array: Any
    form: ArrayForm
    address: int
    memory: Memory


def bind_array(tensor: TensorInfo, value: Any, stream: Stream) -> Bound:
    try:
        kind, array = native(_scalar_array(tensor, value) if tensor.is_runtime_scalar else value, stream)
        return Bound(kind, array, *kind.inspect(array))
    except Exception as error:
        raise bad_argument(f"tensor {tensor}: {describe_failure(error)}") from error


def _scalar_array(tensor: TensorInfo, value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if not isinstance(value, int | float | np.generic):
        raise bad_argument(f"it is passed by value, so it takes a number, got {type(value).__name__}")
    number = operator.index(value) if tensor.data_type.is_integer else value  # type: ignore[arg-type]
    return np.array([number], tensor.data_type.numpy).reshape(tensor.dim)


def checked_shape(tensor: TensorInfo, bound: Bound, is_output: bool) -> Shape:
    """The array's dims and strides, once its type and access are known to suit `tensor`."""
    try:
        data_type, shape = decode(bound.kind, bound.form)
    except Exception as error:
        raise bad_argument(f"tensor {tensor}: {describe_failure(error)}") from error
    if data_type is not tensor.data_type:
        raise bad_argument(
            f"tensor {tensor} has data type {tensor.data_type.numpy}, but the array has {data_type.numpy}"
        )
    if is_output and not bound.form[4]:
        raise bad_argument(f"tensor {tensor} is an output, but the array is read-only")
    return shape


def fits(shape: Shape, wanted: Shape) -> bool:
    return shape.dim == wanted.dim and layout.same_strides(shape.dim, shape.stride, wanted.stride)


def check_fit(tensor: TensorInfo, shape: Shape) -> None:
    if shape.dim != tensor.dim:
        raise bad_argument(f"tensor {tensor} has shape {tensor.dim}, but the array has {shape.dim}")
    if not fits(shape, tensor.shape):
        raise bad_argument(
            f"tensor {tensor} has the layout of strides {tensor.stride}, but the array has strides {shape.stride}"
        )


def check_disjoint(tensors: Sequence[TensorInfo], arrays: Sequence[Bound], first_output: int) -> None:
    """An output may share no element with another array. Interleaved views of one buffer are fine."""
    spans = sorted(
        (a.form[0], a.address, a.address + t.nbytes, n) for n, (t, a) in enumerate(zip(tensors, arrays, strict=True))
    )
    reaching: list[tuple[str, int, int, int]] = []
    for span in spans:
        device, start, _, slot = span
        reaching = [other for other in reaching if other[0] == device and other[2] > start]
        for _, other_start, _, other in reaching:
            if max(slot, other) >= first_output and _collide(tensors[slot], start, tensors[other], other_start):
                low, high = sorted((slot, other))
                raise bad_argument(f"the array for output {tensors[high]} overlaps the one for {tensors[low]}")
        reaching.append(span)


def _collide(first: TensorInfo, first_address: int, second: TensorInfo, second_address: int) -> bool:
    outlines = _outline(first, first_address), _outline(second, second_address)
    try:
        return np.shares_memory(*outlines, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _outline(tensor: TensorInfo, address: int) -> NDArray[Any]:
    """An array over the tensor's addresses, which may be a device's. It is compared and never read."""
    size = tensor.data_type.itemsize
    interface = {
        "version": 3,
        "typestr": f"V{size}",
        "data": (address + layout.origin(tensor.shape) * size, True),
        "shape": tensor.dim,
        "strides": tuple(stride * size for stride in tensor.stride),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
