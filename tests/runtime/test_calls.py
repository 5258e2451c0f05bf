"""Calling a plan: keys, results, array libraries, scalars and threads."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType, SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from needs import need_module
from runtime.mocks import Card, Mock, chain, whole

import hipgraph as hg
from hipgraph.plugin import HOST, Support

X, W = whole(4, 6), whole(4, 6, seed=1)


def two_by_two(names=("a", "b", "sum", "difference")):
    g = hg.Graph()
    a, b = g.tensor_like(X), g.tensor_like(W)
    for uid, tensor in enumerate((a, b, (a + b).set_output(), (a - b).set_output())):
        tensor.set_name(names[uid]).set_uid(10 + uid)
    return g


def test_inputs_come_by_position_name_uid_or_tensor():
    g = two_by_two()
    plan, (a, b) = g.build("numpy"), g.inputs
    for results in (
        plan(X, W),
        plan(b=W, a=X),
        plan(X, b=W),
        plan({11: W, np.int64(10): X}),
        plan({b: W}, a=X),
        plan(MappingProxyType({a: X, "b": W})),
        plan(dict(zip(plan.inputs, (X, W), strict=True))),
    ):
        assert np.array_equal(results["difference"], X - W)


def test_results_are_a_mapping_by_tensor_uid_or_name():
    g = two_by_two()
    plan = g.build("numpy")
    results = plan(X, W)
    assert results[g.outputs[0]] is results[plan.outputs[0]] is results[12] is results["sum"]
    assert list(results) == ["sum", "difference"]
    assert (len(results), "sum" in results, "a" in results, results.get([])) == (2, True, False, None)
    with pytest.raises(KeyError, match="'total' is not among the plan's outputs: 'sum', 'difference'") as caught:
        results["total"]
    assert isinstance(caught.value, hg.HipgraphError)


def test_empty_and_repeated_names_fall_back_to_uids():
    plan = two_by_two(("same", "same", "", "same")).build("numpy")
    results = plan({10: X, 11: W})
    assert list(results) == [12, "same"]
    assert np.array_equal(results["same"], X - W)
    with pytest.raises(hg.ExecutionError, match="the name 'same' is ambiguous: use one of the uids 10, 11"):
        plan(same=X)


def test_inputs_may_have_the_names_of_parameters():
    plan = two_by_two(("self", "stream", "sum", "difference")).build("numpy")
    assert np.array_equal(plan({"stream": W}, self=X)["difference"], X - W)


def test_results_are_fresh_and_a_bound_call_sees_new_contents(engine):
    plan, x, y = chain(X).build(engine), X.copy(), np.zeros_like(X)
    first, run = plan(x)["y"], plan.bind({"x": x, "y": y})
    assert not y.any()
    for values in (W, X, W):
        x[...] = values
        run()
        assert np.array_equal(y, abs(2 - values))
    assert np.array_equal(plan(x)["y"], y)
    assert np.array_equal(first, abs(2 - X))


def test_only_a_bound_call_keeps_its_arrays_alive(engine):
    plan, x, y = chain(X).build(engine), X.copy(), np.zeros_like(X)
    alive, run = weakref.ref(x), plan.bind({"x": x, "y": y})
    del x
    gc.collect()
    run()
    assert alive() is not None
    assert np.array_equal(y, abs(2 - X))
    del run
    assert alive() is None


def test_later_edits_do_not_reach_a_plan(engine):
    g, weights = hg.Graph(is_override_shape_enabled=True), W[:1].copy()
    x = g.tensor_like(X, name="x")
    y = (x * g.constant(weights)).set_output().set_name("y")
    plan = g.build(engine)
    weights[...] = 0
    x.set_name("renamed").set_uid(77).set_dim((9, 6)).set_data_type("half")
    g.exp(y.set_output(False)).set_output()
    assert np.array_equal(plan(x=X)["y"], X * W[:1])
    assert np.array_equal(plan({x: X[:3]})[y], X[:3] * W[:1])
    with pytest.raises(AttributeError):
        plan.inputs[0].dim = (1,)


def test_a_plan_does_not_keep_its_graph_alive():
    g = chain()
    plan, alive = g.build("numpy"), weakref.ref(g)
    del g
    gc.collect()
    assert alive() is None
    assert np.array_equal(plan(X)["y"], abs(2 - X))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "float64", "int8", "uint8", "int64", "bool"])
def test_results_are_of_the_first_inputs_library(name):
    torch = need_module("torch")
    array = abs(X).astype(hg.DataType.parse(name).numpy).T
    tensor = torch.tensor(abs(X)).to(getattr(torch, name)).T
    g = hg.Graph()
    g.pointwise("max", g.tensor_like(tensor), g.tensor_like(array)).set_output().set_data_type(name).set_name("y")
    plan = g.build("numpy")
    from_torch, from_numpy = plan(tensor, array)["y"], plan(array, tensor)["y"]
    assert (from_torch.dtype, from_torch.stride()) == (tensor.dtype, tensor.stride())
    assert (from_numpy.dtype, from_numpy.strides) == (array.dtype, array.strides)
    assert torch.equal(from_torch, tensor)
    assert np.array_equal(from_numpy, array)


def test_pytorch_tensors_are_read_and_written_in_place(engine):
    torch = need_module("torch")
    x, rows = torch.nn.Parameter(torch.tensor(X)), torch.zeros(6, 6)
    chain(x).build(engine).execute({"x": x, "y": rows[2:]})
    assert np.array_equal(rows.numpy(), np.vstack([np.zeros((2, 6)), abs(2 - X)]))


class Foreign:
    """An array that offers only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Standard(Foreign):
    """One with an array namespace, whose conversion to NumPy copies."""

    def __array__(self, dtype=None, copy=None):
        return self.array.copy()

    def __array_namespace__(self):
        return SimpleNamespace(asarray=Standard)


