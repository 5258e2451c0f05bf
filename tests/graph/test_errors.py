"""An error names the node or tensor, the rule and the values."""

import numpy as np
import pytest

import hipgraph as hg

Q = hg.Quantization


def image(g):
    return g.tensor((1, 3, 8, 8), name="x")


def x(g, dim=(2, 3), *more, **options):
    return g.tensor(dim, *more, name="x", **options)


NODE_RULES = {
    "conv_fprop 'n': weight (8, 4, 3, 3) expects 4 input channels in each group, but image (1, 3, 8, 8) has 3": (
        lambda g: g.conv_fprop(image(g), g.tensor((8, 4, 3, 3)), name="n")
    ),
    "conv_fprop 'n': the 4 filters of weight (4, 1, 3, 3) do not divide into 3 groups": (
        lambda g: g.conv_fprop(image(g), g.tensor((4, 1, 3, 3)), name="n")
    ),
    "conv_fprop 'n': the dilated filter spans (9, 9), more than the padded image's (8, 8)": (
        lambda g: g.conv_fprop(image(g), g.tensor((1, 3, 3, 3)), dilation=4, name="n")
    ),
    "conv_fprop 'n': stride must be at least 1, got (0, 0)": (
        lambda g: g.conv_fprop(image(g), g.tensor((1, 3, 3, 3)), stride=0, name="n")
    ),
    "matmul 'n': A (2, 3) has 3 columns, but B (4, 5) has 4 rows": lambda g: g.matmul(x(g), x(g, (4, 5)), name="n"),
    "pointwise 'n': dims (2, 3) and (4,) do not broadcast": lambda g: g.add(x(g), x(g, (4,)), name="n"),
    "pointwise 'n': add takes 2 inputs": lambda g: g.pointwise("add", x(g), name="n"),
    "softmax 'n': y is declared as (2, 4), but the inputs give (2, 3)": (
        lambda g: g.softmax(x(g), name="n").set_dim((2, 4))
    ),
    "batchnorm_inference 'n': mean must have dims (1, 3, 1, 1) for x (1, 3, 8, 8), got (1, 4, 1, 1)": (
        lambda g: g.batchnorm_inference(image(g), *[g.tensor((4,))] * 4, name="n")
    ),
    "layernorm 'n': scale (2,) must equal the last 1 dims of x (2, 3)": (
        lambda g: g.layernorm(x(g), g.tensor((2,)), g.tensor((2,)), name="n")
    ),
    "layernorm 'n': epsilon must be a scalar passed by value": (
        lambda g: g.layernorm(x(g), g.tensor((3,)), g.tensor((3,)), g.tensor((1,)), name="n")
    ),
    "softmax 'n': axis 2 is out of range for dims (2, 3)": lambda g: g.softmax(x(g), 2, name="n"),
    "reduction 'n': axes (1, -1) must name at least one axis, and none twice": (
        lambda g: g.reduction(x(g), "add", (1, -1), name="n")
    ),
    "reduction 'n': each dim of the result (2, 2) must be 1 or equal that of the input (2, 3)": (
        lambda g: g.reduction(x(g), "add", name="n").set_dim((2, 2))
    ),
    "resample 'n': window (20, 20) does not fit the padded input (1, 3, 8, 8)": (
        lambda g: g.max_pool(image(g), 20, 1, name="n")
    ),
    "resample 'n': stride (2, 2, 2) needs one entry for each of the 2 spatial axes": (
        lambda g: g.max_pool(image(g), 2, (2, 2, 2), name="n")
    ),
    "resample 'n': a flat index is int32 or int8, got float": (
        lambda g: g.resample(image(g), "maxpool", 2, generate_index=True, name="n")[1].set_data_type("float")
    ),
    "max_unpool 'n': index_mode is window, but the pool makes a flat index": (
        lambda g: g.max_unpool(
            *g.resample(image(g), "maxpool", 2, generate_index=True), 2, index_mode="window", name="n"
        )
    ),
    "reshape 'n': the 6 elements of (2, 3) do not fill dim (4, -1)": lambda g: g.reshape(x(g), (4, -1), name="n"),
    "transpose 'n': permutation (0, 0) must name each axis of (2, 3) once": (
        lambda g: g.transpose(x(g), (0, 0), name="n")
    ),
    "gather 'n': index must have an integer type, got float": lambda g: g.gather(x(g), x(g), name="n"),
    "quantize 'n': zero point 300 is outside the range of uint8": lambda g: g.quantize(x(g), Q(1, 300), name="n"),
    "quantize 'n': 2 scales do not fit axis 1 of (2, 3)": lambda g: g.quantize(x(g), Q([1, 2], 0, 1), name="n"),
}

