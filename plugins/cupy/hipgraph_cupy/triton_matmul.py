"""The Triton template for dense contractions: matmul and convolution alike, with any fused epilogue."""

from collections.abc import Sequence

from hipgraph.compiler import Contraction, Kernel, ir
from hipgraph.compiler.ir import Expr, Stage, Store, Type
from hipgraph.compiler.kernel import kernel_name, parameters
from hipgraph_cupy.hardware import Hardware
from hipgraph_cupy.tiles import Tile
from hipgraph_cupy.triton_prelude import prelude
from hipgraph_cupy.triton_printer import INDEX, Printer

_BAND = 8  # row tiles that sweep the columns together, so that both operands stay in L2


def operand_bytes(contraction: Contraction) -> int:
    """2 if both operands come straight from memory in one 16-bit type, which tensor cores take. Otherwise 4."""
    types = {side.attr.data_type if side.op == "load" else None for side in (contraction.left, contraction.right)}
    return 2 if len(types) == 1 and (type := types.pop()) and type.itemsize == 2 else 4


def render(stage: Stage, contraction: Contraction, tile: Tile, gpu: Hardware) -> Kernel:
    row, column = ir.var("row", tile.rows), ir.var("column", tile.columns)
    across, down = ir.var("across", tile.depth), ir.var("down", tile.depth)  # the depth, in each operand's block
    heights = [ir.ceildiv(_count(contraction.rows), tile.rows), ir.ceildiv(_count(contraction.columns), tile.columns)]
    groups = _count(contraction.batch) * ir.volume(heights)
    batch, row_tile, column_tile = _tile_position(ir.var("group", groups), _count(contraction.batch), *heights)
    rows, columns = row_tile * tile.rows + row, column_tile * tile.columns + column
    place = _place(contraction.batch, batch) | _place(contraction.rows, rows) | _place(contraction.columns, columns)
    edges = {row: rows < _count(contraction.rows), column: columns < _count(contraction.columns)}

    *taps, run = contraction.depth
    chunks = [*(tap.extent for tap in taps), ir.ceildiv(run.extent, tile.depth)]
    step = ir.var("step", ir.volume(chunks))
    *tap_position, chunk = ir.unravel(step, chunks)
    out = Printer(parameters(stage), step, {row, column, across, down})
    operands = []
    for side, depth, shape in (
        (contraction.left, across, [tile.rows, tile.depth]),
        (contraction.right, down, [tile.depth, tile.columns]),
    ):
        reached = chunk * tile.depth + depth
        is_real = reached < run.extent
        (value,) = ir.substitute([side], place | dict(zip(taps, tap_position, strict=True)) | {run: reached})
        (value,) = ir.guarded([_within_edges(value, edges)], is_real)
        value = value if value.op == "load" else ir.select(is_real, value, 0)
        text = out.raw(value) if operand_bytes(contraction) == 2 else out.value(value)
        operands.append(f"tl.broadcast_to({text}, {shape})")
    dot = "tl.dot" if operand_bytes(contraction) == 2 else "float32_dot"
    product = f"sums = {dot}({', '.join(operands)}, sums)"
    steps, before = out.value(ir.volume(chunks)), len(out.lines)

    sums = ir.node("register", Type.F32, (row, column), "sums")
    epilogue = stage.substituted({ir.picks(contraction.reduction)[0]: sums}).substituted(place)
    stores = [
        Store(s.buffer, s.position, _within_edges(s.value, edges), ir.every([s.mask, *edges.values()]))
        for s in epilogue.stores
    ]
    for store in stores:
        out.value(store.value)
    for store in stores:
        out.store(store)

    loop = [
        f"for trip in range({steps}):",
        f"    step = tl.cast(trip, {INDEX})",
        *(f"    {line}" for line in (*out.loop, product)),
    ]
    body = [
        f"group = tl.program_id(0).to({INDEX})",
        *(f"{v.attr[0]} = tl.arange(0, {v.hi + 1}).to({INDEX})[:, None]" for v in (row, down)),
        *(f"{v.attr[0]} = tl.arange(0, {v.hi + 1}).to({INDEX})[None, :]" for v in (column, across)),
        *["tl.extra.cuda.gdc_wait()"] * gpu.overlaps,
        *out.lines[:before],
        f"sums = tl.zeros([{tile.rows}, {tile.columns}], tl.float32)",
        *([product] if step.is_const else loop),
        *out.lines[before:],
    ]
    name = kernel_name(stage)
    signature = f"def {name}({', '.join([*out.buffers.values(), *out.params.values()])}):"
    source = "\n".join([prelude(gpu), "@triton.jit", signature, *(f"    {line}" for line in body), ""])
    source = source.replace(INDEX, "tl.int32" if out.largest_index < 2**31 else "tl.int64")
    tensors = [buffer.tensor for buffer in out.buffers]
    return Kernel(name, source, stage, tensors, list(out.params), groups, tile.warps * gpu.warp_size, f"Triton, {tile}")


def _count(variables: Sequence[Expr]) -> Expr:
    return ir.volume(variable.extent for variable in variables)


def _place(variables: Sequence[Expr], flat: Expr) -> dict[Expr, Expr]:
    return dict(zip(variables, ir.unravel(flat, [variable.extent for variable in variables]), strict=True))


def _tile_position(group: Expr, batches: Expr, row_tiles: Expr, column_tiles: Expr) -> tuple[Expr, Expr, Expr]:
    band = _BAND if column_tiles.hi > _BAND and ir.alignment(row_tiles) % _BAND == 0 else 1
    batch, bands, column, row = ir.unravel(group, [batches, row_tiles // band, column_tiles, ir.const(band)])
    return batch, bands * band + row, column


def _within_edges(value: Expr, edges: dict[Expr, Expr]) -> Expr:
    """Masks each load at the edges of the result that it runs across, and only those, so that it stays narrow."""

    def masked(expr: Expr) -> Expr:
        if expr.op != "load":
            return expr
        mask, offset = expr.args
        return ir.rebuild(expr, (ir.every([mask, *(edge for v, edge in edges.items() if v in offset.vars)]), offset))

    return ir.rewrite([value], masked)[0]
