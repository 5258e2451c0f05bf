"""NVRTC and hipRTC, which have one interface. Calls through ctypes need no GPU and release the GIL."""

import ctypes
import os
import threading
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from hipgraph.errors import NotSupportedError

_loading = threading.Lock()


class RuntimeCompiler:
    def __init__(self, library: ctypes.CDLL, prefix: str, product: str) -> None:
        self._library, self._prefix, self._product = library, prefix, product
        major, minor = c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        # hipRTC says 9.0 in every release of ROCm, and only its file's name tells them apart.
        self.version = (Path(library._name).resolve().name, major.value, minor.value)

    def compile(self, source: str, options: tuple[str, ...]) -> bytes:
        program = c_void_p()
        self._call("CreateProgram", byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            flags = (c_char_p * len(options))(*(option.encode() for option in options))
            if self._call("CompileProgram", program, len(options), flags):
                log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise NotSupportedError(f"{self._prefix} could not compile a kernel: {log}", "INTERNAL_ERROR")
            return self._output(program, self._product)
        finally:
            self._call("DestroyProgram", byref(program))

    def _output(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        self._call(f"Get{what}Size", program, byref(size))
        content = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, content)
        return content.raw

    def _call(self, name: str, *args: Any) -> int:
        return int(getattr(self._library, self._prefix + name)(*args))


@cache
def nvrtc() -> RuntimeCompiler:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    with _loading:  # a second thread would find the library loaded before its builtins are
        return RuntimeCompiler(ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path), "nvrtc", "CUBIN")


@cache
def hiprtc() -> RuntimeCompiler:
    path = Path(os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm") / "lib" / "libhiprtc.so"
    if not path.exists():
        raise NotSupportedError(f"hipRTC is not at {path}; set ROCM_PATH")
    return RuntimeCompiler(ctypes.CDLL(str(path)), "hiprtc", "Code")
