"""A device with memory of its own, its arrays, and an engine that can be told what to accept."""

from typing import NamedTuple

import numpy as np

import hipgraph as hg
from hipgraph.plugin import HOST, ArrayKind, Device, Engine, Region, Step, Support, TensorInfo, hookimpl, raw_bytes
from hipgraph.reference import evaluate
from hipgraph.reference.kernels import KERNELS


class Card(Device):
    """Its handles are not arrays, so a host engine that got one would fail. New memory holds junk."""

    is_discrete = True

    def __init__(self, id="card:0"):
        self.id, self.copies, self.allocations = id, [], []

    def allocate(self, nbytes):
        self.allocations.append(nbytes)
        block = HOST.allocate(nbytes)
        block.fill(0x5B)
        return block

    def place(self, block, offset, tensor):
        return Region(block.block, block.offset + offset) if isinstance(block, Region) else Region(block, offset)

    def upload(self, memory, data, stream):
        self.copies.append("up")
        memory.block[memory.offset :][: data.nbytes] = data

    def download(self, memory, data, stream):
        self.copies.append("down")
        data[...] = memory.block[memory.offset :][: data.nbytes]

    def synchronize(self, stream):
        pass

    def hold(self, array):
        """A copy of a host array on this card, gaps included."""
        stride = tuple(s // array.itemsize for s in array.strides)
        result = CardArray.empty(self, TensorInfo(array.shape, stride, hg.DataType.parse(array.dtype)))
        result.block[...] = raw_bytes(array)
        return result


class StreamedCard(Card):
    """Streams are names. Those that start with "capture" are being recorded."""

    def stream(self, given):
        return given or "default"

    def timeline(self, stream):
        return stream

    def is_recording(self, timeline):
        return timeline.startswith("capture")


class CardArray(NamedTuple):
    card: Card
    tensor: TensorInfo
    block: np.ndarray

    @classmethod
    def empty(cls, card, tensor):
        return cls(card, tensor, HOST.allocate(tensor.nbytes))

    def get(self):
        return HOST.place(self.block, 0, self.tensor)


class CardArrays(ArrayKind):
    strides_in_bytes = False

    def claims(self, array):
        return isinstance(array, CardArray)

    def inspect(self, array):
        card, tensor, block = array
        return (card.id, tensor.data_type, tensor.dim, tensor.stride, True), block.ctypes.data, Region(block, 0)

    def empty(self, tensor, like, stream):
        return CardArray.empty(like.card, tensor)

    def current_stream(self, array):
        return "the library's" if isinstance(array.card, StreamedCard) else None


class Mock(Engine):
    """Runs each node as a step of its own, so that every intermediate goes through the arena."""

    attribute_types = frozenset(KERNELS)

    def __init__(self, name, device=HOST, rank=10, only=None):
        self.name, self.device, self.rank, self.only = name, device, rank, only
        self.asked, self.built, self.streams = [], [], []

    def devices(self):
        return [self.device]

    def support(self, node, graph, device):
        self.asked.append(node.name)
        if self.only is None or node.name in self.only:
            return Support.yes(self.rank)
        return Support.no(f"{self.name} dislikes {node.name}")

    def build(self, part, device):
        self.built.append([node.name for node in part.nodes])
        return [self._step(node) for node in part.nodes]

    def _step(self, node):
        def work(memory, stream):
            self.streams.append(stream)
            arrays = {t: memory[t] if self.device is HOST else HOST.place(*memory[t], t) for t in node.tensors}
            results = evaluate(node, {port: arrays[tensor] for port, tensor in node.inputs.items()})
            for port, tensor in node.outputs.items():
                arrays[tensor][...] = results[port]

        return Step(f"mock {node.name}", list(node.inputs.values()), list(node.outputs.values()), work)


class Absent(Mock):
    def devices(self):
        raise hg.NotSupportedError("its driver is missing")


class Provider:
    def __init__(self, *engines):
        self.engines = engines

    @hookimpl
    def hipgraph_engines(self):
        return self.engines

    @hookimpl
    def hipgraph_array_kinds(self):
        return [CardArrays()]


def whole(*dim, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, dim).astype(np.float32)


def chain(example=None, **settings):
    """y = |2 - x|, as the nodes 'a', 'b' and 'c'."""
    g = hg.Graph(**settings)
    x = g.tensor((4, 6), data_type="float", name="x") if example is None else g.tensor_like(example, name="x")
    g.abs(g.add(g.neg(x, name="a"), 2, name="b"), name="c").set_output().set_name("y")
    return g
