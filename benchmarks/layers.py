"""The layers that workloads are written in, as hipgraph nodes. `peers.TorchLayers` has the same methods."""

import math

import numpy as np

import hipgraph as hg
from hipgraph.plugin import layout


class GraphLayers:
    """Adds layers to a graph. Their weights are seeded, and are kept in order of use for the peers."""

    def __init__(self, graph: hg.Graph, data_type: str, channels_last: bool) -> None:
        self.g, self.data_type, self.channels_last = graph, hg.DataType.parse(data_type), channels_last
        self.weights: list[np.ndarray] = []
        self._rng = np.random.default_rng(0)

    def conv(self, x, channels, size, stride=1, groups=1, bias=True):
        """Pads so that a stride of 1 keeps the size. He's scaling keeps activations near 1."""
        dim = (channels, x.dim[1] // groups, size, size)
        filters = self._normal(dim, math.sqrt(2 / math.prod(dim[1:])))
        if self.channels_last:
            filters = np.ascontiguousarray(filters.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
        y = self.g.conv_fprop(x, self._constant(filters), padding=size // 2, stride=stride)
        return self.g.bias(y, self._constant(self._normal(channels))) if bias else y

    def linear(self, x, features):
        weight = self._normal((features, x.dim[-1]), math.sqrt(1 / x.dim[-1]))
        self.weights.append(weight)
        return x @ self.g.constant(weight.T.astype(self.data_type.numpy)) + self._constant(self._normal(features))

    def batch_norm(self, x, gain=1.0):
        mean, variance, scale, bias = (self._normal(x.dim[1]) for _ in range(4))
        parameters = (mean, np.exp(variance), gain * (1 + scale), bias)
        return self.g.batchnorm_inference_variance_ext(x, *map(self._constant, parameters))

    def layer_norm(self, x):
        scale, bias = 1 + self._normal(x.dim[-1]), self._normal(x.dim[-1])
        return self.g.layernorm(x, self._constant(scale), self._constant(bias))[0]

    def relu(self, x):
        return self.g.relu(x)

    def relu6(self, x):
        return self.g.relu(x, upper_clip=6)

    def gelu(self, x):
        return self.g.gelu(x)

    def softmax(self, x):
        return self.g.softmax(x)

    def mean(self, x):
        """Over the plane, giving [N, C]."""
        return self.g.reshape(self.g.reduction(x, "avg", axes=(2, 3)), x.dim[:2])

    def max_pool(self, x):
        """3x3 with stride 2."""
        return self.g.max_pool(x, window=3, stride=2, padding=1)

    def pool(self, x, index_mode="flat"):
        """The maximum of each 2x2 window, and its index."""
        return self.g.resample(x, "maxpool", window=2, generate_index=True, index_mode=index_mode)

    def unpool(self, x, index, index_mode="flat"):
        return self.g.max_unpool(x, index, window=2, index_mode=index_mode)

    def input(self, dim, data_type=None):
        order = layout.channels_last_order(4) if self.channels_last and len(dim) == 4 else None
        return self.g.tensor(*layout.packed(dim, order), data_type or self.data_type, name=f"x{len(self.g.tensors)}")

    def _normal(self, dim, deviation=0.1):
        return self._rng.standard_normal(dim, np.float32) * deviation

    def _constant(self, values):
        self.weights.append(values)
        return self.g.constant(values.astype(self.data_type.numpy))
