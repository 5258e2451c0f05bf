"""A cuDNN graph as plain data, so that equal groups share one plan and none of this needs cuDNN."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hipgraph.errors import NotSupportedError
from hipgraph.plugin import DataType, NodeInfo, TensorInfo, layout

Shape = layout.Shape
FIRST_UID = 1000  # above those that the frontend hands out as it goes


class Named(NamedTuple):
    """A member of one of the frontend's enums."""

    enum: str
    member: str


class Slot(NamedTuple):
    """A tensor of the cuDNN graph."""

    uid: int
    shape: Shape
    data_type: DataType
    is_virtual: bool = False
    value: float | None = None  # of a scalar that is passed from the host


class Call(NamedTuple):
    method: str
    arguments: tuple[tuple[str, object], ...]
    results: tuple[Slot | None, ...]


def require(is_met: object, reason: str) -> None:
    if not is_met:
        raise NotSupportedError(reason)


class Recipe:
    def __init__(self, views: Sequence[NodeInfo]) -> None:
        self.calls: list[Call] = []
        self.reads: dict[int, TensorInfo] = {}  # by uid
        self.writes: dict[int, TensorInfo] = {}
        self._sources = {view.outputs["y"]: view.inputs["x"] for view in views}
        self._count = FIRST_UID

    def call(self, method: str, results: Sequence[Slot | None], **arguments: object) -> None:
        self.calls.append(Call(method, tuple(arguments.items()), tuple(results)))

    def read(self, tensor: TensorInfo, shape: Shape) -> Slot:
        """`tensor` as cuDNN is to see it. A constant is repacked if `shape` has another layout."""
        if tensor.data is not None:
            data = np.empty(tensor.data.size, tensor.data.dtype)
            strides = [s * data.itemsize for s in shape.stride]
            packed = np.ndarray(shape.dim, data.dtype, data, 0, strides)
            packed[...] = tensor.data.reshape(shape.dim)
            return self._bound(self.reads, replace(tensor, dim=shape.dim, stride=shape.stride, data=packed), shape)
        source = self._sources.get(tensor, tensor)
        require(not source.is_runtime_scalar, f"{source} is a run-time scalar")
        return self._bound(self.reads, source, shape)

    def write(self, tensor: TensorInfo | None, shape: Shape) -> Slot:
        """A result that the graph does not want goes to scratch."""
        return self._bound(self.writes, tensor or TensorInfo(*shape, DataType.FLOAT, "scratch"), shape)

    def virtual(self, shape: Shape) -> Slot:
        return self._slot(shape, DataType.FLOAT)._replace(is_virtual=True)

    def scalar(self, tensor: TensorInfo, rank: int) -> Slot:
        if tensor.data is None:
            raise NotSupportedError(f"{tensor} must be a constant")
        return self._slot(layout.packed((1,) * rank), DataType.FLOAT)._replace(value=float(tensor.data.item()))

    def _bound(self, table: dict[int, TensorInfo], tensor: TensorInfo, shape: Shape) -> Slot:
        require(tensor.data_type in (DataType.HALF, DataType.BFLOAT16, DataType.FLOAT), f"{tensor} is not a float")
        require(tensor.alignment % 16 == 0, f"{tensor} is not aligned to 16 bytes")
        require(tensor.ragged_offset_uid is None, f"{tensor} is ragged")
        require(math.prod(tensor.dim) < 2**31, f"{tensor} has 2**31 elements or more")
        slot = self._slot(shape, tensor.data_type)
        table[slot.uid] = tensor
        return slot

    def _slot(self, shape: Shape, data_type: DataType) -> Slot:
        self._count += 1
        return Slot(self._count, shape, data_type)
