"""Layer norm, RMS norm and softmax, which normalize rows."""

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
from hipgraph.ops.rules import check_dims, check_scalar, check_together, checked_axis, required

_STATISTICS = ("mean", "inv_variance", "inv_rms")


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

    def fixed_types(self, node: Node) -> dict[str, DataType]:
        """Statistics are wide. A parameter's gradient, or next value, has that parameter's type."""
        source = common_type(node.inputs.values())
        types = dict.fromkeys(_STATISTICS, source.widened if source.is_float else DataType.FLOAT)
        for port in node.outputs.keys() - {"y", "dx", *_STATISTICS}:
            model = type_of(node.inputs["scale" if port.startswith("d") else port.replace("next", "prev")])
            types[port] = model if model.is_float else DataType.FLOAT
        return types


@dataclass(frozen=True)
class RowNorm(Normalization):
    """Normalizes the last axes of x, which the scale covers."""

    normalized_dim_count: int = 0  # 0 derives it from the scale

    def axis_count(self, node: Node) -> int:
        raise NotImplementedError

    def settled(self, node: Node) -> Self:
        return replace(self, normalized_dim_count=self.axis_count(node))

    pinned = settled

    def shapes(self, node: Node) -> dict[str, Shape]:
        x, scale, count = node.inputs["x"], node.inputs["scale"], self.axis_count(node)
        if not count <= len(scale.dim) <= len(x.dim) or scale.dim != (1,) * (len(scale.dim) - count) + x.dim[-count:]:
            raise InvalidGraphError(f"scale {scale.dim} must equal the last {count} dims of x {x.dim}, after any 1s")
        rows = x.dim[:-count]
        for port, tensor in node.inputs.items():
            if port == "epsilon":
                check_scalar(port, tensor)
            elif port in ("bias", "dy") and tensor.dim != (model := scale if port == "bias" else x).dim:
                raise InvalidGraphError(f"{port} {tensor.dim} and {model} {model.dim} must have the same dims")
            elif port in _STATISTICS and tensor.dim != rows:
                check_dims(port, tensor, *rows, *(1,) * count)
        shapes = {}
        for port, tensor in node.outputs.items():
            if port not in _STATISTICS:
                shapes[port] = layout.copied((x if port in ("y", "dx") else scale).shape)
            elif rows and tensor.declared.dim == rows:
                shapes[port] = layout.packed(rows)
            else:
                shapes[port] = layout.like(x.shape, rows + (1,) * count)
        return shapes


@dataclass(frozen=True)
class LayerStatistics(RowNorm):
    def axis_count(self, node: Node) -> int:
        scale = node.inputs["scale"].dim
        if self.normalized_dim_count > 0 or len(scale) < len(node.inputs["x"].dim):
            return self.normalized_dim_count if self.normalized_dim_count > 0 else len(scale)
        return len(scale) - next((axis for axis, d in enumerate(scale) if d != 1), len(scale) - 1)


@dataclass(frozen=True)
class Layernorm(LayerStatistics):
    method, label = "layernorm", "LayerNorm"
    inputs = ("x", "scale", "bias", "epsilon")
    outputs, optional = ("y", "mean", "inv_variance"), ("mean", "inv_variance")

    forward_phase: NormFwdPhase | None = NormFwdPhase.INFERENCE

    def shapes(self, node: Node) -> dict[str, Shape]:
        required("forward_phase", self.forward_phase)
        return super().shapes(node)


@dataclass(frozen=True)
class LayernormBackward(LayerStatistics):
    method, label = "layernorm_backward", "LayerNormBwd"
    inputs, outputs = ("dy", "x", "scale", "mean", "inv_variance", "epsilon"), ("dx", "dscale", "dbias")
    optional = ("mean", "inv_variance", "epsilon")

    def shapes(self, node: Node) -> dict[str, Shape]:
        check_together(node, "mean", "inv_variance")
        return super().shapes(node)


