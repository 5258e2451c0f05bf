"""Chooses the tile of a dense contraction from its size and the device."""

from typing import NamedTuple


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


def choose_tile(problem: Problem, cores: int, shared_bytes: int) -> Tile:
    rows, columns = _cover(problem.rows, 128), _cover(problem.columns, 128)
    while _count(problem, rows, columns) < cores and rows * columns > 64 * 32:
        rows, columns = (rows // 2, columns) if rows > max(columns, 64) or columns <= 32 else (rows, columns // 2)
    depth = _cover(problem.run, 128 // problem.itemsize)
    stages = max(1, min(4, shared_bytes // ((rows + columns) * depth * problem.itemsize)))
    return Tile(rows, columns, depth, 8 if rows * columns >= 128 * 128 else 4, stages)


def choose_parts(rows: int, columns: int, depth: int, batches: int, cores: int) -> int:
    return 1


def _cover(extent: int, most: int) -> int:
    return min(most, max(16, 1 << (extent - 1).bit_length()))


def _count(problem: Problem, rows: int, columns: int) -> int:
    return -(-problem.rows // rows) * -(-problem.columns // columns) * problem.batches
