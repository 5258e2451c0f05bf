"""The behaviours in hipDNN's tests of lowering a pool: what its serialized form holds."""

import pytest

import hipgraph as hg
from hipgraph.formats import binary_reader

GEOMETRY = {"pre_padding": [1, 0], "post_padding": [0, 1], "stride": [2, 3], "window": [3, 4]}
X, Y, INDEX = 70, 71, 72


@pytest.fixture
def g():
    return hg.Graph("pool", io_data_type="float", intermediate_data_type="float", compute_data_type="float")


def pool(g, mode="maxpool", dim=(1, 3, 32, 32), stride=None, geometry=GEOMETRY, **options):
    x = g.tensor(dim, stride, name="x", uid=X)
    y, index = g.resample(x, mode, **geometry, padding_mode="zero_pad", **options)
    y.set_uid(Y).set_output(True).set_name("y")
    return y, index and index.set_uid(INDEX).set_output(True).set_name("index")


def lowered(g):
    """The one node, and the tensors by uid, as the binary format holds them."""
    record = binary_reader.read(g.validate().to_binary())
    (node,) = record["nodes"]
    assert node["attributes_type"] == "ResampleFwdAttributes"
    return node, {t["uid"]: (t["name"], t["dims"], t["strides"], t["data_type"]) for t in record["tensors"]}


def test_tensors_and_settings_are_stored(g):
    pool(g, name="shrink")
    node, tensors = lowered(g)
    assert tensors == {
        X: ("x", [1, 3, 32, 32], [3072, 1024, 32, 1], "FLOAT"),
        Y: ("y", [1, 3, 16, 10], [480, 160, 10, 1], "FLOAT"),
    }
    assert (node["name"], node["compute_data_type"]) == ("shrink", "FLOAT")
    assert node["attributes"] == GEOMETRY | {
        "x_tensor_uid": X,
        "y_tensor_uid": Y,
        "index_tensor_uid": None,
        "resample_mode": "MAXPOOL",
        "padding_mode": "ZERO_PAD",
        "generate_index": None,
    }


def test_a_generated_index_is_stored(g):
    pool(g, generate_index=True)
    attributes = lowered(g)[0]["attributes"]
    assert (attributes["generate_index"], attributes["index_tensor_uid"]) == (True, INDEX)


@pytest.mark.parametrize("generate_index", [True, None])
def test_results_stay_channels_last(g, generate_index):
    pool(g, dim=(2, 3, 7, 5), stride=(105, 1, 15, 3), geometry={"window": 2}, generate_index=generate_index)
    tensors = lowered(g)[1]
    assert tensors[Y] == ("y", [2, 3, 3, 2], [18, 1, 6, 3], "FLOAT")
    assert tensors.get(INDEX) == (generate_index and ("index", [2, 3, 3, 2], [18, 1, 6, 3], "INT32"))


def test_assigned_uids_are_distinct_and_the_node_uses_them(g):
    for result in g.resample(g.tensor((1, 3, 32, 32)), "maxpool", **GEOMETRY, generate_index=True):
        result.set_output(True)
    node, tensors = lowered(g)
    used = [node["attributes"][f"{port}_tensor_uid"] for port in ("x", "y", "index")]
    assert sorted(used) == sorted(tensors) == [0, 1, 2]


def test_types_are_stored_even_an_index_too_narrow_to_run(g):
    y, index = pool(g.set_io_data_type("half"), generate_index=True)
    y.set_data_type("half")
    index.set_data_type("int8")
    types = {uid: (name, data_type) for uid, (name, _, _, data_type) in lowered(g)[1].items()}
    assert types == {X: ("x", "HALF"), Y: ("y", "HALF"), INDEX: ("index", "INT8")}


def test_an_average_keeps_the_request_for_an_index_but_makes_none(g):
    assert pool(g, "avgpool_exclude_padding", generate_index=True)[1] is None
    attributes = lowered(g)[0]["attributes"]
    stored = [attributes[key] for key in ("resample_mode", "generate_index", "index_tensor_uid")]
    assert stored == ["AVGPOOL_EXCLUDE_PADDING", True, None]
