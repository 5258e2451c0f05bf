"""What a graph keeps, and what it gains, by being written and read."""

import dataclasses
import json
import math
import subprocess
import sys
import uuid

import ml_dtypes
import numpy as np
import pytest

import hipgraph as hg
from hipgraph import ops
from hipgraph.formats import payloads
from hipgraph.plugin import GraphView


def relu_graph(**options):
    g = hg.Graph(**options)
    g.relu(g.tensor((2, 3), data_type="half", name="x")).set_output().set_name("y")
    return g


def edited(graph, edit):
    document = json.loads(graph.to_json())
    edit(document)
    return hg.load(json.dumps(document).encode())


def as_engines_see(graph):
    view = GraphView.of(graph)
    return [
        (
            node.op,
            node.name,
            node.compute_data_type,
            {p: (t.uid, t.name, t.shape, t.data_type, t.is_virtual, t.value) for p, t in ports.items()},
        )
        for node in view.nodes
        for ports in (node.inputs, node.outputs)
    ]


def test_the_fixture_has_every_class_of_op(every_op):
    classes = {c for c in vars(ops).values() if isinstance(c, type) and issubclass(c, ops.Op)}
    assert classes - {type(node.op) for node in every_op.nodes} == {ops.Op, ops.CustomOp, ops.VendorOp}


def test_engines_see_the_same_graph(every_op, reload):
    loaded = reload(every_op)
    assert as_engines_see(loaded) == as_engines_see(every_op)
    assert [t.name for t in loaded.inputs] == [t.name for t in every_op.inputs]
    assert loaded.preferred_engine_id == hg.engine_id("numpy")


def test_results_are_the_same(every_op, reload):
    rng = np.random.default_rng(0)
    arrays = {t.name: rng.uniform(0.5, 5, t.dim).astype(t.data_type.numpy) for t in every_op.validate().inputs}
    arrays["x"] = arrays["x"].transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    before, after = (g.build(engine="numpy")(arrays) for g in (every_op, reload(every_op)))
    for name in (tensor.name for tensor in every_op.outputs):
        np.testing.assert_array_equal(after[name], before[name], strict=True)


def test_json_is_one_sorted_line_in_hipdnns_dialect():
    g = hg.Graph("größe")
    g.reduction(g.tensor((2,), data_type="half", name="x"), "max", 0, name="top").set_output().set_name("y")
    tensor = '{"alignment":16,"data_type":"half","dims":[%d],"is_runtime_pass_by_value":false,"name":"%s",'
    tensor += '"ragged_offset_multiplier":1,"strides":[1],"uid":%d,"virtual":false}'
    assert g.to_json() == (
        '{"compute_data_type":"unset","intermediate_data_type":"unset","io_data_type":"unset",'
        '"is_override_shape_enabled":false,"min_required_engine_api_version":{"major":1,"minor":0,"patch":0},'
        '"name":"größe","nodes":[{"compute_data_type":"float","in_tensor_uid":0,"is_deterministic":false,'
        '"mode":"max","name":"top","out_tensor_uid":1,"type":"ReductionAttributes"}],'
        f'"tensors":[{tensor % (2, "x", 0)},{tensor % (1, "y", 1)}]}}'
    )


def test_a_node_stores_its_own_compute_type_or_the_graphs_or_the_inferred_one(reload):
    g = hg.Graph()
    g.abs(g.tensor((2,), data_type="int8"), compute_data_type="int64")
    g.abs(g.tensor((2,), data_type="int8"))
    assert [str(node.compute_data_type) for node in reload(g).nodes] == ["int64", "int32"]
    assert [str(node.compute_data_type) for node in reload(g.set_compute_data_type("half")).nodes] == ["int64", "half"]


def test_saving_a_new_graph_validates_it_and_leaves_out_unattached_tensors(reload):
    g = relu_graph()
    g.tensor((5,), data_type="float", name="spare", uid=40)
    assert [(t.name, t.uid) for t in reload(g).tensors] == [("x", 0), ("y", 1)]
    g.relu(g.tensor((2,), name="untyped"))
    with pytest.raises(hg.InvalidGraphError, match="'untyped' has no data type"):
        reload(g)


