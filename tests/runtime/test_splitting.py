"""Graphs that span engines and devices."""

import numpy as np
import pytest
from runtime.mocks import Card, Mock, Provider, StreamedCard, chain, whole

import hipgraph as hg
from hipgraph.plugin import HOST
from hipgraph.runtime.discovery import provider_registered
from hipgraph.testing.cases.case import LAYOUTS, laid_out

X = whole(4, 6)


def test_a_diamond_is_cut_so_that_no_part_waits_for_itself(install):
    mock, g = install(Mock("mock", Card(), only={"top", "left", "bottom"})), hg.Graph()
    top = g.neg(g.tensor_like(X), name="top")
    g.sub(g.abs(top, name="left"), g.relu(top, name="right"), name="bottom").set_output().set_name("y")
    plan = g.build(["mock", "numpy"])
    assert mock.built == [["top", "left"], ["bottom"]]
    assert np.array_equal(plan(X)["y"], np.maximum(X, 0))
    assert mock.device.copies == ["up", "down", "up", "down"]


def test_independent_branches_make_one_part_for_each_engine(install):
    mock, g = install(Mock("mock", only={"even"})), hg.Graph()
    x = g.tensor_like(X)
    for name in ["even", "odd"] * 3:
        g.neg(x, name=name).set_output()
    g.build()
    assert mock.built == [["even"] * 3]


def test_constants_are_uploaded_once_and_arrays_on_the_device_never(install):
    card, g = install(Mock("mock", Card())).device, hg.Graph()
    x = g.tensor_like(card.hold(X))
    (x * g.constant(X) + x).set_output().set_name("y")
    plan = g.build()
    for _ in range(2):
        assert np.array_equal(plan(card.hold(X))["y"].get(), X * X + X)
    assert card.copies == ["up"]
    assert np.array_equal(plan(X)["y"], X * X + X)
    assert card.copies == ["up", "up", "down"]


def test_a_constant_is_read_from_its_device(install):
    card, g = install(Mock("mock", Card())).device, hg.Graph()
    (-g.constant(card.hold(laid_out(X, "gaps")))).set_output().set_name("y")
    assert np.array_equal(g.build("numpy")()["y"], -X)


def test_engines_on_one_device_copy_nothing_between_them(install):
    card = Card()
    install(Mock("first", card, only={"a", "c"}))
    install(Mock("second", card, only={"b"}))
    plan = chain().build()
    card.copies.clear()
    assert np.array_equal(plan(card.hold(X))["y"].get(), abs(2 - X))
    assert card.copies == []


@pytest.mark.parametrize("form", LAYOUTS)
def test_every_layout_crosses_devices(install, form):
    install(Mock("first", Card("card:0"), only={"a"}))
    install(Mock("second", Card("card:1"), only={"c"}))
    x = laid_out(whole(2, 3, 4, 5), form)
    assert np.array_equal(chain(x).build(["first", "second", "numpy"])(x)["y"], abs(2 - x))


@pytest.mark.parametrize(("writer", "home"), [("mock", "cpu"), ("numpy", "card"), ("other", "card")])
def test_an_output_from_another_device_keeps_what_lies_in_its_gaps(install, writer, home):
    card = install(Mock("mock", Card("card:0"))).device
    install(Mock("other", Card("card:1")))
    g, block = chain(), whole(47, seed=ord(writer[0]))  # so that no freed block holds the same
    g.outputs[0].set_stride((12, 2))
    y = np.ndarray((4, 6), np.float32, block, 0, (48, 8))
    wanted, given = block.copy(), card.hold(y) if home == "card" else y
    wanted[::2] = abs(2 - X).flat
    g.build([writer, "mock"]).execute({"x": X, "y": given})
    assert np.array_equal(given.block.view(np.float32) if home == "card" else block, wanted)


def random_graph(rng, count):
    """Exact arithmetic, with several outputs, some of which later nodes read."""
    g = hg.Graph()
    arrays = [laid_out(whole(6, 6, seed=n), rng.choice(["packed", "transposed", "gaps", "reversed"])) for n in (1, 2)]
    pool = [*map(g.tensor_like, arrays), g.constant(whole(6, 6, seed=3))]
    for number in range(count):
        a, b = (pool[place] for place in rng.integers(max(len(pool) - 6, 0), len(pool), 2))
        mode, name = rng.choice(["add", "sub", "max", "transpose", "reduction"]), str(number)
        if mode == "transpose":
            pool.append(g.transpose(a, name=name))
        elif mode == "reduction":
            pool.append(g.reduction(a, "min", int(rng.integers(2)), name=name))
        else:
            pool.append(g.pointwise(str(mode), a, b, name=name))
        pool[-1].set_output(number == count - 1 or rng.random() < 0.25)
    return g, arrays


