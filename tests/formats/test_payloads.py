"""The stored form of the ops that hipDNN lacks. What these tests spell out, and frozen/, must never change."""

import json
from pathlib import Path

import numpy as np
import pytest

import hipgraph as hg
from hipgraph import ops
from hipgraph.ops import IndexMode, PaddingMode, ResampleMode

FROZEN = Path(__file__).parent / "frozen"
GEOMETRY = (1,), (0,), (2,), (3,)
VERSION_1 = [
    ("hipgraph.softmax", 1, 1, '{"axis":-1,"version":1}', ops.Softmax(-1)),
    ("hipgraph.gather", 2, 1, '{"axis":2,"version":1}', ops.Gather(2)),
    ("hipgraph.take_along_axis", 2, 1, '{"axis":-1,"version":1}', ops.TakeAlongAxis(-1)),
    ("hipgraph.concat", 2, 1, '{"axis":1,"version":1}', ops.Concat(1)),
    ("hipgraph.math", 2, 1, '{"function":"pow","version":1}', ops.Math(ops.Function.POW)),
    ("hipgraph.slice", 1, 1, '{"start":[-1],"step":[-2],"stop":[0],"version":1}', ops.Slice((-1,), (0,), (-2,))),
    (
        "hipgraph.pad",
        1,
        1,
        '{"after":[2],"before":[1],"interior":[0],"mode":"reflect","version":1}',
        ops.Pad((1,), (2,), (0,), ops.PadMode.REFLECT),
    ),
    ("hipgraph.reshape", 1, 1, '{"dim":[-1,4],"version":1}', ops.Reshape((-1, 4))),
    ("hipgraph.transpose", 1, 1, '{"permutation":[1,0],"version":1}', ops.Transpose((1, 0))),
    (
        "hipgraph.quantize",
        1,
        1,
        '{"quantization":{"scale":[0.10000000149011612],"zero_point":[7]},"tensor_is_quantized":true,"version":1}',
        ops.Quantize(hg.Quantization(0.1, 7)),
    ),
    (
        "hipgraph.dequantize",
        1,
        1,
        '{"quantization":{"axis":0,"scale":[0.5,2.0],"zero_point":[0,-1]},"tensor_is_quantized":false,"version":1}',
        ops.Dequantize(hg.Quantization([0.5, 2], [0, -1], 0)),
    ),
    (
        "hipgraph.resample",
        1,
        2,
        '{"generate_index":true,"index_mode":"window","padding_mode":"neg_inf_pad","post_padding":[0],'
        '"pre_padding":[1],"resample_mode":"maxpool","stride":[2],"version":1,"window":[3]}',
        ops.ResampleFwd(*GEOMETRY, ResampleMode.MAXPOOL, PaddingMode.NEG_INF_PAD, True, IndexMode.WINDOW),
    ),
    (
        "hipgraph.max_unpool",
        2,
        1,
        '{"index_mode":"not_set","post_padding":[0],"pre_padding":[1],"stride":[2],"version":1,"window":[3]}',
        ops.MaxUnpool(*GEOMETRY),
    ),
    (
        "hipgraph.max_unpool",
        2,
        1,
        '{"index_mode":"flat","index_plane":[9],"output_dim":[8],"post_padding":[0],"pre_padding":[1],"stride":[2],'
        '"version":1,"window":[3]}',
        ops.MaxUnpool(*GEOMETRY, IndexMode.FLAT, (8,), (9,)),
    ),
    (
        "hipgraph.resample_bwd",
        2,
        1,
        '{"index_mode":"window","padding_mode":"zero_pad","post_padding":[0],"pre_padding":[1],'
        '"resample_mode":"maxpool","stride":[2],"version":1,"window":[3]}',
        ops.ResampleBwd(*GEOMETRY, ResampleMode.MAXPOOL, PaddingMode.ZERO_PAD, IndexMode.WINDOW),
    ),
]


def load_custom(op_id, payload, inputs=1, outputs=1):
    uids = list(range(inputs + outputs))
    node = {"name": "n", "type": "CustomOpAttributes", "custom_op_id": op_id, "data": list(payload.encode())}
    node |= {"input_tensor_uids": uids[:inputs], "output_tensor_uids": uids[inputs:]}
    tensors = [{"uid": uid, "name": "", "data_type": "float", "dims": [1], "virtual": False} for uid in uids]
    return hg.load(json.dumps(json.loads(hg.Graph().to_json()) | {"tensors": tensors, "nodes": [node]}).encode())


