"""Constants and casts."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.data_type import STANDARD_TYPES, DataType
from hipgraph.onnx.limits import computed
from hipgraph.onnx.operators.registry import Context, converts, one_of, require
from hipgraph.onnx.types import Array, DType, data_type_of, dtype_of
from hipgraph.onnx.values import Value, cast, known, pointwise, select
from hipgraph.onnx.views import broadcast, ints

_FLOAT8 = (DataType.FP8_E4M3, DataType.FP8_E5M2, DataType.FP8_E4M3_FNUZ, DataType.FP8_E5M2_FNUZ)


@converts("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    forms: list[tuple[Any, Any]] = [(value, None), (sparse_value, None)]
    forms += [(value_float, np.float32), (value_floats, np.float32), (value_int, np.int64), (value_ints, np.int64)]
    if len(given := [known(contents, dtype) for contents, dtype in forms if contents is not None]) != 1:
        raise InvalidGraphError(f"it needs one value, got {len(given)}")
    return given[0]


@converts("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    return broadcast(known(np.float32(0) if value is None else value.reshape(())), ints(shape))


@converts("EyeLike")
def eye_like(x: Value, *, k: int, dtype: int | None = None) -> Value:
    rows, columns = computed(x.shape)
    return known(np.eye(rows, columns, k, x.dtype if dtype is None else dtype_of(dtype)))


@converts("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = start.item(), limit.item(), delta.item()
    if start.dtype.kind == "i":
        computed([(last - first) // step])
        return known(np.arange(first, last, step), start.dtype)
    real = np.dtype(np.float64 if start.dtype == np.float64 else np.float32).type
    one_of("stash_type", stash_type if start.dtype.itemsize == 2 else 1, 1)
    (count,) = computed([math.ceil((real(last) - real(first)) / real(step))])
    return known(real(first) + np.arange(count, dtype=real) * real(step), start.dtype)


@converts("Cast")
def cast_to(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up", node: Context) -> Value:
    """`round_mode` is only for float8e8m0, which is declined."""
    return converted(x, dtype_of(to), saturate, node.version)


@converts("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up", node: Context) -> Value:
    return converted(x, like.dtype, saturate, node.version)


def converted(x: Value, dtype: DType, saturate: int, version: int) -> Value:
    if x.dtype == dtype:
        return x
    target = data_type_of(dtype)
    if target in STANDARD_TYPES:
        return cast(x, dtype)
    if target is DataType.INT4:
        whole = cast(x, np.int32)  # a float out of range is undefined, and 0 in ONNX's reference
        return cast(select((whole > -9) & (whole < 8), whole, 0) if x.data_type.is_float else whole, dtype)
    require(target in (*_FLOAT8, DataType.FP4_E2M1), f"a cast to {dtype}")
    require(x.dtype != np.float64, f"a cast from float64 to {dtype}, which would round twice,")
    x, limits = cast(x, np.float32), ml_dtypes.finfo(dtype)
    largest, size = float(limits.max), pointwise("abs", x)
    if target in _FLOAT8 and not saturate:
        half_step = 2.0 ** (math.floor(math.log2(largest)) - limits.nmant - 1)
        # The tie goes to the even code, which is the largest only in e4m3fn, whose next one stands for NaN.
        overflows = pointwise("cmp_gt" if target is DataType.FP8_E4M3 else "cmp_ge", size, largest + half_step)
        x = select(overflows, x * math.inf if target is DataType.FP8_E5M2 else math.nan, x)
    elif target is DataType.FP8_E5M2:
        x = pointwise("relu", x, lower_clip=-largest, upper_clip=largest)
    elif target.name.endswith("FNUZ") and version < 24:
        x = select(size.equals(math.inf), math.nan, x)
    return cast(x, dtype)
