"""The dims and strides of results."""

import pytest

import hipgraph as hg
from hipgraph.graph import layout
from hipgraph.graph.layout import Shape

NHWC = Shape((2, 3, 7, 5), (105, 1, 15, 3))
GAPPED = Shape((2, 3, 4), (100, 10, 2))


@pytest.mark.parametrize(
    ("stride", "dim", "expected"),
    [
        ((105, 1, 15, 3), (2, 3, 3, 2), (18, 1, 6, 3)),
        ((16, 1, 4, 1), (2, 3, 4, 5), (60, 1, 15, 3)),
        ((1, 1, 1, 1), (2, 3, 4, 5), (60, 20, 5, 1)),
        ((1, 2, 6), (4, 5, 6), (1, 4, 20)),
        ((100, 10, 2), (4, 5, 6), (30, 6, 1)),
    ],
    ids=["channels-last", "channels-last wins ties", "all equal", "column-major", "gaps close"],
)
def test_a_layout_like_another_keeps_its_axis_order(stride, dim, expected):
    assert layout.like(Shape(dim, stride), dim) == (dim, expected)


def test_an_input_is_row_major_by_default(g):
    assert g.tensor((2, 3, 4)).stride == (12, 4, 1)


def test_pointwise_copies_the_strides_of_the_first_input_of_full_size(g):
    assert g.add(g.tensor((1, 3, 1)), g.tensor(*GAPPED)).shape == GAPPED
    assert g.add(g.tensor(*NHWC), g.tensor(NHWC.dim)).shape == NHWC


def test_pointwise_is_row_major_if_each_input_broadcasts(g):
    assert g.add(g.tensor((2, 1, 4), (1, 2, 2)), g.tensor((3, 1))).shape == ((2, 3, 4), (12, 4, 1))


@pytest.mark.parametrize("stride", [(0, 1), (-3, 1), (1, 1)])
def test_a_result_does_not_copy_strides_that_overlap_or_run_backwards(g, stride):
    assert g.neg(g.tensor((2, 3), stride)).stride == (3, 1)


def test_normalizations_copy_the_strides(g):
    x = g.tensor(*GAPPED)
    assert g.batchnorm_inference(x, *(g.tensor((3,)) for _ in range(4))).shape == GAPPED
    assert g.softmax(x).shape == GAPPED
    y, mean, inv_variance = g.layernorm(x, g.tensor((3, 4)), g.tensor((3, 4)), forward_phase="training")
    assert (y.shape, mean.dim, inv_variance.dim) == (GAPPED, (2, 1, 1), (2, 1, 1))


def test_convolution_pooling_and_reduction_keep_the_axis_order(g):
    x = g.tensor(*NHWC)
    assert g.conv_fprop(x, g.tensor((4, 3, 3, 3))).shape == ((2, 4, 5, 3), (60, 1, 12, 4))
    assert g.avg_pool(x, 2).shape == ((2, 3, 3, 2), (18, 1, 6, 3))
    assert g.reduction(x, "add", axes=2).shape == ((2, 3, 1, 5), (15, 1, 15, 3))
    assert g.max_unpool(*g.resample(x, "maxpool", 2, generate_index=True), 2).shape == NHWC


def test_matmul_is_row_major(g):
    assert (g.tensor((2, 3, 4), (12, 1, 3)) @ g.tensor((1, 4, 5))).shape == ((2, 3, 5), (15, 5, 1))


@pytest.mark.parametrize(
    ("x", "w", "options", "expected"),
    [
        ((1, 2, 10), (3, 2, 3), {"stride": 2, "padding": 1}, (1, 3, 5)),
        ((1, 4, 9, 9), (6, 2, 3, 3), {"dilation": (2, 1)}, (1, 6, 5, 7)),
        ((1, 1, 4, 4, 4), (1, 1, 2, 2, 2), {"pre_padding": (0, 1, 2), "post_padding": 1}, (1, 1, 4, 5, 6)),
    ],
)
def test_convolution_dims(g, x, w, options, expected):
    assert g.conv_fprop(g.tensor(x), g.tensor(w), **options).dim == expected


def test_dims_of_the_ops_that_move_data(g):
    x = g.tensor((2, 3, 4))
    assert g.reshape(x, (-1, 6)).dim == (4, 6)
    assert (g.transpose(x).dim, g.transpose(x, (0, -1, 1)).dim) == ((4, 3, 2), (2, 4, 3))
    assert g.gather(x, g.tensor((5, 6), data_type="int32"), axis=1).dim == (2, 5, 6, 4)


def test_unpool_from_outside_takes_its_size_from_the_window_or_is_told(g):
    x, index = g.tensor((1, 1, 3)), g.tensor((1, 1, 3), data_type="int32")
    assert g.max_unpool(x, index, 3, 2, padding=1, index_mode="window").dim == (1, 1, 5)
    assert g.max_unpool(x, index, 2, output_dim=(1, 1, 7)).dim == (1, 1, 7)
    g.max_unpool(x, index, 2, name="up")
    with pytest.raises(hg.InvalidGraphError, match="'up': a flat index from outside the graph needs output_dim="):
        g.validate()


def test_a_reduction_can_be_given_by_the_dims_of_its_result(g):
    y = g.reduction(g.tensor((2, 3, 4)), "avg").set_dim((2, 1, 1))
    assert g.validate().nodes[0].op.settled(y.producer).axes == (1, 2)


def test_declared_strides_stand_and_reach_later_results(g):
    y = g.neg(g.tensor((2, 3)))
    z = g.neg(y)
    y.set_stride((1, 2))
    g.validate()
    assert (y.stride, z.stride) == ((1, 2), (1, 2))


def test_dims_set_or_changed_late_carry_through(g):
    x = g.tensor()
    y = g.neg(g.neg(x))
    for dim, stride in [((2, 3), (3, 1)), ((4, 5, 6), (30, 6, 1))]:
        x.set_dim(dim)
        g.validate()
        assert y.shape == (dim, stride)