def test_a_loaded_graph_is_neither_validated_nor_rewritten(reload):
    identity = uuid.UUID(int=7)

    def spoil(document):
        document["tensors"][1] |= {"dims": [9, 9], "strides": [], "data_type": "unset"}
        document["tensors"].insert(0, document["tensors"][0] | {"uid": -5, "name": ""})
        document["nodes"][0] |= {"compute_data_type": "unset", "name": ""}
        document["id"] = str(identity)
        del document["min_required_engine_api_version"]

    first = edited(relu_graph(), spoil)
    expected = json.loads(relu_graph().to_json())
    spoil(expected)
    second = reload(first)
    assert json.loads(second.to_json()) == expected
    assert second.id == identity
    with pytest.raises(hg.InvalidGraphError, match=r"\(9, 9\)"):
        second.validate()


def test_a_loaded_graph_cannot_be_saved_with_a_duplicate_uid(reload):
    g = reload(relu_graph())
    g.tensors[1].set_uid(0)
    with pytest.raises(hg.InvalidGraphError, match="duplicate uid 0"):
        reload(g)


def offsets(g):
    return g.tensor((3, 1, 1, 1), data_type="int32", name="offsets")


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(
    ("edit", "minor"),
    [
        (lambda g: None, 0),
        (lambda g: g.set_override_shape_enabled(), 1),
        (lambda g: g.neg(g.scalar(1.0).set_as_runtime_parameter()), 2),
        (lambda g: g.tensors[0].set_alignment(64), 3),
        (lambda g: g.tensors[0].set_ragged_offset(offsets(g)), 3),
        (lambda g: g.tensors[0].set_ragged_offset(offsets(g), 3), 4),
    ],
)
def test_the_version_rises_with_what_the_graph_uses(reload, is_loaded, edit, minor):
    g = reload(relu_graph()) if is_loaded else relu_graph()
    edit(g)
    assert reload(g).min_required_engine_api_version == (1, minor, 0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda g: g.neg(g.outputs[0]),
        lambda g: g.inputs[0].set_alignment(16),
        lambda g: g.outputs[0].set_data_type("float"),
        lambda g: g.set_override_shape_enabled(False),
    ],
    ids=["node", "alignment", "type", "flag"],
)
def test_an_edit_drops_the_version_and_id_that_the_file_gave(reload, edit):
    stamp = {"id": str(uuid.UUID(int=7)), "min_required_engine_api_version": {"major": 1, "minor": 3, "patch": 0}}
    g = edited(relu_graph(), lambda document: document.update(stamp))
    assert reload(g).min_required_engine_api_version == (1, 3, 0)
    edit(g)
    assert (reload(g).min_required_engine_api_version, reload(g).id) == ((1, 0, 0), None)


@pytest.mark.parametrize(
    "value",
    [
        *(0.1, -0.0, -(2**63), True, False, np.float32(0.1), np.float16(0.1), np.int32(-7), np.int8(-3), np.uint8(200)),
        *(ml_dtypes.bfloat16(0.1), ml_dtypes.float8_e4m3fn(-1.5), ml_dtypes.float8_e5m2fnuz(3)),
    ],
    ids=repr,
)
def test_scalars_keep_their_type_and_value(reload, value):
    g = hg.Graph()
    scalar = g.scalar(value)
    g.add(g.tensor((2,), data_type="float"), scalar)
    loaded = reload(g).tensors[0]
    assert (loaded.data_type, repr(loaded.value)) == (scalar.data_type, repr(np.asarray(value).item()))


@pytest.mark.parametrize(("data_type", "value"), [("half", 2.599609375), ("int32", 2), ("boolean", True), ("uint8", 2)])
def test_a_scalar_is_stored_in_the_type_that_it_was_given(reload, data_type, value):
    g = hg.Graph()
    g.identity(g.scalar(2.6).set_data_type(data_type))
    assert repr(reload(g).tensors[0].value) == repr(value)


