"""Spelt-out ops reach the fused ones, and their near misses do not."""

import numpy as np
import pytest
from onnx_import.small_models import checked, model_of, normal, ops_of

NUMBERS = {"root": 2**0.5, "inverse": 0.5**0.5, "half": 0.5, "one": 1, "two": 2, "three": 3, "near": 1.41}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5, "epsilon": 1e-3, "zero": 0}
WEIGHTS = {name: np.float32(n) for name, n in NUMBERS.items()} | {"s": normal(8), "b": normal(8) + 1, "c": normal(8, 1)}


def ops(body, signature="(float[2,8,8] x) => (float[] y)", engine="numpy", **inputs):
    model = model_of(f"{signature} {{ {body} }}".replace("float[]", "float[?,?,?]"), **WEIGHTS)
    return ops_of(checked(model, inputs or {"x": normal(2, 8, 8)}, engine)[0])


ERF = "d = Div(x, root) e = Erf(d) g = Add(e, one) "


@pytest.mark.parametrize(
    "body",
    [
        ERF + "p = Mul(x, g) y = Mul(p, half)",
        ERF + "p = Mul(half, x) y = Mul(g, p)",
        ERF.replace("Div(x, root)", "Mul(inverse, x)") + "p = Mul(g, half) y = Mul(x, p)",
    ],
)
def test_gelu(body):
    assert ops(body) == ["Pointwise:GELU_FWD"]


def test_gelu_by_tanh():
    body = "p = Pow(x, three) m = Mul(p, cubic) a = Add(x, m) u = Mul(a, slope) t = Tanh(u) g = Add(t, one) "
    assert ops(body + "h = Mul(x, half) y = Mul(h, g)") == ["Pointwise:GELU_APPROX_TANH_FWD"]


@pytest.mark.parametrize(
    "body",
    [ERF.replace("root", "near") + "p = Mul(x, g) y = Mul(p, half)", ERF + "n = Neg(x) p = Mul(n, g) y = Mul(p, half)"],
)
def test_not_gelu(body):
    assert "Pointwise:ERF" in ops(body)


def standardized(first=-1, second=-1):
    return f"""m = ReduceMean<axes=[{first}]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[{second}]>(p)
        w = Add(v, epsilon) r = Sqrt(w) n = Div(d, r) """


@pytest.mark.parametrize(
    ("tail", "rest"),
    [
        ("t = Mul(n, s) y = Add(b, t)", []),
        ("t = Add(n, b) y = Mul(t, s)", ["Pointwise:MUL"]),
        ("t = Mul(n, c) y = Add(t, b)", ["Pointwise:MUL", "Pointwise:ADD"]),
    ],
)
def test_layernorm(tail, rest):
    assert ops(standardized() + tail) == ["LayerNorm", *rest]


def test_a_statistic_is_not_taken_for_the_norm():
    assert "Pointwise:MUL" in ops("u = Pow(s, zero) n, mean = LayerNormalization(x, u) y = Mul(mean, s)")


@pytest.mark.parametrize("axes", [(1, 1), (1, 2)])
def test_not_layernorm(axes):
    assert "LayerNorm" not in ops(standardized(*axes) + "y = Mul(n, s)")


def attention(tail, engine="numpy"):
    mask = normal(2, 8, 8)
    mask[0, 1], mask[0, 2], mask[1, :, 5:] = -np.inf, np.finfo("f").min, -np.inf
    x = normal(2, 8, 8)
    x[1, 3, 0], mask[1, 6, 2] = np.nan, np.inf
    body = "t = Transpose<perm=[0,2,1]>(k) p = MatMul(x, t) d = Div(p, three) a = Add(mask, d) " + tail
    signature = "(float[2,8,8] x, float[2,8,8] k, float[2,8,8] mask) => (float[] y)"
    return ops(body, signature, engine, x=x, k=normal(2, 8, 8)[::-1] + 1, mask=mask)


@pytest.mark.parametrize("guard", ["w = Identity(u)", "n = IsNaN(u) w = Where(n, zero, u)"])
def test_attention_keeps_the_meaning_of_hidden_rows(engine, guard):
    found = attention(f"u = Softmax(a) {guard} y = MatMul(w, k)", engine)
    assert "SdpaFwd" in found and "Matmul" not in found


@pytest.mark.parametrize("tail", ["u = Softmax<axis=1>(a) y = MatMul(u, k)", "u = Softmax(a) y = MatMul(k, u)"])
def test_not_attention(tail):
    assert "SdpaFwd" not in attention(tail)


def test_an_unpool_takes_its_pools_own_index(engine):
    window = "<kernel_shape=[2], strides=[2]>"
    body = f"p, i = MaxPool{window}(x) n = Neg(p) y = MaxUnpool{window}(n, i)"
    assert len(ops(body, engine=engine)) == 3


def test_a_guard_adds_no_mask_that_the_scores_lack():
    guard = "r = ReduceMax<axes=[-1]>(mask) e = Equal(r, lowest) w = Where(e, zero, u)"
    constants = "o = Sub(zero, one) lowest = Div(o, zero)"
    assert "SdpaFwd" not in attention(f"{constants} u = Softmax(d) {guard} y = MatMul(w, k)")
