"""Providers are found through entry points, and one that fails costs only itself."""

import os
import sys

import numpy as np
import pytest
from needs import need
from runtime.mocks import Absent, Card, Mock, Provider, chain, whole

import hipgraph as hg
from hipgraph.plugin import Step
from hipgraph.runtime import discovery

OFFER = """
from hipgraph.plugin import hookimpl
from runtime.mocks import Mock

HIPGRAPH_API_VERSION = 1

@hookimpl
def {hook}():
    return {engines}
"""
HALF = OFFER.format(hook="hipgraph_engines", engines="[Mock('half')]")


@pytest.fixture
def distribute(tmp_path, monkeypatch):
    """Installs a provider as pip would, and has the providers discovered anew."""

    def install(name, source, entry=None):
        folder = tmp_path / f"{name}-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (folder / "entry_points.txt").write_text(f"[hipgraph]\n{entry or name} = {name}_provider\n")
        (tmp_path / f"{name}_provider.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(discovery, "_registry", None)

    monkeypatch.delenv("HIPGRAPH_PROVIDERS", raising=False)
    yield install
    sys.modules.pop("vendor_provider", None)


def statuses():
    return {status.name: status for status in hg.engines()}


def test_an_installed_provider_is_listed_and_chosen(distribute):
    distribute("vendor", OFFER.format(hook="hipgraph_engines", engines='[Mock("one", rank=999), Mock("two")]'))
    one, two = statuses()["one"], statuses()["two"]
    assert (one.available, one.id, [d.id for d in one.devices]) == (True, hg.engine_id("one"), ["cpu"])
    assert two.available
    x = whole(4, 6)
    plan = chain(x).build()
    assert plan.engines == ["one"]
    assert np.array_equal(plan(x)["y"], abs(2 - x))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import a_library_that_is_missing", "ModuleNotFoundError: No module named 'a_library_that_is_missing'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit('no licence')", "SystemExit: no licence"),
        ("HIPGRAPH_API_VERSION = 1\ndef hipgraph_engines(): pass", "offers no engine"),
        (OFFER.format(hook="hipgraph_engine", engines="[]"), "unknown hook 'hipgraph_engine'"),
        (OFFER.format(hook="hipgraph_engines", engines="1 / 0"), "ZeroDivisionError"),
        (OFFER.format(hook="hipgraph_engines", engines="[Mock('half'), object()]"), "is not an instance of Engine"),
        (OFFER.format(hook="hipgraph_engines", engines="[Mock('half'), Mock('numpy')]"), "'numpy' is already"),
        (OFFER.format(hook="hipgraph_engines", engines="[Mock('half'), Mock(7)]"), "name is text, got 7"),
        (OFFER.format(hook="hipgraph_ops", engines="[Mock]"), "is not a subclass of VendorOp"),
        (OFFER.format(hook="hipgraph_array_kinds", engines="[1]"), "is not an instance of ArrayKind"),
        (HALF.replace("= 1", "= 2"), "written for plugin API version 2, and this hipgraph has version 1"),
        (HALF.replace("HIPGRAPH_API_VERSION = 1", ""), "must state HIPGRAPH_API_VERSION = 1"),
    ],
    ids=[
        "import",
        "syntax",
        "exit",
        "unmarked",
        "misspelt",
        "raises",
        "not-an-engine",
        "taken-name",
        "odd-name",
        "not-an-op",
        "not-a-kind",
        "other-version",
        "no-version",
    ],
)
def test_a_provider_that_fails_costs_only_itself(distribute, source, reason):
    distribute("vendor", source)
    assert reason in statuses()["vendor"].reason
    assert "half" not in statuses()
    assert chain().build("numpy").engines == ["numpy"]
    with pytest.raises(hg.NotSupportedError, match=f"engine 'vendor' is unavailable: .*{reason}"):
        chain().build("vendor")


