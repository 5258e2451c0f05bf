"""The builder methods that add several nodes: their values, and that they act like one op."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ops.trial import Trial, random_convolution

import hipgraph as hg
from hipgraph import ops
from hipgraph.testing.cases.case import FLOATS, INTEGERS, Case, dtype_of

METHODS = {
    **dict.fromkeys(["sign", "round", "cos", "hard_sigmoid", "hard_swish", "celu", "selu"], ()),
    **dict.fromkeys(["log_softmax", "instance_norm", "argmax", "argmin"], ()),
    "floor_div": (0.75,),
    "moments": ((1, 2),),
}


def call(g, method, x, **options):
    """The method's last result."""
    result = getattr(g, method)(x, *METHODS[method], **options)
    return result[-1] if isinstance(result, tuple) else result


def evaluated(g, tensors, engine="numpy"):
    g.outs(tensors)
    results = g.build(engine=engine)(g.arrays)
    return [results[tensor] for tensor in tensors]


@pytest.fixture(params=range(8))
def trial(request, torch):
    return Trial(request.node.name, torch)


def test_formulas_against_torch(trial, torch, F):
    g = trial
    (x, tx), (b, tb), alpha = g.pair(g.ints(1, 9, 3), spread=3), g.pair([1]), g.rng.uniform(0.2, 3)
    for method, twin in {"cos": torch.cos, "sign": torch.sign, "round": torch.round, "selu": F.selu}.items():
        g.expect(getattr(g, method)(x), twin(tx))
    g.expect(g.hard_sigmoid(x), F.hardsigmoid(tx))
    g.expect(g.hard_swish(x), F.hardswish(tx))
    g.expect(g.celu(x, alpha), F.celu(tx, alpha))
    g.expect(g.floor_div(x, b), torch.floor_divide(tx, tb))
    g.check()


def test_statistics_against_torch(trial, torch, F):
    g, rank = trial, trial.pick([3, 4, 5])
    dim, axis = g.ints(2, 5, rank), g.pick(range(-rank, rank))
    (x, tx), (scale, tscale), (bias, tbias) = g.pair(dim, mean=2), g.pair(dim[1:2]), g.pair(dim[1:2])
    g.expect(g.log_softmax(x * 500, axis), F.log_softmax(tx * 500, axis))
    g.expect(g.instance_norm(x, scale, bias, 0.01), F.instance_norm(tx, weight=tscale, bias=tbias, eps=0.01))
    g.expect(g.instance_norm(x), F.instance_norm(tx))
    axes = g.rng.permutation(rank)[: g.pick([1, 2, 3])].tolist()
    for got, want in zip(g.moments(x, axes), torch.var_mean(tx, axes, correction=0, keepdim=True)[::-1], strict=True):
        g.expect(got, want)
    tied, ttied = g.twin(g.feed(g.rng.choice([-np.inf, -0.0, 0, 1, 1, 1, np.inf, np.nan], dim)))
    g.expect(g.argmax(tied, axis), ttied.argmax(axis, keepdim=True))
    g.expect(g.argmin(tied, axis), ttied.argmin(axis, keepdim=True))
    g.check()


@pytest.mark.parametrize("overrides", [False, True])
def test_conv_transpose_against_torch(trial, F, overrides):
    g = trial.set_override_shape_enabled(overrides)
    y_dim, w_dim, stride, dilation, pre, _ = random_convolution(g)
    rank, groups = len(stride), y_dim[1] // w_dim[1]
    extra = [g.pick(range(max(pair))) for pair in zip(stride, dilation, strict=True)]
    (x, tx), (w, tw), (bias, tbias) = g.pair([2, w_dim[0], *g.ints(7, 9, rank)]), g.pair(w_dim), g.pair(y_dim[1:2])
    y = g.conv_transpose(x, w, pre, stride, dilation, bias=bias, output_padding=extra, groups=groups)
    g.expect(y, getattr(F, f"conv_transpose{rank}d")(tx, tw, tbias, stride, pre, extra, groups, dilation))
    g.check()


