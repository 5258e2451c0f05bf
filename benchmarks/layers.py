"""The layers that workloads are written in, as hipgraph nodes. `TorchLayers` and `OnnxLayers` mirror them."""

import math
from itertools import compress

import numpy as np

import hipgraph as hg
from hipgraph.plugin import layout

SCALE = 2**-5  # with a power of two and no zero point, every way to quantize rounds alike
BLOCK = 32
EPSILON = 1e-5  # the default of every library here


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
        y = self.g.conv_fprop(x, self._constant(self._laid_out(filters)), padding=size // 2, stride=stride)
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
        return self.g.rmsnorm(x, self._constant(1 + self._normal(x.dim[-1])))[0]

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

    def input(self, dim, data_type=None):
        order = layout.channels_last_order(4) if self.channels_last and len(dim) == 4 else None
        return self.g.tensor(*layout.packed(dim, order), data_type or self.data_type, name=f"x{len(self.g.tensors)}")

    def _laid_out(self, filters):
        if self.channels_last:
            return np.ascontiguousarray(filters.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
        return filters

    def _normal(self, dim, deviation=0.1):
        return self._rng.standard_normal(dim, np.float32) * deviation

    def _constant(self, values):
        self.weights.append(values)
        return self.g.constant(values.astype(self.data_type.numpy))
