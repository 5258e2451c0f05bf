"""Every case on every engine."""

from dataclasses import replace

import cases
import numpy as np
import pytest

from hipgraph import ops
from hipgraph.plugin import DataType, GraphView
from hipgraph.reference import evaluate
from hipgraph.testing.agreement import is_exact


def in_doubles(graph, inputs):
    """The results of the most exact engine allowed: inexact arithmetic in doubles, and its virtual floats unrounded."""
    view = GraphView.of(graph).pruned()
    values = {t: np.full(t.dim, inputs[t.name], t.data_type.numpy) if t.data is None else t.data for t in view.inputs}
    for node in view.nodes:
        wide = node
        if not is_exact(node):
            outputs = {
                port: replace(t, data_type=DataType.DOUBLE) if t.is_virtual and t.data_type.is_float else t
                for port, t in node.outputs.items()
            }
            wide = replace(node, outputs=outputs, compute_data_type=DataType.DOUBLE)
        results = evaluate(wide, {port: values[t] for port, t in node.inputs.items()})
        values |= {t: results[port] for port, t in node.outputs.items()}
    return {t.name: values[t] for t in view.outputs}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", cases.ALL)
def test_case(name, engine):
    """Device engines match NumPy. NumPy matches doubles, which shows that the case is fair to a wider engine."""
    graph, inputs = cases.ALL[name]()
    actual = cases.run(graph.build(engine=engine), inputs)
    expected = in_doubles(graph, inputs) if engine == "numpy" else graph.build(engine="numpy")(inputs)
    cases.assert_agree(graph, actual, expected)


def test_the_cases_cover_every_op_mode_and_type():
    nodes = [node for make in cases.ALL.values() for node in GraphView.of(make()[0]).pruned().nodes]
    exported = [getattr(ops, name) for name in ops.__all__]
    assert {type(node.op) for node in nodes} == {t for t in exported if issubclass(t, ops.Op)} - {ops.Op, ops.CustomOp}
    settings = {value for node in nodes for value in vars(node.op).values()}
    for choices in (
        ops.PointwiseMode,
        ops.ReductionMode,
        ops.ResampleMode,
        ops.PaddingMode,
        ops.IndexMode,
        ops.ConvMode,
        ops.DiagonalAlignment,
        ops.MoeGroupedMatmulMode,
    ):
        assert settings >= set(choices)
    assert {tensor.data_type for node in nodes for tensor in node.tensors} == set(DataType)


@pytest.mark.parametrize(
    "name", ["conv-3x3-ragged", "matmul-long-k", "reduction-long-row", "pool-2x2", "unary-float64"]
)
def test_one_slightly_wrong_element_is_caught(name):
    graph, inputs = cases.ALL[name]()
    expected = dict(graph.build(engine="numpy")(inputs))
    label, output = next(iter(expected.items()))
    wrong = output.copy()
    wrong.flat[np.abs(np.nan_to_num(output, posinf=0, neginf=0)).argmax()] *= 1.01
    with pytest.raises(AssertionError, match="1 wrong"):
        cases.assert_agree(graph, expected | {label: wrong}, expected)
