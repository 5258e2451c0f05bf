"""Reductions, and the norms along rows."""

from collections.abc import Callable, Collection, Sequence

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Reducer, Store, apply
from hipgraph.compiler.lowering.batchnorm import DEFAULT_EPSILON
from hipgraph.compiler.lowering.context import Lowering, axes, broadcast, lowers
from hipgraph.compiler.lowering.pointwise import magnitude

Mode = ops.ReductionMode
_REDUCERS: dict[Mode | None, tuple[Reducer, Callable[[Expr], Expr]]] = {
    Mode.ADD: (ir.SUM, lambda x: x),
    Mode.MUL: (ir.PRODUCT, lambda x: x),
    Mode.MIN: (ir.MIN, lambda x: x),
    Mode.MAX: (ir.MAX, lambda x: x),
    Mode.AMAX: (ir.MAX, magnitude),
    Mode.AVG: (ir.SUM, lambda x: x),
    Mode.NORM1: (ir.SUM, magnitude),
    Mode.NORM2: (ir.SUM, lambda x: x * x),
    Mode.MUL_NO_ZEROS: (ir.PRODUCT, lambda x: ir.select(x.equals(0), 1, x)),
}


class _Rows:
    """A tensor's axes, split into those that name a row and those that run along it."""

    def __init__(self, dims: Sequence[Expr], along: Collection[int]) -> None:
        self._along = sorted(along)
        self.row = axes("a", [1 if axis in along else dim for axis, dim in enumerate(dims)])
        self.reduced = axes("r", [dims[axis] for axis in self._along])
        self.inner = axes("j", [dims[axis] for axis in self._along])
        self.length = ir.volume(dims[axis] for axis in self._along)

    def at(self, variables: Sequence[Expr]) -> list[Expr]:
        along = dict(zip(self._along, variables, strict=True))
        return [along.get(axis, position) for axis, position in enumerate(self.row)]

    def mean(self, value: Expr) -> Expr:
        return ir.SUM.over(self.reduced, value)[0] / ir.cast(self.length, value.type)


@lowers(ops.Reduction)
def reduction(at: Lowering, op: ops.Reduction) -> None:
    rows = _Rows(at.dims("in"), op.axes or ())
    reducer, term = _REDUCERS[op.mode]
    x = term(at.read("in", rows.at(rows.reduced)))
    value = rows.mean(x) if op.mode is Mode.AVG else reducer.over(rows.reduced, x)[0]
    at.emit(rows.row, at.store("out", rows.row, apply("sqrt", value) if op.mode is Mode.NORM2 else value))


@lowers(ops.Softmax)
def softmax(at: Lowering, op: ops.Softmax) -> None:
    rows = _Rows(at.dims("x"), [op.axis])
    swept, position = at.read("x", rows.at(rows.reduced)), rows.at(rows.inner)
    (peak,) = ir.MAX.over(rows.reduced, swept)
    (total,) = ir.SUM.over(rows.reduced, apply("exp", swept - peak))
    value = apply("exp", at.read("x", position) - peak) * (1 / total)
    at.emit(rows.row, at.store("y", position, value), inner=rows.inner)


class _Norm(_Rows):
    """Layer norm, and RMS norm, which is layer norm about a mean of 0."""

    def __init__(self, at: Lowering, count: int, is_centered: bool) -> None:
        self.lowering, self.dims, self.is_centered = at, at.dims("x"), is_centered
        super().__init__(self.dims, range(len(self.dims) - count, len(self.dims)))
        self.names = ("mean", "inv_variance") if is_centered else ("", "inv_rms")

    def parameter(self, port: str, position: Sequence[Expr]) -> Expr:
        return self.lowering.read(port, broadcast(position, self.dims, self.lowering.dims(port)))

    def statistics(self) -> tuple[Expr, Expr]:
        """The mean and the inverse deviation. The row stays in registers, so two passes cost less than Welford's."""
        at = self.lowering
        x = at.read("x", self.at(self.reduced))
        mean = self.mean(x) if self.is_centered else ir.const(0, at.type)
        epsilon = at.read("epsilon", ()) if "epsilon" in at.node.inputs else DEFAULT_EPSILON
        return mean, apply("rsqrt", self.mean(self.centered(x, mean) * self.centered(x, mean)) + epsilon)

    def centered(self, x: Expr, mean: Expr) -> Expr:
        return x - mean if self.is_centered else x


@lowers(ops.Layernorm, ops.RMSNorm)
def norm(at: Lowering, op: ops.Layernorm | ops.RMSNorm) -> None:
    rows = _Norm(at, op.normalized_dim_count, isinstance(op, ops.Layernorm))
    position, (mean, inverse) = rows.at(rows.inner), rows.statistics()
    y = rows.centered(at.read("x", position), mean) * inverse * rows.parameter("scale", position)
    stores = [at.store("y", position, y + rows.parameter("bias", position) if "bias" in at.node.inputs else y)]
    for port, value in zip(rows.names, (mean, inverse), strict=True):
        if port in at.node.outputs:
            stores.append(at.store(port, rows.row[: len(at.dims(port))], value))
    at.emit(rows.row, *stores, inner=rows.inner)


@lowers(ops.LayernormBackward, ops.RMSNormBackward)
def norm_backward(at: Lowering, op: ops.LayernormBackward | ops.RMSNormBackward) -> None:
    """One stage along the rows for dx, and one down the columns for the parameters."""
    rows = _Norm(at, op.normalized_dim_count, isinstance(op, ops.LayernormBackward))
    lead = len(rows.dims) - op.normalized_dim_count
    if rows.names[1] in at.node.inputs:
        zero, stores = ir.const(0, at.type), []
        mean, inverse = saved = [at.read(port, rows.row[: len(at.dims(port))]) if port else zero for port in rows.names]
    else:
        mean, inverse = rows.statistics()
        wide = at.node.compute_data_type
        stores = [Store(Buffer.temporary(rows.dims[:lead], wide), tuple(rows.row[:lead]), v) for v in (mean, inverse)]
        saved = [store.buffer.load(store.position) for store in stores]

    def normalized(position: Sequence[Expr], mean: Expr, inverse: Expr) -> Expr:
        return rows.centered(at.read("x", position), mean) * inverse

    swept, position = rows.at(rows.reduced), rows.at(rows.inner)
    swept_gradient, gradient = (at.read("dy", place) * rows.parameter("scale", place) for place in (swept, position))
    gradient = rows.centered(gradient, rows.mean(swept_gradient))
    gradient -= normalized(position, mean, inverse) * rows.mean(swept_gradient * normalized(swept, mean, inverse))
    at.emit(rows.row, at.store("dx", position, gradient * inverse), *stores, inner=rows.inner)

    sample, column = ir.var("r0", ir.volume(rows.dims[:lead])), axes("column", rows.dims[lead:])
    row = ir.unravel(sample, rows.dims[:lead])
    mean, inverse = ir.substitute(saved, {v: r for v, r in zip(rows.row, row, strict=False) if not v.is_const})
    dy, place = at.read("dy", [*row, *column]), [ir.ZERO] * (len(at.dims("scale")) - len(column)) + column
    terms = {"dscale": dy * normalized([*row, *column], mean, inverse), "dbias": dy}
    totals = {port: ir.SUM.over([sample], term)[0] for port, term in terms.items() if port in at.node.outputs}
    at.emit(column, *(at.store(port, place, total, order=range(len(place))) for port, total in totals.items()))
