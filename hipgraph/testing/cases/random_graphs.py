"""Graphs that are drawn at random: of forward nodes, and of forward nodes with their gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hipgraph.graph.layout import Dims
from hipgraph.graph.tensor import Tensor
from hipgraph.testing.cases.case import LAYOUTS, Case, Options, cases, present
from hipgraph.testing.cases.fusion import conv


class Grower:
    """Adds random nodes to a graph of rank-4 tensors. Its steps keep values near 1, and are all continuous."""

    def __init__(self, g: Case, dtype: str) -> None:
        self.g, self.dtype = g, dtype
        dim = [g.pick(sizes) for sizes in ((1, 2, 3), (4, 6, 16), (5, 8, 12), (7, 8, 16))]
        self.tensors = [self.fresh(dim)]

    def fresh(self, dim: Sequence[int], **options: Any) -> Tensor:
        return self.g.draw(dim, self.dtype, self.g.pick(LAYOUTS[:2] * 2 + LAYOUTS[:5]), **options)

    def grow(self) -> None:
        cheap = [self.activate, self.broadcast, self.join, self.transpose, self.reshape]
        costly = [self.reduce, self.pool, self.matmul, self.conv, self.softmax, self.gather]
        step = self.g.pick(cheap * 3 + costly)
        self.tensors.append(step(self.g.pick(self.tensors[-2:])))

    def activate(self, x: Tensor) -> Tensor:
        return self.g.pointwise(self.g.pick(["relu", "tanh", "gelu", "abs", "swish", "elu", "sin"]), x)

    def broadcast(self, x: Tensor) -> Tensor:
        dim = [self.g.pick([1, d]) for d in x.dim][self.g.pick([0, 0, 1, 3]) :]
        other = self.fresh(dim, constant=self.g.pick([False, True]))
        return self.g.pointwise(self.g.pick(["add", "sub", "mul", "max"]), x, other)

    def join(self, x: Tensor) -> Tensor:
        """Combines x with an earlier tensor, which is then read twice."""
        peers = [t for t in self.tensors if t is not x and math.prod(t.dim) == math.prod(x.dim)]
        other = self.g.pick(peers) if peers else self.fresh(x.dim)
        return x + 0.5 * (other if other.dim == x.dim else self.g.reshape(other, x.dim))

    def transpose(self, x: Tensor) -> Tensor:
        return self.g.transpose(x, self.g.rng.permutation(4))

    def reshape(self, x: Tensor) -> Tensor:
        return self.g.reshape(x, self.g.rng.permutation(x.dim))

    def reduce(self, x: Tensor) -> Tensor:
        axes = self.g.rng.permutation(4)[: self.g.pick([1, 2])]
        return x + 0.5 * self.g.reduction(x, self.g.pick(["avg", "max", "min"]), axes)

    def pool(self, x: Tensor) -> Tensor:
        pool = self.g.max_pool if self.g.pick([True, False]) else self.g.avg_pool
        return pool(x, 3, self.g.pick([1, 2]), 1)

    def matmul(self, x: Tensor) -> Tensor:
        return x @ self.fresh((x.dim[-1], self.g.pick([5, 16])), spread=x.dim[-1] ** -0.5)

    def conv(self, x: Tensor) -> Tensor:
        return conv(self.g, x, self.g.pick([5, 16]), self.g.pick([1, 3]), self.dtype, self.g.pick([False, True]))

    def softmax(self, x: Tensor) -> Tensor:
        return self.g.softmax(x, self.g.pick(range(4)))

    def gather(self, x: Tensor) -> Tensor:
        axis = self.g.pick(range(4))
        return self.g.gather(x, self.g.whole((6,), -x.dim[axis], x.dim[axis], "int32"), axis)


@cases(range(20))
def random_graph(g: Case, seed: int) -> None:
    grower = Grower(g, "float16" if seed % 4 == 3 else "float32")
    for _ in range(9):
        grower.grow()
    for tensor in grower.tensors[1:]:
        if not tensor.consumers or g.rng.random() < 0.15:
            g.out(tensor, form=g.pick([None, None, "channels_last", "gaps"]))


class Trainer(Grower):
    """Adds forward nodes with their gradients. Parameters' gradients leave the graph."""

    def grow(self) -> None:
        cheap = [self.activate, self.broadcast, self.join]
        costly = [self.batchnorm, self.layernorm, self.rmsnorm, self.convolve, self.pool, self.attend, self.experts]
        self.tensors.append(self.g.pick(costly if len(self.tensors) % 2 else cheap)(self.tensors[-1]))

    def weight(self, dim: Dims) -> Tensor:
        return self.g.uniform(dim, 0.5, 1, self.dtype, constant=self.g.pick([False, True]))

    def backward(self, method: Callable[..., Sequence[Tensor | None]], y: Tensor, *arguments: Any) -> Tensor:
        dx, *others = method(self.g.pointwise("tanh_bwd", self.fresh(y.dim), y), *arguments)
        self.g.outs(others)
        return y + present(dx)

    def batchnorm(self, x: Tensor) -> Tensor:
        scale = self.weight(x.dim[1:2])
        y, *saved = self.g.batchnorm(x, scale, self.weight(scale.dim))[:3]
        return self.backward(self.g.batchnorm_backward, y, x, scale, *saved)

    def layernorm(self, x: Tensor) -> Tensor:
        scale = self.weight(x.dim[2:])
        y, *saved = self.g.layernorm(x, scale, self.weight(scale.dim), forward_phase="training")
        return self.backward(self.g.layernorm_backward, y, x, scale, *saved)

    def rmsnorm(self, x: Tensor) -> Tensor:
        scale = self.weight(x.dim[2:])
        y, inv_rms = self.g.rmsnorm(x, scale, forward_phase="training")
        return self.backward(self.g.rmsnorm_backward, y, x, scale, inv_rms)

    def convolve(self, x: Tensor) -> Tensor:
        g = self.g
        geometry: Options = {"padding": 1, "stride": self.g.pick([1, 2])}
        w = self.fresh((16, x.dim[1], 3, 3), spread=0.08)
        dy = g.tanh(g.conv_fprop(x, w, **geometry))
        g.out(g.conv_wgrad(dy, x, output_dim=w.dim, **geometry))
        return g.conv_dgrad(dy, w, output_dim=x.dim, **geometry)

    def pool(self, x: Tensor) -> Tensor:
        index = self.g.resample(self.fresh(x.dim), "maxpool", 3, 2, 1, generate_index=True)[1]
        return x + self.g.resample_bwd(self.g.avg_pool(x, 3, 2, 1), "maxpool", 3, 2, 1, index=index)

    def attend(self, x: Tensor) -> Tensor:
        k, v, causal = self.g.tanh(x), self.fresh(x.dim), self.g.pick([False, True])
        o, stats = self.g.sdpa(x, k, v, generate_stats=True, use_causal_mask=causal)
        dq, dk, dv = self.g.sdpa_backward(x, k, v, o, self.g.tanh(o), present(stats), use_causal_mask=causal)
        return x + dq + 0.5 * (dk + dv)

    def experts(self, x: Tensor) -> Tensor:
        g, depth = self.g, x.dim[-1]
        token = g.reshape(x, (1, -1, depth))
        offsets = g.feed(np.reshape([0, 3, token.dim[1] // 2], (3, 1, 1)), "int32")
        y = g.tanh(g.moe_grouped_matmul(token, self.fresh((3, depth, depth), spread=depth**-0.5), offsets))
        g.out(g.moe_grouped_matmul_bwd(y, token, offsets))
        return g.reshape(y, x.dim)


@cases(range(10))
def training_graph(g: Case, seed: int) -> None:
    trainer = Trainer(g, "float16" if seed % 4 == 3 else "float32")
    for _ in range(5):
        trainer.grow()
    g.out(trainer.tensors[-1], form=g.pick([None, "channels_last", "gaps"]))
