"""Evaluates at build time the stages that read only constants. This also packs weights."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Stage, Type
from hipgraph.compiler.target import Target
from hipgraph.plugin import HOST, SMALL_TYPES, TensorInfo, layout, raw_bytes
from hipgraph.plugin.device import address_of, shape_of

CACHE_LINE = 64  # bytes
MAX_GROWTH = 4  # a broadcast is cheaper to redo than to store

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*ir.FUNCTIONS, "abs", "add", "exp2", "mod", "reciprocal", "sqrt")},
    "bitand": np.bitwise_and,
    "xor": np.bitwise_xor,
    "and": np.logical_and,
    "bounded": lambda x: x,
    "cast": lambda x: x,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "eq": np.equal,
    "floordiv": np.floor_divide,
    "from_bits": lambda x: x.view(np.float32),
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "not": np.logical_not,
    "or": np.logical_or,
    "product": lambda *factors: reduce(np.multiply, factors),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select": np.where,
    "sub": np.subtract,
    "to_bits": lambda x: x.view(np.int32),
}


def fold_constants(stages: Sequence[Stage], target: Target) -> list[Stage]:
    remaining, readers, folded = [], Counter(buffer for stage in stages for buffer in stage.reads), set()
    most = MAX_GROWTH * sum(buffer.size for buffer in readers if buffer.data is not None)  # or chains compound it
    for stage in stages:
        if not _is_foldable(stage) or any(b.size > most and not b.is_pinned for b in stage.writes):
            remaining.append(stage)
            continue
        (store,) = stage.stores
        with np.errstate(all="ignore"):
            data = _laid_out(_evaluate(store.value, store.position), store.buffer.tensor, target)
        store.buffer.tensor = replace(store.buffer.tensor, data=data)
        folded.add(store.buffer)
        readers.subtract(stage.reads)
        for buffer in folded.intersection(stage.reads):  # a weight's earlier forms must not pile up
            buffer.tensor = buffer.tensor if readers[buffer] else replace(buffer.tensor, data=None)
    return remaining


def _laid_out(values: NDArray[Any], tensor: TensorInfo, target: Target) -> NDArray[Any]:
    """Many weights are in their packed form already, and need no copy unless a CPU is to read them in whole lines."""
    shape = shape_of(values)
    is_alike = (values.dtype, shape.dim) == (tensor.data_type.numpy, tensor.dim)
    is_aligned = address_of(values) % (tensor.alignment if target.is_gpu else CACHE_LINE) == 0
    if is_alike and is_aligned and layout.same_strides(*shape, tensor.stride):
        return HOST.place(values, 0, tensor)
    data = HOST.empty(tensor)
    data[...] = values
    return data


def _is_foldable(stage: Stage) -> bool:
    if any(buffer.data is None for buffer in stage.reads):
        return False
    result, zero = stage.stores[0].buffer, ir.const(0, Type.I32)
    sums = [r for r in stage.reductions if r.attr[0] is ir.SUM and r.type is Type.I32]  # exact in any order
    return (
        (stage.substituted({ir.picks(r)[0]: zero for r in sums}) if result.is_pinned else stage).is_map
        and not result.is_external
        and result.data_type not in SMALL_TYPES
        and all(dim.is_const for dim in (*result.dims, *(v.extent for r in sums for v in r.attr[1])))
        and (
            (result.is_pinned and bool(stage.reads))
            or result.size <= MAX_GROWTH * sum(buffer.size for buffer in stage.reads)
        )
        and all(
            e.op in _FUNCTIONS or e.op in ("const", "var", "sum", "load", "narrow", "reduce", "pick")
            for e in stage.exprs
        )
    )


def _evaluate(root: Expr, position: Sequence[Expr]) -> NDArray[Any]:
    """`root` over the grid of `position`. Loads stay in their stored type, so a plain copy converts nothing."""
    grid = dict(zip(position, np.ix_(*(np.arange(p.hi + 1) for p in position)), strict=True))
    known: dict[Expr, Any] = {}

    def wide(expr: Expr) -> NDArray[Any]:
        return np.asarray(stored(expr)).astype(expr.type.storage.numpy, copy=False)

    def stored(expr: Expr) -> Any:
        if expr not in known:
            known[expr] = compute(expr)
        return known[expr]

    def compute(expr: Expr) -> Any:
        match expr.op:
            case "const":
                return np.asarray(expr.attr).astype(expr.type.storage.numpy)
            case "var":
                return grid[expr]
            case "sum":
                return sum((wide(t) * c for t, c in zip(expr.args, expr.attr[0], strict=True)), expr.attr[1])
            case "narrow":
                return wide(expr.args[0]).astype(expr.attr.numpy)
            case "load":
                return load(expr)
            case "pick":
                variables, (term,) = expr.args[0].attr[1], expr.args[0].args
                terms = np.broadcast_to(
                    _evaluate(term, [*position, *variables]), [p.hi + 1 for p in (*position, *variables)]
                )
                return terms.sum(tuple(range(-len(variables), 0)), np.int32)
        return np.asarray(_FUNCTIONS[expr.op](*map(wide, expr.args))).astype(expr.type.storage.numpy, copy=False)

    def load(expr: Expr) -> Any:
        flat, offset = raw_bytes(expr.attr.data).view(expr.attr.data.dtype), expr.attr.offset(expr.args[1:])
        steps, start = ir.terms(offset)
        if expr.args[0] is ir.TRUE and steps.keys() <= grid.keys():
            shape = [p.hi + 1 if p in steps else 1 for p in position]
            strides = [steps.get(p, 0) * flat.itemsize for p in position]
            return np.ndarray(shape, flat.dtype, flat.view(np.uint8), start * flat.itemsize, strides)
        return np.where(wide(expr.args[0]), flat.take(wide(offset), mode="clip"), np.zeros((), flat.dtype))

    try:
        return np.asarray(stored(root))
    finally:
        known.clear()  # the closures form a cycle, which would keep these arrays until a collection
