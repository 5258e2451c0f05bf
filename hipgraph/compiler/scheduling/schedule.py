"""How a stage's loops map onto a device."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from hipgraph.compiler.ir import Buffer, Expr
from hipgraph.compiler.passes.contraction import Contraction

WIDEST_STEP = 4  # between lanes that a CPU still picks from whole vectors
SHORTEST_ROW = 16  # a shorter sweep stays inside one thread


@dataclass(frozen=True)
class Schedule:
    """One family covers maps, register-tiled windows, row and column reductions, and blocked contractions."""

    order: tuple[Expr, ...]  # the outer vars, slowest first
    vector: Expr | None = None  # the outer var that vector lanes run along
    along_rows: bool = False  # or else lanes and the team run along the reductions and inner loops
    width: int = 1
    tiles: Mapping[Expr, int] = field(default_factory=dict)  # points, or vectors, that a thread takes along a var
    team: int = 1  # threads that share the sweeps of one point
    threads: int = 1  # in a group
    items: int = 0  # on a CPU, the points are cut into this many runs
    # Terms in one pass of a long sweep. Each member of a team takes all of such a var, whose extent must be constant.
    unrolled: Mapping[Expr, int] = field(default_factory=dict)
    held: Expr | None = None  # an outer var that one thread covers, with its sums in an array
    at_once: int = 1  # vectors of a long sweep that one pass takes
    most_terms: int = 80  # copies of a short sweep's body, over all the points of a tile
    far: Collection[Buffer] = ()  # those not likely to be in a cache, which a CPU fetches ahead
    streamed: Collection[Buffer] = ()  # results so large that they would only push the inputs out of the cache

    def __str__(self) -> str:
        parts = [f"{'row' if self.along_rows else 'map'} of {self.width}-wide vectors"]
        if math.prod(self.tiles.values()) > 1:
            parts.append("tile " + "x".join(str(size) for size in self.tiles.values() if size > 1))
        return ", ".join(parts + [f"teams of {self.team}"] * (self.team > 1))


def register_tiles(
    contraction: Contraction | None, vector: Expr | None, width: int, sums: int, vectors: int, window: int = 4
) -> dict[Expr, int]:
    """Up to `sums` accumulators for each thread, so that a loaded value is used several times."""
    if contraction is None:
        return {}
    tiles = {}
    if vector is not None and width > 1 and vector in contraction.columns and vector.hi + 1 >= vectors * width:
        tiles[vector] = vectors if vector.extent.is_const else 1
        sums //= tiles[vector]
    rows = [axis for axis in reversed(contraction.rows) if axis is not vector and axis.extent.is_const][:2]
    is_window = not contraction.columns and len(rows) == 2
    for axis in rows:
        most = min(sums, axis.hi + 1, window if is_window else sums)
        tiles[axis] = min(range(most, 0, -1), key=lambda size: -(-(axis.hi + 1) // size) * (size + 2))
        sums = min(sums // tiles[axis], 3 if is_window else sums)
    return {axis: size for axis, size in tiles.items() if size > 1}
