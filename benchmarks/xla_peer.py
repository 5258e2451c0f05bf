"""XLA through JAX, on rows of single ops.

A CUDA graph cannot capture JAX, so the host's clock times it. One program does the row several times over, which keeps
the device busy while Python starts the next.
"""

import os
from functools import partial

import numpy as np
import torch

from benchmarks import timing
from benchmarks.layers import EPSILON, NotWrittenError, padding

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other rows share the GPU
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.06")

import jax
from jax import lax
from jax import numpy as jnp

_COPIES = 4


class XlaLayers:
    """Methods of `layers.GraphLayers`. JAX has no strides, so channels that are last in memory are the last axis."""

    def __init__(self, weights, channels_last: bool) -> None:
        self._weights, self._channels_last = iter(weights), channels_last
        self._pixels = (0, 1, 2) if channels_last else (0, 2, 3)

    def __getattr__(self, layer):
        raise NotWrittenError(f"{layer} is not written in JAX")

    def conv(self, x, channels, size, stride=1, groups=1, bias=True):
        y = self._conv(x, next(self._weights), size, stride, groups)
        return y + self._along_channels(next(self._weights)) if bias else y

    def conv_backward(self, dy, x, w, wanted):
        channels = 3 if self._channels_last else 1
        forward = partial(self._conv, size=3, stride=1, groups=x.shape[channels] // w.shape[channels])
        gradients = jax.vjp(forward, x, w)[1](dy)
        return tuple(gradient for gradient, is_wanted in zip(gradients, wanted, strict=True) if is_wanted)

    def linear(self, x, features):
        return x @ next(self._weights).T + next(self._weights)

    def batch_norm(self, x, gain=1.0):
        mean, variance, scale, bias = (_wide(next(self._weights)) for _ in range(4))
        return self.batch_norm_again(x, scale, bias, mean, lax.rsqrt(variance + EPSILON))

    def batch_norm_train(self, x, scale, bias):
        mean, inv_variance = _statistics(x, self._pixels)
        return self.batch_norm_again(x, scale, bias, mean, inv_variance), mean, inv_variance

    def batch_norm_again(self, x, *parameters):
        scale, bias, mean, inv_variance = map(self._along_channels, parameters)
        return ((x - mean) * (inv_variance * scale) + bias).astype(x.dtype)

    def batch_norm_backward(self, dy, x, *parameters):
        scale, _, mean, inv_variance = map(self._along_channels, parameters)
        normalized, count = (x - mean) * inv_variance, x.size // mean.size
        dscale, dbias = (terms.sum(self._pixels, keepdims=True) for terms in (dy * normalized, _wide(dy)))
        return (scale * inv_variance * (dy - (dbias + normalized * dscale) / count)).astype(x.dtype), dscale, dbias

    def layer_norm(self, x):
        mean, inv_variance = _statistics(x, -1)
        return ((x - mean) * inv_variance * next(self._weights) + next(self._weights)).astype(x.dtype)

    def rms_norm(self, x):
        inv_rms = lax.rsqrt(jnp.square(_wide(x)).mean(-1, keepdims=True) + EPSILON)
        return (x * inv_rms * next(self._weights)).astype(x.dtype)

    def relu(self, x):
        return jax.nn.relu(x)

    def relu6(self, x):
        return jax.nn.relu6(x)

    def relu_backward(self, dy, x):
        return jnp.where(x > 0, dy, 0)

    def gelu(self, x):
        return jax.nn.gelu(x, approximate=False)

    def softmax(self, x):
        return jax.nn.softmax(_wide(x)).astype(x.dtype)

    def max_pool(self, x):
        window, stride, pads = self._on_plane(3, 1), self._on_plane(2, 1), self._on_plane((1, 1), (0, 0))
        return lax.reduce_window(x, -jnp.inf, lax.max, window, stride, pads)

    def max_pool_with_index(self, x):
        """XLA keeps no index, and searches the windows again. Its backward function stands for one."""
        return jax.vjp(self.max_pool, x)

    def max_pool_backward(self, dy, x, index):
        if not callable(index):
            raise NotWrittenError("XLA takes no index")
        return index(dy)[0]

    def _conv(self, x, w, size, stride, groups):
        axes = ("NHWC", "OHWI", "NHWC") if self._channels_last else ("NCHW", "OIHW", "NCHW")
        pads = [(padding(size),) * 2] * 2
        return lax.conv_general_dilated(x, w, [stride] * 2, pads, dimension_numbers=axes, feature_group_count=groups)

    def _along_channels(self, parameter):
        return parameter.reshape(-1) if self._channels_last else parameter.reshape(-1, 1, 1)

    def _on_plane(self, value, other):
        return (other, value, value, other) if self._channels_last else (other, other, value, value)


def _wide(x):
    return x.astype(jnp.float32)


def _statistics(x, axes):
    """In one pass, as Flax has it."""
    mean, mean_square = (terms.mean(axes, keepdims=True) for terms in (_wide(x), jnp.square(_wide(x))))
    return mean, lax.rsqrt(mean_square - jnp.square(mean) + EPSILON)


class Xla:
    """A case, compiled. Calling it starts the program, and does not wait."""

    def __init__(self, case) -> None:
        self._case, row = case, case.row

        def program(copies):
            return [row.results(XlaLayers(weights, row.channels_last), *inputs) for weights, inputs in copies]

        device = jax.devices(case.device)[0]
        operands = [[self._to_numpy(x) for x in tensors] for tensors in (case.peer_weights, case.inputs)]
        self._arguments = [jax.device_put(operands, device)] * _COPIES  # XLA cannot know that they are equal
        with jax.default_matmul_precision("highest" if row.data_type == "float32" else "default"):
            self._program = jax.jit(program).lower(self._arguments).compile()
        self._results = None

    def __call__(self):
        self._results = None  # frees their memory for the new ones
        self._results = self._program(self._arguments)
        return self._results[-1]

    def batch(self, call) -> timing.Batch:
        batch = timing.repeated(call, "cpu", lambda: jax.block_until_ready(self._results))
        return batch._replace(calls=batch.calls * _COPIES)

    def through_device(self, run) -> list[torch.Tensor]:
        results = [torch.from_numpy(np.array(y, np.float32)).to(self._case.device) for y in run()]
        return [y.permute(0, 3, 1, 2) if self._is_turned(y) else y for y in results]

    def _to_numpy(self, x):
        values = (x.permute(0, 2, 3, 1) if self._is_turned(x) else x).float().contiguous().cpu().numpy()
        return values.astype(str(x.dtype).removeprefix("torch."))

    def _is_turned(self, x) -> bool:
        return self._case.row.channels_last and x.ndim == 4
