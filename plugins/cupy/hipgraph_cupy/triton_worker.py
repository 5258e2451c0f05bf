"""A process that compiles Triton source: one JSON request on each line in, one reply on each line out."""

import base64
import importlib.util
import json
import os
import re
import select
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

IDLE_SECONDS = 30
MOST_REQUESTS = 200  # Triton keeps something of each, in memory and on disk
TENSOR_MEMORY = 512  # columns, on a Blackwell multiprocessor
_PACKED = re.compile(r"\b(add|sub|min|max)\.([su]16)x2\s+(\S+),\s*(\S+),\s*(\S+);")
_UNPACKED = (
    r"{ .reg .b32 w<2>; .reg .b16 h<4>; mov.b32 w0, \4; mov.b32 w1, \5; mov.b32 {h0, h1}, w0; mov.b32 {h2, h3}, w1; "
    r"\1.\2 h0, h0, h2; \1.\2 h1, h1, h3; mov.b32 \3, {h0, h1}; }"
)


def unpack_short_arithmetic() -> None:
    """LLVM packs small indices two to a register, and ptxas 12.8 and 12.9 then drop constants from their sums.

    That gave wrong padding masks on an H100: https://github.com/triton-lang/triton/issues/11581
    """
    from triton.backends.nvidia.compiler import CUDABackend

    assemble = CUDABackend.make_cubin
    CUDABackend.make_cubin = lambda self, ptx, *rest: assemble(self, _PACKED.sub(_UNPACKED, ptx), *rest)


def compile_request(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    import triton
    from triton.backends.compiler import GPUTarget

    path = folder / f"kernel{len(list(folder.iterdir()))}.py"  # Triton reads a function's source from its file
    path.write_text(request["source"])
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function = getattr(module, request["name"])
    signature = dict(zip(function.arg_names, request["types"], strict=True))
    attributes = {(place,): [["tt.divisibility", 16]] for place in request["aligned"]}
    source = triton.compiler.ASTSource(function, signature, {}, attributes)
    compile = partial(triton.compile, source, target=GPUTarget(*request["target"]), options=request["options"])
    compiled = compile()
    if (getattr(compiled.metadata, "tmem_size", 0) or 0) > TENSOR_MEMORY:  # only Triton's own launcher would notice
        os.environ["DISABLE_MMA_V5"] = "1"  # the older instructions keep their sums in registers
        try:
            compiled = compile()
        finally:
            del os.environ["DISABLE_MMA_V5"]
    if getattr(compiled.metadata, "global_scratch_size", 0) or getattr(compiled.metadata, "profile_scratch_size", 0):
        raise RuntimeError("the kernel wants scratch memory from the launcher")
    return {"binary": base64.b64encode(compiled.kernel).decode(), "shared": compiled.metadata.shared}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the compiler prints must not pass for a reply
    with tempfile.TemporaryDirectory() as folder, suppress(BrokenPipeError):  # the parent may have been killed
        os.environ.update(TRITON_CACHE_DIR=folder, TRITON_DISABLE_LINE_INFO="1", TRITON_STORE_BINARY_ONLY="1")
        os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"  # the default, but 3.9 warns unless it is set
        os.environ.pop("TRITON_INTERPRET", None)
        with suppress(ImportError):  # a build for ROCm may lack NVIDIA's back end
            unpack_short_arithmetic()
        for _ in range(MOST_REQUESTS):
            if not (select.select([sys.stdin], [], [], IDLE_SECONDS)[0] and (line := sys.stdin.readline())):
                break
            try:
                reply = compile_request(json.loads(line), Path(folder))
            except Exception as error:
                reply = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # unloading the compiler takes long, and the parent is waiting
