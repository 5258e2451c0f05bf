"""The pipelined kernels, which by default take only large problems, on small and awkward ones."""

import random
from dataclasses import replace

import numpy as np
import pytest
from needs import need
from providers.emulation import emulating
from providers.test_cupy_compiles import check_programs, gpu  # noqa: F401

import hipgraph as hg
from hipgraph.plugin import GraphView
from hipgraph.testing.agreement import assert_agree
from hipgraph.testing.cases import ALL
from hipgraph.testing.cases.case import Case, cases
from hipgraph.testing.guard import run

CASES = [f"sdpa-{name}" for name in ("plain", "causal", "window", "bias", "lengths", "dropout", "decode", "empty-rows")]
CASES += ["sdpa_paged-prefill", "sdpa_ragged-packed", "sdpa_epilogue-rows"]
CASES += ["matmul-large-ragged-left", "conv-3x3-tiles", "shortcut_convolution-2"]
KNOBS = {"cupy.pipeline": "always", "cupy.window": "never"}
EMULATED = {}


def random_case(seed):
    """Attention, a linear layer or a convolution, with edges anywhere. Some have more tiles than the GPU has cores."""
    g, pick = Case(f"pipeline-{seed}"), random.Random(seed)
    kind, dtype = seed % 3, pick.choice(["float16", "bfloat16"])
    is_large, depth, columns = seed % 4 == 3, 8 * pick.randint(2, 25), 8 * pick.randint(1, 40)
    if kind == 0:
        heads, head, value_head = 70 if is_large else 2, 8 * pick.randint(1, 16), 8 * pick.randint(1, 16)
        queries, keys = pick.randint(64, 520), pick.randint(2, 520)
        q, k, v = (g.draw((1, heads, *dim), dtype) for dim in ((queries, head), (keys, head), (keys, value_head)))
        bounds = {side: pick.choice([None, 0, 150]) for side in ("left_bound", "right_bound")}
        g.outs(g.sdpa(q, k, v, generate_stats=True, **bounds))
        return g, g.arrays
    if kind == 1:
        x = g.draw((pick.randint(1, 3), pick.randint(2, 300) + 30000 * is_large, depth), dtype)
        w = g.draw((depth, columns), dtype, pick.choice(["packed", "transposed"]), spread=depth**-0.5)
        y, form = x @ w + g.draw((columns,), dtype), "packed"
    else:
        taps, form = (pick.randint(1, 3), pick.randint(1, 3)), "channels_last"
        x = g.draw((pick.randint(1, 3) + 90 * is_large, depth, pick.randint(4, 30), pick.randint(4, 30)), dtype, form)
        w = g.draw((columns, depth, *taps), dtype, spread=(depth * np.prod(taps)) ** -0.5, constant=True)
        settings = {"padding": [pick.randint(0, n - 1) for n in taps], "stride": pick.randint(1, 2)}
        y = g.conv_fprop(x, w, **settings)
        if seed % 2:
            dy = g.draw(y.dim, dtype, form, spread=np.prod(y.dim[::2]) ** -0.5)
            g.out(g.conv_wgrad(dy, x, output_dim=w.dim, **settings))
    g.out(g.relu(y + g.draw(y.dim, dtype, form)))
    return g, g.arrays


@cases([()], EMULATED)
def causal_attention(g):
    """No size is a whole number of blocks or panels, and the last tile's keys lap their ring."""
    q, k, v = (g.draw((1, 2, *dim), "bfloat16") for dim in ((270, 72), (261, 72), (261, 88)))
    g.outs(g.sdpa(q, k, v, generate_stats=True, right_bound=0))


@cases([()], EMULATED)
def convolution_with_residual(g):
    x = g.draw((2, 72, 13, 18), "float16", "channels_last")
    y = g.conv_fprop(x, g.draw((40, 72, 3, 3), "float16", spread=0.04, constant=True), padding=1, stride=(1, 2))
    g.out(g.relu(y + g.draw(y.dim, "float16", "channels_last")))


@cases([()], EMULATED)
def turned_operand(g):
    """The right operand's terms lie apart, and its tile has two panels."""
    g.out(g.draw((2, 70, 88), "bfloat16") @ g.draw((88, 104), "bfloat16", spread=0.1) + g.draw((104,), "bfloat16"))