@pytest.mark.parametrize(("op_id", "inputs", "outputs", "payload", "op"), VERSION_1, ids=[v[0] for v in VERSION_1])
def test_version_1_is_read_and_written(op_id, inputs, outputs, payload, op):
    graph = load_custom(op_id, payload, inputs, outputs)
    (node,), (written,) = graph.nodes, json.loads(graph.to_json())["nodes"]
    assert node.op == op
    assert {port: t.uid for port, t in node.inputs.items()} == dict(zip(op.inputs, range(inputs), strict=False))
    assert list(node.outputs) == list(op.outputs[:outputs])
    assert (written["custom_op_id"], bytes(written["data"]).decode()) == (op_id, payload)


@pytest.mark.parametrize("name", ["version_1.bin", "version_1.json"])
def test_files_saved_by_the_first_release_still_run(name):
    graph = hg.load(FROZEN / name)
    assert graph.inputs[0].quantization == hg.Quantization(0.5, 2)
    # x is [0, 3, 4, 1] as real numbers. Unpooling its maxima gives [0, 3, 4, 0], as a matrix [[0, 3], [4, 0]].
    # That is transposed, its rows are swapped, and [[-3, 0], [0, -4]] is added. Softmax makes each 0 a half.
    results = graph.build(engine="numpy")(x=np.array([[[2, 8, 10, 4]]], np.uint8))
    assert results["swapped"].tolist() == [[3, 0], [0, 4]]
    np.testing.assert_array_equal(results["y"], np.full((2, 2), 5, np.int8), strict=True)


def test_a_pool_with_a_flat_index_is_hipdnns_own_node():
    g = hg.Graph(io_data_type="float")
    g.resample(g.tensor((1, 1, 4)), "maxpool", 2, generate_index=True)
    assert json.loads(g.to_json())["nodes"][0]["type"] == "ResampleFwdAttributes"


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ("", "Expecting value"),
        ("[]", "not an object with a version"),
        ('{"axis":0}', "not an object with a version"),
        ('{"axis":0,"version":true}', "not an object with a version"),
        ('{"version":1}', "key 'axis' is missing"),
        ('{"axis":"0","version":1}', "axis: expected an integer"),
        ('{"axis":0,"log":true,"version":1}', "key 'log' is unknown"),
        ('{"attributes":{"axis":0},"version":1}', "key 'attributes' is unknown"),
    ],
)
def test_a_bad_payload_is_refused(payload, message):
    with pytest.raises(hg.FormatError, match=f"node 'n': the payload of 'hipgraph.softmax': .*{message}"):
        load_custom("hipgraph.softmax", payload)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ('{"scale":[0.0],"zero_point":[0]}', "scale must be positive"),
        ('{"scale":[1.0,2.0],"zero_point":[0,0]}', "2 scales need an axis"),
        ('{"scale":[1.0],"zero_point":[0],"block":32}', "key 'quantization' is unknown, or its value"),
    ],
)
def test_a_bad_quantization_is_refused(quantization, message):
    with pytest.raises(hg.FormatError, match=message):
        load_custom("hipgraph.quantize", f'{{"quantization":{quantization},"tensor_is_quantized":true,"version":1}}')


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 1), (2, 0), (2, 2)])
def test_the_wrong_number_of_tensors_is_refused(inputs, outputs):
    with pytest.raises(hg.FormatError, match="gather has the ports"):
        load_custom("hipgraph.gather", '{"axis":0,"version":1}', inputs, outputs)


def test_a_newer_payload_is_not_supported():
    with pytest.raises(hg.NotSupportedError, match="version 2, and this release of hipgraph reads up to 1"):
        load_custom("hipgraph.softmax", '{"axes":[0],"version":2}')


def test_an_op_of_a_later_release_is_kept_as_a_custom_op(reload):
    assert reload(load_custom("hipgraph.later", "{}")).nodes[0].op == ops.CustomOp("hipgraph.later", b"{}")
