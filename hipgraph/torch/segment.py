"""One hipgraph graph while it is being filled, and its border with PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hipgraph import ops
from hipgraph.api import Graph
from hipgraph.graph import layout
from hipgraph.graph.data_type import STANDARD_TYPES
from hipgraph.graph.pruning import prune
from hipgraph.graph.tensor import Tensor
from hipgraph.torch.forms import Form
from hipgraph.torch.launch import Launch
from hipgraph.torch.options import Options

# Not the float8 types: PyTorch's conversions overflow to NaN where hipgraph's saturate.
TYPES = {getattr(torch, data_type.numpy.name): data_type for data_type in STANDARD_TYPES}


@dataclass(frozen=True)
class Value:
    form: Form
    tensor: Tensor | None  # None if it has no elements, no meaning, or a type or device that a plan cannot hold


def unshaped(x: Tensor) -> Tensor:
    """The tensor that x is a reshape of, or else x."""
    return x.producer.inputs["x"] if x.producer and isinstance(x.producer.op, ops.Reshape) else x


class Segment:
    def __init__(self, device: torch.device, options: Options) -> None:
        self.graph, self.device, self._options = Graph("torch"), device, options
        self._sources: dict[Tensor, tuple[Any, Form]] = {}

    def read(self, form: Form, source: Any, constant: torch.Tensor | None = None) -> Tensor | None:
        """A tensor for a value from outside. `build` hands `source` back if the plan needs it."""
        if form.is_empty or form.dtype not in TYPES:
            return None
        if constant is not None:
            return self.graph.constant(constant.detach())
        is_host_scalar = form.is_host_scalar(self.device)
        if form.device != self.device and not is_host_scalar:
            return None
        tensor = self.graph.tensor(form.dim, form.stride, TYPES[form.dtype], name=str(source))
        self._sources[tensor] = source, form
        if is_host_scalar:  # by value, since a copy could not be captured
            return self.graph.cast(tensor.set_as_runtime_parameter(), TYPES[form.dtype])
        return tensor

    def build(self, results: Sequence[Value]) -> tuple[Launch, list[Any]]:
        """The call that computes `results`, and the sources of its arguments."""
        outputs = [self._output(value.tensor, value.form) for value in results if value.tensor]
        prune(self.graph, outputs)  # or calls would pass inputs for abandoned translations and unread results
        family = "rocm" if torch.version.hip and self.device.type == "cuda" else self.device.type
        device = family if family == "cpu" else f"{family}:{self.device.index}"
        plan = self.graph.build(self._options.engine, device, autotune=self._options.autotune)
        by_uid = {tensor.uid: tensor for tensor in (*plan.inputs, *plan.outputs)}
        tensors = [by_uid[tensor.uid] for tensor in (*self.graph.inputs, *outputs)]
        inputs = [self._sources[tensor] for tensor in self.graph.inputs]
        launch = Launch(plan, tensors, [form for _, form in inputs], [value.form for value in results])
        return launch, [source for source, _ in inputs]

    def _output(self, tensor: Tensor, form: Form) -> Tensor:
        source = unshaped(tensor)
        if source.is_virtual and layout.same_strides(form.dim, form.stride, layout.packed(form.dim).stride):
            return source.set_stride(layout.packed(source.dim).stride).set_output()  # the same bytes, with no copy
        if not tensor.is_virtual:  # an input, or another result: PyTorch expects memory of its own
            tensor = self.graph.identity(tensor)
        return tensor.set_stride(form.stride).set_output()
