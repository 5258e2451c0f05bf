"""The builder methods that add several nodes, whose fusion must keep their meaning."""

import numpy as np

from hipgraph.testing.cases.case import Case, case, cases

SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0]


@case
def composed_activations(g: Case) -> None:
    x = g.sprinkled((9, 37), [*SPECIALS, -3, 3, 1000])
    g.outs([g.cos(x), g.hard_sigmoid(x), g.hard_swish(x), g.celu(x, 1.3), g.selu(x)])


@case
def composed_whole_numbers(g: Case) -> None:
    x = g.feed([*np.arange(-12, 13) / 4, 0.49999997, -0.49999997, 2**23 - 0.5, 2**23 + 1, 3e38, *SPECIALS], "float32")
    a, b = g.draw((5, 33), "int32"), g.whole((33,), -4, 4, "int32")
    g.outs([g.round(x), g.sign(x), g.floor_div(x, -0.5), g.floor_div(a, b)], exact=True)


@cases([("float16", 1), ("int8", -1)])
def composed_positions(g: Case, dtype: str, axis: int) -> None:
    """Few values make ties, which the first position wins."""
    values = g.rng.integers(-9, 9, (3, 21, 70)).astype(dtype)
    if dtype == "float16":
        values[0, 5:7, 3], values[1, :, 4] = np.nan, -np.inf
    x = g.feed(values)
    g.outs([g.argmax(x, axis), g.argmin(x, axis)])


@case
def composed_statistics(g: Case) -> None:
    x = g.draw((2, 8, 9, 11), "float16", "channels_last", mean=1)
    g.outs([g.instance_norm(x, g.draw((8,)), g.draw((8,))), g.log_softmax(x, 1), *g.moments(x, (0, 2))])


@case
def composed_conv_transpose(g: Case) -> None:
    """The output padding reaches beyond the last window."""
    x, weight, bias = g.draw((2, 6, 5, 7)), g.draw((6, 2, 3, 2), constant=True), g.draw((4,))
    g.out(g.conv_transpose(x, weight, (1, 0), (2, 1), (1, 3), bias=bias, output_padding=(1, 2), groups=2))
