"""Resize, and the Upsample that came before it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hipgraph.errors import InvalidGraphError
from hipgraph.onnx import limits
from hipgraph.onnx.operators.registry import Context, converts, one_of, require
from hipgraph.onnx.values import Value, call
from hipgraph.onnx.views import axes_of, ints
from hipgraph.ops.resize import COORDINATE_MODES, CROP, NEAREST_MODES


@converts("Upsample")
def upsample(x: Value, scales: Value | Sequence[float], *, mode: str) -> Value:
    factors = scales.constant().tolist() if isinstance(scales, Value) else scales
    require(min(factors) >= 1 or mode != "nearest", "shrinking to the nearest cell before opset 11")
    shape = [math.floor(size * factor) for size, factor in zip(x.shape, factors, strict=True)]
    return _resized(x, shape, mode, scale=factors, coordinate_mode="asymmetric", nearest_mode="floor")


@converts("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    node: Context,
) -> Value:
    if node.version < 11 and roi:
        return upsample(x, roi, mode=mode)
    coordinates = one_of("coordinate_transformation_mode", coordinate_transformation_mode, *COORDINATE_MODES)
    policy = one_of("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch", "not_larger", "not_smaller")
    chosen, shape = list(axes_of(x, axes)), np.array(x.shape)
    factors, regions = np.full(x.rank, None), np.tile([0.0, 1.0], (x.rank, 1))
    if coordinates == CROP and roi and roi.size:
        regions[chosen] = roi.constant().reshape(2, len(chosen)).T
    if sizes and sizes.size and not (scales and scales.size):
        wanted = np.reshape(ints(sizes), len(chosen))
        if policy != "stretch":
            factors[chosen] = factor = (min if policy == "not_larger" else max)(wanted / shape[chosen])
            wanted = np.floor(factor * shape[chosen] + 0.5)
        shape[chosen] = wanted
    elif scales and scales.size and not (sizes and sizes.size):
        require((regions == (0, 1)).all(), "a roi with scales, whose size ONNX's text and reference disagree on,")
        factors[chosen] = given = scales.constant().reshape(len(chosen))
        shape[chosen] = np.floor(shape[chosen].astype(np.float32) * given)
    else:
        raise InvalidGraphError("it needs either scales or sizes")
    return _resized(
        x,
        shape.tolist(),
        mode,
        scale=factors,
        coordinate_mode=coordinates,
        nearest_mode=one_of("nearest_mode", nearest_mode, *NEAREST_MODES),
        cubic_coeff_a=cubic_coeff_a,
        antialias=bool(antialias),
        exclude_outside=bool(exclude_outside),
        roi=regions if coordinates == CROP else None,
        extrapolation_value=extrapolation_value,
    )


def _resized(x: Value, dim: Sequence[int], mode: str, **settings: Any) -> Value:
    one_of("mode", mode, "nearest", "linear", "cubic")
    require(mode == "nearest" or x.data_type.is_float, f"mode={mode!r} on integers, whose rounding ONNX leaves open,")
    require(min(dim) > 0, "an empty result")
    limits.computed([max(*dim, *x.shape)])  # each axis that is resized has a table
    return call("resize", x, dim, mode, **settings)
