"""Batch normalization: inference, training and backward."""

import math
from dataclasses import dataclass
from typing import Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.layout import Shape
from hipgraph.graph.node import Node
from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Tensor
from hipgraph.ops.builder import NodeOptions
from hipgraph.ops.movement import MovementBuilder
from hipgraph.ops.normalization import Normalization
from hipgraph.ops.rules import check_dims, check_scalar, check_together

_PREVIOUS = ("prev_running_mean", "prev_running_variance")
_NEXT = ("next_running_mean", "next_running_variance")
_SAVED = ("mean", "inv_variance")


@dataclass(frozen=True)
class PerChannel(Normalization):
    """Every tensor is shaped like x, is a scalar, or has one value for each channel."""

    def shapes(self, node: Node) -> dict[str, Shape]:
        x = node.inputs["x"]
        if len(x.dim) < 2:
            raise InvalidGraphError(f"x needs batch and channel axes, got dims {x.dim}")
        channels = layout.packed((1, x.dim[1]) + (1,) * (len(x.dim) - 2), layout.channels_last_order(len(x.dim)))
        for port, tensor in node.inputs.items():
            if port in ("epsilon", "momentum"):
                check_scalar(port, tensor)
            elif port in self.inputs and port not in ("x", "dy") and tensor.dim != channels.dim:
                raise InvalidGraphError(f"{port} must have dims {channels.dim} for x {x.dim}, got {tensor.dim}")
        return {port: layout.copied(x.shape) if port in ("y", "dx") else channels for port in node.outputs}

    def obstacle(self, node: Node) -> str | None:
        return "the meaning of peer_stats is not known" if "peer_stats_0" in node.inputs else None


@dataclass(frozen=True)
class BatchnormInference(PerChannel):
    method, label = "batchnorm_inference", "BatchnormInference"
    inputs = ("x", "mean", "inv_variance", "scale", "bias")


@dataclass(frozen=True)
class BatchnormInferenceVarianceExt(PerChannel):
    method, label = "batchnorm_inference_variance_ext", "BatchnormInferenceVarianceExt"
    inputs = ("x", "mean", "variance", "scale", "bias", "epsilon")


@dataclass(frozen=True)
class Batchnorm(PerChannel):
    method, label = "batchnorm", "Batchnorm"
    inputs, outputs = ("x", "scale", "bias", "epsilon", *_PREVIOUS, "momentum"), ("y", *_SAVED, *_NEXT)
    optional = (*_PREVIOUS, "momentum", *_SAVED, *_NEXT)

    def shapes(self, node: Node) -> dict[str, Shape]:
        shapes = super().shapes(node)
        _check_samples(node.inputs["x"])
        check_together(node, *_PREVIOUS, "momentum", *_NEXT)
        return shapes


@dataclass(frozen=True)
class BatchnormBackward(PerChannel):
    method, label = "batchnorm_backward", "BatchnormBackward"
    inputs, outputs, optional = ("dy", "x", *_SAVED, "scale"), ("dx", "dscale", "dbias"), _SAVED

    def shapes(self, node: Node) -> dict[str, Shape]:
        shapes = super().shapes(node)
        _check_samples(node.inputs["x"])
        check_dims("dy", node.inputs["dy"], *node.inputs["x"].dim)
        check_together(node, *_SAVED)
        return shapes


def _check_samples(x: Tensor) -> None:
    if math.prod(x.dim) == x.dim[1]:
        raise InvalidGraphError(f"each channel needs more than one value, but x has dims {x.dim}")


class BatchnormBuilder(MovementBuilder):
    def batchnorm_inference(
        self, x: Tensor, mean: Tensor, inv_variance: Tensor, scale: Tensor, bias: Tensor, **options: Unpack[NodeOptions]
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

    def batchnorm(
        self,
        x: Tensor,
        scale: Tensor,
        bias: Tensor,
        epsilon: Operand = 1e-5,
        *,
        running_mean: Tensor | None = None,
        running_variance: Tensor | None = None,
        momentum: Operand | None = None,
        **options: Unpack[NodeOptions],
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
        """Training. Returns y, mean, inv_variance, and the next running mean and variance if there are any.

        `momentum` is the weight of this batch, 0.1 by default.
        """
        op, is_running = Batchnorm(), not (running_mean is running_variance is momentum is None)
        if is_running and (running_mean is None or running_variance is None):
            raise InvalidGraphError("batchnorm: running statistics need both running_mean= and running_variance=")
        inputs = self._per_channel(
            x, scale=scale, bias=bias, prev_running_mean=running_mean, prev_running_variance=running_variance
        )
        scalars = {"epsilon": epsilon, "momentum": 0.1 if is_running and momentum is None else momentum}
        made = self.add_node(op, {"x": x, **inputs, **scalars}, op.outputs[: 5 if is_running else 3], **options)
        return made["y"], made["mean"], made["inv_variance"], made.get(_NEXT[0]), made.get(_NEXT[1])

    def batchnorm_backward(
        self,
        dy: Tensor,
        x: Tensor,
        scale: Tensor,
        mean: Tensor | None = None,
        inv_variance: Tensor | None = None,
        **options: Unpack[NodeOptions],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns dx, dscale and dbias. Statistics that are left out are recomputed with epsilon 1e-5."""
        parameters = self._per_channel(x, scale=scale, mean=mean, inv_variance=inv_variance)
        made = self.add_node(BatchnormBackward(), {"dy": dy, "x": x, **parameters}, **options)
        return made["dx"], made["dscale"], made["dbias"]

    def _per_channel(self, x: Tensor, **parameters: Tensor | None) -> dict[str, Tensor]:
        return {port: self.per_channel(tensor, x) for port, tensor in parameters.items() if tensor is not None}
