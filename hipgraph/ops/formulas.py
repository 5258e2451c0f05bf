"""Elementwise functions that hipDNN lacks, composed of its modes."""

from typing import Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Tensor
from hipgraph.ops.builder import NodeOptions, number
from hipgraph.ops.composition import CompositionBuilder
from hipgraph.ops.pointwise import PointwiseBuilder


class FormulaBuilder(CompositionBuilder, PointwiseBuilder):
    def sign(self, x: Operand, **options: Unpack[NodeOptions]) -> Tensor:
        """-1, 0 or 1. Zeros and NaN stay as they are."""
        with self._composing("sign", options, real_valued=False):
            above, below = self.cmp_gt(x, 0), self.cmp_lt(x, 0)
            return self.binary_select(above - below, x, self.logical_or(above, below))

    def round(self, x: Operand, **options: Unpack[NodeOptions]) -> Tensor:
        """The nearest whole number, with ties to even."""
        with self._composing("round", options, real_valued=False):
            low = self.floor(x)
            rest, is_odd = x - low, self.cmp_neq(self.floor(low / 2) * 2, low)
            rises = self.logical_or(self.cmp_gt(rest, 0.5), self.logical_and(self.cmp_eq(rest, 0.5), is_odd))
            return self.binary_select(self.ceil(x), low, rises)

    def floor_div(self, a: Operand, b: Operand, **options: Unpack[NodeOptions]) -> Tensor:
        """floor(a / b), which for integers is exact."""
        with self._composing("floor_div", options, real_valued=False):
            a, b = self.operand(a), self.operand(b)
            quotient = self.floor(a / b)
            if _is_real(a) or _is_real(b):
                return quotient
            # Integer division truncates, which is one too high where the remainder and b differ in sign.
            rest = a - quotient * b
            opposed = (
                self.logical_and(self.cmp_lt(low, 0), self.cmp_gt(high, 0)) for low, high in ((rest, b), (b, rest))
            )
            return quotient - self.logical_or(*opposed)

    def hard_sigmoid(
        self, x: Operand, alpha: float = 1 / 6, beta: float = 0.5, **options: Unpack[NodeOptions]
    ) -> Tensor:
        """alpha * x + beta, clamped to [0, 1]."""
        with self._composing("hard_sigmoid", options):
            alpha, beta = number("alpha", alpha), number("beta", beta)
            return self.relu(self.mul(x, alpha) + beta, upper_clip=1)

    def hard_swish(self, x: Operand, **options: Unpack[NodeOptions]) -> Tensor:
        """x * hard_sigmoid(x)."""
        with self._composing("hard_swish", options):
            # The maximum keeps -inf from meeting the gate's 0.
            return self.max(x, -3) * (self.relu(self.add(x, 3), upper_clip=6) / 6)

    def celu(self, x: Operand, alpha: float = 1.0, **options: Unpack[NodeOptions]) -> Tensor:
        """x if x > 0, else alpha * expm1(x / alpha)."""
        with self._composing("celu", options):
            if not (alpha := number("alpha", alpha)) > 0:
                raise InvalidGraphError(f"alpha must be positive, got {alpha}")
            return self.binary_select(x, self.elu(self.div(x, alpha)) * alpha, self.cmp_gt(x, 0))

    def selu(
        self,
        x: Operand,
        alpha: float = 1.6732632423543772,
        gamma: float = 1.0507009873554805,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """gamma * elu(x, alpha)."""
        with self._composing("selu", options):
            alpha, gamma = number("alpha", alpha), number("gamma", gamma)
            # ELU's own alpha is a float32, which is too coarse for doubles.
            return self.binary_select(x, self.elu(x) * alpha, self.cmp_gt(x, 0)) * gamma


def _is_real(tensor: Tensor) -> bool:
    return bool(tensor.quantization or (tensor.data_type and tensor.data_type.is_float))
