"""What the JSON reader forgives, and what it refuses."""

import json
import math

import pytest

import hipgraph as hg
from hipgraph.formats import json_dialect


@pytest.fixture
def document():
    g = hg.Graph("größe", io_data_type="half", intermediate_data_type="float", compute_data_type="float")
    x = g.tensor((2, 3), name="x")
    y = g.layernorm(g.relu(x, name="act"), g.tensor((3,)), g.tensor((3,)), name="norm")[0]
    g.reduction(y, "min", 0, name="low").set_output()
    return json.loads(g.to_json())


def load(document):
    return hg.load(json.dumps(document).encode())


def put(document, path, value):
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in parents:
        document = document[key]
    if value is ...:
        del document[last]
    else:
        document[last] = value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("frame", ["{}", "\r\n {}\r\n", "{}\0"], ids=["bare", "blank lines", "NUL"])
def test_any_unicode_encoding_and_line_ending(document, encoding, frame):
    text = frame.format(json.dumps(document, indent=1, ensure_ascii=False).replace("\n", "\r\n"))
    assert json.loads(hg.load(text.encode(encoding)).to_json()) == document


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("io_data_type", "HALF"),
        ("nodes.0.inputs.operation", "Relu_Fwd"),
        ("nodes.0.type", "pointwiseattributes"),
        ("nodes.0.inputs.in_1_tensor_uid", ...),
        ("nodes.0.inputs.elu_alpha", ...),
        ("nodes.1.forward_phase", "inference"),
        ("nodes.1.forward_phase", 1.0),
        ("nodes.2.mode", "MIN_OP"),
        ("nodes.2.inputs", {"in_tensor_uid": 99}),
        ("tensors.0.dims", [2.0, 3.0]),
        ("tensors.0.alignment", ...),
        ("tensors.0.value", 3),
        ("preferred_engine_id", None),
        ("comment", {"any": ["thing"]}),
    ],
)
def test_spellings_that_mean_the_same(document, path, value):
    clean = load(document).to_json()
    put(document, path, value)
    assert load(document).to_json() == clean


def test_settings_under_attributes(document):
    clean, node = load(document).to_json(), document["nodes"][2]
    node["attributes"] = {key: node.pop(key) for key in ("mode", "is_deterministic")}
    node["inputs"], node["outputs"] = ({key: node.pop(key)} for key in ("in_tensor_uid", "out_tensor_uid"))
    assert load(document).to_json() == clean


def test_the_older_top_level(document):
    for role in ("compute", "io", "intermediate"):
        document[f"{role}_type"] = document.pop(f"{role}_data_type")
    for node in document["nodes"]:
        del node["compute_data_type"]
    assert load(document).validate().describe().endswith("[io=fp16, compute=fp32, intermediate=fp32]")


def test_the_older_key_for_epsilon(document):
    ports = {f"{port}_tensor_uid": 1 for port in ("dy", "x", "scale", "dx", "dscale", "dbias")}
    node = {"name": "", "type": "LayernormBackwardAttributes", "attributes": {"normalized_dim_count": 2}}
    document["nodes"] = [node | {"inputs": ports | {"epsilon_uid": 5}}]
    attributes = json_dialect.read(json.dumps(document).encode())["nodes"][0]["attributes"]
    assert (attributes["epsilon_tensor_uid"], attributes["normalized_dim_count"]) == (5, 2)


def test_missing_strides_are_inferred(document):
    put(document, "tensors.0.strides", ...)
    assert load(document).validate().tensors[0].stride == (3, 1)


@pytest.mark.parametrize(("given", "read"), [(1e-5, 9.999999747378752e-06), (6, 6.0), (math.inf, math.inf)])
def test_settings_are_rounded_to_float32(document, given, read):
    put(document, "nodes.0.inputs.relu_upper_clip", given)
    assert repr(load(document).nodes[0].op.relu_upper_clip) == repr(read)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("io_data_type", "flaot", "io_data_type: 'flaot' is not a DataType; choose from unset, float"),
        ("nodes.0.inputs.operation", None, "operation: null is not a PointwiseMode"),
        ("nodes.0.inputs.operation", 2, "2 is not a PointwiseMode"),
        ("nodes.1.forward_phase", 3, "3 is not a NormFwdPhase"),
        ("nodes.1.forward_phase", True, "True is not a NormFwdPhase"),
        ("nodes.0.inputs.in_0_tensor_uid", ..., "nodes: entry 0: key 'in_0_tensor_uid' is missing from 'inputs'"),
        ("nodes.0.inputs.in_0_tensor_uid", 77, "node 'act': in_0_tensor_uid is 77, but no tensor has that uid"),
        ("nodes.0.inputs.relu_upper_clip", 1e39, r"relu_upper_clip: 1e\+39 is outside the range of a 32-bit float"),
        ("nodes.0.type", None, "expected a name for 'type', got null"),
        ("nodes.0", [], "entry 0: expected an object, got a list"),
        ("tensors", {}, "tensors: expected a list"),
        ("tensors.1.uid", 0, "duplicate uid 0"),
        ("tensors.0.uid", 2**63, "outside the range of a 64-bit long"),
        ("tensors.0.uid", 0.5, "uid: expected an integer, got 0.5"),
        ("tensors.0.uid", False, "uid: expected an integer, got False"),
        ("tensors.0.virtual", 0, "virtual: expected true or false, got 0"),
        ("tensors.0.dims", ["${case.n}"], "dims: entry 0: expected an integer, got '.*case.n"),
        ("tensors.0.dims", [1] * 33, "dims: it has 33 entries, and the limit is 32"),
        ("tensors.0.ragged_offset_tensor_uid", 77, "ragged offset of tensor 'x' is 77, but no tensor has that uid"),
        ("tensors.0.value_type", "Float32Value", "value of a Float32Value is missing or null"),
        ("tensors.0.name", "\ud800", "is not valid Unicode"),
        ("id", "not one", "'not one' is not a UUID"),
        ("min_required_engine_api_version", {"major": 1}, "key 'minor' is missing"),
    ],
)
def test_faults_are_named(document, path, value, message):
    put(document, path, value)
    with pytest.raises(hg.FormatError, match=message):
        load(document)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("nodes.0.type", "GdnAttributes", "type 'GdnAttributes' is not one of the 23 kinds"),
        ("min_required_engine_api_version.minor", 5, r"needs engine API 1\.5\.0"),
    ],
)
def test_newer_files_are_not_supported(document, path, value, message):
    put(document, path, value)
    with pytest.raises(hg.NotSupportedError, match=message) as caught:
        load(document)
    assert caught.value.status == "NOT_SUPPORTED"


@pytest.mark.parametrize("path", ["io_data_type", "nodes.0.type", "nodes.0.name", "id"])
def test_text_from_a_file_reaches_messages_escaped_and_short(document, path):
    put(document, "nodes.0.inputs.in_0_tensor_uid", 77)
    put(document, path, "\x1b[2J" * 1000)
    with pytest.raises(hg.HipgraphError) as caught:
        load(document)
    assert r"\x1b[2J" in str(caught.value)
    assert str(caught.value).isprintable() and len(str(caught.value)) < 400
