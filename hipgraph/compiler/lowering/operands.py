"""Lays the operands of a contraction out for the device, and sums their products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Type
from hipgraph.compiler.lowering.context import Lowering
from hipgraph.compiler.passes.contraction import DENSE_COLUMNS, DENSE_DEPTH
from hipgraph.plugin import DataType

REUSE_WORTH_A_COPY = 16  # how often an operand must be read for repacking it on every call to pay
QUAD = 4  # the bytes that one lane of a dot instruction takes from each side
_NO_SHIFT = ir.const(0, Type.I32)


@dataclass(frozen=True)
class Factor:
    """An element of an operand. If it has a scale, that applies to the whole sum."""

    load: Callable[[Sequence[Expr], Expr], Expr]  # by position and mask
    data_type: DataType
    is_constant: bool
    stored: Expr  # the load; the element is real zero where its mask fails
    zero: Expr | None = None  # if it is a code: the zero point, counted from the type's least value
    scale: Expr | None = None
    is_summed_as_half: bool = False  # matrix units take codes so, since half holds any difference of two bytes

    @classmethod
    def of(cls, at: Lowering, port: str, stored: Expr) -> "Factor":
        return cls(partial(at.stored, port), at.tensor(port).data_type, at.is_constant(port), stored)

    def at(self, position: Sequence[Expr], mask: Expr = ir.TRUE) -> "Factor":
        return replace(self, stored=self.load(position, mask))

    def step(self, variable: Expr) -> int:
        """How far the load moves for each step of `variable`."""
        return ir.step_along(self.offset, variable)

    @property
    def offset(self) -> Expr:
        return self.stored.attr.offset(self.stored.args[1:]) if self.stored.op == "load" else ir.ZERO

    def zero_in(self, data_type: DataType) -> Expr:
        assert self.zero
        return self.zero + _least(data_type)

    def code_in(self, data_type: DataType) -> Expr:
        """uint8 and int8 hold the same numbers, with codes that lie 128 apart."""
        mask = self.stored.args[0] if self.stored.op == "load" else ir.FALSE
        return ir.select(mask, self.stored, self.zero_in(self.data_type)) + (_least(data_type) - _least(self.data_type))

    @property
    def unscaled(self) -> Expr:
        return self.code_in(self.data_type) - self.zero_in(self.data_type) if self.zero else self.stored


def _least(data_type: DataType) -> int:
    return -128 if data_type is DataType.INT8 else 0


def factors(at: Lowering, depth: Sequence[Expr], uses_matrix_units: bool, **positions: Sequence[Expr]) -> list[Factor]:
    """The left and right elements, by port. They are codes if both are quantized alike all along the depth."""
    plain = [Factor.of(at, port, at.stored(port, position)) for port, position in positions.items()]
    coded = []
    for factor, (port, position) in zip(plain, positions.items(), strict=True):
        codes = at.codes.get(at.tensor(port))
        if codes and at.type.is_float and (here := codes.at(position)).is_uniform_along(depth):
            stored = codes.code.attr.data_type
            zero = here.zero - _least(stored)
            coded.append(Factor(codes.load, stored, factor.is_constant, here.code, zero, here.scale, uses_matrix_units))
    return coded if len(coded) == 2 and coded[0].zero_in(DataType.UINT8).is_const else plain


def on_matrix_units(at: Lowering, columns: int, depth: int) -> bool:
    is_dense = columns >= DENSE_COLUMNS and depth >= DENSE_DEPTH
    return is_dense and at.target.has_matrix_kernel(at.node.compute_data_type)


def panels(at: Lowering, count: Expr, stays_whole: bool) -> tuple[Expr, Expr, Expr]:
    """A result's columns as panels of two vectors, whose weights a core streams through in order.

    Returns the panel, the place in it, and the column.
    """
    size = 2 * at.target.vector_bytes // at.node.compute_data_type.itemsize
    size = size * 3 // 2 if at.target.vector_bytes >= 64 and ir.alignment(count) % size else size
    if stays_whole or at.target.is_gpu or ir.alignment(count) % size:
        return ir.ZERO, ir.var("in_panel", count), ir.var("in_panel", count)
    panel, place = ir.var("panel", count // size), ir.var("in_panel", size)
    return panel, place, panel * size + place


def takes_quads(at: Lowering, left: Factor, columns: Expr) -> bool:
    """Whether it is for the device's dot instruction, which wants the depth in runs of four bytes."""
    return bool(left.zero) and not left.is_summed_as_half and at.target.has_byte_dot and columns.hi >= DENSE_COLUMNS


def is_in_runs(factor: Factor, axis: Expr, nbytes: int = QUAD) -> bool:
    """Whether the steps of `axis` read whole, aligned words of this size."""
    start = ir.run_along(factor.offset, axis) if factor.stored.op == "load" and axis.vars else None
    if start is None or factor.stored.attr.tensor.alignment % nbytes:
        return False
    return all(ir.alignment(size) * factor.data_type.itemsize % nbytes == 0 for size in (start, axis.extent))


