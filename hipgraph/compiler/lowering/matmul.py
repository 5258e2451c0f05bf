"""Matrix products, plain and grouped by expert."""

from collections.abc import Sequence
from dataclasses import replace

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Store, Type, Writes
from hipgraph.compiler.lowering import operands
from hipgraph.compiler.lowering.context import Lowering, axes, broadcast, checked_index, clamped_index, lowers
from hipgraph.compiler.lowering.operands import Factor
from hipgraph.compiler.passes.contraction import FEW_ROWS
from hipgraph.plugin import DataType

RUN_BYTES = 16
MUCH_REUSE, LARGE_PRODUCT = 128, 2**26  # from which a copy repays its traffic, and its launch


@lowers(ops.Matmul)
def matmul(at: Lowering, op: ops.Matmul) -> None:
    dims, (depth,) = at.dims("c"), axes("r", at.dims("a")[-1:])
    *batch, row = axes("a", dims[:-1])
    uses_matrix_units = operands.on_matrix_units(at, dims[-1].hi, depth.hi + 1)
    left, right = (broadcast(batch, dims[:-2], at.dims(port)[:-2]) for port in "ab")
    rows = ir.points(axis for axis in (*batch, row) if not any(axis in place.vars for place in right))  # that share b
    packs = rows > 1 if at.target.is_gpu else at.is_constant("b") or rows > FEW_ROWS
    panel, in_panel, column = operands.panels(at, dims[-1], uses_matrix_units or not packs)
    a, b = operands.factors(at, [depth], uses_matrix_units, a=[*left, row, depth], b=[*right, depth, column])
    if not at.target.is_gpu and a.step(depth) > 1 and dims[-1].hi > 4 * operands.REUSE_WORTH_A_COPY:
        a = operands.copied(at, a, [v for v in (*batch, row, depth) if v in a.stored.vars])
    in_quads = operands.takes_quads(at, a, dims[-1]) and operands.is_in_runs(a, depth)
    if in_quads or (packs and not uses_matrix_units):
        b = operands.packed(at, b, [*batch, panel, depth, in_panel], rows, quads_of=depth if in_quads else None)
    if uses_matrix_units and not a.zero and a.stored.op == b.stored.op == "load":
        depth, a, b = _aligned(at, depth, a, b, batch, (row, column), (dims[-1].hi, rows))
    total = operands.sum_of_products(at, [depth], a, b)
    store = at.store("c", [*batch, row, column], total, order=range(len(dims)))
    at.emit([*batch, row, panel, in_panel], store, is_contraction=True)


def _aligned(
    at: Lowering, depth: Expr, a: Factor, b: Factor, batch: Sequence[Expr], lines: Sequence[Expr], reuses: Sequence[int]
) -> tuple[Expr, Factor, Factor]:
    """Matrix units want runs of 16 bytes. An operand that has none is copied, with zeros at the end of its depth."""

    def is_copied(factor: Factor, line: Expr, reuse: int) -> bool:
        pays = factor.data_type.itemsize > 1 and (reuse >= MUCH_REUSE or factor.is_constant)
        return pays and not any(operands.is_in_runs(factor, axis, RUN_BYTES) for axis in (depth, line))

    copies = list(map(is_copied, (a, b), lines, reuses))
    if not any(copies) or ir.points([*batch, *lines, depth]) < LARGE_PRODUCT:
        return depth, a, b
    run = RUN_BYTES // 2
    padded, pitch = (
        ir.var("r0", ir.ceildiv(depth.extent, unit) * unit) for unit in (run, run if depth.hi < 256 else 64)
    )

    def extended(factor: Factor, term: Expr) -> Factor:
        return replace(factor, stored=ir.guarded(ir.substitute([factor.stored], {depth: term}), term < depth.extent)[0])

    def copy(factor: Factor, line: Expr) -> Factor:
        lead = [axis for axis in (*batch, line) if axis in factor.stored.vars]
        return operands.copied(at, extended(factor, pitch), [*lead, pitch]).at([*lead, padded])

    a, b = (
        copy(f, line) if wanted else extended(f, padded) for f, line, wanted in zip((a, b), lines, copies, strict=True)
    )
    return padded, a, b


