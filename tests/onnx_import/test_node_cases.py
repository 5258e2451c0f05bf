"""ONNX's own node tests: each passes or is declined."""

import re

import ml_dtypes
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


def depends_on_old_ml_dtypes(case):
    """ONNX leaves a float beyond int4 undefined, yet expects what ml_dtypes gives, which changed in 0.7."""
    return ml_dtypes.__version__.startswith(("0.5.", "0.6.")) and re.search("_FLOAT(16)?_to_INT4", case.name)


def test_all_on_numpy():
    cases = [case for case in node_cases() if not depends_on_old_ml_dtypes(case)]
    assert len(outcomes(cases, "numpy")) >= LEAST_PASSED - (len(node_cases()) - len(cases))


@pytest.mark.parametrize("engine", ["opencl", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
def test_a_sample_on_a_device(engine):
    sample = node_cases()[:: len(node_cases()) // SAMPLED]
    assert outcomes(sample, engine) == outcomes(sample, "numpy")
