"""Every pointwise mode, in every type, with its special values."""

import itertools

import ml_dtypes
import numpy as np

from hipgraph.graph.layout import Dims
from hipgraph.ops import PointwiseMode
from hipgraph.testing.cases.case import FLOATS, INTEGERS, LAYOUTS, TYPES, Array, Case, Options, case, cases, dtype_of

MODES = [str(mode) for mode in PointwiseMode]
BACKWARD = [mode for mode in MODES if mode.endswith("_bwd")]
UNARY = [str(mode) for mode in PointwiseMode if mode.arity == 1 and mode is not PointwiseMode.GEN_INDEX]
BINARY = [str(mode) for mode in PointwiseMode if mode.arity == 2 and str(mode) not in BACKWARD]
SETTINGS: list[tuple[str, Options]] = [
    ("relu", {"relu_lower_clip_slope": 0.1}),
    ("relu", {"relu_upper_clip": 1.0}),
    ("relu", {"relu_lower_clip": -0.5, "relu_upper_clip": 1.0}),
    ("relu", {"relu_lower_clip": -0.5, "relu_upper_clip": 1.0, "relu_lower_clip_slope": 0.25}),
    ("swish", {"swish_beta": 1.7}),
    ("elu", {"elu_alpha": 0.6}),
    ("softplus", {"softplus_beta": 3.0}),
]
SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -0.5]
SIZES = {"float32": (3, 5, 7, 11), "float16": (2, 8, 4, 16), "bfloat16": (1, 3, 17, 9), "float64": (4, 2, 6, 8)}


@cases(FLOATS)
def unary(g: Case, dtype: str) -> None:
    x = g.sprinkled(SIZES[dtype], SPECIALS, dtype)
    for mode in UNARY:
        g.out(g.pointwise(mode, x))
    for mode, settings in SETTINGS:
        g.out(g.pointwise(mode, x, **settings))


@cases(["unary", "binary", "backward"])
def modes_after_matmul(g: Case, family: str) -> None:
    """A contraction's epilogue may have a code generator of its own. The product is 0, so x keeps its values."""
    nothing = g.draw((40, 32)) @ g.feed(np.zeros((32, 24)), "float32")
    x = nothing + g.sprinkled((40, 24), SPECIALS if family != "backward" else [np.nan, 0.0, 1.0, 30, -30])
    a, b = (x, None) if family == "unary" else (g.draw(x.dim), x)
    for mode in {"unary": UNARY, "binary": BINARY, "backward": BACKWARD}[family]:
        g.out(g.pointwise(mode, a, b))
    if family == "binary":
        whole = g.cast(nothing + g.whole(x.dim, -99, 99), "int32")
        g.out(whole / g.whole(x.dim, -3, 3, "int32"), exact=True)
        g.out(g.cast(x, "float64") / 3)
        g.out(g.gen_index(x, 1) + whole, "int8", exact=True)


@cases(FLOATS)
def binary(g: Case, dtype: str) -> None:
    """Every pair of special values, then ordinary ones."""
    pairs = np.concatenate([list(itertools.product(SPECIALS, repeat=2)), g.rng.normal(size=(975, 2))])
    a, b = (g.feed(column, dtype) for column in pairs.T)
    for mode in BINARY:
        g.out(g.pointwise(mode, a, b))
    g.out(g.binary_select(a, b, g.draw(a.dim, "bool")))
    g.out(g.binary_select(a, b, b))


@cases(FLOATS)
def backward(g: Case, dtype: str) -> None:
    dy = g.draw(SIZES[dtype], dtype)
    x = g.sprinkled(SIZES[dtype], [np.nan, 0.0, 1.0, -0.5, 30, -30, 1e4, -1e4], dtype)
    for mode in BACKWARD:
        g.out(g.pointwise(mode, dy, x))
    for mode, settings in SETTINGS:
        g.out(g.pointwise(f"{mode}_bwd", dy, x, **settings))
    g.out(g.pointwise("relu_bwd", g.sprinkled(x.dim, SPECIALS, dtype), x))