@pytest.mark.parametrize(("entry", "listed"), [("aaa", "aaa"), ("numpy", "numpy (vendor)")])
def test_a_provider_cannot_take_the_name_of_another(distribute, entry, listed):
    distribute("vendor", OFFER.format(hook="hipgraph_engines", engines="[Mock('numpy')]"), entry)
    assert "an engine named 'numpy' is already registered" in statuses()[listed].reason
    assert "NumPy, node by node" in chain().build("numpy").explain()


@pytest.mark.parametrize("error", [RuntimeError, hg.NotSupportedError, hg.ExecutionError])
def test_an_engine_that_fails_in_a_call_is_named_and_not_replaced(install, error):
    def fail(memory, stream):
        raise error("the link is down")

    install(Mock("flaky", only="b")).build = lambda part, _: [Step("fails", part.inputs, part.outputs, fail)]
    later = install(Mock("later", only="c"))
    with pytest.raises(hg.ExecutionError, match=r"failed in flaky on cpu: .*the link is down"):
        chain().build()(whole(4, 6))
    assert not later.streams


def test_importing_loads_no_provider_and_nothing_slow(python):
    script = """
        import sys, hipgraph
        slow = ("hipgraph_", "hipgraph.compiler", "hipgraph.reference", "ml_dtypes", "flatbuffers", "safetensors")
        print([name for name in sys.modules if name.startswith(slow)])
    """
    assert python(script) == ["[]"]


def test_a_provider_that_is_left_out_is_not_imported(distribute, monkeypatch):
    distribute("vendor", OFFER.format(hook="hipgraph_engines", engines='[Mock("vendor")]'))
    monkeypatch.setenv("HIPGRAPH_PROVIDERS", "other, numpy")
    assert [name for name, status in statuses().items() if status.available] == ["numpy"]
    assert statuses()["vendor"].reason == "HIPGRAPH_PROVIDERS leaves it out"
    assert "vendor_provider" not in sys.modules


def test_an_engine_with_no_device_keeps_its_reason(install):
    install(Absent("absent"))
    install(Mock("idle")).devices = list
    assert {name: status.reason for name, status in statuses().items()} == {
        "absent": "its driver is missing",
        "idle": "it found no device",
        "numpy": None,
    }


def test_engines_that_name_one_device_share_it(install):
    install(Mock("first", Card()))
    install(Mock("second", Card()))
    assert statuses()["first"].devices[0] is statuses()["second"].devices[0]


def test_a_registered_provider_leaves_nothing_behind(install):
    for card in (Card(), Card()):
        with discovery.provider_registered(Provider(Mock("guest", card))):
            assert chain().build().device is card
        assert list(statuses()) == ["numpy"]
        assert not discovery.registry().array_kinds


def test_the_numpy_engine_imports_no_other_library(python):
    script = """
        import sys, numpy, hipgraph
        g = hipgraph.Graph()
        (-g.tensor((2,), data_type="float")).set_output()
        g.build("numpy")(numpy.ones(2, "float32"))
        print(sorted({"cupy", "pyopencl", "torch", "triton"} & set(sys.modules)))
    """
    assert python(script) == ["[]"]


FORK = """
import os, signal, numpy, hipgraph

def build():
    g = hipgraph.Graph()
    (-g.tensor((2,), data_type="float")).set_output().set_name("y")
    return g.build(os.environ["ENGINE"])

def in_child(get_plan):
    if not os.fork():
        signal.alarm(100)
        try:
            print(get_plan()(x)["y"], flush=True)
        except hipgraph.HipgraphError as error:
            print(error, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0

x = numpy.ones(2, "float32")
in_child(build)
plan = build()
plan(x)
in_child(lambda: plan)
in_child(build)
print(plan(x)["y"])
"""


def test_a_forked_child_works_or_advises_spawn(engine, python):
    need(hasattr(os, "fork"), "this system cannot fork")
    before_opening, old_plan, new_plan, parent = python(FORK, ENGINE=engine)[0].splitlines()
    assert before_opening == parent == "[-1. -1.]"
    for outcome in (old_plan, new_plan):
        assert outcome == parent or (engine != "numpy" and "'spawn' start method" in outcome)
