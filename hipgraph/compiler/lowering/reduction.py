"""Reductions and the norms."""

from collections.abc import Callable, Collection, Sequence

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Reducer, apply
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


@lowers(ops.Layernorm)
def layernorm(at: Lowering, op: ops.Layernorm) -> None:
    dims = at.dims("x")
    rows = _Rows(dims, range(len(dims) - op.normalized_dim_count, len(dims)))
    swept, position = at.read("x", rows.at(rows.reduced)), rows.at(rows.inner)
    mean = rows.mean(swept)
    inv_variance = apply("rsqrt", rows.mean((swept - mean) * (swept - mean)) + at.read("epsilon", ()))
    scale, bias = (at.read(port, broadcast(position, dims, at.dims(port))) for port in ("scale", "bias"))
    stores = [at.store("y", position, (at.read("x", position) - mean) * inv_variance * scale + bias)]
    for port, value in (("mean", mean), ("inv_variance", inv_variance)):
        if port in at.node.outputs:
            stores.append(at.store(port, rows.row[: len(at.dims(port))], value))
    at.emit(rows.row, *stores, inner=rows.inner)


@lowers(ops.BatchnormInference, ops.BatchnormInferenceVarianceExt)
def batchnorm_inference(at: Lowering, op: ops.Op) -> None:
    position = axes("a", at.dims("x"))
    channel, wide = position[1], at.node.compute_data_type
    place = [ir.ZERO, channel] + [ir.ZERO] * (len(position) - 2)
    mean, scale, bias = (at.read(port, place) for port in ("mean", "scale", "bias"))
    if "variance" in at.node.inputs:
        scale *= apply("rsqrt", at.read("variance", place) + at.read("epsilon", ()))
    else:
        scale *= at.read("inv_variance", place)
    gain, x = at.tabulate(scale, [channel], wide).load([channel]), at.read("x", position)
    # Moving the mean into the bias saves a load, at the price of an error that a 16-bit x has anyway.
    if at.node.inputs["x"].data_type.itemsize == 2:
        value = x * gain + at.tabulate(bias - mean * gain, [channel], wide).load([channel])
    else:
        value = (x - mean) * gain + bias
    at.emit(position, at.store("y", position, value, order=at.buffer("x").order))
