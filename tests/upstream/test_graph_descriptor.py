"""The behaviours in hipDNN's tests of its graph descriptor, which is Graph here.

Finalizing is `build`, and the handle is the choice of engine and device. Serializing returns a new object of the
right size, so there is no null destination, short buffer or buffer that is yet to be filled.
"""

import json

import pytest

import hipgraph as hg

FLOAT, HALF, BFLOAT16 = (hg.DataType[name] for name in ("FLOAT", "HALF", "BFLOAT16"))


def convolution(name="test"):
    g = hg.Graph(name, compute_data_type="float", intermediate_data_type="half", io_data_type="bfloat16")
    g.conv_fprop(g.tensor((1, 2, 5, 5), name="x"), g.tensor((4, 2, 3, 3), name="w"), padding=1).set_output()
    return g


@pytest.fixture
def loaded():
    return hg.load(convolution().to_binary())


@pytest.fixture
def ragged():
    g = convolution()
    g.inputs[0].set_ragged_offset(g.tensor((2, 1, 1, 1), data_type="int32", name="offsets"))
    return hg.load(g.to_binary())


def through_binary(graph):
    return hg.load(graph.to_binary())


def through_json(graph):
    return hg.load(graph.to_json().encode())


def summary(graph):
    types = graph.compute_data_type, graph.intermediate_data_type, graph.io_data_type
    return graph.name, *types, len(graph.tensors), len(graph.nodes)


def contents(graph):
    tensors = [(t.uid, t.name, t.shape, t.data_type, t.is_virtual, t.value, t.alignment) for t in graph.tensors]
    nodes = [
        (n.name, n.op, n.compute_data_type, {port: t.uid for port, t in (n.inputs | n.outputs).items()})
        for n in graph.nodes
    ]
    return summary(graph), graph.preferred_engine_id, tensors, nodes


def assert_bad_param(error_class, action, *arguments, match=None):
    with pytest.raises(error_class, match=match) as caught:
        action(*arguments)
    assert caught.value.status == "BAD_PARAM"


def test_attributes_can_be_read_before_building(loaded):
    assert summary(loaded) == ("test", FLOAT, HALF, BFLOAT16, 3, 1)


def test_a_built_graph_serializes_as_it_was_loaded(loaded):
    loaded.build(engine="numpy")
    assert summary(through_binary(loaded)) == ("test", FLOAT, HALF, BFLOAT16, 3, 1)


def test_building_needs_a_device_and_can_be_tried_again(loaded):
    with pytest.raises(hg.HipgraphError, match="nowhere"):
        loaded.build(device="nowhere")
    assert loaded.build(engine="numpy", device="cpu").engines == ["numpy"]


def test_the_engine_can_be_chosen_before_there_are_nodes():
    g = hg.Graph(io_data_type="float", preferred_engine="numpy")
    assert_bad_param(hg.InvalidGraphError, g.build)
    g.relu(g.tensor((2,))).set_output()
    assert g.build().engines == ["numpy"]


def test_attributes_that_a_graph_lacks_cannot_be_read_or_set(loaded):
    with pytest.raises(AttributeError):
        _ = loaded.heuristic_mode
    with pytest.raises(TypeError):
        hg.Graph(heuristic_mode="fallback")


def test_a_new_graph_does_not_build():
    assert_bad_param(hg.InvalidGraphError, hg.Graph().build, match="empty")


@pytest.mark.parametrize("reload", [through_binary, through_json])
def test_an_empty_graph_serializes_and_loads_but_does_not_build(reload):
    empty = reload(hg.Graph())
    assert_bad_param(hg.InvalidGraphError, empty.build, match="empty")
    assert summary(reload(empty)) == ("", None, None, None, 0, 0)


def test_serializing_needs_no_earlier_step_and_gives_the_whole_graph(loaded):
    assert loaded.to_binary() == loaded.to_binary() == convolution().to_binary()
    assert {"name", "compute_data_type", "nodes", "tensors"} <= json.loads(loaded.to_json()).keys()


def test_a_buffer_may_be_larger_than_the_graph_but_not_smaller(loaded):
    binary, text = loaded.to_binary(), loaded.to_json().encode()
    assert contents(hg.load(binary + bytes(64))) == contents(hg.load(text + b"\0")) == contents(loaded)
    assert_bad_param(hg.FormatError, hg.load, binary[:-4], match="truncated")
    assert_bad_param(hg.FormatError, hg.load, text[:-1], match="JSON")


@pytest.mark.parametrize("reload", [through_binary, through_json])
@pytest.mark.parametrize("engine_id", [None, 0, -6748551569128940061])
def test_a_round_trip_gives_an_equal_graph(loaded, reload, engine_id):
    again = reload(loaded.set_preferred_engine(engine_id))
    assert contents(again) == contents(loaded)
    assert again.preferred_engine_id == engine_id


def test_nothing_stale_is_loaded_or_serialized():
    first, second = (through_binary(hg.Graph(name)) for name in ("graphA", "graphB"))
    assert (first.name, second.name) == ("graphA", "graphB")
    assert through_binary(first).name == "graphA"
    assert through_binary(first.set_name("graphC")).name == "graphC"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "got NoneType"),
        (b"", "empty"),
        (b"{}", "not a hipDNN graph"),
        (b'{"colour": "red", "count": 3}\0', "not a hipDNN graph"),
        (b"{ this is no JSON", "nor valid JSON"),
        (bytes.fromhex("deadbeef01020304"), "neither a binary hipDNN graph"),
    ],
)
def test_what_is_no_graph_is_a_bad_parameter(source, cause):
    assert_bad_param(hg.FormatError, hg.load, source, match=cause)


def test_override_shapes_are_off_until_set():
    g = hg.Graph()
    assert g.is_override_shape_enabled is False
    assert g.set_override_shape_enabled(True).is_override_shape_enabled is True


def test_json_states_the_override_flag(loaded):
    assert json.loads(loaded.set_override_shape_enabled(True).to_json())["is_override_shape_enabled"] is True


@pytest.mark.parametrize("reload", [through_binary, through_json])
def test_the_override_flag_survives_building_and_a_round_trip(loaded, reload):
    loaded.set_override_shape_enabled(True).build(engine="numpy")
    assert reload(loaded).is_override_shape_enabled is True


def test_an_absent_override_flag_is_false(loaded):
    assert loaded.is_override_shape_enabled is False  # the binary format does not store false
    document = json.loads(loaded.set_override_shape_enabled(True).to_json())
    del document["is_override_shape_enabled"]
    assert hg.load(json.dumps(document).encode()).is_override_shape_enabled is False


def test_a_graph_is_ragged_only_if_a_tensor_has_offsets(loaded, ragged):
    assert [g.has_ragged_tensors for g in (hg.Graph(), loaded, ragged)] == [False, False, True]


@pytest.mark.parametrize("reload", [through_binary, through_json])
def test_a_ragged_link_survives_a_round_trip(ragged, reload):
    again = reload(ragged.validate())
    assert again.has_ragged_tensors
    assert again.tensors[0].ragged_offset.name == "offsets"
