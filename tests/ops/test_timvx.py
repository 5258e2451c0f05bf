"""TIM-VX's operator vectors, for the ops that hipgraph has or can spell in a few nodes."""

import json
import math

import numpy as np
import pytest
from needs import need
from numpy.testing import assert_allclose

import hipgraph as hg
from hipgraph.testing.cases.case import Case
from hipgraph.testing.guard import run


def geometry(a):
    return {"stride": a["strides"], "pre_padding": a["pads_pre"], "post_padding": a["pads_post"]}


def max_pool_argmax(g, a, x):
    y, index = g.resample(x, "maxpool", a["kernel"], **geometry(a), generate_index=True, index_mode=a["index"])
    if a["index"] == "flat":  # TIM-VX counts through the whole tensor
        index = index + (g.gen_index(index, 0) * x.dim[1] + g.gen_index(index, 1)) * math.prod(x.dim[2:])
    return y, index


def max_pool_grad(g, a, x, dy):
    index = g.resample(x, "maxpool", a["kernel"], **geometry(a), generate_index=True)[1]
    return g.resample_bwd(dy, "maxpool", a["kernel"], **geometry(a), index=index)


def conv_transpose(g, a, x, w, bias=None):
    """TIM-VX's weight has the result's channels first, as a forward convolution's does."""
    grouped = g.transpose(g.reshape(w, (a["groups"], -1, w.dim[1], math.prod(a["kernel"]))), (0, 2, 1, 3))
    weight = g.reshape(grouped, (x.dim[1], -1, *a["kernel"]))
    reach = np.subtract(x.dim[2:], 1) * a["strides"] + np.subtract(a["kernel"], 1) * a["dilations"] + 1
    plane = reach - a["pads_pre"] - a["pads_post"] + a["output_padding"]
    y = g.conv_dgrad(x, weight, **geometry(a), dilation=a["dilations"], output_dim=(x.dim[0], w.dim[0], *plane))
    return y if bias is None else g.bias(y, bias)


def instance_norm(g, a, x, bias, scale):
    """Batch norm, with each image's channels as channels of their own."""
    planes = g.reshape(x, (1, x.dim[0] * x.dim[1], -1))
    channels = g.constant(np.arange(planes.dim[1]) % x.dim[1])
    y = g.batchnorm(planes, g.gather(scale, channels), g.gather(bias, channels), a["epsilon"])[0]
    return g.reshape(y, x.dim)


def fully_connected(g, a, x, w, bias):
    return g.reshape(x, (math.prod(x.dim[: a["axis"]]), -1)) @ g.transpose(w) + bias


def swapped(g, x, axis):
    """x with `axis` and the last axis exchanged."""
    order = list(range(len(x.dim)))
    order[axis], order[-1] = order[-1], order[axis]
    return g.transpose(x, order)


def matmul(g, attrs, a, b):
    return (swapped(g, a, -2) if attrs["transpose_a"] else a) @ (swapped(g, b, -2) if attrs["transpose_b"] else b)


def layer_norm(g, a, x, bias, scale):
    return swapped(g, g.layernorm(swapped(g, x, a["axis"]), scale, bias, a["epsilon"])[0], a["axis"])


def moments(g, a, x):
    mean = g.reduction(x, "avg", a["axes"])
    return mean, g.reduction((x - mean) * (x - mean), "avg", a["axes"])


def binary(mode):
    return lambda g, attrs, a, b: g.pointwise(mode, a, b)


def unary(mode):
    return lambda g, a, x: g.pointwise(mode, x)


