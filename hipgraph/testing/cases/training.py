"""Batch norm in training, RMS norm, and the gradients of norms."""

import numpy as np

from hipgraph.graph.layout import Dims
from hipgraph.graph.tensor import Tensor
from hipgraph.testing.cases.case import Case, Options, case, cases, wide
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