@pytest.mark.parametrize("kind", [Foreign, Standard])
def test_dlpack_arrays_come_in_without_a_copy(engine, kind):
    plan, y = chain(kind(X)).build(engine), np.zeros_like(X)
    plan.execute({"x": kind(X), "y": kind(y)})
    assert np.array_equal(y, abs(2 - X))
    result = plan(kind(X))["y"]
    assert np.array_equal(result.array if kind is Standard else result, y)


@pytest.mark.parametrize("code", [3, 11])
def test_pinned_memory_of_a_gpu_is_the_hosts(code):
    x = Foreign(X)
    x.__dlpack_device__ = lambda: (code, 0)
    assert np.array_equal(chain().build("numpy")(x)["y"], abs(2 - X))


def test_an_output_that_exports_a_copy_is_refused():
    class Copying:
        __dlpack_device__ = X.__dlpack_device__

        def __dlpack__(self, **options):
            return X.__dlpack__(**options | {"copy": True})

    with pytest.raises(hg.ExecutionError, match="exports only a copy"):
        chain().build("numpy").execute({"x": X, "y": Copying()})


def test_a_type_that_dlpack_cannot_carry_is_only_read():
    class Refusing(Standard):  # as NumPy's own arrays are, unless it is new
        def __dlpack__(self, **options):
            raise BufferError

    x = Refusing(X.astype(ml_dtypes.bfloat16))
    plan = chain(x).build("numpy")
    assert np.array_equal(plan(x)["y"].array, abs(2 - X))
    with pytest.raises(hg.ExecutionError, match="read-only"):
        plan.execute({"x": x, "y": Refusing(x.array.copy())})


def test_a_constant_comes_from_any_library_and_rank():
    torch = need_module("torch")
    for value in (np.float32(3), np.array(3, np.float32), torch.tensor(3.0), Foreign(np.full(1, 3, np.float32))):
        data = hg.Graph().constant(value).data
        assert (data.tolist(), data.dtype, data.flags.writeable) == ([3], np.float32, False)
    for value in ([1.0], np.zeros((0, 2)), np.zeros(2, complex)):
        with pytest.raises(hg.HipgraphError):
            hg.Graph().constant(value)


def test_the_stride_of_a_size_one_axis_means_nothing():
    plan = chain(np.zeros((1, 1, 2), np.float32)).build("numpy")
    for strides in ((4, 4, 4), (396, 28, 4), (-3, 0, 4)):
        x, y = (np.lib.stride_tricks.as_strided(np.float32([5, 9]), (1, 1, 2), strides) for _ in "xy")
        plan.execute({"x": x, "y": y})
        assert y.tolist() == [[[3, 7]]]