def packed(at: Lowering, weight: Factor, order: Sequence[Expr], reuse: int, quads_of: Expr | None = None) -> Factor:
    """An operand in the layout that has the vars in `order`, if that is free or pays for its copy.

    With `quads_of`, each four steps of that var stay together, as the fastest axis.
    """
    variables = [variable for variable in order if variable in weight.stored.vars]
    if not variables or weight.stored.op != "load":
        return weight
    is_contiguous = weight.stored.args[0] is ir.TRUE and weight.step(variables[-1]) == 1 and not quads_of
    is_free = weight.is_constant and all(variable.extent.is_const for variable in variables)
    if not (is_free or (reuse >= REUSE_WORTH_A_COPY and not (is_contiguous and at.target.is_gpu))):
        return weight
    position = variables
    if quads_of:
        quad, byte = ir.var("quad", quads_of.extent // QUAD), ir.var("byte", QUAD)
        weight = replace(weight, stored=ir.substitute([weight.stored], {quads_of: quad * QUAD + byte})[0])
        position = [*(v // QUAD if v is quads_of else v for v in variables), quads_of % QUAD]
        variables = [*(quad if v is quads_of else v for v in variables), byte]
    return copied(at, weight, variables, None, DataType.INT8).at(position)


def copied(
    at: Lowering,
    factor: Factor,
    variables: Sequence[Expr],
    order: Sequence[int] | None = None,
    codes_as: DataType = DataType.UINT8,
) -> Factor:
    """The factor from a buffer with an axis for each var. A CPU widens floats here, and not in its inner loop."""
    value, data_type = factor.stored, factor.data_type
    if factor.is_summed_as_half:
        value, data_type, factor = factor.unscaled, DataType.HALF, replace(factor, zero=None)
    elif factor.zero:
        value, data_type = factor.code_in(codes_as), codes_as
    elif data_type.is_float and not (at.target.is_gpu and data_type.itemsize > 1):
        data_type = data_type.widened
    copy = at.tabulate(value, variables, data_type, order, is_pinned=True)
    return replace(factor, load=copy.load, data_type=data_type).at(variables)


def sum_of_products(at: Lowering, depth: Sequence[Expr], left: Factor, right: Factor) -> Expr:
    if not (left.scale and right.scale):
        return ir.SUM.over(depth, ir.cast(left.stored, at.type) * ir.cast(right.stored, at.type))[0]
    if left.is_summed_as_half:
        a, b = (ir.narrow(ir.cast(factor.unscaled, Type.F32), DataType.HALF) for factor in (left, right))
        (total,) = ir.SUM.over(depth, a * b)
    elif ir.points(depth) * 255**2 >= 2**31:
        (total,) = ir.SUM.over(depth, ir.cast(left.unscaled, Type.I64) * ir.cast(right.unscaled, Type.I64))
    elif at.target.has_byte_dot and _suits_byte_dots(at, depth[-1], left, right):
        total = _sum_of_bytes(at, depth, left, right)
    else:
        (total,) = ir.SUM.over(depth, left.unscaled * right.unscaled)
    return ir.cast(total, at.type) * (ir.cast(left.scale, at.type) * ir.cast(right.scale, at.type))


def _suits_byte_dots(at: Lowering, channel: Expr, left: Factor, right: Factor) -> bool:
    """A CPU gains even from one byte in a word, if the zero points cost nothing: it has no other multiply-add."""
    if is_in_runs(left, channel) and channel % QUAD in ir.terms(right.offset)[0]:
        return True
    is_symmetric = right.zero_in(DataType.INT8) is _NO_SHIFT
    return not at.target.is_gpu and right.is_constant and is_symmetric and right.data_type is DataType.INT8


def _sum_of_bytes(at: Lowering, depth: Sequence[Expr], left: Factor, right: Factor) -> Expr:
    """Unsigned times signed codes, as dot instructions have them, less the shares of the two zero points."""
    x, x_zero = left.code_in(DataType.UINT8), left.zero_in(DataType.UINT8)
    w, w_zero = right.code_in(DataType.INT8), right.zero_in(DataType.INT8)
    (total,) = ir.SUM.over(depth, x * w)
    if w_zero is not _NO_SHIFT:
        total -= ir.SUM.over(depth, x)[0] * w_zero
    if x_zero is not _NO_SHIFT:
        (share,) = ir.SUM.over(depth, right.unscaled)
        columns = sorted(share.vars, key=right.step, reverse=True)
        total -= at.tabulate(share * x_zero, columns, DataType.INT32, is_pinned=True).load(columns)
    return total
