"""Whatever the bytes, loading gives a graph or a HipgraphError."""

import json
import random
from collections import Counter

import flatbuffers
import pytest

import hipgraph as hg
from hipgraph.formats import binary_reader, limits

ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**63 - 1, 2**70, 0.5, 1e300, "", "add", [], [0], [-1, 5], [[]], {}]


def outcome(buffer):
    """Loads, writes and validates. Any error but ours fails the test."""
    try:
        graph = hg.load(buffer)
        assert hg.load(graph.to_binary()).to_binary() == graph.to_binary()
        graph.validate().describe()
    except hg.HipgraphError as error:
        return type(error).__name__
    return "valid"


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def spoil(document, rng):
    holder, key = rng.choice(list(places(document)))
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(ODD_VALUES)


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


def test_corrupted_binaries(every_op):
    rng, clean, seen = random.Random(1), every_op.to_binary(), Counter()
    for _ in range(300):
        buffer = bytearray(clean)
        for _ in range(rng.choice((1, 1, 4))):
            buffer[rng.randrange(len(buffer))] = rng.choice((0, 1, 4, 0x80, 0xFF, rng.randrange(256)))
        seen[outcome(buffer)] += 1
    assert {"valid", "FormatError", "InvalidGraphError"} <= set(seen)


def test_spoiled_json(every_op):
    rng, clean, seen = random.Random(2), every_op.to_json(), Counter()
    for _ in range(200):
        document = json.loads(clean)
        spoil(document, rng)
        seen[outcome(json.dumps(document).encode())] += 1
    assert {"valid", "FormatError", "InvalidGraphError"} <= set(seen)


def test_spoiled_payloads(every_op):
    rng, clean, seen = random.Random(3), every_op.to_json(), Counter()
    for _ in range(150):
        document = json.loads(clean)
        custom = rng.choice([entry for entry in document["nodes"] if "data" in entry])
        payload = json.loads(bytes(custom["data"]))
        spoil(payload, rng)
        custom["data"] = list(json.dumps(payload).encode())
        seen[outcome(json.dumps(document).encode())] += 1
    assert {"valid", "FormatError", "InvalidGraphError"} <= set(seen)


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
        (b"[" * 100_000, "nested too deeply"),
        (b"9" * 5000, "digits"),
        (b"[1]", "expected an object, got a list"),
        (graph_of_nodes(node(0)), "node 0: it has no type"),
        (graph_of_nodes(node(9, has_member=False)), "its MatmulAttributes is missing"),
        (graph_of_nodes(node(9, compute_type=19)), "compute_data_type: 19 is not a DataType"),
        (graph_of_nodes(node(9, b"\xff")), "name: the string is not UTF-8"),
        (graph_of_nodes(node(9, "product")), "node 'product': a_tensor_uid is 0, but no tensor has that uid"),
        (graph_of_nodes(node(9, "n" * 10_000), 1000), "decode to more than the limit"),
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


def test_too_many_nodes_are_refused_before_any_is_read():
    buffer = graph_of_nodes(node(24), 0x1234).replace(b"\x34\x12\0\0", (limits.NODES + 1).to_bytes(4, "little"), 1)
    with pytest.raises(hg.FormatError, match=f"nodes: it has {limits.NODES + 1} entries"):
        hg.load(buffer + bytes(4 * limits.NODES))


def test_a_file_that_is_too_large_is_not_read(tmp_path):
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    with pytest.raises(hg.FormatError, match=f"the limit is {limits.FILE_BYTES}"):
        hg.load(tmp_path / "huge.bin")


@pytest.mark.parametrize("write", [hg.Graph.to_binary, hg.Graph.to_json])
def test_what_could_not_be_loaded_is_not_written(write):
    g = hg.Graph()
    g.neg(g.tensor((1,) * (limits.RANK + 1), data_type="float"))
    with pytest.raises(hg.FormatError, match=f"the limit is {limits.RANK}"):
        write(g)


def test_nameless_tensors_that_share_the_longest_dims_stay_within_the_decoded_limit(reload):
    form = {"name": "", "data_type": "unset", "dims": [1] * limits.RANK, "strides": [1] * limits.RANK, "virtual": False}
    tensors = [form | {"uid": uid} for uid in range(500)]
    g = hg.load(json.dumps(json.loads(hg.Graph().to_json()) | {"tensors": tensors}).encode())
    assert len(reload(g).tensors) == 500


@pytest.mark.parametrize(("name", "reason"), [("absent.json", "No such file"), (".", "directory"), ("a\0b", "null")])
def test_a_path_that_cannot_be_read(tmp_path, name, reason):
    with pytest.raises(hg.FormatError, match=f"cannot read it: .*{reason}"):
        hg.load(tmp_path / name)
