"""The command and the pytest plugin, on engines that take little or nothing."""

import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from conformance import toys

from hipgraph.cli import main
from hipgraph.testing.cases import ALL
from hipgraph.testing.conformance import check
from hipgraph.testing.guard import run
from hipgraph.testing.subject import Subject


@pytest.mark.parametrize(
    ("engine", "taken", "left"),
    [
        (toys.ReluAndAdd, "residual_network-float32-packed", "unary-float16"),
        (toys.BytePools, "pool-2x2-uint8", "pool-2x2"),
        (toys.OnlyGroups, "quantized_conv-exact", "sizes-one"),
    ],
)
def test_a_small_engine_runs_its_share(offer, engine, taken, left):
    offer(engine())
    outcomes = [check(Subject("toy"), name).outcome for name in (taken, "pitfall-unaligned_arrays", left)]
    assert outcomes == ["passed", "passed", "declined"]
    assert check(Subject("toy", rest=None), left).outcome == "failed"


@pytest.mark.parametrize(
    "name",
    [
        "scalars",
        "sdpa_ragged-lengths",
        "quantized_conv-exact",
        "layouts-broadcast",
        "cast-bfloat16",
        "block_scale_ties",
    ],
)
def test_a_saved_case_is_the_case(offer, tmp_path, name):
    offer(toys.FailsToBuild())
    graph_file, *_, inputs_file, _ = shlex.split(check(Subject("toy"), name, tmp_path).replay)[2:]
    assert (
        main(["run", graph_file, "--engine", "numpy", "--inputs", inputs_file, "--outputs", str(tmp_path / "out.npz")])
        == 0
    )
    graph, inputs = ALL[name]()
    with np.load(tmp_path / "out.npz") as saved:
        for output, values in run(graph.build("numpy"), inputs).items():
            assert saved[output].tobytes() == values.tobytes()


def test_a_tensor_between_two_engines_is_guarded(offer):
    offer(toys.WritesPastTheEnd())
    assert "output 'between" in check(Subject("toy"), "reductions_feed_each_other-0").reason


def test_another_engine_may_take_the_rest(offer, kit):
    class Rest(toys.Toy):
        name = "rest"

        def compute(self, node, inputs):
            ran.append(node.op.mode.name)
            return super().compute(node, inputs)

    ran, small, rest = [], toys.ReluAndAdd(), Rest()
    rest.board = small.board
    small.hipgraph_engines = toys.hookimpl(lambda: [small, rest])
    offer(small)
    assert kit("binary-float32", "--with", "rest")[0] == 0
    assert "MUL" in ran and "ADD" not in ran


def test_the_outcomes_are_counted_apart(offer, kit, capsys, tmp_path):
    offer(toys.ReluAndAdd())
    status, report = kit("unary-*float")
    assert status == 0
    assert capsys.readouterr().out == "toy on board:0: 1 passed, 3 declined, 0 failed\n"
    assert (report["conforms"], report["passed"], report["declined"], report["failed"]) == (True, 1, 3, 0)
    assert "does not take half" in report["cases"][1]["reason"]
    assert os.listdir(tmp_path) == ["report.json"]


def test_an_engine_that_declines_everything_fails(offer, kit, capsys):
    offer(toys.Idle())
    status, report = kit("unary")
    assert (status, report["conforms"], report["failed"]) == (1, False, 0)
    assert "declines every case" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--engine", "nobody"], "'nobody' is unavailable"),
        (["--engine", "numpy", "--with", "nobody"], "'nobody' is unavailable"),
        (["--engine", "numpy", "--device", "cuda:9"], "no device 'cuda:9'"),
        (["--engine", "numpy", "-k", "nothing-at-all"], "no case"),
        (["--engine", "numpy", "--report", os.curdir], "cannot write"),
    ],
)
def test_a_mistake_gets_one_message(capsys, options, message):
    assert main(["conformance", *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("engine", "summary"),
    [("WritesPastTheEnd", ["1 failed", "1 passed", "1 declined"]), ("Idle", ["1 failed", "2 declined"])],
)
def test_a_vendors_test_file(install, tmp_path, engine, summary):
    install(engine)
    source = 'from hipgraph.testing import conformance_tests\ntest_conformance = conformance_tests("toy")\n'
    (tmp_path / "test_toy.py").write_text(source)
    options = ["-p", "hipgraph.testing.pytest_plugin", "--conformance-failures", "kept"]
    command = [sys.executable, "-m", "pytest", *options, "-k", "accepts or binary-float32 or binary-float16"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert all(count in done.stdout.splitlines()[-1] for count in summary), done.stdout
    assert ("replay: hipgraph run kept" in done.stdout) == (engine != "Idle")


def test_imports_load_no_more_than_they_need():
    script = """
import sys, hipgraph
assert "hipgraph.testing" not in sys.modules
import hipgraph.testing.pytest_plugin, hipgraph.cli
assert not {"hipgraph.testing.cases", "pytest", "tqdm"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
