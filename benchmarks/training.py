"""A training step as one graph: the forward pass, the loss, and the gradient of every weight. It has no optimizer.

As in PyTorch's mixed precision, weights and their gradients are float32, and each step rounds the weights anew.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import hipgraph as hg

LOSS_SCALE = 256  # keeps the gradients within the range of a half


@dataclass(eq=False)
class _Value:
    tape: "Tape"
    tensor: hg.Tensor
    inputs: tuple["_Value", ...] = ()
    backward: Callable | None = None  # from its gradient to those of its inputs
    gradient: hg.Tensor | None = None

    def __add__(self, other):
        return self.tape.record(self.tensor + other.tensor, (self, other), lambda dy: (dy, dy))


class Tape:
    """The layers of a ResNet, with the backward pass that a user of the Graph API writes for each."""

    def __init__(self, net) -> None:
        self._net, self._g = net, net.g
        self._weights: list[_Value] = []
        self._results: list[_Value] = []

    def step(self, work, x, labels) -> tuple[hg.Tensor, ...]:
        logits = work(self, _Value(self, x))
        loss, logits.gradient = self._cross_entropy(logits.tensor, labels)
        for result in reversed(self._results):  # nothing reads the image's gradient, so no engine computes it
            for value, share in zip(result.inputs, result.backward(result.gradient), strict=True):
                value.gradient = share if value.gradient is None else value.gradient + share
        return loss, *(weight.gradient.set_data_type("float32") for weight in self._weights)

    def record(self, *fields) -> _Value:
        self._results.append(_Value(self, *fields))
        return self._results[-1]

    def conv(self, x, channels, size, stride=1, groups=1, bias=True):
        assert not bias, "a batch norm follows every convolution"
        g, weight = self._g, self._weight(self._net.filters(x.tensor, channels, size, groups))
        w, settings = g.cast(weight.tensor, x.tensor.data_type), (size // 2, stride)

        def backward(dy):
            dx = g.conv_dgrad(dy, w, *settings, output_dim=x.tensor.dim)
            return dx, g.conv_wgrad(dy, x.tensor, *settings, output_dim=w.dim)

        return self.record(g.conv_fprop(x.tensor, w, *settings), (x, weight), backward)

    def linear(self, x, features):
        g, depth = self._g, x.tensor.dim[1]
        weight = self._weight(self._net.normal((features, depth), math.sqrt(1 / depth)))
        bias = self._weight(self._net.normal(features))
        w, b = (g.cast(value.tensor, x.tensor.data_type) for value in (weight, bias))
        return self.record(
            x.tensor @ g.transpose(w) + b,
            (x, weight, bias),
            lambda dy: (dy @ w, g.transpose(dy) @ x.tensor, g.reduction(dy, "add", 0)),
        )

    def batch_norm(self, x, gain=1.0):
        channels = x.tensor.dim[1]
        scale, bias = self._weight(gain * (1 + self._net.normal(channels))), self._weight(self._net.normal(channels))
        operands = x.tensor, scale.tensor, bias.tensor
        y, *statistics = self._net.batch_norm_train(*operands)
        return self.record(y, (x, scale, bias), lambda dy: self._net.batch_norm_backward(dy, *operands, *statistics))

    def relu(self, x):
        y = self._net.relu(x.tensor)
        return self.record(y, (x,), lambda dy: (self._net.relu_backward(dy, y),))

    def max_pool(self, x):
        y, index = self._net.max_pool_with_index(x.tensor)
        return self.record(y, (x,), lambda dy: (self._net.max_pool_backward(dy, x.tensor, index),))

    def mean(self, x):
        g, dim = self._g, x.tensor.dim

        def backward(dy):
            dx = g.broadcast_to(g.reshape(dy, (*dim[:2], 1, 1)) / math.prod(dim[2:]), dim)
            return (dx.set_stride(x.tensor.stride),)

        return self.record(self._net.mean(x.tensor), (x,), backward)

    def _weight(self, values) -> _Value:
        self._weights.append(_Value(self, self._net.trainable(values)))
        return self._weights[-1]

    def _cross_entropy(self, logits, labels):
        """The scaled mean over the batch, and its gradient."""
        g, batch = self._g, logits.dim[0]
        log_p, labels = g.log_softmax(g.cast(logits, "float32")), g.reshape(labels, (batch, 1))
        loss = g.reduction(g.take_along_axis(log_p, labels), "avg", 0) * -LOSS_SCALE
        is_label = g.cmp_eq(g.gen_index(log_p, 1), labels)
        return loss, g.cast((g.exp(log_p) - g.cast(is_label, "float32")) * (LOSS_SCALE / batch), logits.data_type)
