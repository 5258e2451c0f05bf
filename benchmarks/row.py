"""What a workload is. Its graph needs no PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import hipgraph as hg
from benchmarks import models
from benchmarks.layers import GraphLayers
from benchmarks.quantized import Quantized


class Index(tuple):
    """The dims of an input that holds the index of a 2x2 pool."""

    data_type = "uint8"


class Picks(tuple):
    """The dims of an input that names rows of the first input."""

    data_type = "int64"


class Tokens(tuple):
    """The dims of an input that holds words."""

    data_type, limit = "int64", models.VOCABULARY


class Labels(tuple):
    """The dims of an input that holds the class of each image."""

    data_type, limit = "int64", 1000


class Offsets(tuple):
    """The dims of an input that splits the tokens of the first input among experts."""

    data_type = "int32"


class Wide(tuple):
    """The dims of a parameter that stays in float32 beside narrower activations."""

    data_type = "float32"


@dataclass(frozen=True)
class Row:
    name: str
    work: Callable  # takes the layers and the inputs; returns a tensor or a tuple of them
    inputs: list[tuple[int, ...]]
    data_type: str = "float16"
    channels_last: bool = True
    saved: Callable | None = None  # like `work`, but untimed: its results are further inputs
    is_quantized: bool = False  # 8-bit inside; `data_type`, float32 or uint8, is that of the inputs and the result
    is_training: bool = False  # the last input holds labels, and the results are the loss and the weights' gradients

    @cached_property
    def final_work(self) -> Callable:
        """What the contenders run."""
        if self.is_training:
            return lambda net, *inputs: net.training_step(self.work, *inputs)
        return Quantized(self.work, self.inputs, self.data_type == "float32") if self.is_quantized else self.work

    @property
    def is_model(self) -> bool:
        return getattr(self.work, "func", self.work).__module__ == models.__name__

    def results(self, net, *inputs) -> tuple:
        results = self.final_work(net, *inputs)
        return results if isinstance(results, tuple) else (results,)

    def graph(self) -> hg.Graph:
        return self.graph_and_weights()[0]

    def graph_and_weights(self) -> tuple[hg.Graph, list[np.ndarray]]:
        """The graph's first tensors are x0, x1, ..., of which some may be unread. The outputs are y0, y1, ...

        Weights are constants, but in training, where they are the inputs w0, w1, ...
        """
        net, inputs = self._start()
        if self.saved:
            forward, operands = self._start()
            saved = self.saved(forward, *operands)
            forward.g.validate()
            inputs += [net.g.tensor_like(tensor, name=f"x{number}") for number, tensor in enumerate(saved, len(inputs))]
        for number, result in enumerate(self.results(net, *inputs)):
            result.set_output(True).set_name(f"y{number}")
        return net.g.validate(), net.weights

    def _start(self) -> tuple[GraphLayers, list[hg.Tensor]]:
        net = GraphLayers(hg.Graph(self.name), self.data_type, self.channels_last)
        return net, [net.input(dim, getattr(dim, "data_type", None)) for dim in self.inputs]