@cases(["float32", "float64"])
def extremes(g: Case, dtype: str) -> None:
    """The activations saturate without overflow, and keep their relative accuracy near zero."""
    far = [sign * size for size in (21, 50, 89, 200, 750, 1e10, np.finfo(dtype).max / 4) for sign in (1, -1)]
    x, dy = g.sprinkled((512,), far, dtype), g.draw((512,), dtype)
    for mode in ("sigmoid", "softplus", "swish", "elu", "tanh"):
        g.out(g.pointwise(mode, x))
        g.out(g.pointwise(f"{mode}_bwd", dy, x))
    tiny = g.draw((512,), dtype, spread=1e-6)
    for mode in ("elu", "tanh", "erf", "sin", "tan", "gelu", "swish"):
        g.out(g.pointwise(mode, tiny))


def _edges(dtype: str) -> Array:
    if dtype == "bool":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    values = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, limits.max // 2 + 1, limits.max - 1, limits.max]
    return np.array([value for value in values if value >= limits.min], dtype)


@cases([*INTEGERS, "bool"])
def integer(g: Case, dtype: str) -> None:
    """Every pair of edge values, so wrapping, x / 0 and the lowest / -1 all occur."""
    a, b = (g.feed(grid) for grid in np.meshgrid(_edges(dtype), _edges(dtype)))
    for mode in BINARY:
        g.out(g.pointwise(mode, a, b))
    for mode in ("abs", "neg", "ceil", "floor", "identity", "logical_not", "relu", "tanh", "sqrt"):
        g.out(g.pointwise(mode, a))
    g.out(g.relu(a, lower_clip=-2, upper_clip=6, negative_slope=3))
    g.out(g.pointwise("relu_bwd", a, b, relu_upper_clip=2))
    g.out(g.binary_select(a, b, b))
    g.out(a * 3 + 1)


@cases(TYPES)
def cast(g: Case, dtype: str) -> None:
    if dtype in FLOATS:
        limits = [sign * 2.0**bits + step for bits in (7, 8, 31, 63) for sign in (1, -1) for step in (-1, -0.5, 0, 1)]
        ties = [1 + 2.0**-bits * odd for bits in (8, 11, 24) for odd in (1, 3)]
        values = [*SPECIALS, *limits, *ties, 0.99, -0.99, 2.5, -2.5, 65519, 65520, 1e-6, 1e30, -1e30]
        largest = float(ml_dtypes.finfo(dtype_of(dtype)).max)
        values = [value for value in values if not largest < abs(value) < np.inf]
        x = g.feed([*values, *g.rng.normal(0, 100, 40)], dtype)
    else:
        x = g.feed(np.append(_edges(dtype), g.rng.integers(-300, 300, 40).astype(dtype)))
    for target in TYPES:
        g.out(g.cast(x, target))


@case
def cast_rounds_in_a_chain(g: Case) -> None:
    x = g.draw((33, 20), spread=100)
    for narrow in ("float16", "bfloat16", "int8", "uint8", "int32", "bool"):
        g.out(g.cast(g.cast(x, narrow), "float32"))
    small = g.draw((33, 20), "int8")
    g.out(g.cast(small * small, "int32"))  # a virtual integer wraps in its own type


@cases(LAYOUTS[1:])
def layouts(g: Case, form: str) -> None:
    dim = (2, 12, 5, 8)
    a, b = g.draw(dim, "float32", form), g.draw(dim, "float16")
    g.out(a + b)
    g.out(b * a, form="channels_last")
    g.out(g.relu(b), form="packed" if form == "broadcast" else form)


@cases([("float32", "packed"), ("float16", "channels_last")])
def broadcast(g: Case, dtype: str, form: str) -> None:
    y = g.draw((3, 16, 5, 8), dtype, form)
    for number, dim in enumerate([(1,), (8,), (5, 1), (16, 1, 1), (3, 1, 1, 1), (3, 1, 5, 8), (1, 16, 1, 8)]):
        g.out(y * g.draw(dim, dtype, constant=number % 2))
    g.out(g.bias(y, g.draw((16,), dtype)))


