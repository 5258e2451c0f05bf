"""A field whose meaning is not known is kept in files, and every engine declines it by name."""

import json

import pytest

import hipgraph as hg


def with_field(graph, side, key, dim, data_type="float"):
    """The graph as a file from elsewhere would have it, with one more tensor on its only node."""
    document = json.loads(graph.to_json())
    tensor = {"uid": 99, "name": "extra", "dims": dim, "data_type": data_type, "virtual": False}
    document["tensors"].append(tensor)
    document["nodes"][0][side][key] = [99] if key.startswith("peer") else 99
    return hg.load(json.dumps(document).encode())


def assert_kept_and_declined(graph, name):
    node = graph.nodes[0]
    assert [port for port, t in (node.inputs | node.outputs).items() if t.uid == 99] in ([name], [f"{name}_0"])
    reasons = {verdict.reason for verdict in graph.check_support() if verdict.device}
    assert reasons == {f"the meaning of {name} is not known"}
    with pytest.raises(hg.NotSupportedError, match=name):
        graph.build()


@pytest.mark.parametrize(
    "port", ["block_mask", "descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o", "amax_s", "amax_o"]
)
def test_block_masks_and_fp8_scales(reload, port):
    g = hg.Graph(io_data_type="float")
    x = g.tensor((1, 2, 4, 8))
    g.sdpa(x, x, x)[0].set_output()
    side, data_type = "outputs" if "amax" in port else "inputs", "uint8" if port == "block_mask" else "float"
    assert_kept_and_declined(reload(with_field(g, side, f"{port}_tensor_uid", [1, 1, 1, 1], data_type)), port)


@pytest.mark.parametrize("is_backward", [False, True])
def test_peer_statistics(reload, is_backward):
    g = hg.Graph(io_data_type="float")
    x, scale = g.tensor((2, 3, 4)), g.tensor((1, 3, 1))
    (g.batchnorm_backward(x, x, scale) if is_backward else g.batchnorm(x, scale, scale))[0].set_output()
    assert_kept_and_declined(reload(with_field(g, "inputs", "peer_stats_tensor_uid", [2, 12, 1])), "peer_stats")
