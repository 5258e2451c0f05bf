"""The Triton template for dense contractions: matmul and convolution alike, with any fused epilogue."""

from hipgraph.compiler import Contraction, Kernel, ir
from hipgraph.compiler.ir import Expr, Stage, Type
from hipgraph.compiler.kernel import parameters
from hipgraph_cupy.hardware import Hardware
from hipgraph_cupy.tiles import Tile
from hipgraph_cupy.triton_printer import Printer
from hipgraph_cupy.triton_template import count, finish, operand_block, operand_bytes, place, write_stores

_BAND = 8  # row tiles that sweep the columns together, so that both operands stay in L2


def render(stage: Stage, contraction: Contraction, tile: Tile, gpu: Hardware) -> Kernel:
    out = Printer(parameters(stage))
    row, column = out.down("row", tile.rows), out.across("column", tile.columns)
    across, down = out.across("across", tile.depth), out.down("down", tile.depth)  # the depth, in each operand
    height, width, batches = count(contraction.rows), count(contraction.columns), count(contraction.batch)
    counts = ir.ceildiv(height, tile.rows), ir.ceildiv(width, tile.columns)
    groups = batches * ir.volume(counts)
    batch, row_tile, column_tile = _tile_position(ir.var("group", groups), batches, *counts)
    rows, columns = row_tile * tile.rows + row, column_tile * tile.columns + column
    outer = place(contraction.batch, batch) | place(contraction.rows, rows) | place(contraction.columns, columns)
    edges = {row: rows < height, column: columns < width}

    (reduction,), (*taps, run) = ir.substitute([contraction.reduction], outer), contraction.depth
    chunks = [*(tap.extent for tap in taps), ir.ceildiv(run.extent, tile.depth)]
    begin, end, live = ir.ZERO, ir.volume(chunks), ir.live_range(reduction, [row, column])
    if not taps:
        begin, end = live.begin // tile.depth, ir.ceildiv(live.end, tile.depth)
    itemsize = operand_bytes([contraction.left, contraction.right])
    out.line(f"sums = tl.zeros([{tile.rows}, {tile.columns}], tl.float32)")
    with out.loop("step", ir.volume(chunks), begin, end) as step:
        *tap_position, chunk = ir.unravel(step, chunks)
        blocks = []
        for side, depth, shape in (
            (contraction.left, across, (row, across)),
            (contraction.right, down, (down, column)),
        ):
            reached = chunk * tile.depth + depth
            (value,) = ir.substitute([side], outer | dict(zip(taps, tap_position, strict=True)) | {run: reached})
            blocks.append(operand_block(out, value, edges | {depth: reached < run.extent}, shape, itemsize))
        out.line(f"sums = {'tl.dot' if itemsize == 2 else 'float32_dot'}({', '.join(blocks)}, sums)")

    sums = ir.node("register", Type.F32, (row, column), "sums")
    write_stores(out, stage.substituted({ir.picks(contraction.reduction)[0]: sums}).substituted(outer), edges)
    return finish(out, stage, groups, tile, gpu)


def _tile_position(group: Expr, batches: Expr, row_tiles: Expr, column_tiles: Expr) -> tuple[Expr, Expr, Expr]:
    band = _BAND if column_tiles.hi > _BAND and ir.alignment(row_tiles) % _BAND == 0 else 1
    batch, bands, column, row = ir.unravel(group, [batches, row_tiles // band, column_tiles, ir.const(band)])
    return batch, bands * band + row, column
