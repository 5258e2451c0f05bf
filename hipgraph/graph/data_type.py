"""Element types and how they combine."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.choice import Choice


class DataType(Choice):
    FLOAT = 1
    HALF = 2
    BFLOAT16 = 3
    DOUBLE = 4
    UINT8 = 5
    INT32 = 6
    INT8 = 7
    FP8_E4M3 = 8
    FP8_E5M2 = 9
    FP8_E8M0 = 10
    FP4_E2M1 = 11
    FP6_E2M3 = 12
    FP6_E3M2 = 13
    INT4 = 14
    INT64 = 15
    BOOLEAN = 16
    FP8_E4M3_FNUZ = 17
    FP8_E5M2_FNUZ = 18

    @classmethod
    def parse(cls, choice: Any) -> "DataType":
        """Accepts hipDNN's names ("half"), NumPy's ("float16"), and NumPy or PyTorch dtypes."""
        if isinstance(choice, DataType):
            return choice
        name = {float: "double", int: "int64"}.get(choice, choice.__name__) if isinstance(choice, type) else str(choice)
        found = _BY_NAME.get(name.lower().removeprefix("torch."))
        if found is None:
            names = ", ".join(str(member) for member in cls)
            raise InvalidGraphError(f"{name!r} is not a data type of hipgraph; choose from {names}")
        return found

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if not hasattr(np, _NUMPY[self]):
            import ml_dtypes  # noqa: F401  # it teaches NumPy the name, but takes longer to import than NumPy does
        return np.dtype(_NUMPY[self])

    @cached_property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_integer(self) -> bool:
        return "INT" in self.name

    @cached_property
    def is_float(self) -> bool:
        return not self.is_integer and self is not DataType.BOOLEAN

    @property
    def short_name(self) -> str:
        """The spelling in hipDNN's graph descriptions."""
        return {"FLOAT": "fp32", "HALF": "fp16", "BFLOAT16": "bf16", "DOUBLE": "fp64"}.get(self.name, str(self))

    @property
    def widened(self) -> "DataType":
        """The arithmetic type that holds every value of this one."""
        if self in (DataType.DOUBLE, DataType.INT64):
            return self
        return DataType.FLOAT if self.is_float else DataType.INT32


_NUMPY: dict[DataType, str] = {
    DataType.FLOAT: "float32",
    DataType.HALF: "float16",
    DataType.BFLOAT16: "bfloat16",
    DataType.DOUBLE: "float64",
    DataType.UINT8: "uint8",
    DataType.INT32: "int32",
    DataType.INT8: "int8",
    DataType.FP8_E4M3: "float8_e4m3fn",
    DataType.FP8_E5M2: "float8_e5m2",
    DataType.FP8_E8M0: "float8_e8m0fnu",
    DataType.FP4_E2M1: "float4_e2m1fn",
    DataType.FP6_E2M3: "float6_e2m3fn",
    DataType.FP6_E3M2: "float6_e3m2fn",
    DataType.INT4: "int4",
    DataType.INT64: "int64",
    DataType.BOOLEAN: "bool",
    DataType.FP8_E4M3_FNUZ: "float8_e4m3fnuz",
    DataType.FP8_E5M2_FNUZ: "float8_e5m2fnuz",
}
_BY_NAME = {name: t for t in DataType for name in (str(t), t.short_name, _NUMPY[t])}

STANDARD_TYPES = frozenset(
    DataType[name] for name in ("FLOAT", "HALF", "BFLOAT16", "DOUBLE", "UINT8", "INT8", "INT32", "INT64", "BOOLEAN")
)


def promote(types: Iterable[DataType]) -> DataType:
    """The widest type of the highest category present: float above integer above boolean."""
    given = set(types)
    floats = {t for t in given if t.is_float}
    rivals = floats or {t for t in given if t.is_integer} or given
    widest = max(t.itemsize for t in rivals)
    winner, *tied = (t for t in rivals if t.itemsize == widest)
    return winner.widened if tied else winner
