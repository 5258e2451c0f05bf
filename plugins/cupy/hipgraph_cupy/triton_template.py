"""What the Triton templates share: tiles of a flat grid, their edges, and the kernel around a body."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hipgraph.compiler import Kernel, ir
from hipgraph.compiler.ir import Expr, Stage
from hipgraph.compiler.kernel import kernel_name
from hipgraph_cupy.hardware import Hardware
from hipgraph_cupy.tiles import Tile
from hipgraph_cupy.triton_prelude import prelude
from hipgraph_cupy.triton_printer import INDEX, Printer, storage_type

Edges = Mapping[Expr, Expr]  # for each block var, where it is inside the result


@dataclass(frozen=True, eq=False, kw_only=True)
class TritonKernel(Kernel):
    tile: Tile


def within_edges(value: Expr, edges: Edges) -> Expr:
    """Masks each load at the edges that it runs across, and only those, so that it stays narrow."""

    def masked(expr: Expr) -> Expr:
        if expr.op != "load":
            return expr
        mask, offset = expr.args
        return ir.rebuild(expr, (ir.every([mask, *(edge for v, edge in edges.items() if v in offset.vars)]), offset))

    return ir.rewrite([value], masked)[0]


def operand_block(out: Printer, value: Expr, edges: Edges, shape: Sequence[Expr], itemsize: int) -> str:
    """An operand of a dot, over the block vars in `shape`. It is 0 beyond the edges."""
    rounded_to = value.attr if value.op == "narrow" and itemsize == 2 else None
    value = within_edges(value.args[0] if rounded_to else value, edges)
    inside = ir.every(edges[v] for v in shape if v in edges and not (value.op == "load" and v in value.args[1].vars))
    value = ir.guarded([value], inside)[0] if value.op == "load" else ir.select(inside, value, 0)
    if rounded_to:
        text = f"{out.value(value)}.to({storage_type(rounded_to)})"
    else:
        text = out.raw(value) if itemsize == 2 else out.value(value)
    return f"tl.broadcast_to({text}, {[v.hi + 1 for v in shape]})"


def write_stores(out: Printer, stage: Stage, edges: Edges) -> None:
    stores = []
    for store in stage.stores:
        value, mask, offset = (within_edges(expr, edges) for expr in store.exprs)
        inside = ir.every([mask, *(edge for v, edge in edges.items() if v in offset.vars | value.vars)])
        stores.append(store._replace(value=value, mask=inside, position=(offset,)))
        out.value(value)  # every load comes before any store
    for store in stores:
        out.store(store)


def finish(out: Printer, stage: Stage, groups: Expr, tile: Tile, gpu: Hardware) -> Kernel:
    body = [
        f"group = ({'tl.num_programs(0) - 1 - ' * stage.is_backward}tl.program_id(0)).to({INDEX})",
        *(f"{v.attr[0]} = tl.arange(0, {v.hi + 1}).to({INDEX})[{axis}]" for v, axis in out.blocks.items()),
        *["tl.extra.cuda.gdc_wait()"] * gpu.overlaps,
        *out.lines,
    ]
    name = kernel_name(stage)
    signature = f"def {name}({', '.join([*out.buffers.values(), *out.params.values()])}):"
    source = "\n".join([prelude(gpu), "@triton.jit", signature, *(f"    {line}" for line in body), ""])
    source = source.replace(INDEX, "tl.int32" if out.largest_index < 2**31 else "tl.int64")
    tensors = [buffer.tensor for buffer in out.buffers]
    threads = tile.warps * gpu.warp_size
    return TritonKernel(name, source, stage, tensors, list(out.params), groups, threads, f"Triton, {tile}", tile=tile)