def test_a_scalar_of_a_type_that_files_lack_is_refused(reload):
    g = hg.Graph()
    g.identity(g.scalar(ml_dtypes.int4(3), name="k"))
    with pytest.raises(hg.FormatError, match=r"'k'.*scalar of type int4"):
        reload(g)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("place", ["setting", "scalar"])
def test_binary_keeps_what_is_not_finite_and_json_refuses_it(value, place):
    g = hg.Graph()
    x = g.tensor((2,), data_type="float")
    g.relu(x, upper_clip=value) if place == "setting" else g.add(x, value)
    loaded = hg.load(g.to_binary())
    assert repr(loaded.nodes[0].op.relu_upper_clip if place == "setting" else loaded.tensors[1].value) == repr(value)
    with pytest.raises(hg.FormatError, match=f"JSON cannot hold {value}; use the binary format"):
        g.to_json()


def test_quantized_tensors_stay_quantized_and_plain_ones_plain(reload):
    g, q = hg.Graph(), hg.Quantization(0.5, 3)
    plain = g.tensor((2,), data_type="uint8", name="plain")
    x = g.tensor((2,), data_type="uint8", name="x", quantization=q)
    (g.dequantize(plain, q) + x).set_output().set_name("y").set_quantization(hg.Quantization(2.0), "int8")
    loaded = reload(g)
    assert {t.name: t.quantization for t in loaded.tensors if t.quantization} == {"x": q, "y": hg.Quantization(2.0)}
    for graph in (g, loaded):
        graph.neg(graph.inputs[1]).set_output()
    assert loaded.validate().describe() == g.validate().describe()


def test_a_custom_op_of_another_vendor_is_kept(reload):
    g, op = hg.Graph(io_data_type="float"), ops.CustomOp("acme.mix", bytes(range(256)))
    x = g.tensor((2,))
    for result in g.add_node(op, {"in_0": x, "in_1": g.tensor((3,)), "in_2": x}, ["out_0", "out_1"]).values():
        result.set_dim((4,)).set_output()
    (node,) = reload(g).validate().nodes
    assert node.op == op
    assert {port: t.uid for port, t in (node.inputs | node.outputs).items()} == {
        "in_0": 0,
        "in_1": 1,
        "in_2": 0,
        "out_0": 2,
        "out_1": 3,
    }


def test_an_op_or_port_with_no_stored_form_is_refused(reload):
    @dataclasses.dataclass(frozen=True)
    class Softmax(ops.Softmax):
        temperature: float = 2.0

    g = hg.Graph(io_data_type="float")
    g.apply(Softmax(), {"x": g.tensor((2,))}, name="hot")
    with pytest.raises(hg.FormatError, match="'hot': files have no form for"):
        reload(g)
    g = hg.Graph(io_data_type="float")
    g.apply(ops.Softmax(), {"x": g.tensor((2,)), "mask": g.tensor((2,))})
    with pytest.raises(hg.FormatError, match="no place for its port mask"):
        reload(g)


def test_payloads_store_every_field_of_their_op():
    for op_class, table in payloads.PAYLOADS.items():
        assert {field.name for field in dataclasses.fields(op_class)} <= {field.name for field in table.fields}


def test_a_name_that_is_not_unicode_is_refused(reload):
    with pytest.raises(hg.FormatError, match="name"):
        reload(hg.Graph("\ud800"))


def test_a_long_chain_needs_no_recursion(reload):
    g = hg.Graph()
    x = g.tensor((2,), data_type="float")
    for _ in range(2000):
        x = g.neg(x)
    assert [node.name for node in reload(g).nodes] == [node.name for node in g.nodes]


def test_importing_hipgraph_imports_neither_file_library():
    code = "import sys, hipgraph; print(sorted({'flatbuffers', 'safetensors'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
