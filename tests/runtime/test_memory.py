"""The arena of intermediates, and the caller's workspace."""

import itertools

import numpy as np
import pytest
from runtime.mocks import Card, Mock, chain, whole

import hipgraph as hg
from hipgraph.plugin import HOST, TensorInfo
from hipgraph.runtime.arena import ALIGNMENT, plan_arenas

X = whole(4, 6)


@pytest.mark.parametrize("seed", range(40))
def test_live_tensors_never_overlap_and_dead_ones_are_reused(seed):
    rng = np.random.default_rng(seed)
    tensors = [TensorInfo.scratch(int(2 ** rng.uniform(0, 16))) for _ in range(120)]
    lives = {tensor: range(start, start + rng.integers(1, 12)) for start, tensor in enumerate(tensors)}
    steps = range(max(life.stop for life in lives.values()))
    uses = [[t for t, life in lives.items() if step in (life[0], life[-1])] for step in steps]
    ((offsets, nbytes),) = plan_arenas(uses)
    peak = 0
    for step in steps:
        spans = sorted((offsets[t], offsets[t] + t.nbytes) for t, life in lives.items() if step in life)
        assert all(start % ALIGNMENT == 0 and end <= nbytes for start, end in spans)
        assert all(low[1] <= high[0] for low, high in itertools.pairwise(spans))
        peak = max(peak, sum(end - start + ALIGNMENT for start, end in spans))
    assert nbytes <= 2 * peak


def test_neighbouring_holes_merge():
    small, large = [TensorInfo.scratch(ALIGNMENT) for _ in range(3)], TensorInfo.scratch(3 * ALIGNMENT)
    pin = TensorInfo.scratch(1)
    assert plan_arenas([[*small, pin], small[:1], small[1:2], [large, pin]])[0].nbytes == 4 * ALIGNMENT


def test_a_small_tensor_does_not_strand_the_hole_before_it():
    first, middle, last = (TensorInfo.scratch(size * ALIGNMENT) for size in (3, 1, 4))
    for uses in ([first], [first, middle], [middle, last]), ([last], [last, middle], [middle, first]):
        assert plan_arenas(uses)[0].nbytes == 5 * ALIGNMENT


def test_a_chain_needs_room_for_two_tensors(install):
    install(Mock("mock"))
    g = hg.Graph()
    y = g.tensor((ALIGNMENT,), data_type="float")
    for _ in range(50):
        y = -y
    y.set_output()
    assert g.build().workspace_size == 2 * 4 * ALIGNMENT


def test_a_workspace_replaces_the_plans_own_arena(install):
    card = install(Mock("mock", Card())).device
    plan, y = chain().build(), card.hold(np.zeros_like(X))
    card.allocations.clear()
    for _ in range(2):
        workspace = card.hold(np.zeros(plan.workspace_size, np.uint8))
        plan.execute({"x": card.hold(X), "y": y}, workspace)
        assert workspace.block.any()
        assert np.array_equal(y.get(), abs(2 - X))
    assert card.allocations == []


def test_workspace_size_suffices_even_for_a_call_that_stages_host_arrays(install):
    card, g = install(Mock("mock", Card())).device, hg.Graph()
    (-g.abs(g.tensor_like(X, name="x"))).set_output().set_name("y")
    plan, y = g.build("mock"), np.zeros_like(X)
    plan.execute({"x": X, "y": y}, card.hold(np.zeros(plan.workspace_size, np.uint8)))
    assert np.array_equal(y, -abs(X))


def test_a_plan_that_needs_no_workspace_takes_an_empty_one():
    plan, y = chain().build("numpy"), np.zeros_like(X)
    assert plan.workspace_size == 0
    plan.execute({"x": X, "y": y}, np.empty(0, np.uint8))
    assert np.array_equal(y, abs(2 - X))


def test_a_workspace_may_hold_junk_and_nothing_beyond_it_is_written(engine):
    g, x = hg.Graph(), whole(8, 8)
    square = (tensor := g.tensor_like(x, name="x")) @ tensor
    (square @ square).set_output().set_name("y")
    plan, y = g.build(engine), np.zeros_like(x)
    if plan.device is HOST:
        block = HOST.allocate(plan.workspace_size + 64)
        block.fill(0xFF)
        plan.execute({"x": x, "y": y}, block[:-64])
        assert (block[-64:] == 0xFF).all()
    else:
        with pytest.raises(hg.ExecutionError, match="the workspace is on device cpu"):
            plan.execute({"x": x, "y": y}, HOST.allocate(plan.workspace_size))
        plan.execute({"x": x, "y": y})
    assert np.array_equal(y, x @ x @ x @ x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda block: block[128:639], "the workspace has 511 bytes, but the plan needs 512"),
        (lambda block: block[:0], "the workspace has 0 bytes"),
        (lambda block: block[129:], "aligned to 16 bytes"),
        (lambda block: block[128::2], "dense"),
        (lambda block: np.broadcast_to(block[128:], (1920,)), "writable"),
        (lambda block: block, "'workspace' overlaps the one for 'x'"),
        (lambda block: Card().hold(block), "the workspace is on device card:0, but the plan runs on cpu"),
        (lambda block: 512, "got int"),
    ],
)
def test_a_bad_workspace_is_refused(install, make, message):
    install(Mock("mock"))
    block, y = HOST.allocate(2048), np.zeros_like(X)
    with pytest.raises(hg.HipgraphError, match=message):
        chain().build().execute({"x": block[:96].view(np.float32).reshape(4, 6), "y": y}, make(block))
    assert not y.any()


@pytest.mark.parametrize("seed", range(10))
def test_arenas_keep_within_a_devices_limit(seed):
    rng = np.random.default_rng(seed)
    tensors = [TensorInfo.scratch(int(rng.integers(1, 4097))) for _ in range(60)]
    uses = [tensors[step : step + 8] for step in range(60)]
    arenas = plan_arenas(uses, 4096)
    assert max(arena.nbytes for arena in arenas) <= 4096 and len(arenas) <= 8
    starts = {t: 4096 * number + start for number, arena in enumerate(arenas) for t, start in arena.offsets.items()}
    for live in uses:
        spans = sorted((starts[t], starts[t] + t.nbytes) for t in live)
        assert all(low[1] <= high[0] for low, high in itertools.pairwise(spans))
