"""An engine that runs the CuPy provider's schedules on the CPU: Triton in its interpreter, the rest through OpenCL."""

import importlib.util
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from compiler.willing import WillingEngine
from hipgraph_cupy.gpu import Gpu
from hipgraph_opencl.queues import queue_of
from hipgraph_opencl.relay import relayed_steps

from hipgraph import compiler
from hipgraph.plugin import Launcher, raw_bytes
from hipgraph.runtime.discovery import provider_registered
from hipgraph.testing.agreement import assert_agree
from hipgraph.testing.cases import ALL
from hipgraph.testing.guard import run

# The interpreter has no bfloat16, so it takes the float32 products that AMD's hardware gets.
HARDWARE = Gpu(cores=132, architecture="gfx942", shared_bytes=232448, warp_size=32, max_threads=256, cache_bytes=2**12)


class Interpreter(Launcher):
    def record(self, steps, owned, borrowed):
        def run(memories, arguments, stream):
            memory = {**owned, **{tensor: memories[slot] for tensor, slot in borrowed.items()}}
            for kernel, function in (step.work for step in steps):
                pointers = [pointer(memory[tensor], tensor.data_type) for tensor in kernel.tensors]
                packed = zip(kernel.params, kernel.packed_params(arguments), strict=True)
                values = [np.frombuffer(data, param.type.storage.numpy).item() for param, data in packed]
                with np.errstate(all="ignore"):
                    function[(kernel.group_count(arguments),)](*pointers, *values)

        return run


def pointer(array, data_type):
    name = data_type.numpy.name.replace("bool", "uint8")
    return torch.from_numpy(raw_bytes(array)).view(getattr(torch, name))


def interpreted(kernel, folder):
    import triton.language as tl

    path = folder / f"kernel{len(os.listdir(folder))}.py"
    path.write_text(kernel.source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    names = ("erf", "rsqrt", *compiler.ir.FUNCTIONS)
    module.libdevice = SimpleNamespace(**{name: partial(elementwise, tl, getattr(torch, name)) for name in names})
    return getattr(module, kernel.name)


def elementwise(tl, function, x, *others):
    data = function(*(torch.from_numpy(np.array(operand.handle.data)) for operand in (x, *others))).numpy()
    return tl.tensor(type(x.handle)(data, x.handle.dtype), x.type)


class Simulator(WillingEngine):
    name = "simulator"

    def __init__(self, folder):
        self.folder = folder

    def build(self, part, device):
        queue, steps = queue_of(device), []
        for stage in compiler.fused_stages(part, HARDWARE):
            kernel = HARDWARE.generate(stage)
            if HARDWARE.job(kernel).is_triton:
                steps.append(kernel.step((kernel, interpreted(kernel, self.folder)), Interpreter()))
            else:
                steps += relayed_steps([stage], queue)
        return steps


def check(name):
    graph, inputs = ALL[name]()
    plan = graph.build(Simulator.name)
    assert "Triton" in plan.explain()
    assert_agree(graph, run(plan, inputs), graph.build("numpy")(inputs))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, provider_registered(Simulator(Path(scratch))):
        for case_name in sys.argv[1:]:
            check(case_name)
            print(case_name, flush=True)
