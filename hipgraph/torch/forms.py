"""The shape, strides and type that PyTorch expects of each value, with symbolic sizes made concrete."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from hipgraph.graph import layout
from hipgraph.graph.layout import Dims

_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class UnsupportedError(Exception):
    """Why an op stays in PyTorch."""


@dataclass(frozen=True)
class Form:
    shape: Dims
    strides: Dims
    dtype: torch.dtype
    device: torch.device
    offset: int | None  # None if it may differ between calls

    @property
    def dim(self) -> Dims:
        """hipgraph has no rank 0."""
        return self.shape or (1,)

    @property
    def stride(self) -> Dims:
        return self.strides or (1,)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def is_host_scalar(self, beside: torch.device) -> bool:
        """PyTorch lets these into an accelerator's ops, and Dynamo passes changing floats as such."""
        return not self.shape and self.device.type == "cpu" != beside.type

    def allocate(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def conform(self, tensor: Any) -> Any:
        """A copy, if a kernel or a hook gave other strides or another float type than tracing foretold."""
        if tensor is None or tensor.shape != self.shape:  # a kernel's private state, which tracing only sketches
            return tensor
        has_type = tensor.dtype is self.dtype or not self.dtype.is_floating_point
        if has_type and layout.same_strides(self.shape, tensor.stride(), self.strides):
            return tensor
        copy, distinct = self.allocate(), tuple(slice(None if stride else 1) for stride in self.strides)
        copy[distinct] = tensor[distinct]
        return copy


class Symbols:
    """Where a call's inputs show the value of each symbolic size."""

    def __init__(self, graph: fx.Graph) -> None:
        self.sources: dict[Any, tuple[int, str | None, int]] = {}
        nodes = graph.find_nodes(op="placeholder")
        tensors = {slot: value for slot, node in enumerate(nodes) if _is_plain(value := node.meta.get("val"))}
        offsets = {_expression(tensor.storage_offset()) for tensor in tensors.values()}
        for slot, node in enumerate(nodes):
            expression = _expression(node.meta.get("val"))
            if node.users or expression not in offsets:  # where a slice starts is no reason for another plan
                self.sources.setdefault(expression, (slot, None, 0))
        for slot, tensor in tensors.items():
            for method in ("size", "stride"):
                for axis, size in enumerate(getattr(tensor, method)()):
                    self.sources.setdefault(_expression(size), (slot, method, axis))
        self.sources.pop(None, None)

    def read(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        sources = self.sources.values()
        return tuple([getattr(inputs[slot], how)(axis) if how else inputs[slot] for slot, how, axis in sources])


def concrete(value: Any, known: Mapping[Any, int]) -> Any:
    """A traced value as a number, a Form, None, or a list of these."""
    if isinstance(value, list | tuple):
        return [concrete(item, known) for item in value]
    if _is_plain(value):
        shape, strides = (tuple(concrete(sizes, known)) for sizes in (value.shape, value.stride()))
        offset = value.storage_offset()
        return Form(shape, strides, value.dtype, value.device, offset if type(offset) is int else None)
    if type(value) in _SYMBOLIC:
        number = value.node.expr.xreplace(known)
        if getattr(number, "free_symbols", None):
            raise UnsupportedError("a size or number depends on data")
        return _SYMBOLIC[type(value)](number)
    if value is None or isinstance(value, int | float):
        return value
    raise UnsupportedError("it is not on dense tensors")


def main_device(graph: fx.Graph) -> torch.device:
    """The first accelerator that a graph uses, or else the CPU."""
    devices = (value.device for node in graph.nodes if _is_plain(value := node.meta.get("val")))
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not (value.is_nested or value.is_neg())


def _expression(value: Any) -> Any:
    return value.node.expr if isinstance(value, torch.SymInt) and value.node.expr.free_symbols else None
