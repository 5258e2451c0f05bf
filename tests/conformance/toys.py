"""A right engine on a device with memory of its own, and engines that differ from it by one bug."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from hipgraph import ExecutionError, ops
from hipgraph.plugin import API_VERSION, HOST, DataType, Device, Engine, Step, Support, hookimpl, layout, raw_bytes
from hipgraph.reference import evaluate
from hipgraph.reference.kernels import KERNELS


class Board(Device):
    """It has neither DLPack nor an array type. Work on a stream waits until that stream is used again."""

    id = "board:0"

    def __init__(self):
        self.default = []

    def allocate(self, nbytes):
        return HOST.allocate(nbytes)

    def new_stream(self):
        return []

    def stream(self, given):
        return self.default if given is None else given

    def timeline(self, stream):
        return id(stream)

    def synchronize(self, stream):
        while stream:
            stream.pop(0)()

    def upload(self, memory, data, stream):
        self.synchronize(stream)
        memory.block[memory.offset :][: data.nbytes] = data

    def download(self, memory, data, stream):
        self.synchronize(stream)
        data[...] = memory.block[memory.offset :][: data.nbytes]


class Toy(Engine):
    HIPGRAPH_API_VERSION = API_VERSION
    name = "toy"
    attribute_types = frozenset(KERNELS)
    data_types = frozenset(DataType)

    def __init__(self):
        self.board = Board()

    @hookimpl
    def hipgraph_engines(self):
        return [self]

    def devices(self):
        return [self.board]

    def support(self, node, graph, device):
        return Support.yes(1)

    def build(self, part, device):
        def step(node):
            def work(memory, stream):
                self.queue(stream).append(lambda: self.run(node, memory))

            return Step(str(node), list(node.inputs.values()), list(node.outputs.values()), work)

        return [step(node) for node in part.nodes]

    def queue(self, stream):
        return stream

    def run(self, node, memory):
        results = self.compute(node, {port: self.view(t, memory[t]) for port, t in node.inputs.items()})
        for port, tensor in node.outputs.items():
            self.store(self.view(tensor, memory[tensor]), results[port])

    def view(self, tensor, region):
        return HOST.place(*region, tensor)

    def compute(self, node, inputs):
        return evaluate(node, inputs)

    def store(self, target, values):
        target[...] = values


class ReluAndAdd(Toy):
    attribute_types, data_types = (ops.Pointwise,), (DataType.FLOAT,)

    def support(self, node, graph, device):
        return Support.yes(1) if node.op.mode.name in ("RELU_FWD", "ADD") else Support.no("only ReLU and add")


class BytePools(Toy):
    attribute_types, data_types = (ops.ResampleFwd,), (DataType.UINT8,)


class OnlyGroups(Toy):
    attribute_types = (ops.ConvolutionFwd,)

    def support(self, node, graph, device):
        readers = graph.consumers(node.outputs["y"])
        return Support.yes(1, readers) if len(readers) == 1 else Support.no("only with an epilogue")


class Idle(Toy):
    def support(self, node, graph, device):
        return Support.no("not today")


class DropsNan(Toy):
    def compute(self, node, inputs):
        return evaluate(node, {port: np.where(np.isnan(x), -np.inf, x).astype(x.dtype) for port, x in inputs.items()})


class LastMaximumWins(Toy):
    def compute(self, node, inputs):
        results = evaluate(node, inputs)
        if "index" in results:
            x = inputs["x"].astype(np.float32)
            rising = x + np.linspace(0, 0.01, x[0, 0].size, dtype=np.float32).reshape(x.shape[2:])
            results["index"] = evaluate(node, {"x": rising})["index"]
        return results


class SumsInHalves(Toy):
    def compute(self, node, inputs):
        if isinstance(node.op, ops.Matmul):
            return {"c": np.cumsum(inputs["a"][..., None] * inputs["b"], axis=-2)[..., -1, :]}
        return evaluate(node, inputs)


class OnePassVariance(Toy):
    def compute(self, node, inputs):
        results = evaluate(node, inputs)
        if isinstance(node.op, ops.Layernorm):
            x, mean = inputs["x"], inputs["x"].mean(-1, keepdims=True)
            variance = np.maximum((x * x).mean(-1, keepdims=True) - mean * mean, 0)
            results["y"] = (x - mean) / np.sqrt(variance + inputs["epsilon"]) * inputs["scale"] + inputs["bias"]
        return results


class UnpoolAdds(Toy):
    def compute(self, node, inputs):
        results = evaluate(node, inputs)
        if isinstance(node.op, ops.MaxUnpool):
            results["y"] = np.zeros_like(results["y"])
            np.add.at(results["y"].reshape(-1), inputs["index"].ravel(), inputs["x"].ravel())
        return results


class AlwaysTopLeft(Toy):
    def compute(self, node, inputs):
        return evaluate(replace(node, op=replace(node.op, diagonal_alignment=ops.DiagonalAlignment.TOP_LEFT)), inputs)


class IgnoresStrides(Toy):
    def view(self, tensor, region):
        return super().view(replace(tensor, stride=layout.packed(tensor.dim).stride), region)


class SkipsAnElement(Toy):
    def store(self, target, values):
        target.flat[:-1] = values.ravel()[:-1]


class WritesPastTheEnd(ReluAndAdd):
    def run(self, node, memory):
        super().run(node, memory)
        (tensor,) = node.outputs.values()
        memory[tensor].block[memory[tensor].offset + tensor.nbytes :][:4] = 0


class FillsGaps(Toy):
    def store(self, target, values):
        raw_bytes(target)[...] = 0
        target[...] = values


class ChangesAnInput(Toy):
    def compute(self, node, inputs):
        results = {port: values.copy() for port, values in evaluate(node, inputs).items()}
        next(iter(inputs.values()))[...] = 0
        return results


class ScalesTheOldOutput(Toy):
    def store(self, target, values):
        target[...] = values + 0 * target


class Wobbles(Toy):
    runs = 0

    def store(self, target, values):
        self.runs += 1
        target[...] = np.nextafter(values, np.inf) if self.runs % 2 else values


class AssumesAlignment(Toy):
    def view(self, tensor, region):
        return super().view(tensor, region._replace(offset=region.offset // 16 * 16))


class UsesTheDefaultStream(Toy):
    def queue(self, stream):
        return self.board.default


class CachesByDims(Toy):
    def __init__(self):
        super().__init__()
        self.kernels = {}

    def compute(self, node, inputs):
        key = node.op.method, *(t.dim for t in node.tensors)
        return evaluate(replace(node, op=self.kernels.setdefault(key, node.op)), inputs)


class FailsToBuild(Toy):
    def build(self, part, device):
        raise RuntimeError("no kernel")


class FailsWhenAsked(Toy):
    def support(self, node, graph, device):
        raise KeyError("mode")


class TrustsItsCache(Toy):
    def build(self, part, device):
        entry = Path(os.environ["HIPGRAPH_CACHE_DIR"], "kernel")
        if not entry.exists():
            (draft := entry.with_suffix(f".{os.getpid()}")).write_text("(1, 2, 3)")
            draft.replace(entry)
        compile(entry.read_text(), "kernel", "eval")
        return super().build(part, device)


class DiesWithItsParent(Toy):
    owner = None

    def compute(self, node, inputs):
        self.owner = self.owner or os.getpid()
        if self.owner != os.getpid():
            raise ExecutionError("invalid context")
        return evaluate(node, inputs)


class Crashes(Toy):
    def compute(self, node, inputs):
        if node.tensors[0].data_type is DataType.BFLOAT16:
            os._exit(1)
        return evaluate(node, inputs)
