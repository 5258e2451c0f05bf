"""Convolution and matmul: sums of products, with their operands laid out for the device."""

import math
from collections.abc import Sequence

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr
from hipgraph.compiler.lowering.context import Lowering, axes, broadcast, lowers
from hipgraph.compiler.lowering.resample import inside
from hipgraph.compiler.passes.contraction import DENSE_COLUMNS, DENSE_DEPTH
from hipgraph.plugin import DataType, layout

REUSE_WORTH_A_COPY = 16  # how often an operand must be read for repacking it on every call to pay


@lowers(ops.Matmul)
def matmul(at: Lowering, op: ops.Matmul) -> None:
    dims, (depth,) = at.dims("c"), axes("r", at.dims("a")[-1:])
    *batch, row = axes("a", dims[:-1])
    on_matrix_units = _on_matrix_units(at, dims[-1].hi, depth.hi + 1)
    panel, lane = _columns(at, dims[-1], on_matrix_units)
    column = panel * (lane.hi + 1) + lane
    left, right = (broadcast(batch, dims[:-2], at.dims(port)[:-2]) for port in "ab")
    a, b = at.stored("a", [*left, row, depth]), at.stored("b", [*right, depth, column])
    if not on_matrix_units and dims[-2].hi > 1:
        b = _packed(at, "b", b, [*(v for v in batch if v in b.vars), panel, depth, lane], dims[-2].hi)
    value = ir.SUM.over([depth], ir.cast(a, at.type) * ir.cast(b, at.type))[0]
    store = at.store("c", [*batch, row, column], value, order=range(len(dims)))
    at.emit([*batch, row, panel, lane], store, is_contraction=True)


