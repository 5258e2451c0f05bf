"""Our own engines, through the conformance kit, and the reach of its cases."""

import numpy as np
import pytest

from hipgraph import ops
from hipgraph.plugin import DataType, GraphView
from hipgraph.testing import conformance_tests
from hipgraph.testing.agreement import assert_agree
from hipgraph.testing.cases import ALL


def declining_nothing(engine):
    """The `engine` fixture skips on a machine that lacks it."""
    test = pytest.mark.filterwarnings("error::RuntimeWarning")(conformance_tests(engine, rest=None))
    return pytest.mark.parametrize("engine", [engine], indirect=True)(pytest.mark.usefixtures("engine")(test))


test_numpy = declining_nothing("numpy")
test_opencl = declining_nothing("opencl")
test_cupy = pytest.mark.gpu(declining_nothing("cupy"))


def test_the_cases_cover_every_op_mode_and_type():
    nodes = [node for make in ALL.values() for node in GraphView.of(make()[0]).pruned().nodes]
    exported = [getattr(ops, name) for name in ops.__all__]
    abstract = {ops.Op, ops.CustomOp, ops.VendorOp}
    assert {type(node.op) for node in nodes} == {t for t in exported if issubclass(t, ops.Op)} - abstract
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
    graph, inputs = ALL[name]()
    expected = dict(graph.build(engine="numpy")(inputs))
    label, output = next(iter(expected.items()))
    wrong = output.copy()
    wrong.flat[np.abs(np.nan_to_num(output, posinf=0, neginf=0)).argmax()] *= 1.01
    with pytest.raises(AssertionError, match="1 wrong"):
        assert_agree(graph, expected | {label: wrong}, expected)
