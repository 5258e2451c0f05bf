"""Runs the CUDA source of the window kernel and the pipelined kernels on the CPU.

This checks their logic: addresses, masks, fragments and barriers. Threads run in one fixed order, and fences and
register limits mean nothing here, so some races show only on a GPU.
"""

import shutil
from contextlib import contextmanager

from needs import need, need_module

import hipgraph as hg
from hipgraph.runtime.discovery import provider_registered


@contextmanager
def emulating(**traits):
    """Gives a function that builds a graph for an emulated Hopper GPU with these traits."""
    need_module("hipgraph_cupy")
    need(shutil.which("c++"), "there is no C++ compiler")
    need(any(s.name == "opencl" and any(d.id == "cpu" for d in s.devices) for s in hg.engines()), "no CPU runs OpenCL")
    from providers.emulation.engine import Emulator

    with provider_registered(Emulator(**traits)):
        yield lambda graph: graph.build(Emulator.name)
