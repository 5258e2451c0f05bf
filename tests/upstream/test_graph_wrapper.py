"""The behaviours in hipDNN's tests of GraphWrapper, which is GraphView here. An invalid view is an error."""

import json

import flatbuffers
import pytest

import hipgraph as hg
from hipgraph import ops
from hipgraph.plugin import GraphView


@pytest.fixture
def batchnorm():
    g = hg.Graph(io_data_type="float")
    g.batchnorm_inference(g.tensor((2, 3, 4, 4)), *(g.tensor((1, 3, 1, 1)) for _ in range(4))).set_output()
    return GraphView.from_bytes(g.to_binary())


@pytest.fixture
def empty():
    return GraphView.from_bytes(hg.Graph().to_binary())


@pytest.mark.parametrize("nothing", [None, b""])
def test_no_buffer_is_no_graph(nothing):
    with pytest.raises(hg.FormatError):
        GraphView.from_bytes(nothing)


def test_the_details_of_an_engine_are_no_graph():
    builder = flatbuffers.Builder()
    builder.StartObject(4)
    builder.PrependInt64Slot(0, 123, 0)
    builder.Finish(builder.EndObject())
    with pytest.raises(hg.FormatError, match="not a readable hipDNN graph"):
        GraphView.from_bytes(builder.Output())


def test_node_count(empty, batchnorm):
    assert (empty.node_count, batchnorm.node_count) == (0, 1)


def test_attributes_are_supported_when_the_set_has_each_nodes(batchnorm):
    assert batchnorm.has_only_supported_attributes({ops.BatchnormInference})
    assert batchnorm.has_only_supported_attributes({ops.BatchnormInference, ops.Pointwise})


def test_attributes_are_not_supported_when_the_set_lacks_one(batchnorm):
    assert not batchnorm.has_only_supported_attributes({ops.Pointwise})
    assert not batchnorm.has_only_supported_attributes({ops.Pointwise, ops.BatchnormInferenceVarianceExt})


def test_an_empty_graph_has_an_empty_tensor_map(empty):
    assert dict(empty.tensors) == {}


def test_the_tensor_map_holds_tensors_that_no_node_uses():
    form = {"data_type": "float", "dims": [1, 1, 1, 1], "strides": [1, 1, 1, 1], "virtual": False}
    tensors = [form | {"uid": 1, "name": "x"}, form | {"uid": 2, "name": "y"}]
    graph = hg.load(json.dumps(json.loads(hg.Graph().to_json()) | {"tensors": tensors}).encode())
    view = GraphView.from_bytes(graph.to_binary())
    assert {uid: (t.uid, t.name) for uid, t in view.tensors.items()} == {1: (1, "x"), 2: (2, "y")}


def test_a_node_is_found_by_position_and_has_its_type(batchnorm):
    assert type(batchnorm.nodes[0].op) is ops.BatchnormInference
    with pytest.raises(IndexError):
        batchnorm.nodes[1]
