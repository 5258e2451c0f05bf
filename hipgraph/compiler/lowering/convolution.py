"""Convolution in its three directions."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr
from hipgraph.compiler.lowering import operands
from hipgraph.compiler.lowering.context import Lowering, axes, inside, lowers
from hipgraph.compiler.lowering.operands import QUAD, Factor
from hipgraph.compiler.lowering.window import emit_as_window
from hipgraph.compiler.passes.contraction import DENSE_COLUMNS
from hipgraph.plugin import layout

Convolution = ops.ConvolutionFwd | ops.ConvolutionBwd | ops.ConvolutionWrw
PATCH_PIXELS, PATCH_WIDTH = 8, 7  # with more, the loads of a pass outgrow the registers


@lowers(ops.ConvolutionFwd)
def forward(at: Lowering, op: ops.ConvolutionFwd) -> None:
    if emit_as_window(at, op):
        return
    dims, (filters, width, *window) = at.dims("y"), at.dims("w")
    groups = at.dims("x")[1] // width
    image, group, *pixel = axes("a", [dims[0], groups, *dims[2:]])
    plan = _Filtering(at, "x", filters // groups, width, window)
    *taps, channel = reduced = axes("r", [*window, width])
    feature, overhang = group * (filters // groups) + plan.column, (op.pre_padding, op.post_padding)
    lead = [image, group * width + channel]
    x, w = operands.factors(
        at,
        reduced,
        plan.uses_matrix_units,
        x=[*lead, *_cell(op, pixel, taps)],
        w=[feature, channel, *_flipped(op, window, taps)],
    )

    # Matrix units want runs of 16 bytes, and dot instructions of four. Odd channels are padded in a copy.
    merges_row = plan.uses_matrix_units and op.dilation[-1] == 1
    run = 16 // (2 if x.zero else x.data_type.itemsize) if merges_row else QUAD if plan.takes_quads(x) else 1
    if groups is ir.ONE and width.is_const and width.hi % run:
        channels = ir.const(-(-width.hi // run) * run)
        *taps, channel = reduced = axes("r", [*window, channels])
        if merges_row:  # with few channels, a row of the window makes one long run
            channels = ir.const(min(1 << (width.hi - 1).bit_length(), channels.hi))
            reduced = axes("r", [*window[:-1], window[-1] * channels])
            taps, channel = [*reduced[:-1], reduced[-1] // channels], reduced[-1] % channels
        x = _padded(at, "x", x, [image, channel], _cell(op, pixel, taps), overhang, channels, run)
        w = w.at([feature, channel, *_flipped(op, window, taps)], channel < width)
    else:
        x = plan.image(x, lead, _cell(op, pixel, taps), overhang, channel)
    plan.emit("y", [image, feature, *pixel], [image, *pixel], [group], reduced, x, w)


@lowers(ops.ConvolutionBwd)
def data_gradient(at: Lowering, op: ops.ConvolutionBwd) -> None:
    """With a stride, the pixels of each phase see their own few taps, so no work goes to those in between."""
    if emit_as_window(at, op):
        return
    dims, (filters, width, *window) = at.dims("dx"), at.dims("w")
    groups = dims[1] // width
    periods = [s if d == 1 and s <= n.hi else 1 for s, d, n in zip(op.stride, op.dilation, dims[2:], strict=True)]
    image, group, *blocks = axes("a", [dims[0], groups, *map(ir.ceildiv, dims[2:], periods)])
    phases, reach = axes("phase", periods), list(map(ir.ceildiv, window, periods))
    *steps, filter = reduced = axes("r", [*reach, filters // groups])
    plan = _Filtering(at, "dy", width, filters // groups, reach)
    pixel, taps, cell, is_tap = [], [], [], ir.TRUE
    for axis, (block, phase, step, period) in enumerate(zip(blocks, phases, steps, periods, strict=True)):
        padding, stride = op.pre_padding[axis], op.stride[axis]
        pixel.append(block * period + phase)
        taps.append((phase + padding) % period + step * period)
        spot = pixel[-1] + padding - taps[-1] * op.dilation[axis]
        cell.append(block + (phase + padding) // period - step if period > 1 else spot // stride)
        is_tap &= (taps[-1] < window[axis]) & (ir.TRUE if period > 1 else spot % stride < 1)
    feature = group * (filters // groups) + filter
    overhang = (
        [max(0, -c.lo) for c in cell],
        [max(0, c.hi + 1 - d.lo) for c, d in zip(cell, at.dims("dy")[2:], strict=True)],
    )
    tap = [feature, plan.column, *_flipped(op, window, taps)]
    dy, w = operands.factors(at, reduced, plan.uses_matrix_units, dy=[image, feature, *cell], w=tap)
    dy = plan.image(dy, [image, feature], cell, overhang, filter)
    dy = replace(dy, stored=ir.guarded([dy.stored], is_tap)[0])
    w = w.at(tap, ir.every(tap < extent for tap, extent in zip(taps, window, strict=True)))
    position = [image, group * width + plan.column, *pixel]
    plan.emit("dx", position, [image, *blocks], [group, *phases], reduced, dy, w, inside(pixel, dims[2:]))


@lowers(ops.ConvolutionWrw)
def weight_gradient(at: Lowering, op: ops.ConvolutionWrw) -> None:
    (filters, width, *window), (batch, _, *plane) = at.dims("dw"), at.dims("dy")
    groups = at.dims("x")[1] // width
    *taps, group, channel, filter = outer = axes("a", [*window, groups, width, filters // groups])
    is_dense = min(width.hi * ir.volume(window).hi, (filters // groups).hi) >= DENSE_COLUMNS
    image, *pixel = reduced = axes("r", [batch, *plane])  # a CPU would rather not divide in its inner loop
    if at.target.is_gpu:  # one flat sum fills whole tiles and splits evenly
        patch = _patch(plane, window) if (filters // groups).hi < DENSE_COLUMNS else [1] * len(plane)
        counts = [extent // size for extent, size in zip(plane, patch, strict=True)]
        flat, *offsets = reduced = axes("r", [ir.volume([batch, *counts]), *map(ir.const, patch)])
        image, *corner = ir.unravel(flat, [batch, *counts])
        pixel = [start * size + offset for start, size, offset in zip(corner, patch, offsets, strict=True)]
    cell, feature = _cell(op, pixel, taps), group * (filters // groups) + filter
    is_real = inside(cell, at.dims("x")[2:]) if any(op.pre_padding + op.post_padding) else ir.TRUE
    source, sample = [image, group * width + channel, *cell], [image, feature, *pixel]
    x, dy = Factor.of(at, "x", at.stored("x", source)), Factor.of(at, "dy", at.stored("dy", sample))
    if is_dense:
        x, dy = _channels_last(at, "x", x, channel), _channels_last(at, "dy", dy, filter)
    x, dy = x.at(source, is_real), dy.at(sample)
    position = [feature, channel, *_flipped(op, window, taps)]
    store = at.store("dw", position, operands.sum_of_products(at, reduced, x, dy), order=at.buffer("x").order)
    at.emit(outer, store, is_contraction=True)


def _patch(plane: Sequence[Expr], window: Sequence[Expr]) -> list[int]:
    """The pixels that a thread sums in one pass, whose windows overlap. They divide the plane."""
    sizes: list[int] = []
    for extent, taps in zip(reversed(plane), reversed(window), strict=True):
        most = min(PATCH_PIXELS // math.prod(sizes), PATCH_WIDTH) if taps.hi > 1 else 1
        sizes.insert(0, max(size for size in range(1, most + 1) if ir.alignment(extent) % size == 0))
    return sizes


class _Filtering:
    """What the forward direction and the data gradient share: an image, a weight, and their layouts."""

    def __init__(self, at: Lowering, port: str, columns: Expr, channels: Expr, window: Sequence[Expr]) -> None:
        self.at, self.port, self.columns = at, port, columns
        taps = ir.volume(window).hi
        self.uses_matrix_units = operands.on_matrix_units(at, columns.hi, channels.hi * taps)
        self.is_dense = columns.hi * taps >= operands.REUSE_WORTH_A_COPY and columns.hi >= DENSE_COLUMNS
        self.panel, self.in_panel, self.column = operands.panels(at, columns, self.uses_matrix_units)

    def takes_quads(self, image: Factor) -> bool:
        return self.is_dense and operands.takes_quads(self.at, image, self.columns)

    def image(
        self, image: Factor, lead: list[Expr], cell: list[Expr], overhang: Sequence[Sequence[int]], channel: Expr
    ) -> Factor:
        """The image at `cell`, which may hang over its edges by so much before and after."""
        at, dims, hangs_over = self.at, self.at.dims(self.port), any(map(any, overhang))
        # A CPU tests the edges once for each tap, which costs little if a run of ready numbers follows.
        has_runs = image.step(channel) == 1 and image.data_type.itemsize != 2
        if hangs_over and self.is_dense and not at.target.is_gpu and not has_runs:
            return _padded(at, self.port, image, lead, cell, overhang, dims[1], 1)
        if (self.uses_matrix_units and self.is_dense) or self.takes_quads(image):
            image = _channels_last(at, self.port, image, channel)
        return image.at([*lead, *cell], inside(cell, dims[2:]) if hangs_over else ir.TRUE)

    def emit(
        self,
        port: str,
        position: list[Expr],
        rows: list[Expr],
        batch: list[Expr],
        reduced: list[Expr],
        image: Factor,
        weight: Factor,
        mask: Expr = ir.TRUE,
    ) -> None:
        at = self.at
        if self.uses_matrix_units:
            order = [*batch, self.in_panel, *reduced]
        else:
            order = [*batch, self.panel, *reduced, self.in_panel] if self.columns.hi > 1 else [*reduced, *batch[::-1]]
        quads_of = reduced[-1] if self.takes_quads(image) and operands.is_in_runs(image, reduced[-1]) else None
        weight = operands.packed(at, weight, order, ir.points(rows), quads_of)
        total = operands.sum_of_products(at, reduced, image, weight)
        result_order = layout.channels_last_order(len(position)) if self.is_dense else at.buffer(self.port).order
        store = at.store(port, position, total, mask=mask, order=result_order)
        at.emit([*rows, *batch, self.panel, self.in_panel], store, is_contraction=True)


def _cell(op: Convolution, pixel: Sequence[Expr], taps: Sequence[Expr]) -> list[Expr]:
    settings = zip(pixel, taps, op.stride, op.dilation, op.pre_padding, strict=True)
    return [o * stride + tap * dilation - padding for o, tap, stride, dilation, padding in settings]


def _flipped(op: Convolution, window: Sequence[Expr], taps: Sequence[Expr]) -> Sequence[Expr]:
    if op.conv_mode is ops.ConvMode.CROSS_CORRELATION:
        return taps
    return [extent - 1 - tap for extent, tap in zip(window, taps, strict=True)]


def _channels_last(at: Lowering, port: str, image: Factor, channel: Expr) -> Factor:
    """The image, or a copy if its channels are not adjacent."""
    if image.step(channel) <= 1:
        return image
    position = axes("a", at.dims(port))
    order = layout.channels_last_order(len(position))
    return operands.copied(at, image.at(position), position, order)


def _padded(
    at: Lowering,
    port: str,
    source: Factor,
    lead: list[Expr],
    cell: list[Expr],
    overhang: Sequence[Sequence[int]],
    channels: Expr,
    row_multiple: int,
) -> Factor:
    """An element of a channels-last copy of the image that has its zeros written out and its rows aligned."""
    (batch, real_channels, *plane), (before, after) = at.dims(port), overhang
    extents = [d + a + b for d, a, b in zip(plane, before, after, strict=True)]
    pixels = row_multiple // math.gcd(row_multiple, channels.hi)
    extents[-1] = ir.ceildiv(extents[-1], pixels) * pixels
    position = image, channel, *place = axes("a", [batch, channels, *extents])
    real = [p - padding for p, padding in zip(place, before, strict=True)]
    value = source.at([image, channel, *real], inside([channel, *real], [real_channels, *plane]))
    copy = operands.copied(at, value, position, layout.channels_last_order(len(position)))
    return copy.at([*lead, *(p + padding for p, padding in zip(cell, before, strict=True))])
