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
from pathlib import Path

from hipgraph.errors import NotSupportedError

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


@cache
def fingerprint() -> tuple[str | None, str]:
    """What a compiled kernel depends on, beside its request."""
    return triton_version(), _WORKER.read_text()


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
    environment, pipe = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}, subprocess.PIPE
    return subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, text=True, env=environment, start_new_session=True)


def _stop(worker: "subprocess.Popen[str]") -> None:
    with suppress(BrokenPipeError):
        worker.communicate()


@atexit.register
def _stop_all() -> None:
    while _idle:
        _stop(_idle.pop())
