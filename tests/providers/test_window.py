"""The window kernel, which by default takes only large convolutions, on small and awkward ones."""

import random

import numpy as np
import pytest
from needs import need
from providers.emulation import emulating

import hipgraph as hg
from hipgraph.testing.agreement import assert_agree
from hipgraph.testing.cases import ALL
from hipgraph.testing.cases.case import Case
from hipgraph.testing.guard import run

CASES = [name for name in ALL if name.startswith(("window", "inverted_residual"))]
CASES += [f"conv-{name}" for name in ("3x3-tiles", "3x3-odd-channels", "3x3-stride", "stem", "one-channel", "reversed")]
EMULATED = [
    "window-3-channels",
    "window-row",
    "window-groups-of-8",
    "window_keeps_infinity_local-stem",
    "inverted_residual-stride",
]
SIZES = [(3, 19, 18), (2, 11, 7), (3, 17, 9)]
PLACES = ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)]


def random_case(seed):
    """A convolution of one of the kernel's three kinds, of any size, padding and layout."""
    g, pick = Case(f"window-{seed}"), random.Random(seed)
    kind, dtype = ("dense", "groups", "expanded")[seed % 3], pick.choice(["float16", "bfloat16"])
    taps = pick.randint(2, 5), pick.randint(1, 5)
    width = pick.choice([1, 3, 5, 8, 12, 24, 72] if kind == "dense" else [1, 1, 2, 4, 8, 16])
    filters = pick.randint(1, 80) if kind == "dense" else width * pick.randint(2, 48 // width)
    channels = {"dense": width, "groups": filters, "expanded": pick.choice([8, 13, 40])}[kind]
    dim = (pick.randint(1, 2), channels, pick.randint(5, 20), pick.randint(5, 12))
    x = g.whole(dim, -2, 2, dtype, pick.choice(["channels_last", "channels_last", "packed", "gaps"]))
    if kind == "expanded":  # in whole numbers, which every engine rounds alike
        widening, bias = (g.whole(dim, -2, 2, dtype, constant=True) for dim in ((filters, channels, 1, 1), (filters,)))
        x = g.relu(g.conv_fprop(x, widening, bias=bias))
    w = g.draw((filters, width, *taps), dtype, spread=(width * np.prod(taps)) ** -0.5, constant=pick.random() < 0.7)
    padding = {side: [pick.randint(0, n) for n in taps] for side in ("pre_padding", "post_padding")}
    g.out(g.conv_fprop(x, w, stride=[pick.randint(1, min(2, n)) for n in taps], **padding))
    return g, g.arrays


@pytest.fixture
def emulator():
    with emulating(cores=1, max_threads=256, window_use="always") as build:
        yield build


@pytest.fixture
def gpu():
    need(any(s.name == "cupy" and s.available for s in hg.engines()), "engine cupy is unavailable", "gpu")
    return lambda graph: graph.build("cupy", knobs={"cupy.window": "always"})


def on_gpu(case):
    return pytest.param("gpu", case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("place", "case"), [*(("emulator", case) for case in (*EMULATED, *range(6))), *map(on_gpu, (*CASES, *range(30)))]
)
def test_cases_agree_with_numpy(place, case, request):
    graph, inputs = random_case(case) if isinstance(case, int) else ALL[case]()
    plan = request.getfixturevalue(place)(graph)
    assert "window of" in plan.explain()
    assert_agree(graph, run(plan, inputs), graph.build("numpy")(inputs))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("between", ["mask", "table", "padded channels"])
def test_what_follows_an_expansion_may_need_more_than_its_sum_and_channel(between, place, request):
    g = Case(between)
    wide = g.conv_fprop(g.whole((2, 8, 6, 9), -1, 1, "float16"), g.whole((16, 8, 1, 1), -1, 1, "float16"))
    if between == "mask":
        wide = g.binary_select(wide, 0, g.draw((2, 1, 6, 9), "bool"))
    elif between == "table":
        wide = g.gather(g.whole((9,), -4, 4, "float16"), g.cast(g.relu(wide), "int32"))
    else:
        wide = g.pad(wide, (0, 2, 0, 0), (0, 1, 0, 0))
    g.out(g.conv_fprop(wide, g.whole((wide.dim[1], 1, 3, 3), -2, 2, "float16", constant=True)), exact=True)
    assert_agree(g, run(request.getfixturevalue(place)(g), g.arrays), g.build("numpy")(g.arrays))


@pytest.mark.parametrize("place", PLACES)
def test_one_plan_takes_smaller_batches_and_images(place, request):
    rng = np.random.default_rng(0)
    dense, widening, depthwise = (
        rng.integers(-1, 2, dim).astype(np.float16) for dim in ((48, 16, 3, 3), (32, 48, 1, 1), (32, 1, 3, 3))
    )

    def network(x, **settings):
        g = hg.Graph(**settings)
        y = g.relu(g.conv_fprop(g.tensor_like(x, name="x"), g.constant(dense), padding=1), upper_clip=2)
        y = g.conv_fprop(g.conv_fprop(y, g.constant(widening)), g.constant(depthwise), padding=1, stride=2)
        y.set_output().set_name("y")
        return g

    images = [rng.integers(-2, 3, (n, h, w, 16)).astype(np.float16).transpose(0, 3, 1, 2) for n, h, w in SIZES]
    plan = request.getfixturevalue(place)(network(images[0], is_override_shape_enabled=True))
    assert plan.explain().count("window of") == 2
    for x in images:
        np.testing.assert_array_equal(plan(x=x)["y"], network(x).build("numpy")(x=x)["y"])
