"""The layers that workloads are written in, as hipgraph nodes. The other `Layers` classes mirror them."""

import math
from itertools import compress

import numpy as np

import hipgraph as hg
from benchmarks.training import Tape
from hipgraph.plugin import layout

SCALE = 2**-5  # with a power of two and no zero point, every way to quantize rounds alike
BLOCK = 32
EPSILON = 1e-5  # the default of every library here


class NotWrittenError(NotImplementedError):
    """A row has no form for this contender, which is no failure."""


def padding(size: int) -> int:
    """An odd filter with stride 1 keeps the size. An even one cuts patches."""
    return size // 2 if size % 2 else 0


def completed(dim, old):
    """The dims of a reshape, in which 0 keeps the old one."""
    return [extent or old[axis] for axis, extent in enumerate(dim)]


class GraphLayers:
    """Adds layers to a graph. Their weights are seeded, and are kept in order of use for the peers."""

    def __init__(self, graph: hg.Graph, data_type: str, channels_last: bool, trainables=()) -> None:
        self.g, self.data_type, self.channels_last = graph, hg.DataType.parse(data_type), channels_last
        self.weights: list[np.ndarray] = []
        self._rng, self._trainables = np.random.default_rng(0), list(trainables)

    def conv(self, x, channels, size, stride=1, groups=1, bias=True):
        y = self.g.conv_fprop(x, self._constant(self.filters(x, channels, size, groups)), padding(size), stride)
        return self.g.bias(y, self._constant(self.normal(channels))) if bias else y

    def linear(self, x, features):
        weight = self.normal((features, x.dim[-1]), math.sqrt(1 / x.dim[-1]))
        self.weights.append(weight)
        return x @ self.g.constant(weight.T.astype(self.data_type.numpy)) + self._constant(self.normal(features))

    def batch_norm(self, x, gain=1.0):
        mean, variance, scale, bias = (self.normal(x.dim[1]) for _ in range(4))
        parameters = (mean, np.exp(variance), gain * (1 + scale), bias)
        return self.g.batchnorm_inference_variance_ext(x, *map(self._constant, parameters))

    def layer_norm(self, x):
        scale, bias = 1 + self.normal(x.dim[-1]), self.normal(x.dim[-1])
        return self.g.layernorm(x, self._constant(scale), self._constant(bias))[0]

    def layer_scale(self, x, gain):
        return x * self._constant(gain * (1 + self.normal(x.dim[-1])))

    def embedding(self, tokens, rows, width):
        return self.g.gather(self._constant(self.normal((rows, width), 1)), tokens)

    def add_positions(self, x):
        return x + self._constant(self.normal(x.dim[1:]))

    def prepend_token(self, x):
        token = self._constant(self.normal(x.dim[2], 1))
        return self.g.concat([self.g.broadcast_to(token, (x.dim[0], 1, x.dim[2])), x], 1)

    def first_token(self, x):
        return self.g.reshape(self.g.slice(x, [None] * 3, [None, 1, None]), x.dim[::2])

    def split(self, x, parts):
        """Into equal parts of the last axis."""
        whole, width = [None] * (len(x.dim) - 1), x.dim[-1] // parts
        return [self.g.slice(x, [*whole, start], [*whole, start + width]) for start in range(0, x.dim[-1], width)]

    def reshape(self, x, dim):
        return self.g.reshape(x, completed(dim, x.dim))

    def permute(self, x, order):
        return self.g.transpose(x, order)

    def swish(self, x):
        return self.g.swish(x)

    def sigmoid(self, x):
        return self.g.sigmoid(x)

    def tanh(self, x):
        return self.g.tanh(x)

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

    def sum(self, x, axis):
        return self.g.reduction(x, "add", axis)

    def gather(self, x, index):
        return self.g.gather(x, index)

    def transpose(self, x):
        return self.g.transpose(x)

    def conv_backward(self, dy, x, w, wanted):
        """Those of dx and dw that are wanted."""
        gradients = ((self.g.conv_dgrad, w, x), (self.g.conv_wgrad, x, w))
        return tuple(op(dy, other, 1, output_dim=own.dim) for op, other, own in compress(gradients, wanted))

    def max_pool_with_index(self, x):
        return self.g.resample(x, "maxpool", window=3, stride=2, padding=1, generate_index=True)

    def max_pool_backward(self, dy, x, index):
        return self.g.resample_bwd(dy, "maxpool", window=3, stride=2, padding=1, index=index, output_dim=x.dim)

    def relu_backward(self, dy, x):
        return self.g.pointwise("relu_bwd", dy, x)

    def batch_norm_train(self, x, scale, bias):
        return self.g.batchnorm(x, scale, bias)[:3]

    def batch_norm_again(self, x, scale, bias, mean, inv_variance):
        """The result of training, from its saved statistics."""
        return self.g.batchnorm_inference(x, mean, inv_variance, scale, bias)

    def batch_norm_backward(self, dy, x, scale, bias, mean, inv_variance):
        return self.g.batchnorm_backward(dy, x, scale, mean, inv_variance)

    def layer_norm_statistics(self, x, scale, bias):
        return self.g.layernorm(x, scale, bias, forward_phase="training")[1:]

    def layer_norm_backward(self, dy, x, scale, bias, mean, inv_variance):
        return self.g.layernorm_backward(dy, x, scale, mean, inv_variance)

    def rms_norm(self, x):
        return self.g.rmsnorm(x, self._constant(1 + self.normal(x.dim[-1])))[0]

    def rms_norm_statistics(self, x, scale):
        return self.g.rmsnorm(x, scale, forward_phase="training")[1:]

    def rms_norm_backward(self, dy, x, scale, inv_rms):
        return self.g.rmsnorm_backward(dy, x, scale, inv_rms)[:2]

    def attention(self, q, k, v, causal):
        return self.g.sdpa(q, k, v, use_causal_mask=causal)[0]

    def attention_statistics(self, q, k, v):
        return self.g.sdpa(q, k, v, use_causal_mask=True, generate_stats=True)

    def attention_backward(self, do, q, k, v, o, stats):
        return self.g.sdpa_backward(q, k, v, o, do, stats, use_causal_mask=True)

    def quantize(self, x):
        return self.g.quantize(x, hg.Quantization(SCALE), "int8")

    def store(self, x, quantization):
        return self.g.quantize(x, quantization)

    def load(self, x, quantization):
        return self.g.dequantize(x, quantization)

    def quantized_conv(self, x, filters, bias, stride, groups):
        w = self.g.constant(self._laid_out(filters.values), quantization=filters.quantization)
        b = self.g.constant(bias.values, quantization=bias.quantization)
        return self.g.conv_fprop(x, w, padding=w.dim[-1] // 2, stride=stride, bias=b)

    def quantized_linear(self, x, weight, bias):
        w = self.g.constant(weight.values.T, quantization=hg.Quantization(weight.quantization.scale, axis=1))
        return x @ w + self.g.constant(bias.values, quantization=bias.quantization)

    def block_quantize(self, x):
        """To MXFP8."""
        return self.g.block_scale_quantize(x, BLOCK)

    def block_dequantize(self, like, x, scale):
        return self.g.cast(self.g.block_scale_dequantize(x, scale, BLOCK), like.data_type)

    def moe(self, x, weight, offsets):
        return self.g.moe_grouped_matmul(x, weight, offsets)

    def moe_backward(self, dy, x, offsets):
        return self.g.moe_grouped_matmul_bwd(dy, x, offsets)

    def training_step(self, work, x, labels):
        return Tape(self).step(work, x, labels)

    def input(self, dim, data_type=None, name=None):
        order = layout.channels_last_order(4) if self.channels_last and len(dim) == 4 else None
        name = name or f"x{len(self.g.tensors)}"
        return self.g.tensor(*layout.packed(dim, order), data_type or self.data_type, name=name)

    def trainable(self, values):
        """A weight that is an input. Under `hg.jit` its tensor is there already."""
        number = len(self.weights)
        self.weights.append(values)
        return self._trainables[number] if self._trainables else self.input(values.shape, "float32", f"w{number}")

    def filters(self, x, channels, size, groups):
        """He's scaling keeps activations near 1."""
        dim = (channels, x.dim[1] // groups, size, size)
        return self._laid_out(self.normal(dim, math.sqrt(2 / math.prod(dim[1:]))))

    def normal(self, dim, deviation=0.1):
        return self._rng.standard_normal(dim, np.float32) * deviation

    def _laid_out(self, filters):
        if self.channels_last:
            return np.ascontiguousarray(filters.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
        return filters

    def _constant(self, values):
        self.weights.append(values)
        return self.g.constant(values.astype(self.data_type.numpy))
