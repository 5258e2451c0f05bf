"""Autotuning, on a device whose clock counts what mock engines say their steps cost."""

from dataclasses import replace

import numpy as np
import pytest
from runtime.mocks import Card, Mock, chain, whole

import hipgraph as hg
from hipgraph.plugin import Knob, Support, TensorInfo

X = whole(4, 6)


class Clocked(Card):
    elapsed, timings = 0.0, 0

    def time(self, run, repeats):
        self.timings, start = self.timings + 1, self.elapsed
        for _ in range(repeats):
            run()
        return (self.elapsed - start) / repeats


class Priced(Mock):
    """`price(node, gear)` is the milliseconds that a step takes."""

    version = 1

    def __init__(self, name, device, rank, price, trials=()):
        super().__init__(name, device, rank)
        self.price, self.knobs = price, [Knob(f"{name}.gear", 0, trials=trials)]

    def library_versions(self):
        return self.version

    def build(self, part, device):
        gear = part.knobs[f"{self.name}.gear"]

        def priced(node):
            step, seconds = self._step(node), self.price(node.name, gear) / 1000

            def work(memory, stream):
                device.elapsed += seconds
                step.work(memory, stream)

            return replace(step, label=f"{node.name} in gear {gear}", work=work, nodes=[node])

        return [priced(node) for node in part.nodes]


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.setenv("HIPGRAPH_CACHE_DIR", str(tmp_path))
    return Clocked()


@pytest.fixture
def rivals(install, card):
    """The one that ranks lower is the faster on node 'b' alone."""
    high = install(Priced("high", card, 20, lambda node, gear: 2))
    return high, install(Priced("low", card, 10, lambda node, gear: 1 if node == "b" else 3))


def steps(plan):
    """Each step, after the name of its engine."""
    assert np.array_equal(plan(X)["y"], abs(2 - X))
    found = []
    for line in plan.explain().splitlines():
        if " runs " in line:
            engine = line.split()[0]
        elif line.startswith("  step: "):
            found.append(f"{engine}: {line.removeprefix('  step: ')}")
    return found


def owners(plan):
    return [step.partition(":")[0] for step in steps(plan)]


def test_each_group_goes_to_the_engine_that_runs_it_fastest(rivals):
    assert owners(chain().build()) == ["high"] * 3
    assert owners(chain().build(autotune=True)) == ["high", "low", "high"]


def test_each_group_gets_its_own_knob_value_unless_the_caller_set_it(install, card):
    install(Priced("one", card, 10, lambda node, gear: 1 if gear == "abc".index(node) else 2, trials=(1, 2)))
    assert steps(chain().build(autotune=True)) == ["one: a in gear 0", "one: b in gear 1", "one: c in gear 2"]
    assert {step[-1] for step in steps(chain().build(knobs={"one.gear": 1}, autotune=True))} == {"1"}


def test_a_named_or_preferred_engine_keeps_its_nodes(rivals):
    assert owners(chain().build("high", autotune=True)) == ["high"] * 3
    assert owners(chain(preferred_engine="high").build(autotune=True)) == ["high"] * 3
    assert owners(chain().build(["low", "high"], autotune=True)) == ["high", "low", "high"]


def test_a_gain_within_noise_changes_nothing(install, card):
    install(Priced("high", card, 20, lambda node, gear: 1))
    install(Priced("low", card, 10, lambda node, gear: 0.99))
    assert owners(chain().build(autotune=True)) == ["high"] * 3


def test_winners_are_remembered_by_graph_device_and_versions(rivals, card):
    def is_timed(example=X):
        before = card.timings
        assert chain(example).build(device=card.id, autotune=True).engines == ["high", "low"]
        return card.timings > before

    assert is_timed()
    assert not is_timed()
    assert is_timed(whole(5, 6))
    rivals[1].version = 2
    assert is_timed()
    card.name = "another model"
    assert is_timed()
    assert not is_timed()


