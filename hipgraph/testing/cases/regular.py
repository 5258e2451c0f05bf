"""The sizes and layouts of real networks. Kernel libraries take these, and may decline the awkward ones."""

from itertools import product

import numpy as np

from hipgraph.graph.tensor import Tensor
from hipgraph.testing.cases.case import Case, Options, cases

LAST, HALVES = "channels_last", ("float16", "bfloat16")
TYPES = (*HALVES, "float32")
MASKS: dict[str, Options] = {
    "full": {},
    "causal": {"use_causal_mask": True},
    "bottom_right": {"right_bound": 0, "diagonal_alignment": "bottom_right"},
    "window": {"left_bound": 20, "right_bound": 0},
}


@cases(product(TYPES, (LAST, "packed")))
def regular_convolutions(g: Case, dtype: str, form: str) -> None:
    x, w = g.draw((2, 16, 10, 12), dtype, form), g.draw((32, 16, 3, 3), dtype, form, spread=0.1)
    dy = g.draw((2, 32, 5, 6), dtype, form)
    g.out(g.conv_fprop(x, w, padding=1, stride=2))
    g.out(g.conv_dgrad(dy, w, padding=1, stride=2, output_dim=x.dim))
    g.out(g.conv_wgrad(dy, x, padding=1, stride=2, output_dim=w.dim))


@cases(product(HALVES, (None, 6)))
def regular_residual_block(g: Case, dtype: str, clip: int | None) -> None:
    """NaN must pass through the fused activation."""
    x, other = g.draw((2, 16, 8, 8), dtype, LAST), g.sprinkled((2, 32, 8, 8), [np.nan, np.inf, -np.inf], dtype, LAST)
    w, bias = g.draw((32, 16, 3, 3), dtype, spread=0.3, constant=True), g.draw((32,), dtype, constant=True)
    g.out(g.relu(g.conv_fprop(x, w, bias=bias, padding=1) + other, upper_clip=clip))
    g.out(g.relu(g.conv_fprop(other, g.draw((16, 32, 1, 1), dtype, LAST)), upper_clip=clip))


@cases(HALVES)
def regular_two_branches(g: Case, dtype: str) -> None:
    x = g.draw((2, 16, 8, 8), dtype, LAST)
    left, right = (g.conv_fprop(x, g.draw((16, 16, k, k), dtype, LAST, spread=0.1), padding=k // 2) for k in (1, 3))
    g.out(g.relu(right - left))


@cases(product(TYPES, ("gelu", "gelu_approx_tanh", "tanh")))
def regular_linear(g: Case, dtype: str, activation: str) -> None:
    x, w = g.draw((48, 64), dtype), g.draw((64, 32), dtype, "transposed", spread=0.1)
    g.out(g.pointwise(activation, x @ w + g.draw((32,), dtype)))
    g.out(g.draw((3, 16, 32), dtype) @ g.draw((3, 32, 24), dtype) * 0.5)


@cases(TYPES)
def regular_row_norms(g: Case, dtype: str) -> None:
    x, dy, scale = g.draw((4, 6, 64), dtype, mean=1), g.draw((4, 6, 64), dtype), g.draw((64,), dtype)
    mean, inverse = (g.uniform((4, 6, 1), 0.5, 1.5) for _ in range(2))
    for phase in ("inference", "training"):
        g.outs(g.layernorm(x, scale, g.draw((64,), dtype), forward_phase=phase))
        g.outs(g.rmsnorm(x, scale, forward_phase=phase))
    g.outs(g.layernorm_backward(dy, x, scale, mean, inverse))
    g.outs(g.rmsnorm_backward(dy, x, scale, inverse))


@cases(TYPES)
def regular_batchnorm(g: Case, dtype: str) -> None:
    x, dy = g.draw((4, 16, 6, 6), dtype, LAST, mean=1), g.draw((4, 16, 6, 6), dtype, LAST)
    scale, bias, mean, variance = (g.uniform((16,), 0.5, 1.5) for _ in range(4))
    y, *statistics = g.batchnorm(x, scale, bias, running_mean=mean, running_variance=variance, momentum=0.3)
    g.outs([g.relu(y), *statistics])
    g.out(g.batchnorm(x, scale, bias)[0])
    g.outs(g.batchnorm_backward(dy, x, scale, mean, variance))


@cases([("float16", mask, "packed") for mask in MASKS] + [("bfloat16", "causal", "tokens")])
def regular_attention(g: Case, dtype: str, mask: str, form: str) -> None:
    """The backward node gets the forward results as inputs, so that every engine starts from the same ones."""

    def forward(case: Case) -> list[Tensor]:
        q, k, v = (case.draw((2, heads, rows, 64), dtype, form) for heads, rows in ((4, 64), (2, 128), (2, 128)))
        case.outs(case.sdpa(q, k, v, generate_stats=True, **MASKS[mask]))
        return [q, k, v]

    twin = Case(g.name)
    forward(twin)
    o, stats = twin.build(engine="numpy")(twin.arrays).values()
    q, k, v = forward(g)
    g.outs(g.sdpa_backward(q, k, v, g.feed(o, dtype, form), g.draw(q.dim, dtype, form), g.feed(stats), **MASKS[mask]))
