"""ONNX's own node tests, judged as its runner judges them, but with a refusal told apart from a pass."""

import warnings
from functools import cache

import numpy as np
from needs import need_module

import hipgraph as hg


@cache
def node_cases():
    need_module("onnx")
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def as_array(given):
    from onnx import TensorProto, numpy_helper

    return numpy_helper.to_array(given) if isinstance(given, TensorProto) else given


def passes(case, engine):
    """False if it is declined. A wrong result raises."""
    prepared = hg.onnx.Backend.prepare(case.model, engine=engine)
    for inputs, outputs in case.data_sets:
        try:
            results = prepared.run([as_array(given) for given in inputs])
        except hg.NotSupportedError:
            return False
        for result, expected in zip(results, (np.asarray(as_array(output)) for output in outputs), strict=True):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind in "iub":
                np.testing.assert_array_equal(result, expected)
            else:
                rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol  # as ONNX's runner
                np.testing.assert_allclose(result.astype("d"), expected.astype("d"), rtol, case.atol)
    return True
