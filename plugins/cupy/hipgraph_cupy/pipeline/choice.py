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
from hipgraph_cupy.pipeline.crew import PANEL, ROWS, WARPGROUP, UnsuitedError, padded
from hipgraph_cupy.pipeline.matmul import QUAD_COLUMNS, Tile
from hipgraph_cupy.tiles import TILE_CHANGES, Problem

# In copies of an operand's element: starting a tile, and each result of the last epilogue, which nothing hides.
_TILE_COST, _LAST_RESULT_COST = 12000, 6
MOST_SUMS = 160  # in a thread
FEW_RESULTS = 3072  # for each multiprocessor


def product_kernel(stage: Stage, products: Sequence[Contraction], gpu: Hardware, dialect: Dialect) -> Kernel | None:
    if not all(_can_copy([product.left, product.right], gpu) and _sums_all(product) for product in products):
        return None
    if ir.step_along(stage.stores[0].position[0], products[0].rows[-1]) == 1:  # a result's cells lie along its columns
        products = [product.transposed for product in products]
    problem = Problem.of(products)
    loaded = sum(load.attr.data_type.itemsize for load in matmul.whole_loads(stage, products[0]))
    tile = choose_tile(problem, loaded, gpu)
    if gpu.pipeline_use == "always" or _is_faster(problem, loaded, tile, gpu):
        with suppress(UnsuitedError):
            return matmul.render(stage, products, tile, gpu, dialect)
    return None


def _is_faster(problem: Problem, loaded: int, tile: Tile, gpu: Hardware) -> bool:
    """It starts a little later than Triton's kernel, and only one warpgroup multiplies at a time."""
    is_small = problem.rows * problem.columns * problem.batches < FEW_RESULTS * gpu.cores
    only_streams = problem.columns <= 16 or problem.run < PANEL or (loaded and problem.depth <= PANEL)
    if is_small or only_streams or problem.is_deep(gpu.cores):
        return False
    is_one_full_lap = problem.tiles(*tile) <= gpu.cores and tile.rows * tile.columns >= 128 * 128
    return not is_one_full_lap or problem.run < problem.depth  # a convolution's addresses are worth a loader


def choose_tile(problem: Problem, loaded: int, gpu: Hardware) -> Tile:
    """Copies bound the kernel, so the busiest multiprocessor should have fewest. `loaded` is bytes for each result."""
    depth = problem.depth // problem.run * padded(problem.run, PANEL) if problem.sums == 1 else problem.depth

    def work(tile: Tile) -> int:
        results, laps = tile.rows * tile.columns, -(-problem.tiles(*tile) // gpu.cores)
        return laps * (sum(tile) * depth + results + _TILE_COST) + results * _LAST_RESULT_COST

    tiles, (taller, wider, _) = fitting_tiles(problem, loaded), TILE_CHANGES.get(gpu.tile_change, (1, 1, 1))
    best = min(tiles, key=work)
    return changed if (changed := Tile(int(best.rows * taller), int(best.columns * wider))) in tiles else best


def fitting_tiles(problem: Problem, loaded: int) -> list[Tile]:
    most = min(MOST_SUMS / problem.sums, matmul.REGISTERS / (problem.sums + min(loaded, 16) / 4))
    tallest = 128 if problem.run < problem.depth else 256  # the loader keeps a pixel's place for each of its rows
    heights = range(ROWS, min(tallest, padded(problem.rows, ROWS)) + 1, ROWS)
    widths = range(QUAD_COLUMNS, min(256, padded(problem.columns, QUAD_COLUMNS)) + 1, QUAD_COLUMNS)
    return [Tile(rows, columns) for rows in heights for columns in widths if rows * columns <= most * WARPGROUP]


def attention_kernel(stage: Stage, chain: Chain, gpu: Hardware, dialect: Dialect) -> Kernel | None:
    problem = attention.problem(chain)
    is_forward = isinstance(chain.sweeps[0].attr[0], ir.Softmax) and problem.dots == len(chain.depth) == 1
    # With a shallow head the softmax takes longest, and Triton's many small groups hide it better unless it is masked.
    is_masked_and_large = chain.sweeps[0].args[0].op == "select" and problem.rows * problem.batches >= ROWS * gpu.cores
    pays = problem.rows >= BLOCK and (problem.head > PANEL or (problem.head == PANEL and is_masked_and_large))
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
