"""Which engines are asked, which are chosen, and what the user is told."""

import warnings

import numpy as np
import pytest
from runtime.mocks import Absent, Card, Mock, chain, whole

import hipgraph as hg
from hipgraph import ops
from hipgraph.plugin import HOST, Step, Support

pytestmark = [pytest.mark.usefixtures("install"), pytest.mark.filterwarnings("error")]
X = whole(4, 6)


class Fuser(Mock):
    """Takes the nodes in `only` together, and none alone."""

    def support(self, node, graph, device):
        group = [other for other in graph.nodes if other.name in self.only]
        return Support.yes(self.rank, group) if node is group[0] else Support.no("only in a group")


class Unknown(ops.Softmax):
    """An attribute type that no engine declares."""


def refusal(graph, *arguments, **options):
    with pytest.raises(hg.NotSupportedError) as caught:
        graph.build(*arguments, **options)
    return str(caught.value)


def warned(graph):
    """The plan, and its one warning, which must point at the line that built it."""
    with pytest.warns(UserWarning) as caught:
        plan = graph.build()
    assert [warning.filename for warning in caught] == [__file__]
    assert np.array_equal(plan(X)["y"], abs(2 - X))
    return plan, str(caught[0].message)


def reasons(graph, engine):
    return {verdict.node: verdict.reason for verdict in graph.check_support() if verdict.engine == engine}


def test_attribute_and_data_types_are_checked_before_the_engine_is_asked(install):
    picky = install(Mock("picky", only={"yes"}))
    picky.attribute_types, picky.data_types = {ops.Pointwise}, {hg.DataType.FLOAT}
    g = hg.Graph()
    x = g.tensor_like(X)
    y = g.softmax(g.neg(g.add(x, 1, name="yes"), name="no"), name="softmax")
    g.cast(y, "half", name="cast").set_name("narrow").set_output()
    assert reasons(g, "picky") == {
        "yes": "",
        "no": "picky dislikes no",
        "softmax": "it does not know Softmax nodes",
        "cast": "it does not take half, the type of 'narrow'",
    }
    assert picky.asked == ["yes", "no"]


def test_check_support_covers_every_engine_and_node(install):
    install(Absent("absent"))
    install(Fuser("fuser", Card(), only={"a", "b"}))
    assert [str(verdict) for verdict in chain().check_support()] == [
        *(f"absent, '{node}': no, its driver is missing" for node in "abc"),
        "fuser on card:0, 'a': yes",
        "fuser on card:0, 'b': yes",
        "fuser on card:0, 'c': no, only in a group",
        *(f"numpy on cpu, '{node}': yes" for node in "abc"),
    ]


def test_no_engine_is_asked_about_a_node_that_none_may_build(install):
    eager = install(Mock("eager"))
    g = hg.Graph(io_data_type="float")
    y, index = g.resample(g.tensor((1, 1, 20, 20)), "maxpool", 2, generate_index=True)
    y.set_output(), index.set_output().set_data_type("int8")
    assert "eager on cpu: a flat index of type int8 cannot name 400 positions" in refusal(g)
    assert not eager.asked


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("support", lambda *_: 1 / 0, "ZeroDivisionError"),
        ("support", lambda *_: True, "not a Support"),
        ("support", lambda *_: Support.yes(1, ["a"]), "AttributeError"),
        ("attribute_types", None, "TypeError"),
    ],
)
def test_an_engine_that_fails_when_asked_declines(install, attribute, value, reason):
    setattr(install(Mock("faulty")), attribute, value)
    assert reason in reasons(chain(), "faulty")["a"]
    assert chain().build().engines == ["numpy"]


@pytest.mark.parametrize(
    ("build", "reason"),
    [(lambda *_: 1 / 0, "ZeroDivisionError"), (lambda *_: [Step("idle", [], [], None)], "none of its steps writes")],
)
def test_an_engine_that_fails_to_build_is_named_and_not_replaced(install, build, reason):
    install(Mock("faulty")).build = build
    assert f"faulty on cpu failed to build the part that starts at pointwise 'a': {reason}" in refusal(chain())


def test_each_node_goes_to_the_best_rank_and_ties_go_by_name(install):
    second, first = install(Mock("second", only={"a", "b"})), install(Mock("first", only={"a", "b"}))
    best = install(Mock("third", rank=11, only={"b"}))
    assert chain().build().engines == ["first", "third", "numpy"]
    assert (first.built, second.built, best.built) == ([["a"]], [], [["b"]])