@lowers(ops.ConvolutionFwd)
def convolution(at: Lowering, op: ops.ConvolutionFwd) -> None:
    dims, (filters, width, *window) = at.dims("y"), at.dims("w")
    groups, channels_last = at.dims("x")[1] // width, layout.channels_last_order(len(dims))
    per_group, taps_in_all = filters // groups, ir.volume(window).hi
    image, group, *pixel = axes("a", [dims[0], groups, *dims[2:]])
    on_matrix_units = _on_matrix_units(at, per_group.hi, width.hi * taps_in_all)
    panel, lane = _columns(at, per_group, on_matrix_units)
    feature = group * per_group + panel * (lane.hi + 1) + lane
    *taps, channel = reduced = axes("r", [*window, width])

    # Matrix units want runs of 16 bytes. With few channels, a padded row of the window makes one long run.
    run = 16 // at.node.inputs["x"].data_type.itemsize
    merges_row = (
        on_matrix_units and groups is ir.ONE and op.dilation[-1] == 1 and width.is_const and width.hi % run != 0
    )
    padded_width = width
    if merges_row:
        padded_width = ir.const(min(1 << (width.hi - 1).bit_length(), -(-width.hi // run) * run))
        reduced = axes("r", [*window[:-1], window[-1] * padded_width])
        taps, channel = [*reduced[:-1], reduced[-1] // padded_width], reduced[-1] % padded_width

    cell = [o * s + t * d for o, s, t, d in zip(pixel, op.stride, taps, op.dilation, strict=True)]
    is_dense = per_group.hi * taps_in_all >= REUSE_WORTH_A_COPY and per_group.hi >= DENSE_COLUMNS
    pads_first = is_dense and not at.target.is_gpu and any(op.pre_padding + op.post_padding)
    place = [image, group * width + channel]
    if merges_row or pads_first:
        x = _padded(at, op, groups * padded_width, run if merges_row else 1).load([*place, *cell])
    else:
        cell = [position - padding for position, padding in zip(cell, op.pre_padding, strict=True)]
        is_real = inside(cell, at.dims("x")[2:]) if any(op.pre_padding + op.post_padding) else ir.TRUE
        x = at.stored("x", [*place, *cell], is_real)
        if on_matrix_units and is_dense and ir.step_along(_offset(at.buffer("x"), x), channel) > 1:
            x = _relaid(at, channels_last).load([*place, *cell], is_real)

    if op.conv_mode is ops.ConvMode.CONVOLUTION:
        taps = [extent - 1 - tap for extent, tap in zip(window, taps, strict=True)]
    w = at.stored("w", [feature, channel, *taps], channel < width if merges_row else ir.TRUE)
    if on_matrix_units:
        weight_order = [group, lane, *reduced]
    else:
        weight_order = [group, panel, *reduced, lane] if per_group.hi > 1 else [*reduced, group]
    w = _packed(at, "w", w, weight_order, ir.points([image, *pixel]))
    value = ir.SUM.over(reduced, ir.cast(x, at.type) * ir.cast(w, at.type))[0]
    store = at.store("y", [image, feature, *pixel], value, order=channels_last if is_dense else at.buffer("x").order)
    at.emit([image, *pixel, group, panel, lane], store, is_contraction=True)


def _on_matrix_units(at: Lowering, columns: int, depth: int) -> bool:
    is_dense = columns >= DENSE_COLUMNS and depth >= DENSE_DEPTH
    return is_dense and at.target.has_matrix_kernel(at.node.compute_data_type)


def _columns(at: Lowering, count: Expr, on_matrix_units: bool) -> tuple[Expr, Expr]:
    """The result's columns as panels of two vectors, whose weights a core streams through in order."""
    size = 2 * at.target.vector_bytes // at.node.compute_data_type.itemsize
    if on_matrix_units or at.target.is_gpu or ir.alignment(count) % size:
        return ir.ZERO, ir.var("lane_column", count)
    return ir.var("panel", count // size), ir.var("lane_column", size)


def _offset(buffer: Buffer, value: Expr) -> Expr:
    return buffer.offset(value.args[1:]) if value.op == "load" else ir.ZERO


def _packed(at: Lowering, port: str, value: Expr, order: Sequence[Expr], reuse: int) -> Expr:
    """An operand in the layout that has the vars in `order`, if that is free or pays for its copy."""
    source, variables = at.buffer(port), ir.loops(order)
    if not variables or value.op != "load":
        return value
    is_contiguous = value.args[0] is ir.TRUE and ir.step_along(_offset(source, value), variables[-1]) == 1
    is_free = _is_constant(at, port) and all(variable.extent.is_const for variable in variables)
    is_worth_it = reuse >= REUSE_WORTH_A_COPY and not (is_contiguous and at.target.is_gpu)
    if not (is_free or is_worth_it):
        return value
    # A CPU has no half arithmetic, so it widens the weights once rather than in its inner loop.
    buffer = at.tabulate(value, variables, _working_type(at, source.data_type))
    buffer.is_pinned = True
    return buffer.load(variables)


def _is_constant(at: Lowering, port: str) -> bool:
    """Whether an input is a constant, or a chain of one-input nodes on one, such as a transpose."""
    tensor = at.node.inputs[port]
    while (producer := at.part.producer(tensor)) and len(producer.inputs) == 1:
        (tensor,) = producer.inputs.values()
    return tensor.data is not None


def _working_type(at: Lowering, stored: DataType) -> DataType:
    return stored if at.target.is_gpu or not stored.is_float else stored.widened


def _relaid(at: Lowering, order: Sequence[int]) -> Buffer:
    position = axes("a", at.dims("x"))
    buffer = at.tabulate(at.stored("x", position), position, at.buffer("x").data_type, order)
    buffer.is_pinned = True
    return buffer


def _padded(at: Lowering, op: ops.ConvolutionFwd, channels: Expr, row_multiple: int) -> Buffer:
    """The image, channels last, with its zero padding written out and its rows aligned."""
    batch, real_channels, *plane = at.dims("x")
    extents = [d + a + b for d, a, b in zip(plane, op.pre_padding, op.post_padding, strict=True)]
    pixels = row_multiple // math.gcd(row_multiple, channels.hi)
    extents[-1] = ir.ceildiv(extents[-1], pixels) * pixels
    position = image, channel, *cell = axes("a", [batch, channels, *extents])
    source = [p - padding for p, padding in zip(cell, op.pre_padding, strict=True)]
    value = at.stored("x", [image, channel, *source], inside([channel, *source], [real_channels, *plane]))
    order = layout.channels_last_order(len(position))
    buffer = at.tabulate(value, position, _working_type(at, at.buffer("x").data_type), order)
    buffer.is_pinned = True
    return buffer
