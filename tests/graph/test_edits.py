"""Edits after nodes were added, and arguments of the wrong kind."""

import numpy as np
import pytest

import hipgraph as hg


def test_new_dims_reach_every_later_result():
    g = hg.Graph(io_data_type="float")
    a = g.tensor()
    b = g.relu(g.relu(a))
    a.set_dim([2, 2])
    assert g.transpose(b).dim == (2, 2)
    a.set_dim([3, 2])
    assert (b + g.tensor([3, 2])).dim == (3, 2)


def test_dims_set_on_a_quantized_result_reach_its_op():
    g = hg.Graph(io_data_type="float")
    g.reduction(g.tensor([2, 3]), "add").set_quantization(hg.Quantization(1), "uint8").set_dim([2, 1]).set_output()
    (y,) = g.build("numpy")(np.ones((2, 3), "f")).values()
    assert y.tolist() == [[3], [3]]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda g, x: g.softmax(None),
        lambda g, x: g.max_unpool(2.0, 1, 2, output_dim=2),
        lambda g, x: g.cast(x, np.floating),
        lambda g, x: g.reduction(x, "add", np.array(1.5)),
        lambda g, x: g.relu(x, upper_clip=10**400),
        lambda g, x: (x + g.constant(np.ones(1, "f")).set_as_runtime_parameter()).graph.validate(),
    ],
)
def test_misuse_is_an_invalid_graph(misuse):
    g = hg.Graph(io_data_type="float")
    with pytest.raises(hg.InvalidGraphError):
        misuse(g, g.tensor([2, 3]))
