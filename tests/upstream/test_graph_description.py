"""The behaviours in hipDNN's tests of the one-line description."""

import hipgraph as hg


def convolve(g):
    return g.conv_fprop(g.tensor((1, 8, 10, 10)), g.tensor((2, 8, 3, 3)))


def test_a_convolution_is_named_with_the_io_and_compute_types():
    g = hg.Graph().set_io_data_type("float").set_compute_data_type("float")
    convolve(g)
    assert g.describe() == "ConvFprop [io=fp32, compute=fp32]"


def test_nodes_are_joined_by_plus_and_pointwise_shows_its_mode():
    g = hg.Graph(io_data_type="half", compute_data_type="float")
    g.pointwise("relu_fwd", convolve(g))
    assert g.describe() == "ConvFprop + Pointwise:RELU_FWD [io=fp16, compute=fp32]"


def test_the_intermediate_type_is_shown_when_set():
    g = hg.Graph(io_data_type="half", compute_data_type="float", intermediate_data_type="half")
    g.relu(g.tensor((1, 8, 10, 10)))
    assert g.describe() == "Pointwise:RELU_FWD [io=fp16, compute=fp32, intermediate=fp16]"
