"""Stages of one form are flattened once, which must give what flattening each would."""

import numpy as np
import pytest

import hipgraph as hg
from hipgraph import compiler
from hipgraph.compiler import ir
from hipgraph.compiler.passes.flatten import flatten
from hipgraph.compiler.passes.inline import inline_maps
from hipgraph.plugin import GraphView

CPU = compiler.Target(False, 2)


def product(g):
    return g.relu(g.tensor((8, 16)) @ g.tensor((16, 8)))


def gather_from_a_view(g):
    """Its offsets divide a loaded index."""
    x = g.reshape(g.transpose(g.tensor((4, 6))), (24,))
    return g.gather(x, g.tensor((5,), data_type="int32"))


def small_type(g):
    return g.cast(g.tensor((4, 8), data_type="fp8_e4m3") + g.tensor((1, 8)), "fp8_e5m2")


def shared_terms(g):
    y = g.tensor((4, 8))
    for _ in range(5):
        y = g.tensor((4, 8)) * g.tanh(y + y)
    return y


def stages_of(*blocks):
    g = hg.Graph(io_data_type="float")
    for block in blocks:
        block(g).set_output()
    return inline_maps(compiler.lower(GraphView.of(g), CPU))


@pytest.mark.parametrize("block", [product, gather_from_a_view, small_type, shared_terms])
def test_a_repeated_stage_is_rewritten_once_and_keeps_its_own_tensors(block):
    stages, rewritten = stages_of(block, block, block), []
    results = list(ir.once_per_form(stages, lambda stage: rewritten.append(stage) or flatten(stage)))
    assert len(rewritten) == len(stages) // 3
    for result, alone in zip(results, map(flatten, stages), strict=True):
        for name in ("form", "buffers", "writes", "scatters", "outer", "inner", "nodes", "stores"):
            assert getattr(result, name) == getattr(alone, name)


def test_reading_one_tensor_twice_is_another_form_than_reading_two(engine):
    g = hg.Graph(io_data_type="float")
    a, b = g.tensor((4,)), g.tensor((4,))
    outputs = [(left - right * 2).set_output() for left, right in ((a, b), (a, a), (b, a))]
    results = g.build(engine)(np.ones(4, np.float32), np.full(4, 3, np.float32))
    assert [results[y][0] for y in outputs] == [-5, -1, 1]


@pytest.mark.parametrize("block", [gather_from_a_view, shared_terms])
def test_inlining_lists_expressions_as_a_walk_would(block):
    (stage,) = stages_of(block)
    assert stage.exprs == ir.postorder(stage.roots)
