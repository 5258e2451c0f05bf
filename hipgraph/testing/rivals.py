"""The cells that could have won a max pool whose input is known only to within a tolerance."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from hipgraph import ops
from hipgraph.reference.numbers import Array
from hipgraph.reference.windows import windows


@dataclass(frozen=True)
class Rivals:
    """Axis 0 of both arrays runs over the cells of a window, and the others over the pool's result."""

    names: Array  # the index that names each cell
    could_win: Array

    @classmethod
    def find(cls, op: ops.ResampleFwd, x: Array, x_tolerance: Array, y: Array, y_tolerance: Array) -> Self:
        def cells(array: Array, fill: int) -> Array:
            view = windows(array, y.shape[2:], op.window, op.stride, op.pre_padding, fill=fill)
            return np.moveaxis(view.reshape(*view.shape[: x.ndim], -1), -1, 0)

        places = cells(np.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:]), fill=-1)
        competes = (places >= 0) | (op.padding_mode is ops.PaddingMode.ZERO_PAD)
        # Strictly greater: among exact values the first maximum wins, and no other may.
        could_win = competes & (cells(x.astype(np.float64) + x_tolerance, fill=0) > y.astype(np.float64) - y_tolerance)
        could_win |= could_win.any(0) & competes & (cells(x.astype(np.float64), fill=0) == y.astype(np.float64))
        taps = np.arange(len(places)).reshape(-1, *[1] * x.ndim)
        return cls(places if op.index_mode is ops.IndexMode.FLAT else taps, could_win)

    @cached_property
    def contested(self) -> Array:
        return np.asarray(self.could_win.sum(0) > 1)

    def admit(self, index: Array) -> Array:
        return np.asarray((self.could_win & (self.names == index)).any(0))
