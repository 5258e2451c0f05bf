"""ONNX's element types, as NumPy's and as hipgraph's."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from hipgraph.errors import NotSupportedError
from hipgraph.graph.data_type import DataType

Array = NDArray[Any]
DType = np.dtype[Any]

_DATA_TYPES = {data_type.numpy: data_type for data_type in DataType}


@cache
def dtype_of(code: int) -> DType:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise NotSupportedError(f"element type {code} is not known") from None


def data_type_of(dtype: DType) -> DataType:
    if dtype not in _DATA_TYPES:
        raise NotSupportedError(f"type {'string' if dtype.kind in 'OSU' else dtype} is not supported")
    return _DATA_TYPES[dtype]
