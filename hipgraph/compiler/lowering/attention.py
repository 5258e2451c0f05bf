"""Attention. No stage stores the scores: each sweep over the keys, or queries, recomputes those that it needs."""

import math
from collections.abc import Sequence
from functools import cache

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Store, Type, apply, select
from hipgraph.compiler.lowering import operands
from hipgraph.compiler.lowering.attention_operands import key_count, length, row_element, row_store
from hipgraph.compiler.lowering.context import Lowering, axes, broadcast, lowers
from hipgraph.compiler.lowering.operands import Factor

MATRIX_DEPTH = 256  # the deepest head whose sums fit a matrix kernel's registers
FEW_QUERIES = 8  # up to this many cannot fill vector lanes, and their scores are few enough to store
_OWNERS = {"q": "q", "o": "q", "do": "q", "stats": "q", "k": "k", "v": "k"}


class _Attention:
    """Its methods take positions: batch b, query head h, query i and key j."""

    def __init__(self, at: Lowering, op: ops.Sdpa | ops.SdpaBackward) -> None:
        self.at, self.op = at, op
        self.batch, self.heads, self.queries, depth = at.dims("q")
        self.keys = key_count(at, op.max_seq_len_kv if isinstance(op, ops.Sdpa) else None)
        depths = depth.hi, at.dims("v")[3].hi
        self.uses_matrix_units = operands.on_matrix_units(at, *depths) and max(depths) <= MATRIX_DEPTH
        self.block = 128 if self.uses_matrix_units else 8
        self.scale = self.number("scale", op.attn_scale_value or 0.0)
        # Hardware has a quick exp2, but base 2 would overflow a huge scale, or a bias that masks with the lowest float.
        may_overflow = "attn_mask" in at.node.inputs or (self.scale.is_const and abs(self.scale.attr) > 2.0**127)
        self.reducer, self.unit = (ir.SOFTMAX, 1.0) if may_overflow else (ir.SOFTMAX_BASE_2, math.log2(math.e))
        self.scale_in_base = (
            ir.const(self.scale.attr * self.unit, at.type) if self.scale.is_const else self.scale * self.unit
        )
        self._copy, self._scores = cache(self._make_copy), cache(self._make_scores)

    def number(self, port: str, default: float) -> Expr:
        at = self.at
        return at.read(port, [ir.ZERO] * len(at.dims(port))) if port in at.node.inputs else ir.const(default, at.type)

    def sweep(self, name: str, extent: Expr) -> Expr:
        """A var over whole blocks. The mask hides what lies past the end."""
        return ir.var(name, ir.ceildiv(extent, self.block) * self.block)

    def has_query(self, b: Expr, i: Expr) -> Expr:
        return i < length(self.at, "seq_len_q", b, self.queries)

    def has_key(self, b: Expr, j: Expr) -> Expr:
        return j < length(self.at, "seq_len_kv", b, self.keys)

    def is_visible(self, b: Expr, i: Expr, j: Expr) -> Expr:
        op, diagonal, mask = self.op, i, self.has_query(b, i) & self.has_key(b, j)
        if op.diagonal_alignment is ops.DiagonalAlignment.BOTTOM_RIGHT:
            diagonal += length(self.at, "seq_len_kv", b, self.keys) - length(self.at, "seq_len_q", b, self.queries)
        if op.left_bound is not None:
            mask &= j >= diagonal - op.left_bound
        return mask if op.right_bound is None else mask & (j <= diagonal + op.right_bound)

    def element(self, port: str, b: Expr, h: Expr, row: Expr, column: Expr, is_swept: bool) -> Expr:
        """Without matrix units, a dense copy serves: transposed if lanes run along its rows, and not the sweep."""
        own_head = h // (self.heads // self.at.dims(port)[1])
        if self.uses_matrix_units or self.queries.hi <= FEW_QUERIES:
            return ir.cast(self.original(port, b, own_head, row, column), self.at.type)
        return ir.cast(self._copy(port, is_swept).at([b, own_head, row, column]).stored, self.at.type)

    def original(self, port: str, b: Expr, head: Expr, row: Expr, column: Expr) -> Expr:
        exists = self.has_query(b, row) if _OWNERS[port] == "q" else self.has_key(b, row)
        return row_element(self.at, port, [b, head, row, column], exists)

    def _make_copy(self, port: str, is_swept: bool) -> Factor:
        _, heads, _, depth = self.at.dims(port)
        b, head, column = axes("a", [self.batch, heads, depth])
        row = self.sweep("a3", self.queries if _OWNERS[port] == "q" else self.keys)
        value = Factor.of(self.at, port, self.original(port, b, head, row, column))
        return operands.copied(self.at, value, [b, head, row, column], (0, 1, 2, 3) if is_swept else (0, 1, 3, 2))

    def dot(self, ports: Sequence[str], b: Expr, h: Expr, i: Expr, j: Expr, sweeps_keys: bool) -> Expr:
        """The product of a query-side row with a key-side row."""
        inner = ir.var("e0", self.at.dims(ports[0])[3])
        if self.uses_matrix_units or self.queries.hi > FEW_QUERIES:
            query = self.element(ports[0], b, h, i, inner, not sweeps_keys)
            key = self.element(ports[1], b, h, j, inner, sweeps_keys)
            return ir.SUM.over([inner], query * key if sweeps_keys else key * query)[0]
        return self._scores(*ports).load([b, h, i, j])

    def _make_scores(self, left: str, right: str) -> Buffer:
        inner, (b, h) = ir.var("e0", self.at.dims(left)[3]), axes("a", [self.batch, self.heads])
        i = self.sweep("a2", self.queries) if isinstance(self.op, ops.SdpaBackward) else ir.var("a2", self.queries)
        j = self.sweep("a3", self.keys)
        product = self.element(left, b, h, i, inner, True) * self.element(right, b, h, j, inner, True)
        return self.at.tabulate(
            ir.SUM.over([inner], product)[0], [b, h, i, j], self.at.node.compute_data_type, is_pinned=True
        )

    def score(self, b: Expr, h: Expr, i: Expr, j: Expr, sweeps_keys: bool) -> Expr:
        """In the base of `reducer`, before masking."""
        score = self.dot("qk", b, h, i, j, sweeps_keys) * self.scale_in_base
        if "attn_mask" in self.at.node.inputs:
            score += self.per_score("attn_mask", b, h, i, j)
        if self.op.alibi_mask:
            score += ir.cast(j - i, self.at.type) * (self._alibi_slope(h) * self.unit)
        return score

    def _alibi_slope(self, h: Expr) -> Expr:
        head, power = ir.cast(h, self.at.type), ir.const(1, self.at.type)
        for bit in range(1, self.heads.hi.bit_length()):
            power = select(self.heads < 1 << bit, power, 1 << bit)
        return apply("exp2", select(head < power, head + 1, head - power + 0.5) * -8 / power)

    def per_score(self, port: str, b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        place = broadcast([b, h, i, j], [self.batch, self.heads, self.queries, self.keys], self.at.dims(port))
        used = frozenset().union(*(p.vars for p in place))
        in_range = [p < extent for p, extent in ((i, self.queries), (j, self.keys)) if not used.isdisjoint(p.vars)]
        return self.at.read(port, place, ir.every(in_range))

    def is_kept(self, b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        """Dropout's choice: a hash of the seed, the offset and the position, so that backward finds it again."""
        at, probability, words = self.at, self.op.dropout_probability, []
        if not probability:
            return ir.TRUE
        for port in ("seed", "offset"):
            number = ir.cast(at.stored(port, [ir.ZERO] * len(at.dims(port))), Type.I64)
            words += [number, apply("shr", number, 32)]
        state = ir.const(0, Type.I32)
        for word in (*words, b, h, i, j):
            state = _mixed(state + ir.cast(word, Type.I32) + _signed(0x9E3779B9))
        return _shifted(state, 8) >= round(probability * 2**24)

    @property
    def dropout_scale(self) -> Expr:
        return self.number("dropout_scale", 1 / (1 - (self.op.dropout_probability or 0)))

    def dropout(self, b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        factor = self.dropout_scale
        if "dropout_mask" in self.at.node.inputs:
            factor = self.per_score("dropout_mask", b, h, i, j) * factor
        return select(self.is_kept(b, h, i, j), factor, 0)

    def grouped_heads(self, port: str, prefix: str) -> tuple[Expr, Expr, Expr]:
        """A head of `port`, a place among the query heads that share it, and that query head."""
        own = self.at.dims(port)[1]
        head, member = ir.var("head", own), ir.var(f"{prefix}_member", self.heads // own)
        return head, member, head * (self.heads // own) + member


def _signed(word: int) -> int:
    return word - 2**32 * (word >= 2**31)


def _shifted(word: Expr, bits: int) -> Expr:
    return apply("bitand", apply("shr", word, bits), 2 ** (32 - bits) - 1)


def _mixed(word: Expr) -> Expr:
    for bits, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        word = apply("xor", word, _shifted(word, bits)) * _signed(multiplier)
    return word


@lowers(ops.Sdpa)
def forward(at: Lowering, op: ops.Sdpa) -> None:
    attention, one = _Attention(at, op), ir.const(1, at.type)
    b, i, column = axes("a", [attention.batch, attention.queries, at.dims("v")[3]])
    head, member, h = attention.grouped_heads("k", "a")
    j, reducer, nothing = attention.sweep("r0", attention.keys), attention.reducer, ir.lowest(at.type)
    score = select(attention.is_visible(b, i, j), attention.score(b, h, i, j, True), nothing)
    factor, value = attention.dropout(b, h, i, j), attention.element("v", b, h, j, column, True)
    sums = reducer.over([j], score, one, value if factor is one else factor * value)
    statistics = reducer.over([j], score, one)
    sums, statistics = ((state[0] / attention.unit, *state[1:]) for state in (sums, statistics))
    if "sink_token" in at.node.inputs:  # in base e, where no sink overflows
        sink = at.read("sink_token", [ir.ZERO, h, ir.ZERO, ir.ZERO])
        sums = ir.SOFTMAX.combine(sums, (sink, one, ir.const(0, at.type)))
        statistics = ir.SOFTMAX.combine(statistics, (sink, one))
    peak, total = statistics
    results = {
        "o": sums[2] * select(sums[1].equals(0), 0, 1 / sums[1]),
        "stats": peak + apply("log", total),
        "max": peak,
        "sum_exp": total,
    }
    stores = [
        row_store(at, port, [b, h, i, column if port == "o" else ir.ZERO], result, attention.has_query(b, i))
        for port, result in results.items()
        if port in at.node.outputs
    ]
    at.emit([b, head, member, i, column], *stores, is_contraction=True)
    if "rng_dump" in at.node.outputs:
        position = axes("a", at.dims("rng_dump"))
        at.emit(position, at.store("rng_dump", position, attention.is_kept(*position), order=range(4)))


class _Gradients(_Attention):
    def __init__(self, at: Lowering, op: ops.SdpaBackward) -> None:
        super().__init__(at, op)
        b, h = axes("a", [self.batch, self.heads])
        i, column = self.sweep("a2", self.queries), ir.var("r0", at.dims("o")[3])
        overlap = operands.sum_of_products(
            at, [column], *(Factor.of(at, port, self.original(port, b, h, i, column)) for port in ("do", "o"))
        )
        stats = ir.cast(self.original("stats", b, h, i, ir.ZERO), at.type)
        if "dropout_scale_inv" in at.node.inputs:
            overlap *= self.dropout_scale * self.number("dropout_scale_inv", 1)
        level = select(stats.equals(-math.inf), math.inf, stats * self.unit)  # an empty row's weights are 0
        dims = [self.batch, self.heads, i.extent]
        self._level, self._overlap = (Buffer.temporary(dims, at.node.compute_data_type) for _ in range(2))
        at.emit([b, h, i], Store(self._level, (b, h, i), level), Store(self._overlap, (b, h, i), overlap))

    def weights(self, b: Expr, h: Expr, i: Expr, j: Expr, sweeps_keys: bool) -> tuple[Expr, Expr]:
        """The probability after dropout, and the gradient of the score."""
        probability = apply(self.reducer.exp, self.score(b, h, i, j, sweeps_keys) - self._level.load([b, h, i]))
        factor, is_visible = self.dropout(b, h, i, j), self.is_visible(b, i, j)
        slope = self.dot(("do", "v"), b, h, i, j, sweeps_keys) * factor - self._overlap.load([b, h, i])
        return select(is_visible, probability * factor, 0), select(is_visible, probability * slope, 0)


@lowers(ops.SdpaBackward)
def backward(at: Lowering, op: ops.SdpaBackward) -> None:
    attention = _Gradients(at, op)
    b, i, column = axes("a", [attention.batch, attention.queries, at.dims("q")[3]])
    head, member, h = attention.grouped_heads("k", "a")
    j = attention.sweep("r0", attention.keys)
    (dq,) = ir.SUM.over([j], attention.weights(b, h, i, j, True)[1] * attention.element("k", b, h, j, column, True))
    store = row_store(at, "dq", [b, h, i, column], dq * attention.scale, attention.has_query(b, i))
    at.emit([b, head, member, i, column], store, is_contraction=True)

    stages: dict[tuple[Expr, ...], list[Store]] = {}  # dk and dv share one if they have the same loops
    for port, other in (("k", "q"), ("v", "do")):
        b, j, column = axes("a", [attention.batch, attention.keys, at.dims(port)[3]])
        head, member, h = attention.grouped_heads(port, "r")
        i = attention.sweep("r0", attention.queries)
        weight = attention.weights(b, h, i, j, False)[port == "k"]
        (total,) = ir.SUM.over([member, i], weight * attention.element(other, b, h, i, column, True))
        total = total * attention.scale if port == "k" else total
        store = row_store(at, f"d{port}", [b, head, j, column], total, attention.has_key(b, j))
        stages.setdefault((b, head, j, column), []).append(store)
    for outer, stores in stages.items():
        at.emit(outer, *stores, is_contraction=True)

    if "dbias" in at.node.outputs:
        full, dims = [attention.batch, attention.heads, attention.queries, attention.keys], at.dims("dbias")
        padded = [ir.ONE] * (4 - len(dims)) + list(dims)
        kept, spread = axes("a", padded), axes("r", [whole // own for whole, own in zip(full, padded, strict=True)])
        b, h, i, j = (k + s for k, s in zip(kept, spread, strict=True))
        (total,) = ir.SUM.over(spread, attention.weights(b, h, i, j, False)[1])
        at.emit(kept, at.store("dbias", kept[4 - len(dims) :], total, order=range(len(dims))))
