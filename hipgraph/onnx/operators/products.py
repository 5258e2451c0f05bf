"""Matrix products and attention."""

import math
from collections import Counter
from typing import Any

import numpy as np

from hipgraph.errors import InvalidGraphError
from hipgraph.onnx import views
from hipgraph.onnx.operators.reductions import reduced
from hipgraph.onnx.operators.registry import Context, converts
from hipgraph.onnx.values import Value, call, cast, filled, known, select, widened

Labelled = tuple[Value, str]  # a letter for each axis


def product(a: Value, b: Value, dtype: Any) -> Value:
    """NumPy's `matmul`."""
    left, right = (
        views.reshape(a, (1, a.size)) if a.rank == 1 else a,
        views.reshape(b, (b.size, 1)) if b.rank == 1 else b,
    )
    if min(a.rank, b.rank) < 1 or left.shape[-1] != right.shape[-2]:
        raise InvalidGraphError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + b.shape[1:][-1:]
    if not (a.size and b.size):
        return filled(shape, 0, dtype)
    # The builder would match the ranks with a node, and folding that node would copy a weight.
    left, right = (views.raised(x, max(left.rank, right.rank)) for x in (left, right))
    return call("matmul", left, right, shape=shape, dtype=dtype)


@converts("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return product(a, b, a.dtype)


@converts("Gemm")
def gemm(a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, transA: int, transB: int) -> Value:
    if a.data_type.is_integer and (alpha, beta) != (1, 1):
        a, b, c, dtype = cast(a, np.float64), cast(b, np.float64), c and cast(c, np.float64), a.dtype
    else:
        dtype = a.dtype
    y = product(views.swapped(a) if transA else a, views.swapped(b) if transB else b, a.data_type.widened.numpy)
    y = y if alpha == 1 else y * alpha
    if c and beta:
        y = y + (c if beta == 1 else widened(c) * beta)
    return cast(y, dtype)


@converts("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    terms, result = _labels(equation.replace(" ", ""), operands)
    pending = [_diagonal(x, labels) for x, labels in zip(operands, terms, strict=True)]
    x, labels = pending.pop(0)
    while pending:
        other = pending.pop(0)
        x, labels = _contracted((x, labels), other, result + "".join(rest for _, rest in pending))
    return cast(_arranged((x, labels), result), operands[0].dtype)


def _labels(equation: str, operands: tuple[Value, ...]) -> tuple[list[str], str]:
    """Those of each operand and of the result, with digits for the axes of an ellipsis."""
    left, arrow, right = equation.partition("->")
    pairs = list(zip(left.split(","), operands, strict=True))
    dots = "0123456789"[: max(x.rank - len(term) + 3 if "..." in term else 0 for term, x in pairs)]
    terms = [term.replace("...", dots[len(dots) - (x.rank - len(term) + 3) :]) for term, x in pairs]
    single = sorted(label for label, count in Counter(left).items() if count == 1 and label.isalpha())
    result = (right if arrow else "..." + "".join(single)).replace("...", dots)
    fits = all(len(term) == x.rank and "." not in term for term, x in zip(terms, operands, strict=True))
    if not fits or len(set(result) & set("".join(terms))) != len(result):
        raise InvalidGraphError(f"equation {equation!r} does not fit ranks {[x.rank for x in operands]}")
    return terms, result


def _diagonal(x: Value, labels: str) -> Labelled:
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = labels.index(label), labels.rindex(label)
            rest = [axis for axis in range(x.rank) if axis not in pair]
            x, size = views.transpose(x, (*rest, *pair)), x.shape[pair[0]]
            flat = views.reshape(x, (*x.shape[:-2], size * size))
            x = views.cut(flat, {len(rest): slice(None, None, size + 1)})
            labels = "".join(labels[axis] for axis in rest) + label
    return x, labels


def _arranged(term: Labelled, order: str) -> Value:
    """With its axes in `order`, summed over the others."""
    x, labels = term
    summed = tuple(axis for axis, label in enumerate(labels) if label not in order)
    x = views.transpose(reduced("add", widened(x), summed) if summed else x, (*map(labels.index, order), *summed))
    return views.reshape(x, x.shape[: len(order)])


def _contracted(left: Labelled, right: Labelled, kept: str) -> Labelled:
    sizes = [dict(zip(labels, x.shape, strict=True)) for x, labels in (left, right)]
    shared = [label for label in left[1] if label in right[1]]
    batch = "".join(label for label in shared if label in kept)
    inner = "".join(label for label in shared if label not in kept and sizes[0][label] > 1 and sizes[1][label] > 1)
    rows, columns = ("".join(c for c in labels if c in kept and c not in batch) for _, labels in (left, right))
    a, b = (
        views.reshape(
            _arranged(term, batch + first + second),
            [*(size[c] for c in batch), *(math.prod(size[c] for c in group) for group in (first, second))],
        )
        for term, size, first, second in ((left, sizes[0], rows, inner), (right, sizes[1], inner, columns))
    )
    y = product(a, b, a.data_type.widened.numpy)
    shape = (*y.shape[:-2], *(sizes[0][c] for c in rows), *(sizes[1][c] for c in columns))
    return views.reshape(y, shape), batch + rows + columns


@converts("Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *cache: Value | None,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softmax_precision: int = 1,
    left_window_size: int = -1,
    right_window_size: int = -1,
    node: Context,
) -> Any:
    """The plain forms are one sdpa node. ONNX's own definition serves the rest."""
    is_plain = not (any(cache) or any(node.outputs[1:]) or softcap) and left_window_size == right_window_size == -1
    fits = not mask or (mask.shape[-1:] == k.shape[-2:-1] and mask.dtype in (bool, q.dtype))
    if not (is_plain and fits and softmax_precision == 1 and q.dtype == v.dtype and q.dtype != np.float64):
        return NotImplemented
    if is_flat := q.rank == 3:
        counts = (q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads)
        q, k, v = (views.transpose(views.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3)) for x, heads in counts)
    if mask and mask.dtype == bool:
        mask = select(mask, known(0, q.dtype), -math.inf)
    o = call("sdpa", q, k, v, scale, bool(is_causal), bias=mask, dtype=q.dtype)
    return views.reshape(views.transpose(o, (0, 2, 1, 3)), (o.shape[0], o.shape[2], -1)) if is_flat else o
