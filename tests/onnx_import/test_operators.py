"""What ONNX's node tests leave out: constant weights, old opsets, functions, and sequences of unequal lengths."""

import numpy as np
import pytest
from onnx_import.small_models import checked, model_of, normal, ops_of

from hipgraph import compiler
from hipgraph.plugin import GraphView

RNG = np.random.default_rng(0)


def test_shape_arithmetic_is_folded():
    model = model_of(
        """(float[n,3,4] x) => (float[n,12] y) { s = Shape(x) n = Gather(s, zero) u = Unsqueeze(n, axes)
        z = Size(x) w = Div(z, u) to = Concat<axis=0>(u, w) y = Reshape(x, to) }""",
        zero=0,
        axes=[0],
    )
    assert ops_of(checked(model, {"x": normal(5, 3, 4)})[0]) == ["Reshape"]


def test_outputs_may_be_inputs_constants_scalars_and_twins():
    model = model_of("""(float[3] x) => (float[3] b, float[3] a, float[3] same, int64[1] s, float total) {
        a = Relu(x) b = Identity(a) same = Identity(x) s = Shape(x) total = ReduceSum<keepdims=0>(x) }""")
    assert [t.name for t in checked(model, {"x": normal(3)})[0].outputs] == ["b", "a", "same", "s", "total"]


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Slice<starts=[1], ends=[99], axes=[2]>(x)"),
        (9, "y = Pad<pads=[0,0,1,-1,0,0,0,2], value=1.5>(x)"),
        (9, "y = Clip<min=-0.5>(x)"),
        (9, 'y = Upsample<mode="linear">(x, scales)'),
        (10, "y = Resize(x, scales)"),
        (11, "y = Softmax<axis=1>(x)"),
        (11, "a, y = Split<axis=3, split=[2,3]>(x)"),
        (11, "a = Unsqueeze<axes=[0,-1]>(x) y = Squeeze<axes=[5,0]>(a)"),
        (11, "y = ReduceSum<axes=[1,-1]>(x)"),
        (13, "y = Slice(x, far, farther, axes, back)"),
        (13, "y = LRN<size=3, alpha=0.5>(x)"),
        (19, "y = AveragePool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0], ceil_mode=1, count_include_pad=1>(x)"),
        (13, 'y = Einsum<equation="abcd,abed,abcf->fbe a">(x, x, x)'),
    ],
)
def test_against_runtime(opset, body):
    weights = {"scales": np.float32([1, 1, 2, 1.5]), "far": [-9], "farther": [-99], "axes": [2], "back": [-1]}
    model = model_of(f"(float[2,3,4,5] x) => (float[?,?,?,?] y) {{ {body} }}", opset, **weights)
    checked(model, {"x": normal(2, 3, 4, 5)})


def test_functions_take_attributes_defaults_and_absent_inputs():
    functions = """<domain: "acme", opset_import: ["": 17]>
        inner<slope>(x, low) => (y) { t = LeakyRelu<alpha: float = @slope>(x) y = Clip(t, low) }
        <domain: "acme", opset_import: ["": 17, "acme": 1]>
        outer<leak: float = 0.5>(x) => (y) { t = acme.inner<slope: float = @leak>(x) y = acme.inner(t) }"""
    text = "(float[9] x) => (float[9] y) { t = acme.outer(x) y = acme.outer<leak=3.0>(t) }"
    checked(model_of(text, functions=functions), {"x": normal(9)})


@pytest.mark.parametrize(("op", "gates"), [("RNN<", 1), ("GRU<", 3), ("GRU<linear_before_reset=1, ", 3), ("LSTM<", 4)])
def test_recurrent(op, gates):
    text = f"""(float[4,3,5] x, int32[3] n) => (float[4,2,3,6] y, float[2,3,6] last) {{
        y, last = {op}direction="bidirectional", hidden_size=6, clip=2.0>(x, w, r, b, n, h) }}"""
    weights = {"w": normal(2, 6 * gates, 5), "r": normal(2, 6 * gates, 6), "b": normal(2, 12 * gates)}
    checked(model_of(text, h=normal(2, 3, 6), **weights), {"x": normal(4, 3, 5), "n": np.int32([4, 1, 3])})


QUANTIZED = {
    "qdq": """a = DequantizeLinear(x, xs, xz) f = DequantizeLinear<axis=0>(w, ws, wz)
        c = DequantizeLinear<axis=0>(b, bs) t = Conv<pads=[1,1,1,1]>(a, f, c) q = QuantizeLinear(t, ys, xz)""",
    "qlinear": "q = QLinearConv<pads=[1,1,1,1]>(x, xs, xz, w, ws, wz, ys, xz, b)",
}


@pytest.mark.parametrize("form", QUANTIZED)
def test_quantized_layers_reach_integer_kernels(engine, form):
    scales = np.float32(2.0 ** -RNG.integers(7, 10, 8))  # powers of two, so that every order of summing is exact
    model = model_of(
        f"""(uint8[1,8,4,4] x) => (float[1,6] y) {{ {QUANTIZED[form]} d = DequantizeLinear(q, ys, xz) r = Flatten(d)
        g = DequantizeLinear(m, xs) y = Gemm<transB=1>(r, g) }}""",
        w=RNG.integers(-60, 60, (8, 8, 3, 3), np.int8),
        m=RNG.integers(-60, 60, (6, 128), np.int8),
        b=RNG.integers(-999, 999, 8, np.int32),
        xs=np.float32(1 / 16),
        xz=np.uint8(120),
        ys=np.float32(1 / 8),
        ws=scales,
        wz=np.zeros(8, np.int8),
        bs=scales / 16,
    )
    graph, _ = checked(model, {"x": RNG.integers(0, 256, (1, 8, 4, 4), np.uint8)}, engine, tolerance=0)
    stages = compiler.fused_stages(GraphView.of(graph), compiler.Target(False, 2, 64, has_byte_dot=True))
    assert [total.type for stage in stages for total in stage.reductions] == [compiler.ir.Type.I32] * 2
