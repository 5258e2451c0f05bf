"""The layers that results are checked against: plain formulas, a head or an expert at a time to spare memory."""

import math
from itertools import pairwise, product

import torch
from torch.nn import functional

from benchmarks.layers import EPSILON, SCALE
from benchmarks.peers import TorchLayers, rms_norm_gradients

FLOAT32_ERROR = 1e-5  # relative, of a long sum


class ExactLayers(TorchLayers):
    """It also has the layers that only make a backward row's saved inputs."""

    uses_plain_ops = True

    def layer_norm_statistics(self, x, scale, bias):
        return torch.native_layer_norm(x, x.shape[-1:], scale, bias, EPSILON)[1:]

    def rms_norm_statistics(self, x, scale):
        return ((x.square().mean(-1, keepdim=True) + EPSILON).rsqrt(),)

    def rms_norm_backward(self, dy, x, scale, inv_rms):
        return rms_norm_gradients(dy, x, scale, inv_rms)

    def attention(self, q, k, v, causal):
        return self.attention_statistics(q, k, v, causal)[0]

    def attention_statistics(self, q, k, v, causal=True):
        o, stats = torch.empty_like(q), q.new_empty(*q.shape[:3], 1)
        for b, h in product(*map(range, q.shape[:2])):
            shared = h * k.shape[1] // q.shape[1]
            scores = _scores(q[b, h], k[b, shared], causal)
            o[b, h], stats[b, h] = scores.softmax(-1) @ v[b, shared], scores.logsumexp(-1, keepdim=True)
        return o, stats

    def attention_backward(self, do, q, k, v, o, stats):
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        for head in product(*map(range, q.shape[:2])):
            p = _scores(q[head], k[head], causal=True).softmax(-1)
            dp = do[head] @ v[head].T
            ds = p * (dp - (p * dp).sum(-1, keepdim=True)) / math.sqrt(q.shape[-1])
            dq[head], dk[head], dv[head] = ds @ k[head], ds.T @ q[head], p.T @ do[head]
        return dq, dk, dv

    def quantize(self, x):
        return (x / SCALE).round().clamp(-128, 127)

    def store(self, x, quantization):
        return ((x / quantization.scale[0]).round() + quantization.zero_point[0]).clamp(0, 255)

    def load(self, x, quantization):
        return (x - quantization.zero_point[0]) * quantization.scale[0]

    def quantized_conv(self, x, filters, bias, stride, groups):
        w, b = (x.new_tensor(weight.real) for weight in (filters, bias))
        return functional.conv2d(x, w, b, stride, w.shape[-1] // 2, groups=groups)

    def quantized_linear(self, x, weight, bias):
        return functional.linear(x, x.new_tensor(weight.real), x.new_tensor(bias.real))

    def moe(self, x, weight, ends):
        return torch.cat([x[:, rows] @ expert for rows, expert in zip(_groups(ends), weight, strict=True)], 1)

    def moe_backward(self, dy, x, ends):
        return torch.stack([x[0, rows].T @ dy[0, rows] for rows in _groups(ends)])


class NudgedLayers(ExactLayers):
    """Errs as much as float32 may before each quantization, so that values near a tie round the other way."""

    def store(self, x, quantization):
        return super().store(x * (1 + FLOAT32_ERROR), quantization)


def _scores(q, k, causal):
    scores = q @ k.T / math.sqrt(q.shape[-1])
    return scores + torch.full_like(scores, -math.inf).triu(1) if causal else scores


def _groups(ends):
    return [slice(*bounds) for bounds in pairwise([0, *ends.tolist()])]
