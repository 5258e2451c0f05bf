"""Attention whose results have a single row: one query for each head of k, or one key."""

import pytest
from providers.test_cupy_compiles import check_programs, gpu  # noqa: F401

from hipgraph.plugin import GraphView
from hipgraph.testing.agreement import assert_agree
from hipgraph.testing.guard import run


def one_query(g):
    q, k, v = (g.draw((2, 8, rows, 64), "float16") for rows in (1, 512, 512))
    g.outs(g.sdpa(q, k, v, generate_stats=True))


def one_key(g):
    """The sink takes part of the weight. Without it, dq and dk would be only rounding errors."""
    q, k, v, do = (g.draw((2, 2, rows, 64), "float16") for rows in (32, 1, 1, 32))
    o, stats = g.sdpa(q, k, v, generate_stats=True, sink_token=g.draw((1, 2, 1, 1)))
    g.outs([o, *g.sdpa_backward(q, k, v, o, do, stats)])


@pytest.mark.parametrize("network", [one_query, one_key])
def test_a_single_row_agrees_with_numpy(g, engine, network):
    network(g)
    assert_agree(g, run(g.build(engine), g.arrays), g.build("numpy")(g.arrays))


@pytest.mark.parametrize("network", [one_query, one_key])
def test_a_single_row_compiles_with_triton(g, gpu, network):  # noqa: F811
    network(g)
    programs = gpu.compile(GraphView.of(g).pruned())
    check_programs(gpu, programs)
    assert any("Triton" in kernel.schedule for kernel, _ in programs)