@pytest.mark.parametrize(("rank", "engines", "built"), [(20, ["fuser", "numpy"], [["a", "b"]]), (5, None, [])])
def test_a_group_is_taken_whole_or_not_at_all(install, rank, engines, built):
    fuser = install(Fuser("fuser", rank=rank, only={"a", "b"}))
    install(Mock("single", only={"b"}))
    assert chain().build().engines == (engines or ["numpy", "single"])
    assert fuser.built == built


def test_a_group_around_another_engines_node_is_refused(install):
    install(Fuser("fuser", only={"a", "c"}))
    assert "fuser on cpu claimed a group around pointwise 'a' that depends on its own results" in refusal(chain())


def test_a_split_group_is_explained(install):
    install(Fuser("fuser", only={"a", "b", "c"}))
    install(Mock("single", only={"b"}))
    assert "only in a group that another engine split" in refusal(chain(), ["single", "fuser"])


def test_nodes_that_no_output_needs_are_not_offered(install):
    mock, g = install(Mock("mock", only={"a", "b", "c"})), chain()
    g.exp(g.inputs[0], name="dead")
    g.build("mock")
    assert mock.asked == ["a", "b", "c"]


def test_the_device_is_the_argument_then_the_engines_then_the_examples_then_a_discrete_one(install):
    first, second = Card("card:0"), Card("card:1")
    install(Mock("mock")).devices = lambda: [first, second]
    on_second = second.hold(X)
    assert chain(on_second).build("mock", device="card:0").device is first
    assert chain(on_second).build(device="cpu").device is HOST
    assert chain(on_second).build("numpy").device is HOST
    assert chain(X).build("mock").device is first
    assert chain(on_second).build("mock").device is second
    assert chain(on_second).build().device is second
    assert chain(X).build().device is HOST
    assert chain().build().device is first


def test_one_example_on_a_device_decides(install):
    card, g = install(Mock("mock", Card())).device, hg.Graph()
    (g.tensor_like(X) + g.tensor_like(card.hold(X))).set_output()
    assert g.build().device is card


def test_an_integrated_device_is_not_chosen_unasked(install):
    install(Mock("mock", Card())).device.is_discrete = False
    assert chain().build().engines == ["numpy"]
    assert chain().build(device="card:0").engines == ["mock"]


def test_a_device_that_lacks_a_node_is_passed_over_and_the_plan_says_why(install):
    install(Mock("mock", Card(), only={"a", "c"}))
    plan = chain().build()
    assert plan.engines == ["numpy"]
    assert "mock on card:0 declined pointwise 'b': mock dislikes b" in plan.explain().splitlines()


@pytest.mark.parametrize("how", ["engine", "device", "example"])
def test_work_never_moves_to_the_host_unasked(install, how):
    card = install(Mock("mock", Card(), only={"a", "c"})).device
    install(Absent("absent"))
    install(Mock("other", only=()))
    install(Mock("quick", only={"b"}))
    g = chain(card.hold(X) if how == "example" else None)
    options = {"engine": {"engine": "mock"}, "device": {"device": "card:0"}, "example": {}}[how]
    assert refusal(g, **options).splitlines() == [
        "no allowed engine runs pointwise 'b':",
        "  mock on card:0: mock dislikes b",
        "  other on cpu: other dislikes b",
        "  absent is unavailable: its driver is missing",
        "build(engine=['mock', 'quick']) would allow quick to run it",
    ]
    assert np.array_equal(g.build(["mock", "quick"])(X)["y"], abs(2 - X))


def test_a_list_is_in_order_whatever_the_ranks(install):
    install(Mock("mock", Card(), rank=99, only={"b"}))
    assert chain().build(["numpy", "mock"]).engines == ["numpy"]
    assert chain().build(("mock", "numpy")).engines == ["numpy", "mock"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "nobody"}, "engine 'nobody' is unavailable: it is not installed (installed: absent, mock, numpy)"),
        ({"engine": "absent"}, "engine 'absent' is unavailable: its driver is missing"),
        ({"engine": ["absent", "numpy"]}, "engine 'absent' is unavailable: its driver is missing"),
        ({"engine": []}, "engine= takes a name or a list of at least one, got []"),
        ({"engine": 7}, "engine= takes a name or a list of at least one, got 7"),
        ({"engine": {"numpy"}}, "engine= takes a name or a list"),
        ({"device": "card:9"}, "no engine has a device 'card:9'; the devices are card:0, cpu"),
        ({"device": "card:9"}, "absent is unavailable: its driver is missing"),
        ({"device": 0}, "no engine has a device 0"),
        ({"engine": "numpy", "device": "card:0"}, "device 'card:0' was asked for, but there is only numpy on cpu"),
    ],
)
def test_an_impossible_request_says_why(install, options, message):
    install(Absent("absent"))
    install(Mock("mock", Card()))
    assert message in refusal(chain(), **options)