def test_a_candidate_that_cannot_build_is_named_and_left_out(install, card):
    install(Priced("sound", card, 20, lambda node, gear: 2))
    install(Priced("broken", card, 10, lambda node, gear: 1 / 0))
    with pytest.warns(UserWarning, match="broken on card:0 failed to build .*ZeroDivisionError"):
        assert owners(chain().build(autotune=True)) == ["sound"] * 3


def test_an_engine_that_cannot_tell_its_versions_does_not_stop_the_others(rivals):
    rivals[0].library_versions = lambda: 1 / 0
    with pytest.warns(UserWarning, match="high cannot tell its versions: ZeroDivisionError"):
        assert owners(chain().build(autotune=True)) == ["high", "low", "high"]


def test_winners_keep_to_the_workspace_limit(rivals):
    plain = rivals[1]._step
    rivals[1]._step = lambda node: replace(plain(node), writes=[*node.outputs.values(), TensorInfo.scratch(10**6)])
    for limit, engines in (10**4, ["high"]), (10**7, ["high", "low"]):
        assert chain().build(knobs={"global.workspace_size_limit": limit}, autotune=True).engines == engines


def test_a_remembered_winner_may_decline_a_graph_that_looks_the_same(rivals):
    def adding(number):
        g = hg.Graph()
        g.add(g.neg(g.tensor((4, 6), data_type="float"), name="a"), number, name="b").set_output()
        return g

    def only_together(node, graph, device):
        return Support.yes(20, graph.nodes) if node.name == "b" else Support.no("it starts at b")

    def only_twos(node, graph, device):
        return Support.yes(10) if node.name == "a" or node.inputs["in_1"].value == 2 else Support.no("it adds 2")

    rivals[0].support, rivals[1].support, rivals[1].price = only_together, only_twos, lambda node, gear: 1
    assert adding(2).build(autotune=True).engines == ["low"]
    assert adding(3).build(autotune=True).engines == ["high"]


def test_a_rank_that_is_no_number_costs_only_its_engine(install, card):
    install(Mock("sound", card, 10))
    install(Mock("broken", card, "high"))
    assert chain().build().engines == ["sound"]
    assert "not a number" in next(v.reason for v in chain().check_support() if v.engine == "broken")


def test_an_engine_is_not_asked_where_its_highest_rank_cannot_win(install, card):
    install(Mock("high", card, 20, only=["a", "c"]))
    slow = install(Mock("slow", card, 10))
    slow.highest_rank = lambda node, graph: 10
    assert chain().build().engines == ["high", "slow"]
    assert slow.asked == ["b"]


def test_a_guest_runs_on_the_devices_of_its_host_or_says_why_not(install, card):
    guest = install(Mock("guest", card, 30, only=["b"]))
    guest.guest_of, guest.devices = "owner", None
    assert "devices of owner, which is unavailable" in next(s.reason for s in hg.engines() if s.name == "guest")
    install(Mock("owner", card, 20))
    plan = chain().build()
    assert np.array_equal(plan(X)["y"], abs(2 - X))
    assert (plan.engines, card.copies.count("down")) == (["owner", "guest"], 1)


def test_a_candidate_that_fails_on_scratch_inputs_is_named_and_left_out(install, card):
    install(Priced("sound", card, 20, lambda node, gear: 2))
    fussy = install(Priced("fussy", card, 10, lambda node, gear: 1))
    fussy.streams = None  # its steps append to this
    with pytest.warns(UserWarning, match="could not time .* in fussy on card:0"):
        assert owners(chain().build(autotune=True)) == ["sound"] * 3


def test_a_rival_is_timed_on_a_group_that_spans_several_steps_of_the_owner(install, card):
    install(Priced("high", card, 20, lambda node, gear: 2))
    fuser = install(Priced("fuser", card, 10, lambda node, gear: 1))

    def support(node, graph, device):
        group = [other for other in graph.nodes if other.name in "ab"]
        return Support.yes(10, group) if len(group) == 2 and node in group else Support.no("only a with b")

    fuser.support = support
    assert owners(chain().build(autotune=True)) == ["fuser", "fuser", "high"]
