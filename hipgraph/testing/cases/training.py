"""Batch norm in training, RMS norm, the gradients of norms, and random graphs of forward and backward nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hipgraph.graph.layout import Dims
from hipgraph.graph.tensor import Tensor
from hipgraph.testing.cases.case import Case, Options, case, cases, present, wide
from hipgraph.testing.cases.fusion import Grower
from hipgraph.testing.cases.normalization import LAST, LAYERNORMS, PACKED

# Type, layout and dims.
BATCHNORMS = {
    "nchw": ("float32", PACKED, (3, 5, 7, 9)),
    "nhwc-long": ("float16", LAST, (6, 40, 37, 29)),
    "nchw-long": ("bfloat16", PACKED, (5, 3, 96, 101)),
    "rank-2": ("float32", "reversed", (7, 131)),
    "rank-5": ("float64", "gaps", (2, 3, 2, 4, 5)),
}


@cases(BATCHNORMS)
def batchnorm_train(g: Case, dtype: str, form: str, dim: Dims) -> None:
    names = ["scale", "bias", "running_mean", "running_variance"][: 4 if len(dim) > 2 else 2]
    parameters: Options = {name: g.uniform(dim[1:2], 0.5, 2, wide(dtype)) for name in names}
    scalars: Options = (
        {"epsilon": g.parameter(0.01, "float32"), "momentum": g.parameter(0.3, "float32")} if form == LAST else {}
    )
    g.outs(g.batchnorm(g.draw(dim, dtype, form, mean=1), **parameters, **scalars))


@case
def batchnorm_train_special_channels(g: Case) -> None:
    values = g.rng.normal(1, 1, (4, 12, 50))
    values[:, 1], values[2, 2, 5] = 0, np.nan
    y = g.batchnorm(g.feed(values, "float32"), g.draw((12,), constant=True), g.draw((12,), constant=True))[0]
    g.out(g.relu(y), form=LAST)


@cases(BATCHNORMS)
def batchnorm_backward(g: Case, dtype: str, form: str, dim: Dims) -> None:
    """Saved statistics are used as they are, even if they are not those of x."""
    dy, x = g.draw(dim, dtype, PACKED if form == "gaps" else form), g.draw(dim, dtype, form, mean=1)
    scale, *saved = (g.uniform(dim[1:2], 0.5, 1.5, wide(dtype)) for _ in range(3))
    for statistics in saved, []:
        g.outs(g.batchnorm_backward(dy, x, scale, *statistics))


ROWS = {label: LAYERNORMS[label] for label in ("rows", "short-rows", "long-rows", "three-axes", "columns")}


def _statistic(g: Case, dtype: str, dim: Dims, scale_dim: Dims) -> Tensor:
    """That of a 1-D scale omits the normalized axis."""
    count = len(scale_dim) - (scale_dim[0] == 1)
    return g.uniform(dim[:-count] + (1,) * count * (len(scale_dim) > 1), 0.5, 1.5, wide(dtype))


@cases(ROWS)
def layernorm_backward(g: Case, dtype: str, form: str, dim: Dims, scale_dim: Dims) -> None:
    dy, x, scale = g.draw(dim, dtype), g.draw(dim, dtype, form, mean=1), g.draw(scale_dim, dtype)
    g.outs(g.layernorm_backward(dy, x, scale, *(_statistic(g, dtype, dim, scale_dim) for _ in range(2))))
    g.outs(g.layernorm_backward(dy, x, scale, epsilon=g.parameter(0.1, "float32") if dtype == "float32" else None))


@cases(ROWS | {"gaps": LAYERNORMS["gaps"]})
def rmsnorm(g: Case, dtype: str, form: str, dim: Dims, scale_dim: Dims) -> None:
    x, scale = g.draw(dim, dtype, form, mean=1), g.draw(scale_dim, dtype, constant=form == PACKED)
    if dtype == "float16":
        g.outs(g.rmsnorm(x, scale))
    else:
        g.outs(g.rmsnorm(x, scale, g.draw(scale_dim, dtype), g.parameter(0.1, "float32"), forward_phase="training"))
    inv_rms = _statistic(g, dtype, dim, scale_dim)
    g.outs(g.rmsnorm_backward(g.draw(dim, dtype), x, scale, inv_rms, compute_dbias=dtype != "float16"))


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
    g.out(trainer.tensors[-1], form=g.pick([None, LAST, "gaps"]))
