"""The mapping between stored integers and real numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hipgraph.errors import InvalidGraphError


@dataclass(frozen=True, init=False)
class Quantization:
    """real = scale * (stored - zero_point), for the whole tensor or for each index of `axis`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int | None

    def __init__(self, scale: Any, zero_point: Any = 0, axis: int | None = None) -> None:
        try:
            with np.errstate(over="ignore"):
                scales, zeros = np.broadcast_arrays(np.ravel(scale).astype(np.float32), np.ravel(zero_point))
        except (TypeError, ValueError):
            raise InvalidGraphError(
                f"Quantization: scale {scale!r} and zero_point {zero_point!r} must be numbers, or lists of one length"
            ) from None
        if not (scales.size and np.all(np.isfinite(scales) & (scales > 0))):
            raise InvalidGraphError(f"Quantization: scale must be positive and finite in float32, got {scale!r}")
        if zeros.dtype.kind not in "iu":
            raise InvalidGraphError(f"Quantization: zero_point must be an integer, got {zero_point!r}")
        if axis is None and scales.size > 1:
            raise InvalidGraphError(f"Quantization: {scales.size} scales need an axis=")
        if not isinstance(axis, int | np.integer | None):
            raise InvalidGraphError(f"Quantization: axis must be an integer, got {axis!r}")
        object.__setattr__(self, "scale", tuple(scales.tolist()))
        object.__setattr__(self, "zero_point", tuple(zeros.tolist()))
        object.__setattr__(self, "axis", None if axis is None else int(axis))
