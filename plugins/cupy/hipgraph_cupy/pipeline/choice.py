"""Whether a stage gets a pipelined kernel, and with which tile. The thresholds were measured on an H100."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from hipgraph.compiler import Chain, Contraction, Dialect, Kernel, ir
from hipgraph.compiler.ir import Expr, Stage
from hipgraph_cupy import attention, ptx
from hipgraph_cupy.hardware import HOPPER, Hardware
from hipgraph_cupy.pipeline import attention as pipelined_attention
from hipgraph_cupy.pipeline import matmul
from hipgraph_cupy.pipeline.attention import BLOCK, DEEPEST_HEAD
from hipgraph_cupy.pipeline.crew import WARPGROUP, UnsuitedError
from hipgraph_cupy.pipeline.matmul import Tile
from hipgraph_cupy.tiles import Problem

_TILES = [Tile(rows, columns) for rows in (64, 128, 192, 256) for columns in range(32, 257, 32)]
_RESULT_COST = 7  # of the last tile's epilogue, for each result, in copies of an operand's element
MOST_SUMS = 160


def product_kernel(stage: Stage, products: Sequence[Contraction], gpu: Hardware, dialect: Dialect) -> Kernel | None:
    if not all(_can_copy([product.left, product.right], gpu) and _sums_all(product) for product in products):
        return None
    if ir.step_along(stage.stores[0].position[0], products[0].rows[-1]) == 1:  # a result's cells lie along its columns
        products = [product.transposed for product in products]
    problem, loaded = (
        Problem.of(products),
        sum(e.attr.data_type.itemsize for e in matmul.whole_loads(stage, products[0])),
    )
    if gpu.pipeline_use == "always" or _is_faster(problem, loaded, gpu):
        with suppress(UnsuitedError):
            return matmul.render(stage, products, choose_tile(problem, loaded, gpu), gpu, dialect)
    return None


def _is_faster(problem: Problem, loaded: int, gpu: Hardware) -> bool:
    return problem.tiles(128, 128) > gpu.cores and problem.columns > 16 and problem.depth < 2048


def choose_tile(problem: Problem, loaded: int, gpu: Hardware) -> Tile:
    """Copies bound the kernel, so the busiest multiprocessor should have fewest. `loaded` is bytes for each result."""

    def work(tile: Tile) -> int:
        laps = -(-problem.tiles(*tile) // gpu.cores)
        return laps * sum(tile) * problem.depth + tile.rows * tile.columns * _RESULT_COST

    return min(fitting_tiles(problem, loaded), key=work)


def fitting_tiles(problem: Problem, loaded: int) -> list[Tile]:
    most = min(MOST_SUMS / problem.sums, matmul.REGISTERS / (problem.sums + min(loaded, 16) / 4))
    return [tile for tile in _TILES if tile.rows * tile.columns <= most * WARPGROUP]


def attention_kernel(stage: Stage, chain: Chain, gpu: Hardware, dialect: Dialect) -> Kernel | None:
    problem = attention.problem(chain)
    is_forward = isinstance(chain.sweeps[0].attr[0], ir.Softmax) and problem.dots == len(chain.depth) == 1
    pays = problem.rows >= BLOCK and chain.depth[0].hi >= 2 * BLOCK and problem.rows * problem.batches >= 64 * gpu.cores
    can_run = is_forward and problem.sums == 1 and problem.head <= DEEPEST_HEAD
    if can_run and _can_copy(attention.matrices(chain), gpu) and (pays or gpu.pipeline_use == "always"):
        with suppress(UnsuitedError):
            return pipelined_attention.render(stage, chain, gpu, dialect)
    return None


def _can_copy(operands: Iterable[Expr], gpu: Hardware) -> bool:
    types = {operand.attr.data_type if operand.op == "load" else None for operand in operands}
    is_allowed = gpu.capability == HOPPER and gpu.pipeline_use != "never"
    return is_allowed and len(types) == 1 and types <= ptx.OPERAND_TYPES.keys()


def _sums_all(product: Contraction) -> bool:
    """Each side must know how many steps the other takes. An expert's gradient sums only its own rows."""
    live = ir.live_range(product.reduction, [])
    return live.begin.is_pure and live.end.is_pure
