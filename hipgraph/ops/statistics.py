"""Ops that are composed around reductions."""

from typing import Unpack

from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Tensor, integer
from hipgraph.ops.builder import NodeOptions, PerAxis, per_axis
from hipgraph.ops.composition import CompositionBuilder
from hipgraph.ops.pointwise import PointwiseBuilder
from hipgraph.ops.reduction import ReductionBuilder
from hipgraph.ops.rules import check_per_channel, check_scalar, checked_axis, spatial_rank

_NO_INDEX = 2**31 - 1


class StatisticsBuilder(CompositionBuilder, PointwiseBuilder, ReductionBuilder):
    def argmax(self, x: Tensor, axis: int = -1, **options: Unpack[NodeOptions]) -> Tensor:
        """The int32 position of the first NaN, else of the first maximum. `axis` stays, with size 1."""
        return self._position_of("max", x, axis, options)

    def argmin(self, x: Tensor, axis: int = -1, **options: Unpack[NodeOptions]) -> Tensor:
        """The int32 position of the first NaN, else of the first minimum. `axis` stays, with size 1."""
        return self._position_of("min", x, axis, options)

    def log_softmax(self, x: Tensor, axis: int = -1, **options: Unpack[NodeOptions]) -> Tensor:
        """log(softmax(x)), which stays finite where the softmax would underflow."""
        with self._composing("log_softmax", options):
            axis = self._axis(x, axis)
            shifted = x - self.reduction(x, "max", axis)
            return shifted - self.log(self.reduction(self.exp(shifted), "add", axis))

    def moments(self, x: Tensor, axes: PerAxis, **options: Unpack[NodeOptions]) -> tuple[Tensor, Tensor]:
        """The mean and the biased variance over `axes`, which stay with size 1."""
        with self._composing("moments", options):
            mean, _, variance = self._moments(x, per_axis("axes", axes, 1))
            return self.identity(mean), self.identity(variance)

    def instance_norm(
        self,
        x: Tensor,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
        epsilon: Operand = 1e-5,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Normalizes each channel of each image over its spatial axes. scale and bias are per channel."""
        with self._composing("instance_norm", options):
            rank = self.rank_of(x)
            spatial_rank(self.operand(x))
            check_scalar("epsilon", epsilon := self.operand(epsilon))
            for what, parameter in (("scale", scale), ("bias", bias)):
                if parameter is not None:
                    check_per_channel(what, self.operand(parameter), x.dim)
            _, centred, variance = self._moments(x, tuple(range(2, rank)))
            factor = self.rsqrt(variance + epsilon)
            y = centred * (factor if scale is None else factor * self.per_channel(scale, x))
            return y if bias is None else self.bias(y, bias)

    def _moments(self, x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, x less the mean, and the variance. Two passes keep a large mean from costing accuracy."""
        mean = self.reduction(x, "avg", axes)
        centred = x - mean
        return mean, centred, self.reduction(centred * centred, "avg", axes)

    def _position_of(self, mode: str, x: Tensor, axis: int, options: NodeOptions) -> Tensor:
        with self._composing(f"arg{mode}", options, real_valued=False):
            axis = self._axis(x, axis)
            # An engine may keep x wide for one reader and round it for another. A copy is rounded for both.
            x = self.identity(x)
            wins = self.logical_or(self.cmp_eq(x, self.reduction(x, mode, axis)), self.cmp_neq(x, x))
            places = self.binary_select(self.gen_index(x, axis), _NO_INDEX, wins)
            return self.reduction(places, "min", axis).set_data_type("int32")

    def _axis(self, x: Tensor, axis: int) -> int:
        axis, dim = integer("axis", axis), self.operand(x).dim
        return checked_axis(axis, dim) if dim else axis