@cases([()], EMULATED)
def weight_gradient(g):
    """Both operands are turned."""
    x, dy = (g.draw((2, channels, 9, 7), "float16", "channels_last") for channels in (16, 72))
    g.out(g.conv_wgrad(dy, x, output_dim=(72, 16, 3, 3), padding=1))


@cases([()], EMULATED)
def many_tiles(g):
    """Each side of each group takes several, and only one group has a tile in the last lap."""
    g.out(g.draw((300, 136), "float16") @ g.draw((136, 88), "float16", "transposed", spread=0.1))


def made(case):
    return random_case(case) if isinstance(case, int) else ALL[case]()


def build(graph, **knobs):
    need(any(s.name == "cupy" and s.available for s in hg.engines()), "engine cupy is unavailable", "gpu")
    plan = graph.build("cupy", knobs=KNOBS | knobs)
    assert "pipeline of" in plan.explain()
    return plan


@pytest.fixture
def emulator():
    """With two cores, even a small problem gives a group several tiles."""
    with emulating(cores=2, pipeline_use="always", window_use="never") as build:
        yield build


@pytest.mark.parametrize("gpu", ["sm_90"], indirect=True)
@pytest.mark.parametrize("case", ["sdpa-lengths", "sdpa-dropout", "shortcut_convolution-2", *range(3)])
def test_cases_compile(case, gpu):  # noqa: F811
    programs = replace(gpu, pipeline_use="always", window_use="never").compile(GraphView.of(made(case)[0]).pruned())
    check_programs(gpu, programs)
    assert any("pipeline of" in kernel.schedule for kernel, _ in programs)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*CASES, *range(36)])
def test_cases_agree_with_numpy(case, monkeypatch):
    from hipgraph_cupy.pipeline import choice

    pick = random.Random(case).choice  # small problems would all get the smallest tile
    monkeypatch.setattr(choice, "choose_tile", lambda problem, loaded, _: pick(choice.fitting_tiles(problem, loaded)))
    graph, inputs = made(case)
    assert_agree(graph, run(build(graph), inputs), graph.build("numpy")(inputs))


@pytest.mark.parametrize(
    ("case", "rows", "columns"),
    [
        ("causal_attention", 128, 128),
        ("sdpa-lengths", 128, 128),
        ("convolution_with_residual", 128, 64),
        ("turned_operand", 64, 96),
        ("weight_gradient", 128, 64),
        ("shortcut_convolution-2", 64, 64),  # a pair of products
        ("many_tiles", 64, 32),
    ],
)
def test_emulated_cases_agree_with_numpy(case, rows, columns, emulator, monkeypatch):
    from hipgraph_cupy.pipeline import choice

    monkeypatch.setattr(choice, "choose_tile", lambda *_: choice.Tile(rows, columns))
    graph, inputs = (ALL | EMULATED)[case]()
    plan = emulator(graph)
    assert "in 1 step" in plan.explain()  # so OpenCL does none of it
    assert f"pipeline of {rows}x{columns}" in plan.explain()
    assert_agree(graph, run(plan, inputs), graph.build("numpy")(inputs))


def check_one_plan_takes(sizes, build):
    """`sizes` are pairs of a batch and a sequence length. The plan is built for the first."""
    rng = np.random.default_rng(0)
    weight = (rng.standard_normal((64, 64)) / 8).astype(np.float16)

    def network(x, **settings):
        g = hg.Graph(**settings)
        k = g.tensor_like(x, name="x")
        q = k @ g.transpose(g.constant(weight))
        q.set_output().set_name("q")
        g.sdpa(k, k, k, right_bound=0)[0].set_output().set_name("y")
        return g

    inputs = [rng.standard_normal((n, 4, s, 64)).astype(np.float16) for n, s in sizes]
    plan = build(network(inputs[0], is_override_shape_enabled=True))
    assert plan.explain().count("pipeline of") == 2
    for x in inputs:
        results, expected = plan(x=x), network(x).build("numpy")(x=x)
        for name in "qy":
            np.testing.assert_allclose(results[name], expected[name], rtol=2e-3, atol=2e-3)


@pytest.mark.gpu
def test_one_plan_takes_smaller_batches_and_sequences():
    check_one_plan_takes([(15, 700), (2, 130), (11, 515), (3, 70)], build)


def test_one_emulated_plan_takes_smaller_batches_and_sequences(emulator):
    check_one_plan_takes([(2, 150), (1, 130), (2, 70)], emulator)
