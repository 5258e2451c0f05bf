"""A real tensor as the bytes that stand for it, so that the ops after a dequantize node can work on those."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr


class Codes(NamedTuple):
    """The element at `position`, which is a var for each axis, is (code - zero) * scale."""

    position: Sequence[Expr]
    code: Expr  # a load of uint8 or int8
    zero: Expr
    scale: Expr

    def at(self, position: Sequence[Expr]) -> "Codes":
        place = {own: new for own, new in zip(self.position, position, strict=True) if not own.is_const}
        return Codes(position, *ir.substitute([self.code, self.zero, self.scale], place))

    def load(self, position: Sequence[Expr], mask: Expr = ir.TRUE) -> Expr:
        return ir.guarded([self.at(position).code], mask)[0]

    def is_uniform_along(self, variables: Iterable[Expr]) -> bool:
        return (self.zero.vars | self.scale.vars).isdisjoint(variables)