@case
def outer_broadcast(g: Case) -> None:
    column, row = g.draw((37, 1)), g.draw((1, 50))
    g.out(column - row)
    g.out(g.binary_select(column, 0.5, g.cmp_gt(column, row)))
    g.out(g.exp(row).set_dim((37, 50)))


@case
def scalars(g: Case) -> None:
    x, n = g.draw((7, 24), "float16"), g.whole((7, 24), -100, 100, "int32")
    g.out(2 - x / 3)
    g.out(x * g.parameter(0.37, "float32") + g.parameter(-2, "int32"))
    g.out(g.binary_select(x, -np.inf, g.parameter(True, "bool")))
    g.out(g.max(x, np.nan))
    g.out(n / -7)
    g.out(n * 0.5)
    g.out(g.add(n, 2**40), "int64")
    g.out(g.add(n, g.parameter(-(2**35), "int64")), "int64")
    g.out(x + g.parameter(1.5, "float16") * g.parameter(-0.25, "float64"))


@case
def mixed_types(g: Case) -> None:
    tensors = [g.whole((9, 16), 0, 100, dtype) for dtype in TYPES]
    for a, b in itertools.combinations(tensors, 2):
        g.out(a - b, exact=True)


@case
def logic_reads_its_own_type(g: Case) -> None:
    """Values that would turn to zero in the compute type."""
    tiny, wide = g.feed([1e-60, 0, -1e-300, 1] * 4, "float64"), g.feed([2**32, 2**40, 0, 0] * 4, "int64")
    x = g.draw((16,))
    g.out(g.logical_and(tiny, wide, compute_data_type="float32"))
    g.out(g.logical_or(tiny, wide, compute_data_type="float32"))
    g.out(g.logical_not(tiny, compute_data_type="float32"))
    g.out(g.binary_select(x, -x, tiny, compute_data_type="float32"))
    g.out(g.cmp_eq(tiny, 0, compute_data_type="float32"))


@case
def compute_types(g: Case) -> None:
    x, wide = g.draw((5, 16)), g.draw((5, 16), "float64")
    g.out(g.exp(x, compute_data_type="float64"), "float64")
    g.out(g.identity(wide, compute_data_type="float32"))
    g.out(g.mul(g.draw((5, 16), "int32"), g.draw((5, 16), "int32")), "int64")
    g.out(g.div(g.whole((5, 16), -50, 50, "int32"), 8), "float32")


@case
def gen_index(g: Case) -> None:
    x = g.draw((3, 4, 5, 8), form="channels_last")
    for axis, dtype in zip((0, 1, -2, -1), ("int32", "float16", "int64", "uint8"), strict=True):
        g.out(g.gen_index(x, axis), dtype)
    g.out(g.binary_select(x, -np.inf, g.cmp_ge(g.gen_index(x, 2), g.gen_index(x, 3))))


@cases({"one": ((1,),), "prime": ((100003,),), "large": ((5, 64, 64, 64),), "rank-7": ((2, 3, 1, 2, 5, 1, 3),)})
def sizes(g: Case, dim: Dims) -> None:
    g.out(g.relu(g.draw(dim, "float16") + g.draw(dim, "float16")))


@case
def constants_only(g: Case) -> None:
    a, b = g.draw((6, 10), constant=True), g.draw((10,), "float16", constant=True)
    folded = g.out(g.tanh(a * b))
    g.out(folded + g.draw((6, 10)))
    g.out(g.identity(a))


@cases(FLOATS[::3])
def functions(g: Case, dtype: str) -> None:
    """Some arguments lie outside each one's domain."""
    x, y = (g.sprinkled((5, 67), [np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2, 1e-20], dtype, share=0.2) for _ in "xy")
    for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "expm1", "log1p", "sinh"):
        g.out(getattr(g, name)(x))
    g.outs([g.pow(x, y), g.pow(x, 3), g.pow(x, 0.5), g.pow(2, x), g.fmod(x, y)])


@cases(["int8", "int64"])
def integer_functions(g: Case, dtype: str) -> None:
    x, y = g.draw((5, 67), dtype), g.whole((67,), -9, 9, dtype)
    g.outs([g.bitwise_and(x, y), g.bitwise_or(x, y), g.bitwise_xor(x, -1), g.fmod(x, y)])
