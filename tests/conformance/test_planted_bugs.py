"""The kit can fail: each engine here has one bug, and fails a case that the engine without it passes."""

import shlex

import pytest
from conformance import toys

from hipgraph.cli import main

# The case, and what its failure says.
WRONG_VALUES = {
    toys.DropsNan: ("max_pool_keeps_nan", "instead of [nan]"),
    toys.LastMaximumWins: ("pool-3x3-nhwc", "wrong"),
    toys.SumsInHalves: ("half_precision-float16", "[2048.0] instead of [4096]"),
    toys.OnePassVariance: ("variance_survives", "LayerNorm"),
    toys.UnpoolAdds: ("unpool_assigns", "[0.0, 18.0, 0.0] instead of [0, 9, 0]"),
    toys.AlwaysTopLeft: ("causal_diagonal", "[3.0] instead of [6]"),
    toys.IgnoresStrides: ("layouts-channels_last", "wrong"),
    toys.SkipsAnElement: ("scalars", "1 wrong"),
}
MISBEHAVIOURS = {
    toys.WritesPastTheEnd: ("binary-float32", "memory beside the elements"),
    toys.FillsGaps: ("layouts-gaps", "memory beside the elements"),
    toys.ChangesAnInput: ("sizes-one", "was changed"),
    toys.ScalesTheOldOutput: ("outer_broadcast", "other bits on a second run"),
    toys.Wobbles: ("matmul-long-k", "other bits on a second run"),
    toys.AssumesAlignment: ("unaligned", "past their alignment"),
    toys.UsesTheDefaultStream: ("streams", "wrong"),
    toys.CachesByDims: ("cache_keys", "wrong"),
    toys.FailsToBuild: ("sizes-one", "no kernel"),
    toys.FailsWhenAsked: ("sizes-one", "KeyError"),
}
BUGS = WRONG_VALUES | MISBEHAVIOURS


@pytest.mark.parametrize("pattern", sorted({pattern for pattern, _ in BUGS.values()}))
def test_the_engine_without_a_bug_passes(offer, kit, pattern):
    offer(toys.Toy())
    status, report = kit(pattern)
    assert (status, report["declined"], report["failed"]) == (0, 0, 0)


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_caught(offer, kit, capsys, bug):
    offer(bug())
    pattern, symptom = BUGS[bug]
    status, report = kit(pattern)
    failure = next(case for case in report["cases"] if case["outcome"] == "failed")
    assert status == 1 and not report["conforms"]
    assert symptom in failure["reason"]
    assert failure["replay"] in capsys.readouterr().out


@pytest.mark.parametrize("bug", WRONG_VALUES)
def test_the_printed_command_shows_the_bug_and_then_its_repair(offer, kit, monkeypatch, bug):
    offer(engine := bug())
    replay = next(case["replay"] for case in kit(BUGS[bug][0])[1]["cases"] if case["replay"])
    program, *arguments = shlex.split(replay)
    assert (program, main(arguments)) == ("hipgraph", 1)
    engine.__class__ = toys.Toy
    assert main(arguments) == 0


@pytest.mark.parametrize(
    ("bug", "pattern", "symptom"),
    [("TrustsItsCache", "disk_cache", "entries cut short"), ("DiesWithItsParent", "fork", "advise the 'spawn'")],
)
def test_a_bug_that_takes_several_processes_is_caught(install, kit, bug, pattern, symptom):
    install(bug)
    status, report = kit(pattern)
    assert status == 1
    assert symptom in report["cases"][0]["reason"]


def test_a_crash_costs_one_case(install, kit):
    install("Crashes")
    status, report = kit("half_precision", "--jobs", "1")
    assert status == 1
    assert [(case["outcome"], case["reason"]) for case in report["cases"]] == [
        ("passed", ""),
        ("failed", "the process died"),
    ]
    assert report["cases"][1]["replay"]
