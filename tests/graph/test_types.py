"""The types of results and of arithmetic."""

import ml_dtypes
import numpy as np
import pytest

import hipgraph as hg
from hipgraph.plugin import GraphView


def types(*tensors):
    tensors[0].graph.validate()
    return [str(t.data_type) for t in tensors]


@pytest.mark.parametrize("spelling", ["half", "HALF", "fp16", "float16", np.float16, np.dtype("f2"), "torch.float16"])
def test_spellings(spelling):
    assert hg.DataType.parse(spelling) is hg.DataType.HALF


def test_each_type_is_found_by_its_numpy_type():
    assert [hg.DataType.parse(t.numpy) for t in hg.DataType] == list(hg.DataType)
    assert hg.DataType.parse(ml_dtypes.bfloat16) is hg.DataType.BFLOAT16


def test_virtual_tensors_take_the_intermediate_type_and_the_others_the_io_type():
    g = hg.Graph(io_data_type="half", intermediate_data_type="double")
    x = g.tensor((2,))
    y = g.neg(x)
    assert types(x, y, g.neg(y).set_output(), g.neg(y).set_data_type("int8")) == ["half", "double", "half", "int8"]


def test_defaults_set_after_the_nodes_reach_them():
    g = hg.Graph()
    y = g.neg(g.tensor((2,)))
    z = g.neg(y).set_output()
    g.set_io_data_type("half").set_intermediate_data_type("bfloat16").set_compute_data_type("double")
    assert types(y, z) == ["bfloat16", "half"]
    assert [str(node.compute_data_type) for node in GraphView.of(g).nodes] == ["double", "double"]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("half", "half", "half"),
        ("half", "float", "float"),
        ("half", "bfloat16", "float"),
        ("int64", "half", "half"),
        ("int8", "int32", "int32"),
        ("int8", "uint8", "int32"),
        ("boolean", "uint8", "uint8"),
        ("half", 2.5, "half"),
        ("int8", 2, "int8"),
        ("int8", 2.5, "float"),
        ("boolean", 2, "int64"),
    ],
)
def test_with_no_defaults_types_follow_the_inputs_and_numbers_are_weak(a, b, expected):
    g = hg.Graph()
    other = g.tensor((2,), data_type=b) if isinstance(b, str) else b
    assert types(g.tensor((2,), data_type=a) + other) == [expected]


def test_ops_whose_results_have_a_type_of_their_own():
    g = hg.Graph()
    x = g.tensor((1, 2, 2), data_type="int8")
    results = g.cmp_gt(x, 0), g.exp(x), x @ x, g.reduction(x, "add", 0), g.reduction(x, "max", 0), g.cast(x, "half")
    assert types(*results) == ["boolean", "float", "int32", "int64", "int8", "half"]


def test_an_index_ignores_the_defaults(g):
    x = g.tensor((1, 1, 4))
    flat, window = (g.resample(x, "maxpool", 2, generate_index=True, index_mode=m)[1] for m in ("flat", "window"))
    assert types(flat.set_output(), window.set_output(), g.reshape(flat, (2,)).set_output()) == [
        "int32",
        "uint8",
        "int32",
    ]


@pytest.mark.parametrize(
    ("stored", "asked", "expected"),
    [
        ("half", None, "float"),
        ("half", "half", "float"),
        ("double", None, "double"),
        ("float", "double", "double"),
        ("uint8", None, "int32"),
        ("int64", None, "int64"),
    ],
)
def test_the_arithmetic_type(stored, asked, expected):
    g = hg.Graph()
    x = g.tensor((2,), data_type=stored)
    g.add(x, x, compute_data_type=asked)
    assert str(GraphView.of(g).nodes[0].compute_data_type) == expected


def test_quantized_tensors_get_nodes_that_convert_them():
    g, q = hg.Graph(), hg.Quantization(0.5, 3)
    x = g.tensor((2,), data_type="uint8", name="x", quantization=q)
    y = (x * x).set_output().set_quantization(q, "int8")
    assert g.validate().describe().startswith("Dequantize + Pointwise:MUL + Quantize [")
    assert types(y.producer.inputs["x"], y) == ["float", "int8"]


def test_an_unnamed_or_renamed_quantized_tensor_is_dequantized_once():
    g = hg.Graph()
    x = g.tensor((2,), data_type="uint8", quantization=hg.Quantization(0.5))
    g.neg(x * x)
    g.neg(x.set_name("x"))
    assert g.describe().count("Dequantize") == 1
