"""Chooses the tile of a dense contraction from its size and the device."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hipgraph.compiler import Contraction
from hipgraph.compiler.ir import Expr

SPLIT_DEPTH = 512  # the least that each part of a split contraction should sum
_SHAPES = {2: [(64, 16), (64, 32), (64, 64), (64, 128), (128, 128)], 4: [(64, 32), (64, 64), (128, 64)]}  # by itemsize
# Factors for the rows, columns and depth, for autotuning to try.
TILE_CHANGES = {
    "taller": (2, 1, 1),
    "shorter": (0.5, 1, 1),
    "wider": (1, 2, 1),
    "narrower": (1, 0.5, 1),
    "deeper": (1, 1, 2),
    "shallower": (1, 1, 0.5),
}


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int  # of the software pipeline

    def __str__(self) -> str:
        return f"tile {self.rows}x{self.columns}x{self.depth}, {self.warps} warps, {self.stages} stages"


class Problem(NamedTuple):
    rows: int
    columns: int
    depth: int
    batches: int
    run: int  # the contiguous part of the depth
    itemsize: int
    sums: int = 1  # results of the size of a tile

    @classmethod
    def of(cls, products: Sequence[Contraction]) -> "Problem":
        (rows, columns, _, batches), depth = products[0].size, sum(product.size[2] for product in products)
        itemsize = max(operand_bytes([product.left, product.right]) for product in products)
        run = max(product.depth[-1].hi + 1 for product in products)
        return cls(rows, columns, depth, batches, run, itemsize, len(products))

    def is_deep(self, cores: int) -> bool:
        """Whether arithmetic takes the time, and the widest tile fills the device."""
        return self.sums == 1 and self.depth >= 2048 and self.columns % 256 == 0 and self.tiles(128, 256) > cores // 2

    def tiles(self, rows: int, columns: int) -> int:
        return -(-self.rows // rows) * -(-self.columns // columns) * self.batches


def operand_bytes(operands: Iterable[Expr]) -> int:
    """2 if all are loaded in, or rounded to, one 16-bit type, which tensor cores take. Otherwise 4."""
    types = {o.attr.data_type if o.op == "load" else o.attr if o.op == "narrow" else None for o in operands}
    return 2 if len(types) == 1 and (type := types.pop()) and type.itemsize == 2 else 4


def choose_tile(problem: Problem, cores: int, shared_bytes: int, change: str = "default") -> Tile:
    """A small problem gets the smallest tile that runs in one wave, and a large one the tile with most reuse."""
    shapes = [shape for shape in _SHAPES[problem.itemsize] if shape[0] * shape[1] * problem.sums <= 128 * 128]
    shapes = [(_fit(problem.rows, rows), _fit(problem.columns, columns)) for rows, columns in shapes]
    rows, columns = next((shape for shape in shapes if problem.tiles(*shape) <= cores), shapes[-1])
    is_one_wave = problem.tiles(rows, columns) <= cores
    if problem.itemsize == 4:
        depth, warps, stages = _fit(problem.run, 64 if is_one_wave else 32), 8 if rows > 64 else 4, 3
    elif is_one_wave:  # nothing else hides latency, so the pipeline is deep
        depth = _fit(problem.run, 128 if columns <= 32 else 64)
        warps, stages = 8 if rows * columns >= 128 * 128 else 4, 5
    elif problem.is_deep(cores):
        columns, depth, warps, stages = 256, _fit(problem.run, 64), 8, 4
    else:  # two groups share a multiprocessor, and one's epilogue overlaps the other's loop
        depth, warps, stages = _fit(problem.run, 64), 4, 3
    if change in TILE_CHANGES:
        extents = zip((problem.rows, problem.columns, problem.run), (rows, columns, depth), strict=True)
        sizes = [
            _fit(extent, max(16, int(size * f)))
            for (extent, size), f in zip(extents, TILE_CHANGES[change], strict=True)
        ]
        held = sizes[0] * sizes[1] * problem.sums * problem.itemsize
        if sizes != [rows, columns, depth] and held <= 2**16:  # the sums fit the registers
            (rows, columns, depth), warps = sizes, 8 if held > 2**15 else warps
    spare = problem.itemsize == 4  # a stage's worth, for the pieces of float32 operands
    while (room := shared_bytes // ((rows + columns) * depth * problem.itemsize) - spare) < 2 and depth > 16:
        depth //= 2
    return Tile(rows, columns, depth, warps, min(stages, room))


def pairing_pays(problem: Problem, cores: int) -> bool:
    """Two sums halve the tile. That is worth it where memory or the launch, not arithmetic, takes the time."""
    return problem.itemsize == 2 and (problem.depth <= 768 or problem.tiles(64, 128) <= cores)


class AttentionProblem(NamedTuple):
    rows: int
    batches: int
    head: int  # the largest depth of a head
    dots: int  # products that make the weights: 1 forward, 2 backward
    sums: int  # results of the size of a tile
    itemsize: int


def choose_attention_tile(problem: AttentionProblem, cores: int, shared_bytes: int) -> Tile:
    """Its columns are the whole depth of a head. The rest is as large as registers and shared memory allow."""
    head, is_forward = max(16, 1 << (problem.head - 1).bit_length()), problem.dots == 1
    fills_device = -(-problem.rows // 128) * problem.batches >= cores
    rows = _fit(problem.rows, 128 if fills_device and head == 128 and problem.itemsize == 2 else 64)
    depth = 32 if problem.itemsize == 4 or head > 128 else 128 if is_forward and rows != 64 else 64
    stages, row_bytes = 3 if problem.itemsize == 2 else 2, head * (2 if problem.itemsize == 2 else 10)
    while (rows * problem.dots + 2 * depth * stages) * row_bytes > shared_bytes - 2048:
        if depth > 32 or (depth > 16 and rows <= 32):
            depth //= 2
        elif stages > 2 or rows == 16:
            stages -= 1
        else:
            rows //= 2
    return Tile(rows, head, depth, 8 if rows * head >= 128 * 64 else 4, max(stages, 1))


def choose_parts(rows: int, columns: int, depth: int, batches: int, cores: int) -> int:
    """Splitting costs a second kernel, so it pays only for a long sum that leaves most of the device idle."""
    problem = Problem(rows, columns, depth, batches, depth, 2)
    small = min(cores // problem.tiles(64, 32), depth // SPLIT_DEPTH)
    medium = min(cores // problem.tiles(128, 128), depth // (3 * SPLIT_DEPTH // 2))
    large = min(2 * cores // problem.tiles(128, 128), depth // (8 * SPLIT_DEPTH))  # as for a weight gradient
    return max(small if small >= 4 else medium if medium >= 3 else 1, large if depth > 16 * max(rows, columns) else 1)


def _fit(extent: int, most: int) -> int:
    """A power of two from 16 to `most`: the largest, unless half of it would waste much less on padding."""
    size = min(most, max(16, 1 << (extent - 1).bit_length()))
    padded, halved = (-(-extent // step) * step for step in (size, size // 2))
    return size // 2 if size > 32 and halved <= 0.75 * padded else size
