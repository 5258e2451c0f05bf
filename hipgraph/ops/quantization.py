"""Quantize and dequantize nodes, and their insertion around quantized tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack

import numpy as np

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Shape
from hipgraph.graph.node import Node, Op, type_of
from hipgraph.graph.quantization import Quantization
from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Form, Tensor
from hipgraph.ops.builder import Builder, NodeOptions
from hipgraph.ops.rules import checked_axis

_STORAGE_TYPES = (DataType.UINT8, DataType.INT8, DataType.INT32)
_UNQUANTIZED = "::REAL"  # ends the name of what an op writes in place of a quantized tensor
_INSERTED = "::DEQUANTIZE"  # ends the name of a node that readers share; the user's own are the user's to edit


@dataclass(frozen=True)
class Affine(Op):
    quantization: Quantization

    @property
    def real_valued(self) -> bool:
        return True

    def shapes(self, node: Node) -> dict[str, Shape]:
        x, q = node.inputs["x"], self.settled(node).quantization
        if q.axis is not None and len(q.scale) != x.dim[q.axis]:
            raise InvalidGraphError(f"{len(q.scale)} scales do not fit axis {q.axis} of {x.dim}")
        return {"y": layout.copied(x.shape)}

    def settled(self, node: Node) -> Self:
        q = self.quantization
        if q.axis is None:
            return self
        axis = checked_axis(q.axis, node.inputs["x"].dim)
        return replace(self, quantization=Quantization(q.scale, q.zero_point, axis))

    def check_storage(self, data_type: DataType) -> None:
        if data_type not in _STORAGE_TYPES:
            raise InvalidGraphError(f"a quantized tensor is uint8, int8 or int32, got {data_type}")
        limits = np.iinfo(data_type.numpy)
        for zero in self.quantization.zero_point:
            if not limits.min <= zero <= limits.max:
                raise InvalidGraphError(f"zero point {zero} is outside the range of {data_type}")


@dataclass(frozen=True)
class Quantize(Affine):
    method, label = "quantize", "Quantize"

    def fixed_types(self, node: Node) -> dict[str, DataType]:
        stored = node.outputs["y"].declared.data_type or DataType.UINT8
        self.check_storage(stored)
        return {"y": stored}


@dataclass(frozen=True)
class Dequantize(Affine):
    method, label = "dequantize", "Dequantize"

    def fixed_types(self, node: Node) -> dict[str, DataType]:
        self.check_storage(type_of(node.inputs["x"]))
        return {}


class QuantizationBuilder(Builder):
    def quantize(
        self, x: Tensor, quantization: Quantization, data_type: Any = "uint8", **options: Unpack[NodeOptions]
    ) -> Tensor:
        """round(x / scale) + zero_point, with ties to even, saturated. Ops read the result as real numbers."""
        stored = DataType.parse(data_type)
        y = self.apply(Quantize(_checked(quantization)), {"x": x}, **options).set_data_type(stored)
        y.quantization = quantization
        return y

    def dequantize(self, x: Tensor, quantization: Quantization | None = None, **options: Unpack[NodeOptions]) -> Tensor:
        """scale * (x - zero_point). The quantization defaults to that of x."""
        return self.apply(Dequantize(_checked(quantization or self.operand(x).quantization)), {"x": x}, **options)

    def add_node(
        self, op: Op, inputs: Mapping[str, Operand | None], outputs: Iterable[str] | None = None, **options: Any
    ) -> dict[str, Tensor]:
        if not isinstance(op, Dequantize):
            inputs = {port: self._real(t) if isinstance(t, Tensor) else t for port, t in inputs.items()}
        return super().add_node(op, inputs, outputs, **options)

    def store_quantized(self, tensor: Tensor, quantization: Quantization, data_type: Any) -> None:
        """Puts a quantize node before `tensor`, if it is a result, and a dequantize node before its readers."""
        if tensor.quantization:
            raise InvalidGraphError(f"tensor {tensor} is already quantized")
        own = tensor.declared.data_type
        stored = own if data_type is None else DataType.parse(data_type)
        if tensor.producer and data_type is None and own not in _STORAGE_TYPES:
            stored = DataType.UINT8
        op = Quantize(_checked(quantization))
        if stored:
            op.check_storage(stored)
        if source := tensor.producer:
            real = Tensor(self, tensor.name + _UNQUANTIZED, is_virtual=True, producer=source)
            real.declared = Form(tensor.declared.dim, (), None if own is stored else own)  # a cast still rounds
            real.inferred = tensor.inferred.copy()
            source.outputs = {port: real if t is tensor else t for port, t in source.outputs.items()}
            self.tensors.append(real)
            self.attach(Node(op, {"x": real}, {"y": tensor}, f"{op.kind}_{len(self.nodes)}"))
        tensor.declared.data_type, tensor.quantization = stored, quantization
        readers = [node for node in tensor.consumers if not isinstance(node.op, Dequantize)]
        if readers:
            real = self._real(tensor)
            for node in readers:
                node.inputs = {port: real if t is tensor else t for port, t in node.inputs.items()}
            tensor.consumers = [node for node in tensor.consumers if isinstance(node.op, Dequantize)]
            real.consumers += readers
        self.changed()

    def tensor_edited(self, tensor: Tensor) -> None:
        """Dims that are set on a quantized result are meant for the op that makes it."""
        if tensor.quantization and tensor.producer and tensor.declared.dim:
            real = tensor.producer.inputs["x"]
            if real.name.endswith(_UNQUANTIZED):
                real.set_dim(tensor.declared.dim)
        super().tensor_edited(tensor)

    def _real(self, tensor: Tensor) -> Tensor:
        """`tensor` as real numbers."""
        if tensor.quantization is None:
            return tensor
        op = Dequantize(tensor.quantization)
        for node in tensor.consumers:
            if node.op == op and node.name.endswith(_INSERTED):
                return node.outputs["y"]
        return self.apply(op, {"x": tensor}, name=tensor.name + _INSERTED)


def _checked(quantization: object) -> Quantization:
    if not isinstance(quantization, Quantization):
        raise InvalidGraphError(f"expected hipgraph.Quantization(scale, zero_point), got {quantization!r}")
    return quantization