TENSOR_RULES = {
    "'x': every dim must be positive, got (2, 0)": lambda g: x(g, (2, 0)),
    "'x': dims (2, 3) and strides (1,) differ in length": lambda g: x(g, (2, 3), (1,)),
    "'x': dims (2, 3) with strides (4611686018427387904, 1) span more than 2^63 bytes": lambda g: x(
        g, (2, 3), (2**62, 1)
    ),
    "'x' is virtual, but no node produces it": lambda g: x(g, is_virtual=True),
    "'x': alignment must be at least 1, got 0": lambda g: x(g).set_alignment(0),
    "'x': a scalar passed by value cannot be virtual": lambda g: g.scalar(1.0, name="x").set_is_virtual(True),
    "'x': a scalar passed by value has one element, but its dims are (2,)": (
        lambda g: g.scalar(1.0, name="x").set_dim((2,))
    ),
    "'x': it is declared as half (2,), but holds float64 (2,)": (
        lambda g: g.constant(np.ones(2), name="x").set_data_type("half")
    ),
    "'y': a result needs an address for each element, but strides (1, 1) overlap in (2, 3)": (
        lambda g: g.neg(x(g)).set_name("y").set_stride((1, 1))
    ),
    "'x': ragged multiplier 2 must be positive and needs an offset tensor": lambda g: x(g).set_ragged_offset(None, 2),
    "'x': its ragged offset tensor 'o' must be neither virtual nor ragged": (
        lambda g: x(g).set_ragged_offset(g.neg(g.tensor((3,))).set_name("o"))
    ),
}

ARGUMENTS = {
    "'complex64' is not a data type of hipgraph": lambda g: x(g, data_type=np.complex64),
    "'rleu' is not a PointwiseMode; choose from abs, add": lambda g: g.pointwise("rleu", x(g)),
    "elu_alpha does not apply to relu_fwd": lambda g: g.pointwise("relu", x(g), elu_alpha=1),
    "each entry of dim must be an integer, got 2.5": lambda g: x(g, (2.5,)),
    "a uid must fit in 64 bits, got 9223372036854775808": lambda g: x(g, uid=2**63),
    "a name must be a string, got 7": lambda g: x(g).set_name(7),
    "an operand must be a tensor or a number, got ndarray": lambda g: g.add(x(g), np.ones(3)),
    "tensor 'x' belongs to another graph": lambda g: g.neg(x(hg.Graph())),
    "scale must be positive and finite in float32, got 0": lambda g: Q(0),
    "2 scales need an axis=": lambda g: Q([1, 2]),
}

NOT_SET = {
    "tensor 'x' has no data type": lambda g: g.neg(x(g)),
    "tensor 'x' has no dims": lambda g: g.neg(x(g, (), data_type="float")),
    "reduction 'n': give axes=, or set the result's dims": (
        lambda g: g.reduction(x(g, data_type="float"), "add", name="n")
    ),
}


def assert_fails(g, build, message, status="INVALID_VALUE"):
    with pytest.raises(hg.InvalidGraphError) as caught:
        build(g)
        g.validate()
    assert message in str(caught.value)
    assert caught.value.status == status


@pytest.mark.parametrize("message", NODE_RULES)
def test_node_rules(g, message):
    assert_fails(g, NODE_RULES[message], message)


@pytest.mark.parametrize("message", TENSOR_RULES)
def test_tensor_rules(g, message):
    assert_fails(g, lambda g: g.neg(TENSOR_RULES[message](g)), f"tensor {message}")


@pytest.mark.parametrize("message", ARGUMENTS)
def test_arguments(g, message):
    assert_fails(g, ARGUMENTS[message], message)


@pytest.mark.parametrize("message", NOT_SET)
def test_what_is_unset_fails_only_when_validating(message):
    g = hg.Graph()
    NOT_SET[message](g)
    assert_fails(g, lambda g: None, message, "ATTRIBUTE_NOT_SET")


def test_a_shape_rule_fails_as_the_node_is_added(g):
    with pytest.raises(hg.InvalidGraphError, match="3 columns"):
        x(g) @ x(g)


def test_an_index_too_narrow_for_its_plane_validates_but_does_not_build(g):
    _, index = g.resample(g.tensor((1, 1, 200)), "maxpool", 2, generate_index=True)
    index.set_data_type("int8").set_output()
    g.validate()
    with pytest.raises(hg.NotSupportedError, match="index of type int8 cannot name 200 positions"):
        g.build()
