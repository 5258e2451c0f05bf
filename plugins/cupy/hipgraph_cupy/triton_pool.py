"""Compiles Triton kernels in worker processes.

Triton holds the GIL for much of a compile, and keeps a cache and settings that PyTorch may be using too.
Workers avoid both, and a build that finds its kernels cached never imports Triton at all.
"""

import atexit
import json
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from hipgraph.errors import NotSupportedError
from hipgraph_cupy import driver

_WORKER = Path(__file__).with_name("triton_worker.py")
_COMMAND = [sys.executable, "-P", str(_WORKER)]
_idle: list["subprocess.Popen[str]"] = []
os.register_at_fork(after_in_child=_idle.clear)


@cache
def triton_version() -> str | None:
    from importlib.metadata import PackageNotFoundError, version

    for distribution in ("triton", "triton-rocm"):
        with suppress(PackageNotFoundError):
            return version(distribution)
    return None


def _settings() -> dict[str, str]:
    """From 3.7, Triton's assembler for recent GPUs is CUDA 13's, whose code a driver for CUDA 12 cannot load."""
    if driver.version() // 1000 != 12 or (triton_version() or "").startswith("3.6."):
        return {}
    spec = find_spec("triton")
    assert spec and spec.origin
    return {"TRITON_PTXAS_BLACKWELL_PATH": str(Path(spec.origin).parent / "backends/nvidia/bin/ptxas")}


@cache
def fingerprint() -> tuple[str | None, ...]:
    """What a compiled kernel depends on, beside its request."""
    return triton_version(), _WORKER.read_text(), *_settings()


def compile_in_worker(request: str) -> bytes:
    """The worker's reply to a JSON request."""
    while True:
        try:
            worker, is_new = _idle.pop(), False
        except IndexError:
            worker, is_new = _start(), True
        assert worker.stdin and worker.stdout
        reply = ""
        with suppress(BrokenPipeError):
            print(request, file=worker.stdin, flush=True)
            reply = worker.stdout.readline()
        if reply.endswith("\n"):
            break
        _stop(worker)
        if is_new:  # an old one may only have retired
            raise NotSupportedError(f"Triton's compiler exited with status {worker.returncode}", "INTERNAL_ERROR")
    _idle.append(worker)
    if error := json.loads(reply).get("error"):
        raise NotSupportedError(f"Triton could not compile a kernel: {error}", "INTERNAL_ERROR")
    return reply.encode()


def _start() -> "subprocess.Popen[str]":
    """In a process group of its own, which Ctrl-C in a terminal does not reach. It ends when its input does."""
    paths, pipe = os.pathsep.join(filter(None, sys.path)), subprocess.PIPE
    environment = {**_settings(), **os.environ, "PYTHONPATH": paths}
    return subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, text=True, env=environment, start_new_session=True)


def _stop(worker: "subprocess.Popen[str]") -> None:
    with suppress(BrokenPipeError):
        worker.communicate()


@atexit.register
def _stop_all() -> None:
    while _idle:
        _stop(_idle.pop())
