"""ONNX's own node tests: each passes or is declined."""

import pytest
from onnx_import.onnx_cases import node_cases, passes

LEAST_PASSED = 1878  # of the 2,228 in ONNX 1.24
SAMPLED = 45  # a device builds kernels for each


def outcomes(cases, engine):
    passed, wrong = [], {}
    for case in cases:
        try:
            passed += [case.name] * passes(case, engine)
        except Exception as error:
            wrong[case.name] = repr(error)
    assert not wrong
    return passed


def test_all_on_numpy():
    assert len(outcomes(node_cases(), "numpy")) >= LEAST_PASSED


@pytest.mark.parametrize("engine", ["opencl", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
def test_a_sample_on_a_device(engine):
    sample = node_cases()[:: len(node_cases()) // SAMPLED]
    assert outcomes(sample, engine) == outcomes(sample, "numpy")
