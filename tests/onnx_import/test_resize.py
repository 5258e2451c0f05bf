"""`Graph.resize` against PyTorch. ONNX's own cases cover the modes that PyTorch lacks."""

import numpy as np
import pytest
from needs import need_module

import hipgraph as hg

CASES = {
    "nearest": ({"mode": "nearest"}, {"coordinate_mode": "asymmetric", "nearest_mode": "floor"}),
    "nearest-exact": ({"mode": "nearest-exact"}, {"nearest_mode": "round_prefer_ceil"}),
    "linear": ({"mode": "bilinear"}, {"mode": "linear"}),
    "corners": ({"mode": "bilinear", "align_corners": True}, {"mode": "linear", "coordinate_mode": "align_corners"}),
    "cubic": ({"mode": "bicubic"}, {"mode": "cubic"}),
    "antialias": (
        {"mode": "bicubic", "antialias": True},
        {"mode": "cubic", "antialias": True, "exclude_outside": True, "cubic_coeff_a": -0.5},
    ),
}


def resized(x, dim, engine="numpy", **options):
    g = hg.Graph()
    g.resize(g.tensor_like(x), dim, **options).set_output().set_name("y")
    return g.build(engine=engine)(x)["y"]


@pytest.mark.parametrize("case", CASES)
def test_matches_pytorch(engine, case):
    torch, (theirs, ours) = need_module("torch"), CASES[case]
    x = np.random.default_rng(0).standard_normal((2, 3, 17, 5), np.float32)
    expected = torch.nn.functional.interpolate(torch.from_numpy(x).double(), (6, 13), **theirs)
    np.testing.assert_allclose(resized(x, (2, 3, 6, 13), engine, **ours), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("given", "mode", "result"),
    [("float16", "cubic", "float16"), ("uint8", "nearest", "uint8"), ("uint8", "linear", "f")],
)
def test_types(given, mode, result):
    assert resized(np.ones((2, 2), given), (3, 3), mode=mode).dtype == result


def test_a_cell_of_no_weight_is_not_read():
    y = resized(np.float32([1, np.inf]), (3,), mode="linear", coordinate_mode="align_corners")
    assert y.tolist() == [1, np.inf, np.inf]


@pytest.mark.parametrize(
    ("dim", "options", "message"),
    [
        ((4,), {}, "for each axis"),
        ((4, 0), {}, "must be positive"),
        ((4, 4), {"mode": "area"}, "mode must be one of"),
        ((4, 4), {"roi": [(0, 1)] * 2}, "roi needs"),
    ],
)
def test_bad_settings(dim, options, message):
    with pytest.raises(hg.InvalidGraphError, match=f"resize .*{message}"):
        resized(np.ones((2, 2), "f"), dim, **options)