BUILDERS = {
    "add": binary("add"),
    "avg_pool": lambda g, a, x: g.avg_pool(x, a["kernel"], **geometry(a), count_include_pad=a["count_include_pad"]),
    "batch_norm": lambda g, a, **tensors: g.batchnorm_inference_variance_ext(**tensors, epsilon=a["epsilon"]),
    "celu": lambda g, a, x: g.elu(x / a["alpha"]) * a["alpha"],
    "conv": lambda g, a, x, w, bias=None: g.conv_fprop(x, w, **geometry(a), dilation=a["dilations"], bias=bias),
    "conv_transpose": conv_transpose,
    "convert": unary("identity"),
    "div": lambda g, attrs, a, b: attrs["scale"] * a / b,
    "elu": lambda g, a, x: g.elu(x, a["alpha"]),
    "erf": unary("erf"),
    "floor": unary("floor"),
    "floor_div": lambda g, attrs, a, b: g.floor(a / b),
    "fully_connected": fully_connected,
    "gelu": lambda g, a, x: g.gelu_approx_tanh(x) if a["approximate"] else g.gelu(x),
    "hard_sigmoid": lambda g, a, x: g.relu(a["alpha"] * x + a["beta"], upper_clip=1),
    "hard_swish": lambda g, a, x: x * g.relu(x + 3, upper_clip=6) / 6,
    "instance_norm": instance_norm,
    "layer_norm": layer_norm,
    "less_or_equal": binary("cmp_le"),
    "log_softmax": lambda g, a, x: g.log(g.softmax(a["beta"] * x, a["axis"])),
    "matmul": matmul,
    "max_pool": lambda g, a, x: g.max_pool(x, a["kernel"], **geometry(a)),
    "max_pool_argmax": max_pool_argmax,
    "max_pool_grad": max_pool_grad,
    "max_unpool": lambda g, a, x, indices: g.max_unpool(x, indices, a["kernel"], **geometry(a), index_mode=a["index"]),
    "minimum": binary("min"),
    "moments": moments,
    "not_equal": binary("cmp_neq"),
    "rcp": unary("reciprocal"),
    "reduce_all": lambda g, a, x: g.reduction(x, "min", a["axes"]),
    "reduce_max": lambda g, a, x: g.reduction(x, "max", a["axes"]),
    "sign": lambda g, a, x: g.cast(g.cmp_gt(x, 0), "float32") - g.cmp_lt(x, 0),
    "softmax": lambda g, a, x: g.softmax(a["beta"] * x, a["axis"]),
    "tan": unary("tan"),
}


@pytest.fixture(scope="module")
def vectors(test_data):
    return [vector for path in sorted(test_data.glob("timvx/*.json")) for vector in json.loads(path.read_text())]


def array(stored):
    return np.array(stored["data"], stored["dtype"]).reshape(stored["dims"])


def quantization(stored):
    return hg.Quantization(**stored["quant"]) if stored.get("quant") else None


@pytest.mark.parametrize("op", BUILDERS)
def test_vectors(op, vectors, engine):
    """All the vectors of an op share one graph, so that their kernels compile together."""
    g, expected = Case(op), {}
    for vector in (vector for vector in vectors if vector["op"] == op):
        inputs = {role: g.feed(array(t), quantization=quantization(t)) for role, t in vector["inputs"].items()}
        results = BUILDERS[op](g, vector["attrs"], **inputs)
        results = results if isinstance(results, tuple) else (results,)
        for result, stored in zip(results, vector["outputs"].values(), strict=True):
            if not vector["attrs"].get("keep_dims", True):
                result = g.reshape(result, stored["dims"])
            if q := quantization(stored):
                result.set_quantization(q, stored["dtype"])
            expected[g.out(result, stored["dtype"]).name] = vector["name"], stored
    need(expected, f"the test data has no TIM-VX vector for {op}")

    results = run(g.build(engine=engine), g.arrays)

    for name, (label, stored) in expected.items():
        got, want = results[name], array(stored)
        # Upstream compares some floats exactly, which holds only for its own order of summation.
        rtol = 4 * np.finfo(want.dtype).eps if want.dtype.kind == "f" and not stored["atol"] else 0
        assert got.shape == want.shape, label
        assert_allclose(got.astype(float), want.astype(float), rtol, stored["atol"], err_msg=label)
