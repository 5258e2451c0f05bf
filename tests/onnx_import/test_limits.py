"""Models that are too large, or that ask for too much. `python -m benchmarks.refusals` times their refusal."""

import numpy as np
import pytest
from onnx_import.small_models import model_of, normal, onnx

import hipgraph as hg
from benchmarks.oversized import MODELS, functions, loops


@pytest.mark.parametrize("name", MODELS)
def test_a_model_past_a_limit_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(hg.onnx.limits, "ENTRIES", 10_000)
    make, message = MODELS[name]
    (tmp_path / "model.onnx").write_bytes(make().SerializeToString())
    with pytest.raises(hg.FormatError, match=message):
        hg.onnx.load(tmp_path / "model.onnx")


def test_a_file_that_is_too_large_is_not_read(tmp_path):
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(hg.onnx.limits.FILE_BYTES + 1)
    with pytest.raises(hg.FormatError, match="the limit without external data is"):
        hg.onnx.load(tmp_path / "huge.onnx")


@pytest.mark.parametrize(("model", "count"), [(functions(49, 1), 1), (loops(1), 100)], ids=["functions", "loop"])
def test_a_model_within_the_limits_loads(model, count):
    assert len(hg.onnx.load(model).nodes) == count


@pytest.mark.parametrize(
    ("body", "weights", "message"),
    [
        ("y = Cast<to=0>(x)", {}, "element type 0"),
        ('y = LSTM(x, w, w, "", "", "", "", p)', {"w": normal(1, 4, 1), "p": normal(1, 5)}, "5 columns are too many"),
        ("y = Reshape(x, to)", {"to": np.ones(2**20 + 1, np.int64)}, "a list has 1048577 entries"),
    ],
)
def test_odd_numbers_give_our_error(body, weights, message):
    with pytest.raises(hg.HipgraphError, match=message):
        hg.onnx.load(model_of(f"(float[1,1,1] x) => (float[] y) {{ {body} }}", **weights))


def test_a_mask_whose_paths_double_a_thousand_times():
    steps = " ".join(f"m{n + 1} = Where(c, m{n}, m{n})" for n in range(1000))
    attention = "p = MatMul(x, x) s = Add(p, m1000) w = Softmax(s) y = MatMul(w, x)"
    model = model_of(f"(float[1,2,2] x, bool[2,2] c) => (float[] y) {{ {steps} {attention} }}", m0=normal(2, 2))
    assert any(isinstance(node.op, hg.ops.Sdpa) for node in hg.onnx.load(model).nodes)


def test_weights_that_name_the_same_bytes_are_read_once(tmp_path):
    model = model_of("(float[4] x) => (float[4] y) { t = Add(x, a) y = Mul(t, b) }", a=normal(4))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    model.graph.initializer.append(model.graph.initializer[0])
    model.graph.initializer[1].name = "b"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    a, b = (t.data for t in hg.onnx.load(tmp_path / "m.onnx").tensors if t.data is not None)
    assert np.shares_memory(a, b) and a.tolist() == normal(4).tolist()
