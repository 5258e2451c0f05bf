"""The contract through which a library's arrays are bound without a copy."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from hipgraph.graph.data_type import STANDARD_TYPES, DataType
from hipgraph.graph.layout import Dims
from hipgraph.plugin.step import Memory, Stream
from hipgraph.plugin.view import TensorInfo

# Device id, the library's dtype, dims, strides, and whether it may be written. A plain tuple, since
# every call makes one for each array.
ArrayForm = tuple[str, Any, Dims, Dims, bool]

# float8, float6, float4 and int4 take a byte for each element. A uint8 array may carry those bytes, in and out.
SMALL_TYPES = frozenset(DataType) - STANDARD_TYPES


class ArrayKind(ABC):
    strides_in_bytes: ClassVar[bool] = True  # otherwise they count elements

    @abstractmethod
    def claims(self, array: object) -> bool:
        """Whether `array` is of this kind. The answer is kept for its type. It must import nothing."""

    @abstractmethod
    def inspect(self, array: Any) -> tuple[ArrayForm, int, Memory]:
        """The array's form, its lowest address, and its device's handle on it."""

    @abstractmethod
    def empty(self, tensor: TensorInfo, like: Any, stream: Stream) -> Any:
        """A new array for `tensor` on the device of `like`, for use on `stream`, or the current one if None."""

    def current_stream(self, array: Any) -> Stream:
        """The stream that the library is now queueing work on, for the device of `array`."""
        return None

    def anchor(self, array: Any) -> object:
        """What keeps the array's present memory allocated, even if the array is later pointed at other memory."""
        return array

    def adopt(self, array: Any, device: str, stream: Stream) -> Any:
        """A DLPack array that lives on `device` as one of this kind, or None if this kind has none there."""
        return None
