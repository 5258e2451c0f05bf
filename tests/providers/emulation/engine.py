"""An engine that compiles the tensor core kernels for the CPU, and leaves the other stages to OpenCL."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from compiler.willing import WillingEngine
from hipgraph_cupy.gpu import Gpu
from hipgraph_cupy.operand_writer import OperandKernel
from hipgraph_opencl.queues import queue_of
from hipgraph_opencl.relay import relayed_steps
from providers.emulation.ptx import without_asm

from hipgraph import compiler
from hipgraph.plugin import DataType, Launcher, raw_bytes

# Compiling takes longer than running, so it optimizes little. Visible statics would be shared between kernels.
COMPILE = ["c++", "-Og", "-march=native", "-shared", "-fPIC", "-fno-strict-aliasing", "-fvisibility=hidden", "-w"]
HEADERS = Path(__file__).parent


class Hopper(Gpu):
    def has_matrix_kernel(self, data_type):
        """Only the pipelined ones run here, and they need no Triton."""
        return data_type is DataType.FLOAT and self.pipeline_use == "always"


def compiled(kernel):
    arguments = ", ".join(f"arguments[{n}]" for n in range(len(kernel.tensors) + len(kernel.params)))
    source = f"""constexpr int SHARED_CELLS = {kernel.local_bytes // 16}, GROUP_THREADS = {kernel.threads};
#include "ptx.h"
{without_asm(kernel.source)}
void call_kernel(Argument* arguments) {{ {kernel.name}({arguments}); }}
"""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        subprocess.run([*COMPILE, "-I", HEADERS, "-x", "c++", "-", "-o", path], input=source.encode(), check=True)
        library = ctypes.CDLL(str(path))
    library.launch.restype = ctypes.c_char_p
    return library


class Caller(Launcher):
    def record(self, steps, owned, borrowed):
        def run(memories, arguments, stream):
            memory = {**owned, **{tensor: memories[slot] for tensor, slot in borrowed.items()}}
            for kernel, library in (step.work for step in steps):
                values = [raw_bytes(memory[tensor]).ctypes.data for tensor in kernel.tensors]
                values += [int.from_bytes(packed, "little") for packed in kernel.packed_params(arguments)]
                fault = library.launch(kernel.group_count(arguments), np.array(values, np.uint64).ctypes)
                assert not fault, f"{kernel.name}: {fault.decode()}"

        return run


class Emulator(WillingEngine):
    name = "emulator"

    def __init__(self, **traits):
        self.gpu = Hopper(architecture="sm_90", shared_bytes=232448, warp_size=32, cache_bytes=2**12, **traits)

    def build(self, part, device):
        steps = []
        for stage in compiler.fused_stages(part, self.gpu):
            if isinstance(kernel := self.gpu.generate(stage), OperandKernel):
                steps.append(kernel.step((kernel, compiled(kernel)), Caller()))
            else:
                steps += relayed_steps([stage], queue_of(device))
        return steps
