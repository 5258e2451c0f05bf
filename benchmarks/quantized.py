"""Quantizes a workload after the fact, as converters do.

Batch norm is folded, and every layer's result is stored as asymmetric uint8, with the range that a float run gave it.
Weights are symmetric int8 with a scale for each filter, and biases are int32.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import hipgraph as hg
from benchmarks.layers import EPSILON, GraphLayers

BYTES = hg.Quantization(0.02, 120)  # of an input that arrives as uint8


class Weight(NamedTuple):
    values: np.ndarray
    quantization: hg.Quantization  # along axis 0

    @property
    def real(self) -> np.ndarray:
        return (self.values.T * np.array(self.quantization.scale)).T


@dataclass(eq=False)
class _Step:
    """A layer with the norm and the activation after it: what lies between two stored tensors."""

    recorder: "_Recorder"
    tensor: hg.Tensor  # its result in the float graph
    layer: str = "input"
    inputs: tuple["_Step", ...] = ()
    weights: list = field(default_factory=list)
    options: tuple = ()
    activation: str | None = None
    quantization: hg.Quantization | None = None

    def __add__(self, other):
        return self.recorder.step(self.tensor + other.tensor, "add", (self, other))

    def apply(self, net, *inputs):
        y = (
            inputs[0] + inputs[1]
            if self.layer == "add"
            else getattr(net, self.layer)(*inputs, *self.weights, *self.options)
        )
        return getattr(net, self.activation)(y) if self.activation else y


class _Recorder:
    """Layers that build the float graph and list its steps. What a norm or an activation reads has no other reader."""

    def __init__(self) -> None:
        self.net = GraphLayers(hg.Graph(), "float32", channels_last=False)
        self.steps: list[_Step] = []

    def step(self, *fields) -> _Step:
        self.steps.append(_Step(self, *fields))
        return self.steps[-1]

    def conv(self, x, channels, size, stride=1, groups=1, bias=True):
        y = self.net.conv(x.tensor, channels, size, stride, groups, bias)
        weights = self.net.weights[-2:] if bias else [self.net.weights[-1], np.zeros(channels)]
        return self.step(y, "quantized_conv", (x,), weights, (stride, groups))

    def linear(self, x, features):
        y = self.net.linear(x.tensor, features)
        return self.step(y, "quantized_linear", (x,), self.net.weights[-2:])

    def batch_norm(self, x, gain=1.0):
        x.tensor = self.net.batch_norm(x.tensor, gain)
        (filters, bias), (mean, variance, scale, shift) = x.weights, self.net.weights[-4:]
        factor = scale / np.sqrt(variance + EPSILON)
        x.weights = [(filters.T * factor).T, (bias - mean) * factor + shift]
        return x

    def relu(self, x):
        x.tensor, x.activation = self.net.relu(x.tensor), "relu"
        return x

    def relu6(self, x):
        x.tensor, x.activation = self.net.relu6(x.tensor), "relu6"
        return x

    def mean(self, x):
        return self.step(self.net.mean(x.tensor), "mean", (x,))

    def max_pool(self, x):
        return self.step(self.net.max_pool(x.tensor), "max_pool", (x,))


class Quantized:
    """Like the `work` that it is made from. With `has_float_ends`, its inputs and its result stay float32."""

    def __init__(self, work, dims, has_float_ends: bool) -> None:
        recorder, rng = _Recorder(), np.random.default_rng(0)
        self._inputs = [_Step(recorder, recorder.net.input(dim)) for dim in dims]
        work(recorder, *self._inputs)
        self._steps, self._has_float_ends = recorder.steps, has_float_ends

        samples = {}
        for x, dim in zip(self._inputs, dims, strict=True):
            stored = BYTES.scale[0] * (rng.integers(256, size=dim) - BYTES.zero_point[0])
            sample = samples[x.tensor.name] = np.float32(rng.standard_normal(dim) if has_float_ends else stored)
            x.quantization = _covering(sample) if has_float_ends else BYTES
        for step in self._steps:
            step.tensor.set_output(True)
        results = recorder.net.g.build("numpy")(**samples)
        for step in self._steps:
            source = step.inputs[0].quantization
            step.quantization = source if step.layer == "max_pool" else _covering(results[step.tensor.name])
            if step.weights:
                step.weights = _integers(*step.weights, source)

    def __call__(self, net, *inputs):
        real = {}
        for step, x in zip(self._inputs, inputs, strict=True):
            real[step] = net.load(net.store(x, step.quantization) if self._has_float_ends else x, step.quantization)
        *hidden, last = self._steps
        for step in hidden:
            y = step.apply(net, *map(real.get, step.inputs))
            real[step] = net.load(net.store(y, step.quantization), step.quantization)
        y = last.apply(net, *map(real.get, last.inputs))
        return y if self._has_float_ends else net.store(y, last.quantization)


def _covering(values) -> hg.Quantization:
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    scale = (high - low) / 255
    return hg.Quantization(scale, round(-low / scale))


def _integers(weight, bias, source: hg.Quantization) -> list[Weight]:
    scales = np.float32(np.abs(weight).reshape(len(weight), -1).max(1) / 127)
    return [
        Weight(np.rint(values.T / scale).T.astype(data_type), hg.Quantization(scale, 0, axis=0))
        for values, scale, data_type in ((weight, scales, np.int8), (bias, scales * source.scale[0], np.int32))
    ]