def test_examples_where_no_engine_runs(install):
    install(Absent("absent"))
    assert refusal(chain(Card().hold(X))).splitlines() == [
        "the example arrays are on card:0, where no engine runs",
        "  absent is unavailable: its driver is missing",
    ]


def test_a_graph_with_no_work_does_not_build():
    with pytest.raises(hg.InvalidGraphError, match="the graph is empty"):
        hg.Graph().build()
    g = chain()
    g.outputs[0].set_output(False)
    with pytest.raises(hg.InvalidGraphError, match="the graph has no output"):
        g.build()


@pytest.mark.parametrize("spelling", ["slow", hg.engine_id("slow"), hex(hg.engine_id("slow") % 2**64)])
@pytest.mark.parametrize("suffix", [None, "bin", "json"])
def test_the_preferred_engine_gets_its_nodes_and_the_rest_stay(install, tmp_path, spelling, suffix):
    install(Mock("fast", rank=99))
    slow, g = install(Mock("slow", rank=1, only={"b"})), chain(preferred_engine=spelling)
    if suffix:
        g.save(tmp_path / f"graph.{suffix}")
        g = hg.load(tmp_path / f"graph.{suffix}")
    assert g.build().engines == ["fast", "slow"]
    assert slow.built == [["b"]]


def test_a_name_that_reads_as_a_number_is_still_a_name(install):
    install(Mock("2080", rank=-1))
    assert chain(preferred_engine="2080").build().engines == ["2080"]


def test_the_preferred_engine_brings_its_device_but_yields_to_a_hard_one(install):
    card, g = install(Mock("mock", Card())).device, chain(X, preferred_engine="mock")
    assert g.build().device is card
    assert g.build("numpy").engines == ["numpy"]


@pytest.mark.parametrize(
    ("preferred", "message"),
    [
        ("nobody", "the preferred engine 'nobody' is unavailable: it is not installed"),
        (-2, "the preferred engine '0xFFFFFFFFFFFFFFFE' is unavailable: it is not installed"),
        (hg.engine_id("absent"), "the preferred engine 'absent' is unavailable: its driver is missing"),
        ("idle", "the preferred engine 'idle' takes no node; for pointwise 'a', idle dislikes a"),
    ],
)
def test_a_preference_that_cannot_be_met_warns(install, preferred, message):
    install(Absent("absent"))
    install(Mock("idle", Card(), only=()))
    plan, warning = warned(chain(preferred_engine=preferred))
    assert plan.engines == ["numpy"]
    assert warning.startswith(message)


def test_a_preference_that_causes_copies_warns(install):
    install(Mock("mock", Card(), only={"b"}))
    plan, warning = warned(chain(preferred_engine="mock"))
    assert plan.engines == ["numpy", "mock"]
    assert warning == "the preferred engine 'mock' takes only some nodes, so data is copied between card:0 and cpu"


def test_a_preference_warns_once_when_no_device_covers_the_graph(install):
    install(Mock("idle", Card(), only=()))
    g = chain(preferred_engine="nobody")
    g.apply(Unknown(axis=0), {"x": g.outputs[0]}).set_output()
    with warnings.catch_warnings(record=True, action="always") as caught:
        message = refusal(g)
    assert len(caught) == 1
    assert "idle on card:0" in message


def test_explain_tells_who_runs_what_and_why_the_others_do_not(install):
    install(Absent("absent"))
    install(Mock("elsewhere", Card()))
    install(Mock("mock", only={"a", "b"}))
    assert chain(X).build().explain().splitlines() == [
        "mock on cpu runs 2 nodes in 2 steps",
        "  nodes: 'a', 'b'",
        "  step: mock a",
        "  step: mock b",
        "numpy on cpu runs 1 node in 1 step",
        "  nodes: 'c'",
        "  step: NumPy, node by node",
        "workspace: 512 bytes",
        "mock on cpu declined pointwise 'c': mock dislikes c",
        "numpy on cpu would run 2 nodes, but ranks lower",
        "absent is unavailable: its driver is missing",
        "elsewhere was not asked: another engine or device was chosen",
    ]
