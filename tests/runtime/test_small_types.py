"""Arrays of float8, float6, float4 and int4, in libraries that have the type and in those that do not."""

import numpy as np
import pytest
from needs import need_module

import hipgraph as hg
from hipgraph.plugin import SMALL_TYPES

pytestmark = pytest.mark.parametrize("data_type", sorted(SMALL_TYPES, key=str), ids=str)
VALUES = np.float32([[1, 2, 4], [4, 1, 1]])  # every type holds these


def transposing(data_type, engine, stride=None):
    g = hg.Graph()
    x = g.tensor((2, 3), stride, data_type, name="x")
    g.cast(x, "float").set_output().set_name("wide")
    g.transpose(x).set_output().set_name("y")
    return g.build(engine)


def codes(values, data_type):
    return values.astype(data_type.numpy, order="C").view(np.uint8)


def test_numpy_has_them_through_ml_dtypes(engine, data_type):
    results = transposing(data_type, engine)(x=VALUES.astype(data_type.numpy))
    assert results["y"].dtype == data_type.numpy
    assert results["y"].astype(np.float32).T.tolist() == results["wide"].tolist() == VALUES.tolist()


def test_uint8_carries_the_bytes_in_and_out(engine, data_type):
    y, wide = np.zeros((3, 2), np.uint8), np.zeros_like(VALUES)
    plan = transposing(data_type, engine, stride=(-3, 1))
    plan.execute({"x": codes(VALUES[::-1], data_type)[::-1], "y": y, "wide": wide})
    assert (y.tolist(), wide.tolist()) == (codes(VALUES.T, data_type).tolist(), VALUES.tolist())


def test_no_other_type_carries_them(data_type):
    with pytest.raises(hg.ExecutionError, match="but the array has int8"):
        transposing(data_type, "numpy")(x=np.zeros((2, 3), np.int8))


def test_pytorch_has_float8_and_carries_the_rest(engine, data_type):
    torch = need_module("torch")
    dtype = getattr(torch, data_type.numpy.name) if data_type.name.startswith("FP8") else torch.uint8
    results = transposing(data_type, engine)(x=torch.from_numpy(codes(VALUES, data_type)).view(dtype))
    assert results["y"].dtype == dtype
    assert results["y"].view(torch.uint8).tolist() == codes(VALUES.T, data_type).tolist()
    assert results["wide"].tolist() == VALUES.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cupy"], indirect=True)
def test_cupy_carries_them_all(engine, data_type):
    results = transposing(data_type, engine)(x=need_module("cupy", "gpu").asarray(codes(VALUES, data_type)))
    np.testing.assert_array_equal(results["y"].get(), codes(VALUES.T, data_type), strict=True)
    assert results["wide"].tolist() == VALUES.tolist()
