"""Lays the operands of a contraction out for the device."""

from collections.abc import Sequence

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr
from hipgraph.compiler.lowering.context import Lowering
from hipgraph.compiler.passes.contraction import DENSE_COLUMNS, DENSE_DEPTH
from hipgraph.plugin import DataType

REUSE_WORTH_A_COPY = 16  # how often an operand must be read for repacking it on every call to pay


def on_matrix_units(at: Lowering, columns: int, depth: int) -> bool:
    is_dense = columns >= DENSE_COLUMNS and depth >= DENSE_DEPTH
    return is_dense and at.target.has_matrix_kernel(at.node.compute_data_type)


def panels(at: Lowering, count: Expr, uses_matrix_units: bool) -> tuple[Expr, Expr, Expr]:
    """A result's columns as panels of two vectors, whose weights a core streams through in order.

    Returns the panel, the place in it, and the column.
    """
    size = 2 * at.target.vector_bytes // at.node.compute_data_type.itemsize
    if uses_matrix_units or at.target.is_gpu or ir.alignment(count) % size:
        return ir.ZERO, ir.var("in_panel", count), ir.var("in_panel", count)
    panel, place = ir.var("panel", count // size), ir.var("in_panel", size)
    return panel, place, panel * size + place


def sum_of_products(at: Lowering, variables: Sequence[Expr], left: Expr, right: Expr) -> Expr:
    return ir.SUM.over(variables, ir.cast(left, at.type) * ir.cast(right, at.type))[0]


def step_of(value: Expr, variable: Expr) -> int:
    """How far a load moves for each step of `variable`."""
    return ir.step_along(value.attr.offset(value.args[1:]), variable) if value.op == "load" else 0


def packed(at: Lowering, port: str, value: Expr, order: Sequence[Expr], reuse: int) -> Expr:
    """An operand in the layout that has the vars in `order`, if that is free or pays for its copy."""
    variables = [variable for variable in order if variable in value.vars]
    if not variables or value.op != "load":
        return value
    is_contiguous = value.args[0] is ir.TRUE and step_of(value, variables[-1]) == 1
    is_free = _is_constant(at, port) and all(variable.extent.is_const for variable in variables)
    if is_free or (reuse >= REUSE_WORTH_A_COPY and not (is_contiguous and at.target.is_gpu)):
        return copied(at, port, value, variables).load(variables)
    return value


def copied(
    at: Lowering, port: str, value: Expr, variables: Sequence[Expr], order: Sequence[int] | None = None
) -> Buffer:
    """A buffer that holds `value`, an element of `port`. A CPU widens it here, and not in its inner loop."""
    stored: DataType = at.node.inputs[port].data_type
    keeps_type = not stored.is_float or (at.target.is_gpu and stored.itemsize > 1)
    return at.tabulate(value, variables, stored if keeps_type else stored.widened, order, is_pinned=True)


def _is_constant(at: Lowering, port: str) -> bool:
    """Whether an input is a constant, or a chain of one-input nodes on one, such as a transpose."""
    tensor = at.node.inputs[port]
    while (producer := at.part.producer(tensor)) and len(producer.inputs) == 1:
        (tensor,) = producer.inputs.values()
    return tensor.data is not None
