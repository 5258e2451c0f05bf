"""Whatever the bytes, loading gives a graph or a HipgraphError."""

import random
from collections import Counter

import flatbuffers
import pytest

import hipgraph as hg
from hipgraph.formats import binary_reader
from scripts import fuzz


def graph_of_nodes(make_node, count=1):
    """A buffer whose list of nodes points `count` times at one table."""
    builder = flatbuffers.Builder()
    node = make_node(builder)
    builder.StartVector(4, count, 4)
    for _ in range(count):
        builder.PrependUOffsetTRelative(node)
    nodes = builder.EndVector()
    builder.StartObject(6)
    builder.PrependUOffsetTRelativeSlot(5, nodes, 0)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())


def node(tag, name="", compute_type=0, has_member=True, slots=4):
    def make(builder):
        text = builder.CreateString(name)
        builder.StartObject(0)
        member = builder.EndObject()
        builder.StartObject(slots)
        builder.PrependUOffsetTRelativeSlot(0, text, 0)
        builder.PrependInt8Slot(1, compute_type, 0)
        builder.PrependUint8Slot(2, tag, 0)
        builder.PrependUOffsetTRelativeSlot(3, member if has_member else 0, 0)
        for slot in range(4, slots):
            builder.PrependInt64Slot(slot, 1, 0)
        return builder.EndObject()

    return make


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_a_short_run_of_the_fuzzer(target):
    rng, seeds = random.Random(1), fuzz.seeds(target)
    seen = Counter(fuzz.outcome(target, fuzz.spoiled(target, rng.choice(seeds), rng)) for _ in range(400))
    assert {"valid", "FormatError", "InvalidGraphError"} <= set(seen)


def test_a_vendors_attribute_that_is_not_unicode_cannot_be_written():
    g = hg.Graph()
    g.add_node(fuzz.Sample(note="\ud800"), {"x": g.tensor((2,), data_type="float")})
    with pytest.raises(hg.FormatError, match="not valid Unicode"):
        g.to_binary()


@pytest.mark.parametrize("name", ["g", "seven b"])
def test_every_truncation_is_refused_unless_it_cuts_only_padding(name):
    g = hg.Graph(name)
    g.add(g.tensor((2, 3), data_type="float"), 0.5).set_output()
    for whole, padding in ((g.to_binary(), -(len(name) + 1) % 4), (g.to_json().encode(), 0)):
        for length in range(len(whole) - padding):
            with pytest.raises(hg.FormatError):
                hg.load(whole[:length])


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (b"", "empty"),
        (bytes(64), "neither a binary hipDNN graph nor valid JSON"),
        (b"\x89PNG\r\n\x1a\n", "neither a binary hipDNN graph nor valid JSON"),
        (b"9" * 5000, "digits"),
        (b"[1]", "expected an object, got a list"),
        (graph_of_nodes(node(0)), "node 0: it has no type"),
        (graph_of_nodes(node(9, has_member=False)), "its MatmulAttributes is missing"),
        (graph_of_nodes(node(9, compute_type=19)), "compute_data_type: 19 is not a DataType"),
        (graph_of_nodes(node(9, b"\xff")), "name: the string is not UTF-8"),
        (graph_of_nodes(node(9, "product")), "node 'product': a_tensor_uid is 0, but no tensor has that uid"),
        (42, "expected the path or the bytes of a graph, got int"),
        ('{"name": ""}', r"pass text\.encode\(\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(buffer, message):
    with pytest.raises(hg.FormatError, match=message):
        hg.load(buffer)


def test_a_newer_node_type_is_refused_by_number():
    with pytest.raises(hg.NotSupportedError, match="type number 24"):
        hg.load(graph_of_nodes(node(24)))


def test_slots_of_a_newer_schema_are_passed_over():
    assert binary_reader.read(graph_of_nodes(node(9, slots=7))) == binary_reader.read(graph_of_nodes(node(9)))


@pytest.mark.parametrize(("name", "reason"), [("absent.json", "No such file"), (".", "directory"), ("a\0b", "null")])
def test_a_path_that_cannot_be_read(tmp_path, name, reason):
    with pytest.raises(hg.FormatError, match=f"cannot read it: .*{reason}"):
        hg.load(tmp_path / name)
