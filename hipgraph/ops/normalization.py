"""Batch norm inference, layer norm and softmax."""

from dataclasses import dataclass, replace
from typing import Self, Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.choice import Choice
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Shape
from hipgraph.graph.node import Node, Op, common_type, type_of
from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Tensor, integer
from hipgraph.ops.builder import NodeOptions
from hipgraph.ops.movement import MovementBuilder
from hipgraph.ops.rules import check_scalar, checked_axis, required


class NormFwdPhase(Choice):
    INFERENCE = 1
    TRAINING = 2


@dataclass(frozen=True)
class Normalization(Op):
    @property
    def real_valued(self) -> bool:
        return True

    def result_type(self, node: Node) -> DataType:
        """The type of x: float32 parameters do not widen half-precision activations."""
        x = type_of(node.inputs["x"])
        return x if x.is_float else super().result_type(node)


@dataclass(frozen=True)
class BatchnormInference(Normalization):
    method, label = "batchnorm_inference", "BatchnormInference"
    inputs = ("x", "mean", "inv_variance", "scale", "bias")

    def shapes(self, node: Node) -> dict[str, Shape]:
        return _batchnorm_shapes(node)


@dataclass(frozen=True)
class BatchnormInferenceVarianceExt(Normalization):
    method, label = "batchnorm_inference_variance_ext", "BatchnormInferenceVarianceExt"
    inputs = ("x", "mean", "variance", "scale", "bias", "epsilon")

    def shapes(self, node: Node) -> dict[str, Shape]:
        check_scalar("epsilon", node.inputs["epsilon"])
        return _batchnorm_shapes(node)


def _batchnorm_shapes(node: Node) -> dict[str, Shape]:
    x = node.inputs["x"]
    if len(x.dim) < 2:
        raise InvalidGraphError(f"x needs batch and channel axes, got dims {x.dim}")
    per_channel = (1, x.dim[1]) + (1,) * (len(x.dim) - 2)
    for port, tensor in node.inputs.items():
        if port not in ("x", "epsilon") and tensor.dim != per_channel:
            raise InvalidGraphError(f"{port} must have dims {per_channel} for x {x.dim}, got {tensor.dim}")
    return {"y": layout.copied(x.shape)}


@dataclass(frozen=True)
class Layernorm(Normalization):
    method, label = "layernorm", "LayerNorm"
    inputs = ("x", "scale", "bias", "epsilon")
    outputs, optional = ("y", "mean", "inv_variance"), ("mean", "inv_variance")

    normalized_dim_count: int = 0  # 0 derives it from the scale
    forward_phase: NormFwdPhase | None = NormFwdPhase.INFERENCE

    def settled(self, node: Node) -> Self:
        if self.normalized_dim_count > 0:
            return self
        scale = node.inputs["scale"].dim
        if len(scale) < len(node.inputs["x"].dim):
            return replace(self, normalized_dim_count=len(scale))
        first = next((axis for axis, d in enumerate(scale) if d != 1), len(scale) - 1)
        return replace(self, normalized_dim_count=len(scale) - first)

    def shapes(self, node: Node) -> dict[str, Shape]:
        x, scale, bias = (node.inputs[port] for port in ("x", "scale", "bias"))
        required("forward_phase", self.forward_phase)
        check_scalar("epsilon", node.inputs["epsilon"])
        count = self.settled(node).normalized_dim_count
        if not count <= len(scale.dim) <= len(x.dim) or scale.dim != ((1,) * (len(scale.dim) - count) + x.dim[-count:]):
            raise InvalidGraphError(f"scale {scale.dim} must equal the last {count} dims of x {x.dim}, after any 1s")
        if bias.dim != scale.dim:
            raise InvalidGraphError(f"bias {bias.dim} and scale {scale.dim} must have the same dims")
        rows = x.dim[:-count]
        shapes = {"y": layout.copied(x.shape)}
        for port in node.outputs.keys() - {"y"}:
            is_short = rows and node.outputs[port].declared.dim == rows
            shapes[port] = layout.packed(rows) if is_short else layout.like(x.shape, rows + (1,) * count)
        return shapes

    def fixed_types(self, node: Node) -> dict[str, DataType]:
        source = common_type(node.inputs.values())
        return dict.fromkeys(self.optional, source.widened if source.is_float else DataType.FLOAT)


@dataclass(frozen=True)
class Softmax(Normalization):
    method, label = "softmax", "Softmax"

    axis: int = -1

    def shapes(self, node: Node) -> dict[str, Shape]:
        checked_axis(self.axis, node.inputs["x"].dim)
        return {"y": layout.copied(node.inputs["x"].shape)}

    def settled(self, node: Node) -> Self:
        return replace(self, axis=checked_axis(self.axis, node.inputs["x"].dim))


class NormalizationBuilder(MovementBuilder):
    def batchnorm_inference(
        self,
        x: Tensor,
        mean: Tensor,
        inv_variance: Tensor,
        scale: Tensor,
        bias: Tensor,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """scale * (x - mean) * inv_variance + bias, where inv_variance is 1 / sqrt(variance + epsilon)."""
        parameters = self._per_channel(x, mean=mean, inv_variance=inv_variance, scale=scale, bias=bias)
        return self.apply(BatchnormInference(), {"x": x, **parameters}, **options)

    def batchnorm_inference_variance_ext(
        self,
        x: Tensor,
        mean: Tensor,
        variance: Tensor,
        scale: Tensor,
        bias: Tensor,
        epsilon: Operand = 1e-5,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """scale * (x - mean) / sqrt(variance + epsilon) + bias."""
        parameters = self._per_channel(x, mean=mean, variance=variance, scale=scale, bias=bias)
        return self.apply(BatchnormInferenceVarianceExt(), {"x": x, **parameters, "epsilon": epsilon}, **options)

    def _per_channel(self, x: Tensor, **parameters: Tensor) -> dict[str, Tensor]:
        return {port: self.per_channel(tensor, x) for port, tensor in parameters.items()}

    def layernorm(
        self,
        x: Tensor,
        scale: Tensor,
        bias: Tensor,
        epsilon: Operand = 1e-5,
        *,
        normalized_dim_count: int = 0,
        forward_phase: NormFwdPhase | str = NormFwdPhase.INFERENCE,
        **options: Unpack[NodeOptions],
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Normalizes the trailing axes that scale covers. Returns y, mean and inv_variance.

        The two statistics are None unless the phase is "training".
        """
        op = Layernorm(integer("normalized_dim_count", normalized_dim_count), NormFwdPhase.parse(forward_phase))
        ports = op.outputs if op.forward_phase is NormFwdPhase.TRAINING else ("y",)
        results = self.add_node(op, {"x": x, "scale": scale, "bias": bias, "epsilon": epsilon}, ports, **options)
        return results["y"], results.get("mean"), results.get("inv_variance")

    def softmax(self, x: Tensor, axis: int = -1, **options: Unpack[NodeOptions]) -> Tensor:
        return self.apply(Softmax(integer("axis", axis)), {"x": x}, **options)