@dataclass(frozen=True)
class RootMeanSquare(RowNorm):
    """Files have no field for its normalized_dim_count: there the scale's dims say it."""

    def axis_count(self, node: Node) -> int:
        x, scale = node.inputs["x"].dim, node.inputs["scale"].dim
        if len(x) != len(scale) or len(x) < 2:
            raise InvalidGraphError(f"x {x} and scale {scale} need the same rank, at least 2")
        count = next((n for n in range(1, len(x)) if x[-n] != scale[-n]), len(x)) - 1
        return self.normalized_dim_count or max(count, 1)


@dataclass(frozen=True)
class RMSNorm(RootMeanSquare):
    method, label = "rmsnorm", "RmsNorm"
    inputs, outputs, optional = ("x", "scale", "epsilon", "bias"), ("y", "inv_rms"), ("bias", "inv_rms")

    forward_phase: NormFwdPhase | None = NormFwdPhase.INFERENCE

    def shapes(self, node: Node) -> dict[str, Shape]:
        required("forward_phase", self.forward_phase)
        return super().shapes(node)


@dataclass(frozen=True)
class RMSNormBackward(RootMeanSquare):
    method, label = "rmsnorm_backward", "RmsNormBwd"
    inputs, outputs, optional = ("dy", "x", "scale", "inv_rms"), ("dx", "dscale", "dbias"), ("dbias",)

    def shapes(self, node: Node) -> dict[str, Shape]:
        return super().shapes(node) | {"dx": layout.copied(node.inputs["dy"].shape)}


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
        made = self.add_node(op, {"x": x, "scale": scale, "bias": bias, "epsilon": epsilon}, ports, **options)
        return made["y"], made.get("mean"), made.get("inv_variance")

    def layernorm_backward(
        self,
        dy: Tensor,
        x: Tensor,
        scale: Tensor,
        mean: Tensor | None = None,
        inv_variance: Tensor | None = None,
        *,
        epsilon: Operand | None = None,
        normalized_dim_count: int = 0,
        **options: Unpack[NodeOptions],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns dx, dscale and dbias. Statistics that are left out are recomputed with `epsilon`, or 1e-5."""
        op = LayernormBackward(integer("normalized_dim_count", normalized_dim_count))
        tensors = (dy, x, scale, mean, inv_variance, epsilon)
        made = self.add_node(op, dict(zip(op.inputs, tensors, strict=True)), **options)
        return made["dx"], made["dscale"], made["dbias"]

    def rmsnorm(
        self,
        x: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        epsilon: Operand = 1e-5,
        *,
        forward_phase: NormFwdPhase | str = NormFwdPhase.INFERENCE,
        **options: Unpack[NodeOptions],
    ) -> tuple[Tensor, Tensor | None]:
        """Returns y, and inv_rms if the phase is "training". A scale or bias of lower rank gets leading 1s."""
        op, rank = RMSNorm(forward_phase=NormFwdPhase.parse(forward_phase)), self.rank_of(x)
        inputs = {
            "x": x,
            "scale": self.raised(scale, rank),
            "epsilon": epsilon,
            "bias": bias and self.raised(bias, rank),
        }
        made = self.add_node(op, inputs, op.outputs if op.forward_phase is NormFwdPhase.TRAINING else ("y",), **options)
        return made["y"], made.get("inv_rms")

    def rmsnorm_backward(
        self,
        dy: Tensor,
        x: Tensor,
        scale: Tensor,
        inv_rms: Tensor,
        *,
        compute_dbias: bool = False,
        **options: Unpack[NodeOptions],
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns dx, dscale, and dbias if it is asked for."""
        op = RMSNormBackward()
        inputs = {"dy": dy, "x": x, "scale": self.raised(scale, self.rank_of(x)), "inv_rms": inv_rms}
        made = self.add_node(op, inputs, op.outputs[: 3 if compute_dbias else 2], **options)
        return made["dx"], made["dscale"], made.get("dbias")

    def softmax(self, x: Tensor, axis: int = -1, **options: Unpack[NodeOptions]) -> Tensor:
        return self.apply(Softmax(integer("axis", axis)), {"x": x}, **options)
