"""Every TIM-VX operator vector in the test data, whose README describes the format."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hipgraph as hg
from hipgraph.testing.cases.case import Case
from hipgraph.testing.guard import run

# The vectors name the tests, so they are read before any fixture exists.
FOLDER = Path(os.environ.get("HIPGRAPH_TEST_DATA", Path(__file__).parents[2] / "shared"), "timvx")
VECTORS = [vector for path in sorted(FOLDER.glob("*.json")) for vector in json.loads(path.read_text())]


def geometry(a):
    return {"stride": a["strides"], "pre_padding": a["pads_pre"], "post_padding": a["pads_post"]}


def conv_transpose(g, a, x, w, bias=None):
    weight = w if len(w.dim) == len(x.dim) else g.reshape(w, (x.dim[1], -1, *a["kernel"]))
    options = {"dilation": a["dilations"], "output_padding": a["output_padding"], "groups": a["groups"]}
    return g.conv_transpose(x, weight, bias=bias, **geometry(a), **options)


def in_pytorch_layout(w, groups):
    """A transposed convolution's weight, from [K, C / G, ...] to [C, K / G, ...]."""
    filters, channels, *kernel = w["dims"]

    def moved(values):
        return np.reshape(values, (groups, filters // groups, channels, -1)).swapaxes(1, 2).ravel()

    dims, quant = [groups * channels, filters // groups, *kernel], w.get("quant")
    if quant and quant["axis"] is not None:
        if groups == 1:
            quant = quant | {"axis": 1}
        else:  # no one axis is the result's channel, so the first two are stored as one
            spread = {key: moved(np.resize(quant[key], filters).repeat(channels)) for key in ("scale", "zero_point")}
            dims, quant = [filters * channels, *kernel], quant | spread
    return w | {"dims": dims, "data": moved(w["data"]), "quant": quant}


def max_pool_argmax(g, a, x):
    y, index = g.resample(x, "maxpool", a["kernel"], **geometry(a), generate_index=True, index_mode=a["index"])
    if a["index"] == "flat":  # TIM-VX counts through the whole tensor
        index = index + (g.gen_index(index, 0) * x.dim[1] + g.gen_index(index, 1)) * math.prod(x.dim[2:])
    return y, index


def max_pool_grad(g, a, x, dy):
    index = g.resample(x, "maxpool", a["kernel"], **geometry(a), generate_index=True)[1]
    return g.resample_bwd(dy, "maxpool", a["kernel"], **geometry(a), index=index)


def max_unpool(g, a, x, indices):
    return g.max_unpool(x, indices, a["kernel"], **geometry(a), index_mode=a["index"], output_dim=a["y"]["dims"])


def fully_connected(g, a, x, w, bias=None):
    y = g.reshape(x, (math.prod(x.dim[: a["axis"]]), -1)) @ g.transpose(w)
    return g.reshape(y if bias is None else g.bias(y, bias), a["y"]["dims"])


def swapped(g, x, axis):
    """x with `axis` and the last axis exchanged."""
    order = list(range(len(x.dim)))
    order[axis], order[-1] = order[-1], order[axis]
    return g.transpose(x, order)


def matmul(g, attrs, a, b):
    return (swapped(g, a, -2) if attrs["transpose_a"] else a) @ (swapped(g, b, -2) if attrs["transpose_b"] else b)


def layer_norm(g, a, x, bias, scale):
    y = g.layernorm(swapped(g, x, a["axis"]), g.reshape(scale, [-1]), g.reshape(bias, [-1]), a["epsilon"])[0]
    return swapped(g, y, a["axis"])


def cast(g, a, x):
    """hipgraph saturates floats, but wraps integers."""
    if x.data_type.is_integer and np.dtype(a["y"]["dtype"]).kind in "iu":
        limits = np.iinfo(a["y"]["dtype"])
        return g.min(g.max(x, int(limits.min)), int(limits.max))
    return g.identity(x)


def reduced(g, a, y):
    """y without its reduced axes, unless the vector keeps them. Upstream leaves one where none would remain."""
    if a.get("keep_dims"):
        return y
    axes = np.mod(a.get("axes", a.get("axis")), len(y.dim))
    return g.reshape(y, np.delete(y.dim, axes).tolist() or [1])


def reduction(mode):
    return lambda g, a, x: reduced(g, a, g.reduction(x, mode, set(a["axes"])))


def unary(method, *settings):
    return lambda g, a, x: getattr(g, method)(x, **{name: a[name] for name in settings})


def binary(method):
    return lambda g, attrs, a, b: getattr(g, method)(a, b)


UNARY = "abs ceil cos erf exp floor hard_swish log logical_not neg relu round rsqrt sigmoid sign sin sqrt tan tanh"
BINARY = {
    **{name: name for name in ("add", "sub", "mul", "floor_div", "logical_and", "logical_or")},
    "minimum": "min",
    "maximum": "max",
    "equal": "cmp_eq",
    "not_equal": "cmp_neq",
    "less": "cmp_lt",
    "less_or_equal": "cmp_le",
    "greater": "cmp_gt",
    "greater_or_equal": "cmp_ge",
}
# Each takes the graph, the vector's attributes and stored outputs by name, and its inputs.
BUILDERS = {
    **{op: unary(op) for op in UNARY.split()},
    **{op: binary(method) for op, method in BINARY.items()},
    "argmax": lambda g, a, x: reduced(g, a, g.argmax(x, a["axis"])),
    "argmin": lambda g, a, x: reduced(g, a, g.argmin(x, a["axis"])),
    "avg_pool": lambda g, a, x: g.avg_pool(x, a["kernel"], **geometry(a), count_include_pad=a["count_include_pad"]),
    "batch_norm": lambda g, a, **tensors: g.batchnorm_inference_variance_ext(**tensors, epsilon=a["epsilon"]),
    "cast": cast,
    "celu": unary("celu", "alpha"),
    "conv": lambda g, a, x, w, bias=None: g.conv_fprop(x, w, **geometry(a), dilation=a["dilations"], bias=bias),
    "conv_transpose": conv_transpose,
    "convert": unary("identity"),
    "div": lambda g, attrs, a, b: a / b if attrs["scale"] == 1 else float(attrs["scale"]) * a / b,
    "elu": unary("elu", "alpha"),
    "fully_connected": fully_connected,
    "gelu": lambda g, a, x: g.gelu_approx_tanh(x) if a["approximate"] else g.gelu(x),
    "hard_sigmoid": unary("hard_sigmoid", "alpha", "beta"),
    "instance_norm": lambda g, a, **tensors: g.instance_norm(**tensors, epsilon=a["epsilon"]),
    "layer_norm": layer_norm,
    "linear": lambda g, a, x: float(a["alpha"]) * x + a["beta"],
    "log_softmax": lambda g, a, x: g.log_softmax(float(a["beta"]) * x, a["axis"]),
    "matmul": matmul,
    "max_pool": lambda g, a, x: g.max_pool(x, a["kernel"], **geometry(a)),
    "max_pool_argmax": max_pool_argmax,
    "max_pool_grad": max_pool_grad,
    "max_unpool": max_unpool,
    "moments": lambda g, a, x: tuple(reduced(g, a, y) for y in g.moments(x, set(a["axes"]))),
    "rcp": unary("reciprocal"),
    "reduce_all": reduction("min"),
    "reduce_max": reduction("max"),
    "selu": unary("selu", "alpha", "gamma"),
    "softmax": lambda g, a, x: g.softmax(float(a["beta"]) * x, a["axis"]),
}


def array(stored):
    return np.array(stored["data"], stored["dtype"]).reshape(stored["dims"])


def quantization(stored):
    return hg.Quantization(**stored["quant"]) if stored.get("quant") else None


def held_as(stored):
    """hipgraph has no int16, nor the quantized int64 that is its bias. int32 stands in for both."""
    dtype = stored["dtype"]
    return "int32" if dtype == "int16" or (dtype == "int64" and stored.get("quant")) else dtype


def add_vector(g, vector):
    """The outputs of `g` that the vector's own must match."""
    op, attrs, inputs = vector["op"], vector["attrs"], vector["inputs"]
    if op == "conv_transpose":
        inputs = inputs | {"w": in_pytorch_layout(inputs["w"], attrs["groups"])}
    tensors = {
        role: g.feed(array(t), held_as(t), constant=role in ("w", "bias"), quantization=quantization(t))
        for role, t in inputs.items()
    }
    results = BUILDERS[op](g, attrs | vector["outputs"], **tensors)
    for result, stored in zip(
        results if isinstance(results, tuple) else [results], vector["outputs"].values(), strict=True
    ):
        if q := quantization(stored):
            result.set_quantization(q, held_as(stored))
        yield g.out(result, held_as(stored)).name, stored


@pytest.mark.parametrize("op", sorted({vector["op"] for vector in VECTORS}))
def test_vectors(op, engine):
    """All the vectors of an op share one graph, so that their kernels compile together."""
    assert op in BUILDERS, f"the test data has vectors of {op}, which this test cannot build"
    g = Case(op)
    expected = [(v["name"], *output) for v in VECTORS if v["op"] == op for output in add_vector(g, v)]

    results = run(g.build(engine=engine), g.arrays)

    for label, name, stored in expected:
        got, want = results[name], array(stored)
        if want.dtype == np.int16:  # its stand-in saturates later
            got = got.clip(-(2**15), 2**15 - 1)
        # Upstream compares some floats exactly, which holds only for its own order of summation.
        rtol = 4 * np.finfo(want.dtype).eps if want.dtype.kind == "f" and not stored["atol"] else 0
        assert got.shape == want.shape, label
        assert_allclose(got.astype(float), want.astype(float), rtol, stored["atol"], err_msg=label)