@pytest.mark.parametrize("seed", range(60))
def test_random_splits_agree_with_one_engine(install, seed):
    rng = np.random.default_rng(seed)
    g, arrays = random_graph(rng, 30)
    cards = [Card("card:0"), Card("card:1")]
    for name, device in {"p": cards[0], "q": cards[0], "r": cards[1], "s": HOST}.items():
        install(Mock(name, device, only={node.name for node in g.nodes if rng.random() < 0.25}))
    inputs = {tensor: array for tensor, array in zip(g.tensors, arrays, strict=False) if tensor.consumers}
    wanted, plan = g.build("numpy")(inputs), g.build([*"pqrs", "numpy"])
    for _ in range(3):
        placed = {t: cards[rng.integers(2)].hold(a) if rng.random() < 0.5 else a for t, a in inputs.items()}
        for key, result in plan(placed).items():
            assert np.array_equal(result if isinstance(result, np.ndarray) else result.get(), wanted[key])


def test_a_real_engine_shares_a_graph_with_a_device_and_the_host(engine):
    g, x = hg.Graph(), whole(4, 6)
    start = g.neg(g.tensor_like(x)).set_output().set_name("start")
    ends = g.abs(start, name="on card") + g.relu(start, name="on host")
    ends.set_output().set_name("y")
    with provider_registered(Provider(Mock("card", Card(), only={"on card"}), Mock("host", only={"on host"}))):
        plan = g.build(["card", "host", engine])
    assert set(plan.engines) == {"card", "host", engine}
    for values in (x, x[::-1].copy()):
        results = plan(values)
        assert np.array_equal(results["start"], -values)
        assert np.array_equal(results["y"], abs(values) + np.maximum(-values, 0))


def test_a_call_runs_on_the_given_stream_or_else_that_of_the_arrays_library(install):
    mock = install(Mock("mock", StreamedCard(), only={"a"}))
    host = install(Mock("host"))
    plan = chain().build(["mock", "host"])
    plan(X), plan(mock.device.hold(X)), plan(mock.device.hold(X), stream="mine")
    assert mock.streams == ["default", "the library's", "mine"]
    assert set(host.streams) == {None}


def test_each_stream_has_its_own_arena_and_a_captured_one_is_never_dropped(install):
    card = install(Mock("mock", StreamedCard())).device
    plan, x = chain().build(), card.hold(X)
    card.allocations.clear()
    for stream in ["first", "capture", "first", *map(str, range(40)), "capture"]:
        plan(x, stream=stream)
    assert len(card.allocations) == 42
    plan(x, stream="first")
    assert len(card.allocations) == 43


def test_a_device_that_fails_gives_an_error_and_the_plan_survives(install, monkeypatch):
    card = install(Mock("mock", Card())).device
    plan = chain().build()
    for method, message in [("allocate", "cannot allocate 512 bytes on card:0"), ("upload", "failed on card:0")]:
        with monkeypatch.context() as patch, pytest.raises(hg.ExecutionError, match=f"{message}: ZeroDivisionError"):
            patch.setattr(card, method, lambda *_: 1 / 0)
            plan(X)
    assert np.array_equal(plan(X)["y"], abs(2 - X))


def test_a_node_of_constants_is_built_with_its_reader(install):
    """In an earlier part it would be computed on every call, and its reader could not fold it."""
    main = install(Mock("main"))
    install(Mock("other", rank=20, only=["middle"]))
    g, x = hg.Graph(), whole(4, 6)
    weight = g.neg(g.constant(x), name="weight")
    y = g.abs(g.neg(g.tensor_like(x, name="x"), name="first"), name="middle")
    g.mul(y, weight, name="last").set_output().set_name("y")
    assert np.array_equal(g.build()(x=x)["y"], abs(x) * -x)
    assert main.built == [["first"], ["weight", "last"]]