@lowers(ops.MoeGroupedMatmul)
def grouped_matmul(at: Lowering, op: ops.MoeGroupedMatmul) -> None:
    """Each group is cut into bands of rows, and a band is one batch of an ordinary matrix product."""
    (experts, length, width), rows, zero = at.dims("weight"), at.dims("output")[1], ir.ZERO
    uses_matrix_units = operands.on_matrix_units(at, width.hi, length.hi)
    groups, start_of = at.dims("first_token_offset")[0], _Starts(at, rows)
    height = min(128 if uses_matrix_units else 14, -(-rows.hi // groups.hi) + 1)
    height = max(16, 1 << (height - 1).bit_length()) if uses_matrix_units else height

    # Group g's bands are numbered from start // height + g, which leaves room for each one's ragged last band.
    (band,), (other,) = axes("a", [rows // height + groups]), axes("r", [groups])
    (earlier,) = ir.SUM.over([other], ir.cast(start_of(other) // height + other <= band, Type.I32))
    owners = at.tabulate(earlier - 1, [band], DataType.INT32, is_pinned=True)
    group, is_owned = checked_index(owners.load([band]), groups)
    in_band, depth = ir.var("in_band", height), ir.var("r0", length)
    row = start_of(group) + (band - start_of(group) // height - group) * height + in_band
    is_row = is_owned & (row < start_of(group + 1))

    source, is_token, target, is_written = row, ir.TRUE, row, is_row
    position = _, place, _ = axes("a", at.dims("output"))
    is_left_out = place < start_of(zero)
    if op.mode is ops.MoeGroupedMatmulMode.GATHER:
        source, is_token = checked_index(at.stored("token_index", [zero, row, zero], is_row), at.dims("token")[1])
    elif op.mode is ops.MoeGroupedMatmulMode.SCATTER:
        winners = at.tabulate(ir.const(-1, Type.I32), [place], DataType.INT32, is_pinned=True)
        claimed, is_claim = _target(at, op, place, ~is_left_out)
        at.emit([place], Store(winners, (claimed,), ir.cast(place, Type.I32), is_claim, Writes.LARGEST))
        target, is_written = _target(at, op, row, is_row)
        is_written &= winners.load([target]).equals(ir.cast(row, Type.I32))
        is_left_out = winners.load([place]) < 0
    at.emit(position, at.store("output", position, ir.const(0, at.type), mask=is_left_out)._replace(writes=Writes.SOME))

    expert = ir.var("expert", experts)
    panel, in_panel, column = operands.panels(at, width, uses_matrix_units)
    weight = Factor.of(at, "weight", at.stored("weight", [expert, depth, column]))
    if not uses_matrix_units:
        weight = operands.packed(at, weight, [expert, panel, depth, in_panel], rows.hi // experts.hi)
    (chosen,) = ir.substitute([weight.stored], {} if expert.is_const else {expert: group % experts})
    token = Factor.of(at, "token", at.stored("token", [zero, source, depth], is_row & is_token))
    total = operands.sum_of_products(at, [depth], token, replace(weight, stored=chosen))
    store = at.store("output", [zero, target, column], ir.select(is_token, total, 0), mask=is_written)
    at.emit([band, in_band, panel, in_panel], store._replace(writes=Writes.SOME), is_contraction=True)


def _target(at: Lowering, op: ops.MoeGroupedMatmul, row: Expr, is_row: Expr) -> tuple[Expr, Expr]:
    place, rows = [ir.ZERO, row, ir.ZERO], at.dims("output")[1]
    token, is_token = checked_index(at.stored("token_index", place, is_row), rows)
    choice, is_choice = checked_index(at.stored("token_ks", place, is_row), ir.const(op.top_k))
    target = token * op.top_k + choice
    return ir.apply("min", target, rows - 1), is_row & is_token & is_choice & (target < rows)


@lowers(ops.MoeGroupedMatmulBwd)
def grouped_weight_gradient(at: Lowering, op: ops.MoeGroupedMatmulBwd) -> None:
    position = expert, feature, column = axes("a", at.dims("dweight"))
    (row,), start_of = axes("r", at.dims("token")[1:2]), _Starts(at, at.dims("token")[1])
    is_own = (row >= start_of(expert)) & (row < start_of(expert + 1))
    token, doutput = (
        Factor.of(at, port, at.stored(port, [ir.ZERO, row, c], is_own))
        for port, c in (("token", feature), ("doutput", column))
    )
    store = at.store("dweight", position, operands.sum_of_products(at, [row], doutput, token), order=(0, 2, 1))
    at.emit(position, store, is_contraction=True)


class _Starts:
    """The first row of each group, and the end of the last. They are in range and in order, whatever was given."""

    def __init__(self, at: Lowering, rows: Expr) -> None:
        groups = at.dims("first_token_offset")[0]
        (group,), (other,) = axes("a", [groups + 1]), axes("r", [groups])
        given = ir.cast(clamped_index(at.stored("first_token_offset", [other, ir.ZERO, ir.ZERO]), rows), Type.I32)
        (start,) = ir.MAX.over([other], ir.select(other <= group, given, 0))
        start = ir.select(group < groups, start, ir.cast(rows, Type.I32))
        self._table: Buffer = at.tabulate(start, [group], DataType.INT32, is_pinned=True)
        self._rows = rows

    def __call__(self, group: Expr) -> Expr:
        return ir.bounded(self._table.load([group]), self._rows + 1)