def test_misaligned_arrays_work_after_aligned_ones(engine):
    plan = chain(np.zeros(64, np.float32)).build(engine)
    for start in (0, 1, 4, 3, 0):
        x, y = (HOST.allocate(320).view(np.float32) for _ in "xy")
        x[...], y[...], inside = whole(80), 99, slice(start, start + 64)
        wanted = y.copy()
        wanted[inside] = abs(2 - x[inside])
        plan.execute({"x": x[inside], "y": y[inside]})
        assert np.array_equal(y, wanted)


def test_the_copy_of_an_input_at_an_odd_address_keeps_its_strides():
    x = np.frombuffer(bytearray(193), np.float32, offset=1).reshape(6, 8)[::-1, ::2]
    x[...] = whole(6, 4)
    assert np.array_equal(chain(x).build("numpy")(x)["y"], abs(2 - x))


def misaligned(array):
    copy = HOST.allocate(array.nbytes + 4)[4:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def test_an_array_that_is_only_copied_needs_no_alignment(install):
    mock = install(Mock("mock", Card()))
    assert np.array_equal(chain().build()(misaligned(X))["y"], abs(2 - X))
    assert len(mock.built) == 1


def test_an_engine_that_needs_alignment_is_asked_again(install):
    class Vectorised(Mock):
        takes_size_arguments = True

        def support(self, node, graph, device):
            return Support.yes(1) if graph.inputs[0].alignment == 16 else Support.no("it needs aligned arrays")

    install(Vectorised("vectorised"))
    install(Mock("plain", rank=0))
    g = chain(is_override_shape_enabled=True)
    assert np.array_equal(g.build()(misaligned(X[:3]))["y"], abs(2 - X[:3]))
    with pytest.raises(hg.NotSupportedError, match="it needs aligned arrays"):
        g.build("vectorised")(misaligned(X))


def scaled():
    g = hg.Graph()
    scale = g.tensor(data_type="float", name="scale").set_as_runtime_parameter()
    shift = g.tensor(data_type="int32", name="shift").set_as_runtime_parameter()
    (g.tensor_like(X, name="x") * scale + shift).set_output().set_name("y")
    return g


def test_scalars_change_from_call_to_call(engine):
    plan, y = scaled().build(engine), np.zeros_like(X)
    bound = plan.bind({"scale": 8, "shift": -1, "x": X, "y": y})
    for scale, shift in [(2.0, 1), (-0.5, np.int8(3)), (ml_dtypes.bfloat16(4), True), (np.ones(1), np.array(7))]:
        assert np.array_equal(plan(scale, shift, X)["y"], X * np.float32(scale) + shift)
        bound()
        assert np.array_equal(y, X * 8 - 1)


@pytest.mark.parametrize(
    "wrong",
    [{"shift": 1.5}, {"shift": 2**31}, *({"scale": v} for v in ("2", np.str_("2"), np.complex64(2), np.ones(2), None))],
    ids=repr,
)
def test_a_scalar_must_be_a_number_of_its_type(wrong):
    with pytest.raises(hg.ExecutionError, match=f"tensor '{next(iter(wrong))}'"):
        scaled().build("numpy")({"scale": 1, "shift": 1, "x": X} | wrong)


def test_threads_share_a_plan(engine):
    g = hg.Graph(is_override_shape_enabled=True)
    weights = whole(16, 16)
    w = g.constant(weights)
    (g.tensor((8, 16), data_type="float") @ w @ w).set_output().set_name("y")
    plan = g.build(engine)

    def is_right(seed):
        x = whole(1 + seed % 8, 16, seed=seed)
        return np.array_equal(plan(x)["y"], x @ weights @ weights)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(is_right, range(300)))


def test_calls_in_flight_together_have_their_own_arenas(install):
    barrier = threading.Barrier(3, timeout=60)

    class Lockstep(list):
        def append(self, stream):
            barrier.wait()

    install(Mock("mock", Card())).streams = Lockstep()
    plan, inputs = chain().build(), [whole(4, 6, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for x, results in zip(inputs, pool.map(plan, inputs), strict=True):
            assert np.array_equal(results["y"], abs(2 - x))
