"""Steps run side by side only if neither touches bytes that the other writes."""

import random
from itertools import combinations, pairwise, product

import numpy as np
import pytest
from needs import need, need_module

import hipgraph as hg
from hipgraph.plugin import DataType, Step, TensorInfo
from hipgraph.runtime.arena import plan_arenas


@pytest.fixture
def branches():
    return need_module("hipgraph_cupy.branches")


def tensor(size=1000):
    return TensorInfo((size,), (1,), DataType.UINT8)


def laid_out(steps):
    (arena,) = plan_arenas([[*step.reads, *step.writes] for step in steps])
    return arena


def ancestors_of(waits):
    found = []
    for direct in waits:
        found.append({step for earlier in direct for step in (earlier, *found[earlier])})
    return found


@pytest.mark.parametrize("keeps_bytes", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_steps_that_share_written_bytes_are_ordered(seed, keeps_bytes, branches):
    pick, made, steps = random.Random(seed), [tensor()], []
    for _ in range(60):
        reads = pick.choices(made[-pick.choice([2, 6, 40]) :], k=pick.randint(0, 2))
        made.append(tensor(pick.randint(1, 3000)))
        steps.append(Step("", reads, [pick.choice(made[-3:]) if pick.random() < 0.1 else made[-1]], None))
    planned = branches.keeping_bytes(steps) if keeps_bytes else steps
    offsets = laid_out(planned).offsets
    ancestors = ancestors_of(branches.predecessors(planned, offsets))
    apart = [(i, j) for i, j in combinations(range(len(steps)), 2) if i not in ancestors[j]]
    assert apart
    for i, j in apart:
        for writer, other in ((steps[i], steps[j]), (steps[j], steps[i])):
            for a, b in product(writer.writes, [*other.reads, *other.writes]):
                assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]


def test_the_arena_leaves_two_branches_apart(branches):
    x, a1, a2, b1, b2, y = (tensor() for _ in range(6))
    flows = [([x], a1), ([a1], a2), ([x], b1), ([b1], b2), ([a2, b2], y)]
    steps = branches.keeping_bytes([Step("", reads, [result], None) for reads, result in flows])
    assert branches.predecessors(steps, laid_out(steps).offsets) == [[], [0], [], [2], [3, 1]]


def test_a_chain_takes_no_more_memory(branches):
    tensors = [tensor() for _ in range(30)]
    steps = [Step("", [a], [b], None) for a, b in pairwise(tensors)]
    assert laid_out(branches.keeping_bytes(steps)).nbytes == 2 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_replays_and_a_callers_capture_give_the_bits_of_launches_in_order(seed):
    need(any(s.name == "cupy" and s.available for s in hg.engines()), "engine cupy is unavailable", "gpu")
    import cupy

    pick, rng, g = random.Random(seed), np.random.default_rng(seed), hg.Graph()
    values = [g.tensor((512, 256), data_type="half", name="x")]
    for _ in range(24):
        width = pick.choice([32, 256, 2048])  # so that branches end out of order
        dims = (256, width), (width, 256)
        up, down = (g.constant(rng.normal(0, dim[0] ** -0.5, dim).astype("half")) for dim in dims)
        values.append(g.tanh(pick.choice(values[-5:]) @ up @ down + pick.choice(values[-9:])))
    g.concat(values[2::2], axis=0).set_output().set_name("y")
    plan, stream = g.build("cupy"), cupy.cuda.Stream(non_blocking=True)
    with stream:
        x, source = (cupy.asarray(rng.normal(size=(512, 256)).astype("half")) for _ in range(2))
        expected = plan(x=source)["y"].get()  # a first call launches in order
        for _ in range(20):
            plan(x=x)
            np.testing.assert_array_equal(plan(x=source)["y"].get(), expected)
        y, copy = (cupy.zeros(expected.shape, expected.dtype) for _ in range(2))
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
        x[...] = source
        plan.execute({"x": x, "y": y})
        copy[...] = y
        stream.end_capture().launch(stream)
        np.testing.assert_array_equal(copy.get(), expected)
