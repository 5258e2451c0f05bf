"""Writes the window kernel: fill the patch, multiply, and run the epilogue."""

from hipgraph.compiler import Dialect, Kernel, ir
from hipgraph.compiler.codegen.writer import INDEX
from hipgraph.compiler.ir import Expr, Stage
from hipgraph_cupy.operand_writer import ROLLED, UNROLL, OperandWriter
from hipgraph_cupy.window import instructions
from hipgraph_cupy.window.epilogue import Epilogue
from hipgraph_cupy.window.filling import fill_patch
from hipgraph_cupy.window.frame import Frame
from hipgraph_cupy.window.patch import Patch
from hipgraph_cupy.window.shape import TERMS, Shape


def render(stage: Stage, patch: Patch, resident: int, dialect: Dialect) -> Kernel | None:
    """`resident` groups should fit a multiprocessor. There is no kernel if simplifying has left no product."""
    if not stage.reductions or stage.reductions[-1].args[0].op != "mul":
        return None
    frame, out = Frame(patch), OperandWriter(stage, dialect, resident)
    out.helpers.update(dict.fromkeys(instructions.definitions(patch)))
    out.bind_group(frame.group, frame.groups, stage.is_backward)
    out.bind(frame.thread, f"(({INDEX}){dialect.thread_id})")
    epilogue, slot = Epilogue(out, frame, stage), ir.var("slot", 2 * patch.tile_rows)
    epilogue.start_loads()
    sums = out.zeros(slot)
    _sum(out, frame, stage.reductions[-1].args[0].args[0], sums)
    epilogue.finish(sums, slot)
    return out.finished(frame.groups, frame.threads, str(patch), patch.nbytes)


def _sum(out: OperandWriter, frame: Frame, image: Expr, sums: Expr) -> None:
    """The weights go from memory straight to registers."""
    shape, patch = frame.shape, frame.patch
    out.line(f"uint4 weights[{shape.tap_rows}]; {_word(shape)} fetched[{shape.tap_rows}];")
    _fetch(out, frame, ir.ZERO)
    with out.loop(ir.const(shape.slabs), ROLLED) as slab:
        if shape.slabs > 1:
            out.line(out.dialect.barrier)
        fill_patch(out, frame, image, slab)
        with out.loop(ir.const(shape.steps), UNROLL if shape.steps <= 3 else ROLLED) as step:
            for tap in range(shape.tap_rows):
                out.line(f"weights[{tap}] = {_spread(out, frame, f'fetched[{tap}]')};")
            cells = out.value(frame.own_cells + patch.cell_of(step * TERMS))
            following = ir.apply("min", slab * shape.steps + step + 1, shape.slabs * shape.steps - 1)
            if patch.uses_warpgroups:  # the compiler cannot move a load past their products
                _fetch(out, frame, following)
            out.line(f"multiply({sums.attr}, weights, cells + {cells});")
            if not patch.uses_warpgroups:
                _fetch(out, frame, following)


def _word(shape: Shape) -> str:
    return "uint4" if shape.stored_terms == TERMS else "uint2"


def _fetch(out: OperandWriter, frame: Frame, step: Expr) -> None:
    shape, block = frame.shape, ir.apply("min", frame.block, frame.shape.blocks - 1)
    shares = min(4, shape.stored_terms // 2)
    first = ((block * shape.slabs * shape.steps + step) * shape.tap_rows * 8 + frame.g) * shares + frame.t % shares
    assert frame.window.weights
    source = f"((const {_word(shape)}*){out.buffers[frame.window.weights]} + {out.value(first)})"
    for tap in range(shape.tap_rows):
        out.line(f"fetched[{tap}] = {source}[{tap * 8 * shares}];")


def _spread(out: OperandWriter, frame: Frame, stored: str) -> str:
    """A thread's share of a product, with the zeros that are not stored."""
    if frame.shape.stored_terms == TERMS:
        return stored
    shares = frame.shape.stored_terms // 2
    is_own = [out.value(((frame.t + 4 * half) // shares).equals(frame.g // shares)) for half in (0, 1)]
    return "uint4{" + ", ".join(f"{own} ? {stored}.{word} : 0" for own in is_own for word in "xy") + "}"
