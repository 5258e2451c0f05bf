"""hg.jit."""

import pickle
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from needs import need_module
from numpy.testing import assert_allclose, assert_array_equal

import hipgraph as hg
from hipgraph import tracing

RNG = np.random.default_rng(0)


def whole(*dim):
    return RNG.integers(-4, 5, dim).astype(np.float32)


@pytest.fixture
def builds(monkeypatch):
    """The input dims of each graph that is built."""
    seen, build = [], hg.Graph.build
    monkeypatch.setattr(
        hg.Graph, "build", lambda g, **options: seen.append([t.dim for t in g.inputs]) or build(g, **options)
    )
    return seen


@hg.jit
def affine(g, x, w, shift=0):
    """A product and a shift."""
    return x @ w + shift


def test_a_convolution_and_pool_match_pytorch(engine):
    torch, x, w = need_module("torch"), whole(2, 3, 9, 9), whole(8, 3, 3, 3)
    block = hg.jit(engine=engine)(lambda g, x, w: g.max_pool(g.conv_fprop(x, w, padding=1), 2))
    wanted = torch.max_pool2d(torch.conv2d(torch.tensor(x), torch.tensor(w), padding=1), 2)
    assert_array_equal(block(x, w), wanted)
    assert torch.equal(block(torch.tensor(x), torch.tensor(w)), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cupy"], indirect=True)
def test_cupy_arrays_stay_on_their_device(engine):
    cupy, x, w = need_module("cupy", "gpu"), whole(5, 4), whole(4, 3)
    y = affine(cupy.asarray(x), cupy.asarray(w), 2)
    assert isinstance(y, cupy.ndarray)
    assert_array_equal(y.get(), x @ w + 2)


def test_one_plan_for_each_shape_type_layout_and_other_argument(builds):
    f, x, w = hg.jit(affine.__wrapped__), whole(4, 4), whole(4, 4)
    calls = [(x, w), (x[:2], w), (x.astype(float), w), (x.T, w), (x, w, 1), (x, w, 1.5)]
    for a, b, *shift in calls * 2:
        assert_array_equal(f(a, b, *shift), a @ b + sum(shift))
    assert len(builds) == len(calls)
    assert_array_equal(f(w=w, x=x, shift=2), x @ w + 2)


def test_equal_numbers_of_another_type_or_sign_are_other_arguments():
    scaled, ones = hg.jit(lambda g, x, factor: x * factor), np.ones(2, np.int32)
    assert [scaled(ones, factor).dtype for factor in (1, 1.0)] == [np.int32, np.float32]
    assert [np.signbit(scaled(ones, factor)).all() for factor in (0.0, -0.0)] == [False, True]


def test_containers_unused_arrays_and_repeated_results():
    @hg.jit
    def f(g, unused, parts, extra):
        y = g.concat(parts) + extra["bias"]
        return {"twice": [y, y], "given": parts[0], "other": (None, 7)}

    a, b = whole(2), whole(3)
    result = f(whole(9), [a, b], {"bias": np.ones(1, np.float32)})
    assert_array_equal(result["twice"], [np.concatenate([a, b]) + 1] * 2)
    assert_array_equal(result["given"], a)
    assert not np.shares_memory(result["given"], a)
    assert result["other"] == (None, 7)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda g, x: x + 1, {1}, "must be hashable"),
        (lambda g, x: None, whole(2), "must return a tensor"),
        (lambda g, x: x + g.tensor((2,), data_type="float", name="stray"), whole(2), "'stray' is not an argument"),
        (lambda g, x: x + whole(2), whole(2), "wrap an array in g.constant"),
        (lambda g, x: x + 1, np.ma.masked_array(whole(2)), "got MaskedArray"),
    ],
)
def test_mistakes_are_named(function, argument, message):
    with pytest.raises(hg.HipgraphError, match=message):
        hg.jit(function)(argument)


def test_a_buffer_is_no_argument():
    with pytest.raises(hg.ExecutionError, match="must be hashable"):
        hg.jit(lambda g, x: x)(memoryview(bytearray(4)))


def test_dynamic_sizes_share_a_few_builds(engine, builds):
    f, w = hg.jit(affine.__wrapped__, dynamic=True, engine=engine), whole(6, 5)
    for rows in [*range(3, 17), 2, 9]:
        assert_array_equal(f(x := whole(rows, 6), w), x @ w)
    assert builds == [[(rows, 6), (6, 5)] for rows in (3, 8, 16)]


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda g, x: x / x.dim[0], lambda x: x / len(x)),
        (lambda g, x: x + g.constant(np.full((1, 1), x.dim[0], np.float32)), lambda x: x + len(x)),
        (lambda g, x: g.reshape(x, (2, x.dim[0], 2)), lambda x: x.reshape(2, -1, 2)),
        (lambda g, x: g.reduction(x, "avg", 0) + g.cumsum(x, 0), lambda x: x.mean(0) + x.cumsum(0)),
    ],
)
def test_a_dynamic_function_may_read_its_sizes(function, wanted):
    f = hg.jit(function, dynamic=True)
    for x in (whole(8, 4), whole(5, 4), whole(1, 4), whole(11, 4), whole(4, 4).T, whole(3, 40)[:, ::-10]):
        assert_allclose(f(x), wanted(x), rtol=1e-6, atol=1e-6)


def test_old_plans_go_and_threads_share_the_rest(monkeypatch, builds):
    monkeypatch.setattr(tracing, "MAX_PLANS", 2)
    f, x = hg.jit(lambda g, x, shift: x + shift), whole(3)
    with ThreadPoolExecutor(8) as pool:
        assert_array_equal(list(pool.map(lambda _: f(x, 1), range(64))), [x + 1] * 64)
    assert [f(x, shift)[0] for shift in (2, 3, 1)] == [x[0] + shift for shift in (2, 3, 1)]
    assert len(builds) == 4


def test_it_pickles_and_keeps_its_name():
    x, twin = whole(3, 3), pickle.loads(pickle.dumps(affine))
    assert_array_equal(twin(x, x, 1), x @ x + 1)
    assert (twin.__name__, twin.__doc__) == ("affine", "A product and a shift.")


def test_methods_named_tuples_and_arrays_without_axes():
    pair = namedtuple("pair", "low high")

    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @hg.jit
        def spread(self, g, given):
            return pair(given.low * self.factor, given.low + given.high)

    given = pair(np.float32([1, 2]), np.array(5, np.float32))
    results = [Scaler(factor).spread(given) for factor in (2, 3)]
    assert [(result.low.tolist(), result.high.tolist()) for result in results] == [([2, 4], [6, 7]), ([3, 6], [6, 7])]


def test_arrays_inside_a_message_may_have_any_strides():
    message = np.frombuffer(bytearray(193), np.float32, offset=1).reshape(6, 8)
    records = np.zeros((6, 8), [("tag", np.uint8), ("value", np.float32)])
    message[...] = records["value"] = whole(6, 8)
    for x in (message[::2, ::2], message[::-1], np.broadcast_to(message[0], (3, 8)), records["value"]):
        assert_array_equal(hg.jit(lambda g, x: -x, engine="numpy")(x), -x)
