"""Resizing, composed of gathers and weights that are worked out for one axis at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.data_type import DataType
from hipgraph.graph.tensor import Tensor, integers
from hipgraph.ops.builder import NodeOptions, number
from hipgraph.ops.composition import CompositionBuilder
from hipgraph.ops.pointwise import PointwiseBuilder
from hipgraph.ops.reduction import ReductionBuilder

Array = NDArray[Any]

_RADII = {"nearest": 0, "linear": 1, "cubic": 2}
NEAREST_MODES: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
CROP = "tf_crop_and_resize"
COORDINATE_MODES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", CROP)
_UNROLLED = 4  # up to this many taps are added one by one, which fuses better than a reduction


@dataclass(frozen=True)
class _Axis:
    size: int
    count: int  # of the result
    length: float  # of the result, before it is rounded to a count
    roi: tuple[float, ...]

    def sources(self, mode: str) -> Array:
        """Where each cell of the result lies in x. Dividing last keeps whole and half positions exact."""
        cell, last = np.arange(self.count, dtype=np.float64), self.size - 1
        if mode in ("align_corners", CROP):
            start, end = self.roi
            if self.count == 1:
                return cell + (0.5 * (start + end) * last if mode == CROP else 0)
            return start * last + cell * (end - start) * last / (self.count - 1)
        if mode == "asymmetric" or (mode == "pytorch_half_pixel" and self.count == 1):
            return cell * self.size / self.length
        shift = (self.length - self.count) / 2 if mode == "half_pixel_symmetric" else 0
        return (cell + 0.5 + shift) * self.size / self.length - 0.5

    def taps(self, at: Array, mode: str, a: float, antialias: bool, exclude_outside: bool) -> tuple[Array, Array]:
        """The cells that each result reads and their weights, both [count, taps]."""
        stretch = max(1.0, self.size / self.length) if antialias else 1.0
        reach = math.ceil(_RADII[mode] * stretch)
        cells = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
        d = np.abs(cells - at[:, None]) / stretch
        if mode == "linear":
            weights = np.maximum(1 - d, 0)
        else:
            weights = np.where(d < 1, (d - 1) * ((a + 2) * d * d - d - 1), a * (d - 1) * (d - 2) ** 2 * (d < 2))
        if exclude_outside:
            weights = weights * ((cells >= 0) & (cells < self.size))
        total = weights.sum(axis=1, keepdims=True)
        # A cell of no weight is read out of range, which gives 0, so that an infinity in it does not spread.
        return np.where(weights, cells.clip(0, self.size - 1), self.size), weights / np.where(total, total, 1)


class ResizeBuilder(CompositionBuilder, PointwiseBuilder, ReductionBuilder):
    def resize(
        self,
        x: Tensor,
        dim: Iterable[int],
        mode: str = "nearest",
        *,
        coordinate_mode: str = "half_pixel",
        scale: Iterable[float | None] | None = None,
        nearest_mode: str = "round_prefer_floor",
        cubic_coeff_a: float = -0.75,
        antialias: bool = False,
        exclude_outside: bool = False,
        roi: Iterable[tuple[float, float]] | None = None,
        extrapolation_value: float = 0,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """x sampled on a grid of `dim`, as ONNX's Resize does. `dim`, `scale` and `roi` have an entry for each axis."""
        with self._composing("resize", options, real_valued=mode != "nearest"):
            self.rank_of(x)
            if self.is_override_shape_enabled:
                raise InvalidGraphError("its weights are for one shape, so it cannot follow override shapes")
            _check_choice("mode", mode, _RADII)
            _check_choice("coordinate_mode", coordinate_mode, COORDINATE_MODES)
            _check_choice("nearest_mode", nearest_mode, NEAREST_MODES)
            if roi is not None and coordinate_mode != CROP:
                raise InvalidGraphError(f"roi needs coordinate_mode={CROP!r}")
            a, y = number("cubic_coeff_a", cubic_coeff_a), x
            outside = np.zeros((1,) * len(x.dim), bool)
            for place, axis in enumerate(_axes(x.dim, integers("dim", dim), scale, roi)):
                at = axis.sources(coordinate_mode)
                if np.array_equal(at, np.arange(axis.size)) and not (antialias and axis.length < axis.size):
                    continue
                if mode == "nearest":
                    cells = NEAREST_MODES[nearest_mode](at).clip(0, axis.size - 1)
                    y = self.gather(y, self._table(cells, DataType.INT32), place)
                else:
                    y = self._blend(y, place, *axis.taps(at, mode, a, antialias, exclude_outside))
                if coordinate_mode == CROP:
                    outside = outside | _along((at < 0) | (at > axis.size - 1), place, len(x.dim))
            if outside.any():
                y = self.binary_select(extrapolation_value, y, self._table(outside, DataType.BOOLEAN))
            y = self.identity(y)
        keeps_type = x.data_type and not x.quantization and (x.data_type.is_float or mode == "nearest")
        return y.set_data_type(x.data_type) if keeps_type else y

    def _blend(self, x: Tensor, axis: int, cells: Array, weights: Array) -> Tensor:
        real, rank = DataType.DOUBLE if x.data_type is DataType.DOUBLE else DataType.FLOAT, len(x.dim)

        def weighted(cells: Array, weights: Array) -> Tensor:
            factors = weights.reshape(weights.shape + (1,) * (rank - axis - 1))
            return self.gather(x, self._table(cells, DataType.INT32), axis) * self._table(factors, real)

        if cells.shape[1] <= _UNROLLED:
            return reduce(self.add, map(weighted, cells.T, weights.T))
        total = self.reduction(weighted(cells, weights), "add", axis + 1)
        return self.reshape(total, (*x.dim[:axis], len(cells), *x.dim[axis + 1 :]))

    def _table(self, values: Array, data_type: DataType) -> Tensor:
        tensor = self.tensor(values.shape, data_type=data_type)
        tensor.data = values.astype(data_type.numpy, order="C")
        tensor.data.flags.writeable = False
        return tensor


def _along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape((-1,) + (1,) * (rank - axis - 1))


def _check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    if value not in tuple(choices):
        raise InvalidGraphError(f"{what} must be one of {', '.join(choices)}, got {value!r}")


def _axes(sizes: tuple[int, ...], counts: tuple[int, ...], scale: Any, roi: Any) -> list[_Axis]:
    try:
        scales = [None] * len(sizes) if scale is None else scale
        regions = [(0, 1)] * len(sizes) if roi is None else roi
        axes = [
            _Axis(size, count, count if factor is None else size * float(factor), (float(start), float(end)))
            for size, count, factor, (start, end) in zip(sizes, counts, scales, regions, strict=True)
        ]
    except (TypeError, ValueError):
        raise InvalidGraphError(
            f"dim, scale and roi need a size, a number and a pair for each axis of {sizes}"
        ) from None
    if not all(axis.count > 0 and 0 < axis.length < math.inf and np.isfinite(axis.roi).all() for axis in axes):
        raise InvalidGraphError(f"dim and scale must be positive, and roi finite, got {counts}, {scale} and {roi}")
    return axes
