"""What the core reads of DLPack for itself: an array's device, and whether it may be written."""

import ctypes
from contextlib import suppress
from ctypes import c_char_p, c_uint64, c_void_p, py_object
from typing import Any

from hipgraph.plugin import HOST, ArrayKind, Stream

_FAMILIES = {1: "cpu", 2: "cuda", 3: "cpu", 10: "rocm", 11: "cpu", 13: "cuda"}  # 3 and 11 are pinned, 13 is managed
_FLAGS_OFFSET, _READ_ONLY, _IS_COPIED = 24, 1, 2  # in a DLManagedTensorVersioned
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def device_of(array: Any) -> str:
    code, number = array.__dlpack_device__()
    family = _FAMILIES.get(code, f"DLPack device type {int(code)}")
    return family if family == HOST.id else f"{family}:{number}"


def is_read_only(array: Any, kind: ArrayKind, stream: Stream) -> bool:
    """Whether its producer marks it so, or hands over a copy, when `kind` adopts it. CuPy notices neither."""
    kind.adopt(export := _Export(array), device_of(array), stream)
    return bool(export.flags & (_READ_ONLY | _IS_COPIED))


class _Export:
    def __init__(self, array: Any) -> None:
        self._array, self.flags = array, 0

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        with suppress(ValueError):  # a capsule from before DLPack 1.0 has another name, and no flags
            self.flags = c_uint64.from_address(_capsule_pointer(capsule, b"dltensor_versioned") + _FLAGS_OFFSET).value
        return capsule
