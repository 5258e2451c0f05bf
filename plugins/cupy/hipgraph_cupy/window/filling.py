"""Fills the patch: with a copy of the image, or with the 1x1 convolution that makes it."""

from collections.abc import Callable, Iterator
from itertools import islice

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr
from hipgraph_cupy.operand_writer import CELL, PAIR, ROLLED, TERM, UNROLL, OperandWriter, masked
from hipgraph_cupy.positions import Values, inside
from hipgraph_cupy.window.frame import Frame
from hipgraph_cupy.window.shape import FILTERS, TERMS

Channel = Callable[[Expr], tuple[Values, Expr]]  # for a term of the planes: its vars, and whether it exists
CELLS_AT_ONCE = 16  # whose loads a thread has in flight


def fill_patch(out: OperandWriter, frame: Frame, image: Expr, slab: Expr) -> None:
    shape = frame.shape
    if frame.window.source:
        _compute(out, frame, image, frame.window.source)
        return
    first = frame.first_block * FILTERS if shape.is_diagonal else slab * shape.span
    count, chunks = shape.filters if shape.is_diagonal else shape.channels, range(frame.patch.chunks)
    _copy(out, frame, image, chunks, lambda term: (frame.channel(first + term), first + term < count))
    out.line("finish_copies(); " * frame.patch.uses_warpgroups + out.dialect.barrier)


def _copy(out: OperandWriter, frame: Frame, image: Expr, chunks: range, channel: Channel) -> None:
    """Fills the planes of `chunks`. No branch parts the loads of a batch, so that they are in flight together."""
    patch, window, span = frame.patch, frame.window, min(frame.shape.span, CELL)
    shares = _shares(frame, len(chunks), _is_adjacent(image, channel(TERM)[0]))
    with out.along(TERM):
        while batch := list(islice(shares, CELLS_AT_ONCE)):
            moves: dict[str, list[str]] = {}
            for phase, chunk, row, column, is_own in batch:
                pixel, is_reached = frame.reaching(row, column * window.stride[1] + phase + TERM // span)
                term, exists = channel(chunk * CELL + TERM % span)
                value = masked(ir.substitute([image], pixel | term)[0], is_reached & exists & is_own)
                cell = f"cells[{patch.swizzled(out.value(patch.cell(phase, chunks.start + chunk, row, column)))}]"
                source = out.copy_source(value, window.data_type) if patch.run > 1 else None
                move = f"start_copy(&{cell}, {source});" if source else f"{cell} = {out.word(value, window.data_type)};"
                moves.setdefault(out.value(is_own), []).append(move)
            for condition, statements in moves.items():
                out.line(f"if ({condition}) {{ {' '.join(statements)} }}")


def _is_adjacent(image: Expr, channel: Values) -> bool:
    loads = [expr for expr in ir.postorder(ir.substitute([image], channel)) if expr.op == "load"]
    return all(ir.step_along(load.args[1], TERM) == 1 for load in loads)


def _shares(frame: Frame, chunks: int, is_adjacent: bool) -> Iterator[tuple[Expr, ...]]:
    """This thread's cells, and whether each exists. It keeps its place in a row, so moving down costs no division.

    Neighbouring threads read neighbouring memory: along the channels if those are adjacent, or else along the row.
    """
    patch = frame.patch
    across, width = patch.columns * patch.phases * chunks, patch.columns * patch.phases
    at_once = max(1, frame.threads // across)
    for first in range(0, across, frame.threads):
        number = first + frame.thread
        offset, place = number // across, number % across
        pixel, chunk = (place // chunks, place % chunks) if is_adjacent else (place % width, place // width)
        for top in range(0, patch.rows, at_once):
            is_own = offset < min(at_once, patch.rows - top)
            yield pixel % patch.phases, chunk, top + offset, pixel // patch.phases, is_own


def _compute(out: OperandWriter, frame: Frame, image: Expr, depth: Expr) -> None:
    """Each warp makes the 16 channels that it will read. A product covers two columns of four rows."""
    patch, window, steps = frame.patch, frame.window, frame.shape.source_steps
    (product,) = (expr for expr in ir.postorder([image]) if expr.op == "reduce")
    pixels, weight = product.args[0].args
    chunks = range(patch.chunks, patch.chunks + 2 * steps)
    _copy(out, frame, pixels, chunks, lambda term: ({depth: term}, term < depth.extent))

    own = inside(frame.first_filter + PAIR, ir.const(frame.shape.filters), PAIR)
    weights = [_weights(out, frame, weight, own, depth, step * TERMS) for step in range(steps)]
    (epilogue,) = ir.substitute([image], {ir.picks(product)[0]: (hole := ir.node("register", image.type, attr="sum"))})
    (epilogue,) = ir.substitute([epilogue], frame.channel(own))
    for load in (expr for expr in ir.postorder([epilogue]) if expr.op == "load"):
        out.value(load)
    out.line(out.dialect.barrier)

    def cell(chunk: Expr, row: Expr, column: Expr) -> Expr:
        row, column = ir.apply("min", row, patch.rows - 1), ir.apply("min", column, width - 1)
        return patch.cell(column % patch.phases, chunk, row, column // patch.phases)

    width, slot = patch.phases * patch.columns, ir.var("slot", 2)
    with out.loop(ir.const(-(-patch.rows // 4)), ROLLED) as band, out.loop(ir.const(-(-width // 2)), UNROLL) as pair:
        sums, lane = out.zeros(slot), frame.thread % 16
        source = out.value(cell(chunks.start + lane // 8, band * 4 + lane % 8 // 2, pair * 2 + lane % 2))
        for step, registers in enumerate(weights):
            loaded = f"load_pixels(cells + {source} + {2 * step * patch.phases * patch.plane})"
            out.line(f"warp_product({sums.attr}[0], {sums.attr}[1], {registers}, {loaded});")
        for odd in map(ir.const, (0, 1)):
            row, column = band * 4 + frame.t, pair * 2 + odd
            (value,) = ir.substitute([epilogue], frame.reaching(row, column)[0])
            word = out.word(ir.substitute([value], {hole: ir.substitute([sums], {slot: odd})[0]})[0], window.data_type)
            place = out.value(cell(frame.warp * 2 + frame.g // 4, row, column) * 4 + frame.g % 4)
            out.line(f"if ({out.value((row < patch.rows) & (column < width))}) ((unsigned*)cells)[{place}] = {word};")
    out.line("__syncwarp();")


def _weights(out: OperandWriter, frame: Frame, weight: Expr, filters: Expr, depth: Expr, first: int) -> str:
    """This thread's share of one product, from weights in any layout."""
    words = []
    for half in (0, CELL):
        term = first + half + frame.t * 2 + PAIR
        for odd in map(ir.const, (0, 1)):
            values = frame.channel(ir.substitute([filters], {PAIR: odd})[0]) | {depth: term}
            words.append(
                out.word(masked(ir.substitute([weight], values)[0], term < depth.extent), frame.window.data_type)
            )
    return f"uint4{{{', '.join(words)}}}"
