"""Attention and its gradients: each feature, alone and combined, from one tile to several with ragged edges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hipgraph import ops
from hipgraph.graph.layout import Dims
from hipgraph.graph.tensor import Tensor
from hipgraph.testing.cases.case import Array, Case, Options, case, cases, present, wide

CAUSAL, BOTTOM = {"use_causal_mask": True}, {"diagonal_alignment": "bottom_right"}


@dataclass
class Problem:
    dtype: str
    dim: Dims  # batch, heads, queries, keys and depth
    options: Options = field(default_factory=dict)
    form: str = "packed"
    kv_heads: Dims = ()
    v_depth: int = 0
    bias: Dims = ()  # its dims
    mask: Dims = ()  # the dims of a dropout mask
    lengths: Sequence[Sequence[int]] = ()  # of the queries and of the keys; what lies beyond them is NaN
    sink: bool = False
    scalars: Options = field(default_factory=dict)  # options that each call passes

    def spoiled(self, values: Array, side: int = 0) -> Array:
        values = np.array(values, np.float64)
        for b, length in enumerate(self.lengths[side] if self.lengths else ()):
            values[b, :, max(length, 0) :] = np.nan
        return values

    def operands(self, g: Case) -> tuple[list[Tensor], Options]:
        """q, k and v, and the options that both directions take."""
        batch, heads, queries, keys, depth = self.dim
        k_heads, v_heads = self.kv_heads or (heads, heads)
        dims = (heads, queries, depth), (k_heads, keys, depth), (v_heads, keys, self.v_depth or depth)
        arrays = [self.spoiled(g.rng.normal(size=(batch, *dim)), min(at, 1)) for at, dim in enumerate(dims)]
        options = dict(self.options)
        for name, value in self.scalars.items():
            options[name] = g.parameter(value, "int64" if isinstance(value, int) else "float32")
        if self.bias:
            bias = np.where(g.rng.random(self.bias) < 0.1, -np.inf, g.rng.normal(size=self.bias))
            if len(self.bias) > 1 and self.bias[-2] > 1:  # an empty row, and one that starts late
                bias[..., 1, :] = bias[..., -1, :-2] = -np.inf
            options["bias"] = g.feed(bias, self.dtype)
        if self.mask:
            options["dropout_mask"] = g.whole(self.mask, 0, 1, self.dtype)
        for name, lengths in zip(("seq_len_q", "seq_len_kv"), self.lengths, strict=False):
            options[name] = _column(g, lengths)
        return [g.feed(array, self.dtype, self.form) for array in arrays], options


def _column(g: Case, values: Array | Sequence[int] | int, dtype: str = "int32") -> Tensor:
    return g.feed(np.reshape(values, (-1, 1, 1, 1)), dtype)


_SEEDS = {"seed": -(2**40) - 12345, "offset": 2**33 + 7}
_STRAY_LENGTHS = ([150, 0, 67, 2**31 - 1, 9], [31, 140, 999, 129, -3])
BOTH = {
    "plain": Problem("float16", (2, 2, 130, 200, 64)),
    "causal": Problem("bfloat16", (1, 4, 300, 300, 128), CAUSAL, "tokens", (2, 2)),
    "float32": Problem("float32", (1, 6, 131, 149, 40), CAUSAL | BOTTOM, kv_heads=(2, 3), v_depth=24),
    "float64": Problem("float64", (2, 2, 21, 13, 5), {"left_bound": 3, "right_bound": 2} | BOTTOM, "gaps", bias=(13,)),
    "window": Problem("float16", (1, 2, 290, 200, 32), CAUSAL | {"left_bound": 70}, scalars={"attn_scale": 0.2}),
    "bias": Problem("float16", (2, 3, 133, 141, 40), {"attn_scale": -0.1}, bias=(1, 3, 133, 141)),
    "alibi": Problem("float32", (2, 6, 70, 70, 16), CAUSAL | {"use_alibi_mask": True}, "reversed", bias=(2, 1, 1, 70)),
    "lengths": Problem("float16", (5, 2, 150, 140, 64), CAUSAL | BOTTOM, "tokens", (1, 1), lengths=_STRAY_LENGTHS),
    "dropout": Problem("float16", (2, 2, 135, 150, 32), {"dropout_probability": 0.3}, scalars=_SEEDS),
    "dropout-mask": Problem("float32", (2, 2, 40, 53, 32), {"dropout_scale": 2.0}, "transposed", mask=(2, 1, 40, 53)),
    "everything": Problem(
        "bfloat16",
        (2, 4, 140, 170, 32),
        {"left_bound": 90, "right_bound": 5, "dropout_probability": 0.1, "seed": 7} | BOTTOM,
        "padded_rows",
        kv_heads=(2, 1),
        v_depth=64,
        bias=(140, 170),
        lengths=([140, 77], [101, 170]),
        sink=True,
    ),
}
FORWARD = {
    "decode": Problem("float16", (2, 8, 1, 2100, 128), kv_heads=(2, 2)),
    "decode-lengths": Problem("float32", (3, 4, 2, 900, 64), CAUSAL | BOTTOM, lengths=([1, 2, 2], [900, 1, 333])),
    "empty-rows": Problem("float16", (1, 2, 260, 70, 64), CAUSAL | BOTTOM, "broadcast"),
    "diagonal": Problem("float32", (2, 2, 9, 7, 3), {"left_bound": 0, "right_bound": 0}, "channels_last", sink=True),
    "huge-bounds": Problem("float32", (1, 1, 5, 1, 1), {"left_bound": 2**63 - 1, "right_bound": 2**32} | BOTTOM),
    "deep": Problem("float16", (1, 2, 70, 90, 256), sink=True),
}


def _forward(g: Case, problem: Problem, tensors: list[Tensor], options: Options) -> list[Tensor]:
    sink = g.draw((1, problem.dim[1], 1, 1), wide(problem.dtype), mean=2) if problem.sink else None
    q, k, v = tensors
    return g.outs(g.sdpa(q, k, v, generate_stats=True, sink_token=sink, **options))


@cases({label: (problem,) for label, problem in (BOTH | FORWARD).items()})
def sdpa(g: Case, problem: Problem) -> None:
    _forward(g, problem, *problem.operands(g))


@cases({label: (problem,) for label, problem in BOTH.items()})
def sdpa_backward(g: Case, problem: Problem) -> None:
    """The forward results are inputs, so that every engine starts from the same ones."""
    twin = Case(g.name)
    names = [tensor.name for tensor in _forward(twin, problem, *problem.operands(twin))]
    results = twin.build(engine="numpy")(twin.arrays)
    o, stats = (problem.spoiled(results[name]) for name in names)
    (q, k, v), options = problem.operands(g)
    result, do = (g.feed(x, problem.dtype, problem.form) for x in (o, problem.spoiled(g.rng.normal(size=o.shape))))
    saved = g.feed(stats[..., 0] if problem.bias else stats, wide(problem.dtype))
    g.outs(g.sdpa_backward(q, k, v, result, do, saved, compute_dbias=bool(problem.bias), **options))


@case
def sdpa_file_fields(g: Case) -> None:
    """What files can say and the builder cannot. The scores are whole numbers far from 0."""
    q, k = (g.whole((2, 2, rows, 16), -3, 3) for rows in (37, 45))
    inputs: Options = {"q": q, "k": k, "v": g.draw(k.dim), "scale": 1.0, "attn_mask": g.whole((2, 1, 1), 100, 200)}
    inputs |= {"seed": _column(g, 99, "int64"), "offset": _column(g, -1), "dropout_scale": g.uniform((1,), 1, 2)}
    op = ops.Sdpa(causal_mask_bottom_right=True, left_bound=-1, attn_scale_value=9.0, dropout_probability=0.5)
    g.outs(g.add_node(op, inputs, {"o": (), "stats": (2, 2, 37), "max": (), "sum_exp": (), "rng_dump": ()}).values())


@case
def sdpa_backward_file_fields(g: Case) -> None:
    inputs: Options = {port: g.draw((1, 2, 37, 16)) for port in ("q", "k", "v", "o", "do")}
    inputs |= {"stats": g.uniform((1, 2, 37, 1), 3, 4), "dropout_mask": g.draw((37, 37), "bool")}
    inputs |= {"dropout_scale": 2.0, "dropout_scale_inv": g.uniform((1,), 0.2, 0.3)}
    g.outs(g.add_node(ops.SdpaBackward(causal_mask=True), inputs, ("dq", "dk", "dv")).values())


@cases({"decode": ("float16", 1, 16, 32), "prefill": ("bfloat16", 140, 64, 64), "only-k": ("float32", 9, 7, 0)})
def sdpa_paged(g: Case, dtype: str, queries: int, k_page: int, v_page: int) -> None:
    """A few page numbers lie outside the container."""
    options: Options = {}
    tensors = []
    for port, size in ("k", k_page), ("v", v_page):
        tensors.append(g.draw((11, 2, size, 64) if size else (3, 2, 250, 64), dtype, "tokens"))
        if size:
            table = g.rng.integers(0, 11, (3, 1, -(-250 // size), 1))
            table[0, 0, :3, 0] = -1, 11, 2**31 - 1
            options[f"page_table_{port}"] = g.feed(table, "int32")
    options |= {"seq_len_q": _column(g, [queries, queries, 1]), "seq_len_kv": _column(g, [999, 131, 0])}
    options |= CAUSAL | BOTTOM | {"max_seq_len_kv": 250 if queries > 1 else None}
    k, v = tensors
    g.outs(g.sdpa(g.draw((3, 4, queries, 64), dtype), k, v, generate_stats=True, **options))


# Type, rows, the token offsets of queries and of keys, and their lengths if tensors give them.
RAGGED = {
    "packed": ("float16", 150, [0, 150, 150, 217], [0, 40, 170, 301], ()),
    "lengths": ("float32", 40, [0, 45, 50, 120], [3, 30, 70, 120], ([33, 0, 99], [20, 17, 40])),
    "stray-offsets": ("float32", 20, [-4, 5, 47, 2**30], [-1, 9, 52, 70], ()),
}


def _ragged(
    g: Case,
    dtype: str,
    rows: int,
    q_offsets: Sequence[int],
    kv_offsets: Sequence[int],
    lengths: Sequence[Sequence[int]],
) -> tuple[Callable[[Any], Tensor], list[Tensor], Options]:
    """A function that makes a tensor ragged, and the options. Keys count elements, and the others count tokens."""
    tokens, elements = _column(g, q_offsets), _column(g, np.multiply(kv_offsets, 2 * 32), "int64")

    def link(tensor: Tensor) -> Tensor:
        if tensor.producer:
            g.out(tensor, form="tokens")
        is_key = tensor.dim[1] == 2
        return tensor.set_ragged_offset(*((elements, 1) if is_key else (tokens, tensor.stride[2])))

    given = dict(zip(("seq_len_q", "seq_len_kv"), (_column(g, values) for values in lengths), strict=False))
    return link, [link(g.draw((3, heads, rows, 32), dtype, "tokens")) for heads in (4, 2, 2)], given | CAUSAL | BOTTOM


@cases(RAGGED)
def sdpa_ragged(g: Case, *row: Any) -> None:
    link, (q, k, v), options = _ragged(g, *row)
    o, stats = g.sdpa(q, k, v, generate_stats=True, **options)
    link(o)
    (g.out if "seq_len_q" in options else link)(stats)


@cases(RAGGED)
def sdpa_backward_ragged(g: Case, dtype: str, *row: Any) -> None:
    link, (q, k, v), options = _ragged(g, dtype, *row)
    o, do = (link(g.draw(q.dim, dtype, "tokens", spread=spread)) for spread in (0.2, 1))
    for gradient in g.sdpa_backward(q, k, v, o, do, link(g.uniform((*q.dim[:3], 1), 3, 4, form="tokens")), **options):
        link(gradient)


@cases({"rows": ("float16", 70), "decoding": ("float32", 1)})
def sdpa_epilogue(g: Case, dtype: str, queries: int) -> None:
    """What reads the result may join its kernel, with inputs of its own."""
    q, k, v = (g.draw((2, 3, rows, 24), dtype) for rows in (queries, 50, 50))
    o, stats = g.sdpa(q, k, v, generate_stats=True)
    gated = g.binary_select(o, 0, g.cmp_lt(g.broadcast_to(present(stats), o.dim), np.inf))
    g.out(g.transpose(gated + g.draw(o.dim, dtype, "tokens") + g.draw((24,), dtype), (0, 2, 1, 3)))
