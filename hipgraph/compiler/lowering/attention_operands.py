"""Where attention's rows live: in plain tensors, in pages, or packed end to end."""

from collections.abc import Sequence

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Store, Type, Writes
from hipgraph.compiler.lowering.context import Lowering, axes, checked_index, clamped_index

_OWN_LENGTH = {"seq_len_q": ("q",), "seq_len_kv": ("k", "v")}
FARTHEST = 2**61  # elements; a ragged offset saturates here, so that neither it nor a difference of two wraps


def key_count(at: Lowering, most: int | None) -> Expr:
    """With pages, `most` is only a limit: a call's tables, unpaged side or bias may hold fewer keys."""
    if most is None:
        return at.dims("k")[2]
    keys = ir.const(most)
    for port in "kv":
        table = f"page_table_{port}"
        keys = ir.apply("min", keys, at.dims(port)[2] * (at.dims(table)[2] if table in at.node.inputs else 1))
    if "attn_mask" in at.node.inputs:
        width = at.dims("attn_mask")[-1]
        broadcasts = 2 - ir.apply("min", width, 2)  # arithmetic, since a grid's size can hold no select
        keys = ir.apply("min", keys, width + broadcasts * most)
    return keys


def length(at: Lowering, port: str, batch: Expr, limit: Expr) -> Expr:
    """How many queries or keys a batch has. `port` is that of the tensor which would say so."""
    if port in at.node.inputs:
        return clamped_index(at.stored(port, [batch, ir.ZERO, ir.ZERO, ir.ZERO]), limit)
    for owner in _OWN_LENGTH[port]:
        if _is_ragged(at, owner):
            return clamped_index(_first_row(at, owner, batch + 1) - _first_row(at, owner, batch), limit)
    return limit


def row_element(at: Lowering, port: str, position: Sequence[Expr], mask: Expr) -> Expr:
    """Element (batch, head, row, ...) of an input, in its own type."""
    batch, head, row, *rest = position
    table = f"page_table_{port}"
    if table in at.node.inputs:
        blocks, _, size, _ = at.dims(port)
        page, exists = checked_index(at.stored(table, [batch, ir.ZERO, row // size, ir.ZERO], mask), blocks)
        return at.stored(port, [page, head, row % size, *rest], mask & exists)
    place, fits = _located(at, port, position)
    return at.stored(port, place, mask & fits)


def row_store(at: Lowering, port: str, position: Sequence[Expr], value: Expr, is_used: Expr) -> Store:
    """Stores element (batch, head, row, ...). A ragged output is cleared first, and gets only the rows in use."""
    if not _is_ragged(at, port):
        return at.store(port, position[: len(at.dims(port))], value, order=range(len(at.dims(port))))
    everywhere = axes("a", at.dims(port))
    at.emit(everywhere, at.store(port, everywhere, ir.const(0, at.type)))
    place, fits = _located(at, port, position)
    return at.store(port, place, value, mask=is_used & fits)._replace(writes=Writes.SOME)


def _is_ragged(at: Lowering, port: str) -> bool:
    return f"{port}_ragged_offset" in at.node.inputs


def _located(at: Lowering, port: str, position: Sequence[Expr]) -> tuple[Sequence[Expr], Expr]:
    """A ragged row is addressed as a row of batch 0, far past that batch's end. Also gives whether it fits."""
    dims = at.dims(port)
    if not _is_ragged(at, port):
        return position[: len(dims)], ir.TRUE
    batch, head, row, *rest = position[: len(dims)]
    strides = at.strides(port)
    row_reach = sum(((d - 1) * s for axis, (d, s) in enumerate(zip(dims, strides, strict=True)) if axis % 2), ir.ONE)
    capacity = (ir.volume(dims) - row_reach) // ir.apply("max", strides[2], 1) + 1
    start, is_inside = checked_index(_first_row(at, port, batch), capacity)
    return [ir.ZERO, head, start + row, *rest], is_inside & (start + row < capacity)


def _first_row(at: Lowering, port: str, batch: Expr) -> Expr:
    offset = ir.cast(at.stored(f"{port}_ragged_offset", [batch, ir.ZERO, ir.ZERO, ir.ZERO]), Type.I64)
    multiplier = at.tensor(port).ragged_offset_multiplier
    most = FARTHEST // multiplier
    elements = ir.select(offset > most, FARTHEST, ir.select(offset < -most, -FARTHEST, offset * multiplier))
    stride = ir.cast(ir.apply("max", at.strides(port)[2], 1), Type.I64)
    return ir.select(elements < 0, elements - stride + 1, elements) / stride