def test_quantized_conv_transpose_contracts_the_dequantized_operands(g):
    x = g.draw((1, 4, 5, 5), "uint8", quantization=hg.Quantization(0.1, 7))
    w = g.draw((4, 2, 3, 3), "int8", quantization=hg.Quantization([0.1, 0.2], axis=1))
    y = g.conv_transpose(x, w, 1, 2, bias=g.draw((2,)), output_padding=1, name="up")
    node = y.producer.inputs["in_0"].producer
    assert (type(node.op), node.name) == (ops.ConvolutionBwd, "up")
    assert [tensor.producer.inputs["x"] for tensor in node.inputs.values()] == [x, w]


def test_extremes(g, compute):
    values = np.float32([0, 1e-42, 0.3, 0.49999997, 0.5, 1.5, np.pi / 2, 2.5, 2**23 - 0.5, 2**23 + 1, 3e38, np.inf])
    values = np.concatenate([values, -values, np.float32([np.nan])])
    x = g.feed(values)
    rounded, sign, cos, swish, celu = compute(g.round(x), g.sign(x), g.cos(x), g.hard_swish(x), g.celu(x, 0.5))

    assert_array_equal(rounded, np.rint(values))
    assert_array_equal(sign, np.sign(values))
    for result in (rounded, sign):
        assert_array_equal(np.signbit(result[:-1]), np.signbit(values[:-1]))
    with np.errstate(invalid="ignore"):
        assert_allclose(cos, np.cos(values.astype(float)), rtol=1e-6)
    far = ~(np.abs(values) < 100)
    assert_array_equal(swish[far], np.maximum(values[far], 0))
    assert_array_equal(celu[far], np.maximum(values[far], -0.5))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact(g, dtype):
    g.set_intermediate_data_type("half")
    limits = np.iinfo(dtype)
    a = np.array([limits.min, limits.min + 1, limits.max - 1, limits.max, 0, 7, -7]).astype(dtype)
    b = np.array([[-3], [-1], [0], [2], [limits.max]]).astype(dtype)
    x = g.feed(a)
    results = evaluated(g, [g.floor_div(x, g.feed(b)), g.round(x), g.sign(x), g.argmax(x)])
    with np.errstate(all="ignore"):
        for got, want in zip(results, [a // b, a, np.sign(a), np.int32([a.argmax()])], strict=True):
            assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("default", [None, "set_io_data_type", "set_intermediate_data_type"])
@pytest.mark.parametrize("dtype", [*FLOATS[:3], "fp8_e4m3"])
def test_narrow_types_round_only_the_result(dtype, default):
    """The squares overflow a half, and most positions are not one."""
    narrow, wide = Case("rows"), Case("rows")
    values = narrow.rng.normal(200, 50, (1, 2, 5000)).astype(dtype_of(dtype))
    values[0, 0, :100], values[0, 1, 4099] = values[0, 0, :100] / -100, 448
    if default:
        getattr(narrow, default)(dtype)
    x, exact = narrow.feed(values), wide.feed(values, "float32")
    got = evaluated(narrow, [call(narrow, method, x) for method in METHODS])
    wanted = [call(wide, method, exact) for method in METHODS]
    wanted = evaluated(wide, [y if y.data_type.is_integer else wide.cast(y, dtype) for y in wanted])
    for method, result, want in zip(METHODS, got, wanted, strict=True):
        assert result.dtype == want.dtype, method
        assert_array_equal(result.astype(float), want.astype(float), method)


def test_argmax_finds_a_value_that_an_engine_may_keep_wide(g, compute):
    x = g.draw((3, 40, 50), "float16")
    y = x * 1.001 + 0.3
    columns, rows = compute(g.argmax(y, 1), g.argmax(y, 2))
    values = g.arrays[x.name]
    for axis, index in ((1, columns), (2, rows)):
        assert_allclose(np.take_along_axis(values, index, axis), values.max(axis, keepdims=True), atol=0.01)


def test_parameters_do_not_widen_instance_norm(g):
    assert str(g.instance_norm(g.draw((1, 2, 3), "float16"), g.draw((2,)), g.draw((2,))).data_type) == "half"


@pytest.mark.parametrize("method", METHODS)
def test_quantization_may_be_set_later_and_survives_a_file(method):
    stored = np.random.default_rng(0).integers(0, 256, (2, 3, 9), np.uint8)
    g, real = hg.Graph(), Case("real")
    x = g.tensor(stored.shape, name="x")
    y = call(g, method, x, name="op", compute_data_type="float").set_output().set_name("y")
    x.set_quantization(hg.Quantization(0.25, 100), "uint8")
    (want,) = evaluated(real, [call(real, method, real.feed((stored - 100.0) / 4, "float32"))])

    assert y.producer.name == "op"
    for graph in (g, g.copy(), hg.load(g.to_binary())):
        assert_array_equal(graph.build(engine="numpy")(x=stored)["y"], want, strict=True)


def test_override_shapes():
    def network(dim):
        g = Case("network").set_override_shape_enabled(dim == (3, 4, 9, 8))
        x, w = g.feed(np.random.default_rng(0).normal(size=dim)), g.constant(np.arange(72.0).reshape(4, 2, 3, 3))
        transposed = [g.conv_transpose(x, w, (1, 0), 2, output_padding=1, groups=groups) for groups in (1, 2)]
        return g, [*transposed, *(call(g, method, x) for method in METHODS)]

    (largest, outputs), (smaller, wanted) = network((3, 4, 9, 8)), network((2, 4, 5, 3))
    largest.outs(outputs)
    results = largest.build(engine="numpy")(smaller.arrays)
    for tensor, want in zip(outputs, evaluated(smaller, wanted), strict=True):
        assert_allclose(results[tensor], want, strict=True)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("argmax", {"axis": 3}, "axis 3 is out of range for dims (2, 4, 5)"),
        ("log_softmax", {"axis": (1, 2)}, "axis must be an integer, got (1, 2)"),
        ("moments", {"axes": (1, -2)}, "axes (1, -2) must name at least one axis, and none twice"),
        ("floor_div", {"b": [3]}, "dims (2, 4, 5) and (3,) do not broadcast"),
        ("celu", {"alpha": 0}, "alpha must be positive, got 0.0"),
        ("selu", {"gamma": "1"}, "gamma must be a number, got '1'"),
        ("instance_norm", {"bias": [5]}, "bias must have dims (4,) or (1, 4, 1), got (5,)"),
        ("conv_transpose", {"weight": [3, 2, 2]}, "weight (3, 2, 2) expects 3 input channels, but x (2, 4, 5) has 4"),
        ("conv_transpose", {"weight": [4, 2, 2], "groups": 3}, "groups must be positive and divide the 4 channels"),
        ("conv_transpose", {"weight": [4, 2, 2], "bias": [4]}, "bias must have dims (2,) or (1, 2, 1), got (4,)"),
        ("conv_transpose", {"weight": [4, 2, 2], "padding": 3}, "padding (3,) and (3,) leaves a result of size (0,)"),
        ("conv_transpose", {"weight": [4, 2, 2], "output_padding": -1}, "output_padding must be at least 0"),
    ],
)
def test_errors_name_the_method_and_add_no_node(g, method, arguments, message):
    """A list stands for a tensor of those dims."""
    arguments = {key: g.draw(value) if isinstance(value, list) else value for key, value in arguments.items()}
    with pytest.raises(hg.InvalidGraphError, match="^" + re.escape(f"{method} 'op': {message}")):
        getattr(g, method)(g.draw((2, 4, 5)), **arguments, name="op")
    assert not g.nodes


def test_an_unknown_argument_is_refused(g):
    with pytest.raises(hg.InvalidGraphError, match="argmax takes no argument 'keepdims'"):
        g.argmax(g.draw((3,)), keepdims=True)
