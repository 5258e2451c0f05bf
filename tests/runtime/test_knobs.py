"""Knobs are checked, and reach their engine in every build of a plan."""

import json

import numpy as np
import pytest
from runtime.mocks import Mock, chain, whole

import hipgraph as hg
from hipgraph.cli import main
from hipgraph.plugin import Knob, Support

LIMIT = "global.workspace_size_limit"
DEFAULTS = {"dial.tile": 16, "dial.slack": 0.5, "dial.mode": "fast", "dial.tag": "", "dial.old": 0, LIMIT: 2**63 - 1}


class Dial(Mock):
    knobs = (
        Knob("dial.tile", 16, "the tile's width", minimum=4, maximum=64, step=6),
        Knob("dial.slack", 0.5, minimum=0, maximum=1),
        Knob("dial.mode", "fast", choices=("fast", "off")),
        Knob("dial.tag", "", max_length=3),
        Knob("dial.old", 0, choices=(0, 1), deprecated=True),
    )

    def __init__(self):
        super().__init__("dial")
        self.seen = []

    def support(self, node, graph, device):
        return Support.no("it is off") if graph.knobs["dial.mode"] == "off" else Support.yes(10)

    def build(self, part, device):
        self.seen.append(dict(part.knobs))
        return super().build(part, device)


@pytest.fixture
def dial(install):
    return install(Dial())


def test_an_engine_gets_all_its_knobs_in_their_types(dial):
    chain().build()
    chain().build(knobs={"dial.tile": np.int8(22), "dial.slack": 1})
    assert dial.seen == [DEFAULTS, DEFAULTS | {"dial.tile": 22, "dial.slack": 1}]
    assert [type(dial.seen[1][name]) for name in ("dial.tile", "dial.slack")] == [int, float]


def test_a_knob_can_decide_support(dial):
    assert chain().build(knobs={"dial.mode": "off"}).engines == ["numpy"]
    assert all(verdict.supported for verdict in chain().check_support())


def test_later_builds_keep_the_settings_as_they_were(dial):
    g, settings = chain(), {"dial.tile": 10}
    g.set_override_shape_enabled(True)
    plan = g.build(knobs=settings)
    settings["dial.tile"] = 22
    plan(x=whole(2, 6))
    plan(x=whole(25)[1:].reshape(4, 6))
    assert [seen["dial.tile"] for seen in dial.seen] == [10, 10, 10]


@pytest.mark.parametrize(
    ("name", "value", "constraint"),
    [
        ("dial.tile", -2, "at least 4"),
        ("dial.tile", 70, "at most 64"),
        ("dial.tile", 12, "steps of 6"),
        ("dial.tile", 16.0, "an int"),
        ("dial.slack", float("nan"), "at most 1"),
        ("dial.slack", "0.5", "a float"),
        ("dial.mode", "slow", "one of 'fast', 'off'"),
        ("dial.tag", "long", "at most 3 characters"),
        (LIMIT, -1, "at least 0"),
    ],
)
def test_a_bad_value_names_the_constraint(dial, name, value, constraint):
    with pytest.raises(hg.HipgraphError, match=f"{name}.*{constraint}") as raised:
        chain().build(knobs={name: value})
    assert raised.value.status == "INVALID_VALUE"


def test_a_default_obeys_its_own_constraint():
    with pytest.raises(hg.HipgraphError, match="at least 1"):
        Knob("dial.tile", 0, minimum=1)


def test_an_unknown_knob_warns_and_a_deprecated_one_applies(dial):
    with pytest.warns(UserWarning, match=r"'dial.tiles' is ignored.*dial\.tile"):
        chain().build(knobs={"dial.tiles": 4})
    with pytest.warns(FutureWarning, match="'dial.old' is deprecated"):
        chain().build(knobs={"dial.old": True})
    assert dial.seen == [DEFAULTS, DEFAULTS | {"dial.old": 1}]


def test_the_workspace_limit_holds_to_the_byte(dial):
    needed = chain().build().workspace_size
    assert chain().build(knobs={LIMIT: needed}).workspace_size == needed > 0
    with pytest.raises(hg.NotSupportedError, match=f"needs {needed} bytes.*{LIMIT} is {needed - 1}"):
        chain().build(knobs={LIMIT: needed - 1})


def test_the_command_lists_and_sets_knobs(dial, tmp_path, capsys):
    assert main(["engines", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)[0]["knobs"]
    assert {knob["id"]: knob["default"] for knob in listed} == DEFAULTS
    assert main(["engines"]) == 0
    assert "dial.tile=16 (an int, at least 4, at most 64, in steps of 6): the tile's width" in capsys.readouterr().out
    chain().save(path := str(tmp_path / "chain.json"))
    assert main(["run", path, "--knob", "dial.tile=22", "--knob", "dial.tag=12"]) == 0
    assert main(["bench", path, "--repeats=1", "--knob", "dial.slack=1e-1"]) == 0
    assert dial.seen == [DEFAULTS | {"dial.tile": 22, "dial.tag": "12"}, DEFAULTS | {"dial.slack": 0.1}]
    assert main(["run", path, "--knob", "dial.tile=wide"]) == 2
    assert "must be an int" in capsys.readouterr().err
