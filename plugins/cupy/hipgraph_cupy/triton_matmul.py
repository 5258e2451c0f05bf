"""The Triton template for dense contractions: matmul and convolution alike, with any fused epilogue."""

from collections.abc import Sequence

from hipgraph.compiler import Contraction, Kernel, ir
from hipgraph.compiler.ir import Expr, Stage, Type
from hipgraph.compiler.kernel import parameters
from hipgraph_cupy.hardware import Hardware
from hipgraph_cupy.positions import count, place, tile_position
from hipgraph_cupy.tiles import Tile, operand_bytes
from hipgraph_cupy.triton_printer import Printer
from hipgraph_cupy.triton_template import (
    Edges,
    finish,
    operand_block,
    within_edges,
    write_stores,
)

_MOST_HELD = 64 * 128  # results in a tile whose registers have room for the epilogue's operands too


def render(stage: Stage, products: Sequence[Contraction], tile: Tile, gpu: Hardware) -> Kernel:
    """The products have one shape, and are summed one after the other."""
    out, shape = Printer(parameters(stage)), products[0]
    row, column = out.down("row", tile.rows), out.across("column", tile.columns)
    height, width, batches = count(shape.rows), count(shape.columns), count(shape.batch)
    counts = ir.ceildiv(height, tile.rows), ir.ceildiv(width, tile.columns)
    groups = batches * ir.volume(counts)
    batch, row_tile, column_tile = tile_position(ir.var("group", groups), batches, *counts)
    rows, columns = row_tile * tile.rows + row, column_tile * tile.columns + column
    outer = place(shape.batch, batch) | place(shape.rows, rows) | place(shape.columns, columns)
    edges = {row: rows < height, column: columns < width}
    if tile.rows * tile.columns <= _MOST_HELD:  # the epilogue's wait passes during the sum
        for load in (within_edges(load, edges) for load in ir.substitute(stage.early_loads, outer)):
            if load.op == "load":
                out.raw(load)
    totals = {
        ir.picks(product.reduction)[0]: _sum(out, product, str(number), outer, edges, tile)
        for number, product in enumerate(products)
    }
    write_stores(out, stage.substituted(totals).substituted(outer), edges)
    return finish(out, stage, groups, tile, gpu)


def _sum(out: Printer, product: Contraction, label: str, outer: dict[Expr, Expr], edges: Edges, tile: Tile) -> Expr:
    (row, column), (*taps, run), sums = edges, product.depth, f"sums{label}"
    size = min(tile.depth, max(16, 1 << run.hi.bit_length()))
    across, down = out.across(f"across{label}", size), out.down(f"down{label}", size)  # the depth, in each operand
    chunks = [*(tap.extent for tap in taps), ir.ceildiv(run.extent, size)]
    begin, end = ir.ZERO, ir.volume(chunks)
    if not taps:
        live = ir.live_range(ir.substitute([product.reduction], outer)[0], [row, column])
        begin, end = live.begin // size, ir.ceildiv(live.end, size)
    itemsize = operand_bytes([product.left, product.right])
    out.line(f"{sums} = tl.zeros([{tile.rows}, {tile.columns}], tl.float32)")
    with out.loop(f"step{label}", ir.volume(chunks), begin, end) as step:
        *tap_position, chunk = ir.unravel(step, chunks)
        blocks = []
        for side, depth, shape in ((product.left, across, (row, across)), (product.right, down, (down, column))):
            reached = chunk * size + depth
            (value,) = ir.substitute([side], outer | dict(zip(taps, tap_position, strict=True)) | {run: reached})
            blocks.append(operand_block(out, value, {**edges, depth: reached < run.extent}, shape, itemsize))
        out.line(f"{sums} = {'tl.dot' if itemsize == 2 else 'float32_dot'}({', '.join(blocks)}, {sums})")
    return ir.node("register", Type.F32, (row, column), sums)
