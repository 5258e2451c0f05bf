"""Seeded graphs of several nodes. Each is kept as a list of calls, so that it prints and rebuilds at other sizes."""

import math
import random
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import hipgraph as hg
from hipgraph.graph import layout

SIZES = [(1, 2, 3), (2, 4), (1, 4, 8), (2, 3, 5, 6), (1, 2, 16), (3, 17), (1, 2, 9, 12), (2, 8, 20)]
TYPES = ["float32"] * 6 + ["float16", "float16", "float64", "int32", "int8"]
SMALL_TYPES = ["fp8_e4m3", "fp8_e5m2", "fp8_e4m3_fnuz", "fp8_e5m2_fnuz", "fp6_e2m3", "fp6_e3m2", "fp4_e2m1", "int4"]
POOLS = ["maxpool", "maxpool", "avgpool_include_padding", "avgpool_exclude_padding"]
MOST_ELEMENTS = 6000


class DimsOf(NamedTuple):
    """An argument that follows a tensor's dims when the graph is rebuilt."""

    tensor: hg.Tensor


class Script:
    """A graph, the arrays for its inputs, and the calls that made it."""

    def __init__(self):
        self.graph, self.arrays, self.calls, self.tensors = hg.Graph(), {}, [], []

    def call(self, method, *args, **options):
        """Calls a method of this class or of the graph. Returns the tensors that it made."""
        function = getattr(self, f"_{method}", None) or getattr(self.graph, method)
        made = function(*args, **{k: v.tensor.dim if isinstance(v, DimsOf) else v for k, v in options.items()})
        made = [tensor for tensor in (made if isinstance(made, tuple) else [made]) if tensor is not None]
        for tensor in made:
            self.tensors.append(tensor.set_name(f"t{len(self.tensors)}"))
        self.calls.append((made, method, args, options))
        return made

    def _input(self, array):
        self.arrays[f"t{len(self.tensors)}"] = array
        return self.graph.tensor_like(array)

    def _join(self, x, other, axis):
        return self.graph.concat([x, other], axis)

    def _output(self, tensor, order):
        tensor.set_output()
        if order:
            tensor.set_stride(layout.packed(tensor.dim, order).stride)

    def _ragged(self, tensor, offsets, multiplier):
        tensor.set_ragged_offset(offsets, multiplier)

    def resized(self, sizes):
        """The same calls, on inputs whose dims are replaced as `sizes` says."""
        other = Script()

        def moved(value):
            if isinstance(value, DimsOf):
                return DimsOf(moved(value.tensor))
            return other.tensors[self.tensors.index(value)] if isinstance(value, hg.Tensor) else value

        for _, method, args, options in self.calls:
            if method == "input":
                args = [args[0][tuple(slice(sizes.get(d)) for d in args[0].shape)].copy("K")]
            other.call(method, *map(moved, args), **{name: moved(value) for name, value in options.items()})
        return other

    @property
    def inputs(self):
        return {tensor.name: self.arrays[tensor.name] for tensor in self.graph.inputs}

    def __str__(self):
        def text(value):
            if isinstance(value, np.ndarray):
                return f"{value.dtype}{value.shape} by {tuple(s // value.itemsize for s in value.strides)}"
            return f"{value.tensor.name}.dim" if isinstance(value, DimsOf) else getattr(value, "name", repr(value))

        return "\n".join(
            f"{', '.join(map(text, made)) or '_'} = {method}"
            f"({', '.join([*map(text, args), *(f'{name}={text(value)}' for name, value in options.items())])})"
            for made, method, args, options in self.calls
        )


class RandomGraph(Script):
    """Inputs are small whole numbers, so many results are exact. Only those feed comparisons and roundings."""

    def __init__(self, seed, families=None, *, sizes=SIZES, is_resizable=False):
        super().__init__()
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.choice, self.between, self.is_resizable = self.random.choice, self.random.randint, is_resizable
        self.sizes, self.data_type = self.choice(sizes), self.choice(TYPES)
        self.exact, self.pool = set(), []
        for _ in range(self.between(1, 5)):
            with suppress(hg.InvalidGraphError):
                self.choice(families or FAMILIES)(self)
                if self.pool and self.chance(0.4):
                    self.choice([pointwise, pointwise, reduction, view])(self)
        for tensor in [t for t in self.tensors if t.producer and t.is_virtual]:
            is_last = tensor.producer is self.graph.nodes[-1] and tensor is self.tensors[-1]
            is_wanted = is_last or self.chance(0.15 if tensor.consumers else 0.8)
            if is_wanted and tensor.producer.op.method != "block_scale_dequantize":
                self.call("output", tensor, self.order(len(tensor.dim)) if self.chance(0.2) else None)

    def chance(self, probability):
        return self.random.random() < probability

    def order(self, rank):
        return self.random.sample(range(rank), rank)

    def dims(self, rank):
        dims = [self.choice(self.sizes) for _ in range(rank)]
        while math.prod(dims) > MOST_ELEMENTS // 3:
            dims[self.between(0, rank - 1)] = 2
        return dims

    def some(self, **options):
        return {name: draw() for name, draw in options.items() if self.chance(0.3)}

    def op(self, method, *args, is_exact=False, **options):
        made = self.call(method, *args, **options)
        if is_exact and all(arg in self.exact for arg in args if isinstance(arg, hg.Tensor)):
            self.exact.update(t for t in made if t.data_type.itemsize != 2 or method == "cast")
        self.pool += [t for t in made if math.prod(t.dim) <= MOST_ELEMENTS and len(t.dim) <= 5]
        return made

    def feed(self, array, may_be_constant=True):
        is_constant = may_be_constant and not self.is_resizable and self.chance(0.2)
        (tensor,) = self.call("constant" if is_constant else "input", array)
        self.exact.add(tensor)
        return tensor

    def new(self, dims, data_type=None, low=-3, high=3):
        return self.laid_out(self.numbers.integers(low, high + 1, dims).astype(data_type or self.data_type))

    def laid_out(self, array):
        dims = array.shape
        if self.chance(0.4):
            order = self.order(len(dims))
            array = array.transpose(order).copy().transpose(np.argsort(order))
        if not self.is_resizable and self.chance(0.2):
            array = np.flip(array, self.order(len(dims))[0]) if self.chance(0.5) else array.repeat(2, -1)[..., ::2]
        return self.feed(array)

    def operand(self, dims):
        """An earlier result, a new input, or a producer that may fuse."""
        if (fitting := [t for t in self.pool if t.dim == tuple(dims)]) and self.chance(0.6):
            return self.choice(fitting)
        if self.chance(0.15):
            return self.op("transpose", self.new(dims[::-1]), is_exact=True)[0]
        if self.chance(0.15):
            return self.op("add", self.new(self.broadcast(dims)), self.new(dims), is_exact=True)[0]
        return self.new(dims)

    def broadcast(self, dims):
        return [d if self.chance(0.7) else 1 for d in dims][self.choice([0, 0, len(dims) - 1]) :]

    def source(self, least_rank=1, is_exact=False):
        fitting = [t for t in self.pool if len(t.dim) >= least_rank and (t in self.exact or not is_exact)]
        if fitting and self.chance(0.9):
            return fitting[-1] if self.chance(0.5) else self.choice(fitting)
        return self.operand(self.dims(self.between(least_rank, 4)))


class QuantizedGraph(RandomGraph):
    """Its inputs are bytes that stand for small whole numbers, and some of its results are quantized."""

    def __init__(self, seed, is_resizable=False):
        families, sizes = (
            [view, region, matmul, matmul, convolution, convolution, pooling],
            [(1, 4, 8), (3, 8, 16), (2, 12, 32)],
        )
        super().__init__(seed, families, sizes=sizes, is_resizable=is_resizable)

    def quantization(self, dims, stored, scales):
        axis = self.order(len(dims))[0] if self.chance(0.3) and not self.is_resizable else None
        count, least = 1 if axis is None else dims[axis], np.iinfo(stored).min
        zeros = least + self.numbers.choice([3, 128, 128, 131, 252], self.choice([1, count]))
        return hg.Quantization(self.numbers.choice(scales, count), zeros, axis)

    def new(self, dims, data_type=None, low=-3, high=3):
        if data_type:
            return super().new(dims, data_type, low, high)
        q = self.quantization(dims, stored := self.choice(["uint8", "int8"]), [1, 2])
        zeros = np.reshape(q.zero_point, [-1 if axis == q.axis else 1 for axis in range(len(dims))])
        codes = self.laid_out((zeros + self.numbers.integers(low, high + 1, dims)).astype(stored))
        return super().op("dequantize", codes, q, is_exact=True)[0]

    def op(self, method, *args, is_exact=False, **options):
        y, *rest = super().op(method, *args, is_exact=is_exact or "maxpool" in args, **options)
        if y in self.exact and y.data_type.is_float and self.chance(0.5):
            q = self.quantization(y.dim, stored := self.choice(["uint8", "int8"]), [1, 2, 4])
            (codes,) = self.call("quantize", y, q, stored)
            self.exact.add(codes)
            (y,) = super().op("dequantize", codes, is_exact=True)
        return [y, *rest]


def pointwise(g):
    x = g.source()
    if g.chance(0.3):
        mode = g.choice(["relu", "neg", "abs", "tanh", "sigmoid"])
        g.op(mode, x, is_exact=mode not in ("tanh", "sigmoid"))
        return
    y = g.choice([0, 1, -1, 0.5]) if g.chance(0.2) else g.operand(g.broadcast(x.dim))
    comparisons = ["cmp_lt", "cmp_eq"] * (x in g.exact and y in g.exact)
    g.op(g.choice(["add", "sub", "mul", "max", "min", *comparisons]), x, y, is_exact=True)


def cast(g):
    g.op("cast", g.source(is_exact=True), g.choice([*TYPES[5:], "bfloat16", "bool", *SMALL_TYPES]), is_exact=True)


def reduction(g):
    x, mode = g.source(), g.choice(["add", "max", "min", "amax", "avg", "norm2"])
    g.op("reduction", x, mode, g.order(len(x.dim))[: g.between(1, 3)], is_exact=mode not in ("avg", "norm2"))


def view(g):
    x = g.source()
    if g.chance(0.5):
        g.op("transpose", x, g.order(len(x.dim)), is_exact=True)
    elif g.chance(0.5):
        g.op("reshape", x, [-1, math.prod(x.dim[g.between(1, len(x.dim)) :])], is_exact=True)
    else:
        g.op("gather", x, g.new(g.dims(1), "int32", -9, 9), g.order(len(x.dim))[0], is_exact=True)


def region(g):
    x = g.source()
    axes, axis = range(len(x.dim)), g.order(len(x.dim))[0]
    if g.chance(0.3):
        start, stop = ([g.choice([None, None, g.between(-d - 1, d + 1)]) for d in x.dim] for _ in range(2))
        g.op("slice", x, start, stop, [g.choice([1, 1, 2, -1, -3]) for _ in axes], is_exact=True)
    elif g.chance(0.5):
        before, after, gaps = ([g.choice([0, 0, 1, 5]) for _ in axes] for _ in range(3))
        options = {"mode": g.choice(["reflect", "edge", "wrap"])} if g.chance(0.5) else {"value": 2, "interior": gaps}
        g.op("pad", x, before, after, is_exact=True, **options)
    elif g.chance(0.6):
        other = g.operand([g.choice(g.sizes) if n == axis else x.dim[n] for n in axes])
        g.op("join", x, other, axis, is_exact=True)
    else:
        g.op("take_along_axis", x, g.new(x.dim, "int32", -9, 9), axis, is_exact=True)


def matmul(g):
    a = g.source(2)
    g.op("matmul", a, g.operand([*(g.choice([1, d]) for d in a.dim[:-2]), a.dim[-1], *g.dims(1)]), is_exact=True)


def convolution(g):
    x = g.source(3)
    groups = g.choice([1, *(n for n in (1, 2, 3, x.dim[1]) if x.dim[1] % n == 0)])
    w = g.operand([groups * g.choice([1, 2, 8, 9]), x.dim[1] // groups, *(g.between(1, 3) for _ in x.dim[2:])])
    ranges = {"stride": (1, 3), "dilation": (1, 2), "pre_padding": (0, 3), "post_padding": (0, 2)}
    options = {name: [g.between(*limits) for _ in x.dim[2:]] for name, limits in ranges.items() if g.chance(0.6)}
    options |= g.some(conv_mode=lambda: "convolution")
    (y,) = g.op("conv_fprop", x, w, is_exact=True, **options)
    for method, given, wanted in (("conv_dgrad", w, x), ("conv_wgrad", x, w)):
        if g.chance(0.6):
            g.op(method, g.operand(y.dim), given, output_dim=DimsOf(wanted), is_exact=True, **options)


def pooling(g):
    x, mode = g.source(3, is_exact=True), g.choice(POOLS)
    window, stride, padding = ([g.between(low, low + 2) for _ in x.dim[2:]] for low in (1, 1, 0))
    options = {"generate_index": mode == "maxpool", "index_mode": g.choice(["flat", "window"])}
    y, *index = g.op("resample", x, mode, window, stride, padding, padding_mode="zero_pad", **options)
    if index and g.chance(0.3):
        g.op("max_unpool", g.operand(y.dim), *index, window, stride, padding)
    elif g.chance(0.7):
        index = {"index": g.new(y.dim, "int32", -1, 9) if g.chance(0.3) else index[0]} if index else {}
        g.op("resample_bwd", g.operand(y.dim), mode, window, stride, padding, output_dim=DimsOf(x), **index)


def batchnorm(g):
    x = g.source(2, is_exact=True)
    scale, bias, mean, variance = (g.operand([1, x.dim[1]] + [1] * (len(x.dim) - 2)) for _ in range(4))
    running = {"running_mean": mean, "running_variance": variance} if g.chance(0.5) else {}
    saved = g.op("batchnorm", x, scale, bias, 0.5, **running)[1:3]
    if g.chance(0.6):
        g.op("batchnorm_backward", g.operand(x.dim), x, scale, *saved)


def row_norm(g):
    x = g.source(2, is_exact=True)
    count = g.between(1, len(x.dim) - 1)
    scale, bias = g.operand(x.dim[-count:]), g.operand(x.dim[-count:])
    if g.chance(0.2):
        g.op("softmax", x, count)
    elif g.chance(0.5):
        _, inv_rms = g.op("rmsnorm", x, scale, g.choice([bias, None]), 0.5, forward_phase="training")
        g.op("rmsnorm_backward", g.operand(x.dim), x, scale, inv_rms, compute_dbias=g.chance(0.5))
    else:
        _, *saved = g.op("layernorm", x, scale, bias, 0.5, forward_phase="training")
        g.op("layernorm_backward", g.operand(x.dim), x, scale, *g.choice([saved, ()]), epsilon=0.5)


def attention(g):
    batch, heads = g.between(1, 3), g.choice([1, 2, 3, 4])
    queries, keys = g.choice(g.sizes), g.choice(g.sizes)
    depth, width = (g.choice([1, 3, 8, 16, 20]) for _ in range(2))
    scores, form = [batch, heads, queries, keys], g.choice(["plain", "plain", "paged", "ragged"])
    options = {"attn_scale": g.choice([0.125, -0.125, 0.0625])} | g.some(
        bias=lambda: g.operand(g.broadcast(scores)),
        left_bound=lambda: g.choice([0, 1, 5, 70, 2**62]),
        right_bound=lambda: g.choice([0, 0, 2]),
        diagonal_alignment=lambda: "bottom_right",
    )
    if g.chance(0.15):
        options |= {"use_alibi_mask": True, "right_bound": 0, "diagonal_alignment": "top_left"}
    if g.chance(0.2):
        options |= {"dropout_probability": 0.25, "seed": g.choice([-5, 2**40]), "offset": g.new([1], "int64")}
    elif g.chance(0.2):
        options |= {"dropout_mask": g.new(g.broadcast(scores), g.choice(["bool", None]), 0, 1), "dropout_scale": 2.0}
    if form == "paged" or g.chance(0.3):
        for name, most in (("seq_len_q", queries), ("seq_len_kv", keys)):
            options[name] = g.new([batch, 1, 1, 1], g.choice(["int32", "int64"]), -1, most + 2)
    forward = g.some(sink_token=lambda: g.operand([1, heads, 1, 1]))

    def offsets(rows):
        steps = g.numbers.integers(-1 if g.chance(0.2) else 0, rows + 1 + g.chance(0.2), batch + 1)
        return g.feed((steps.cumsum() - steps[0] * g.chance(0.8)).astype("int32").reshape(-1, 1, 1, 1))

    def matrix(port, dims):
        if form == "paged" and port in "kv" and g.chance(0.8):
            size = g.choice([1, 3, 8])
            forward[f"page_table_{port}"] = g.new([batch, 1, -(-keys // size), 1], "int32", -1, 5)
            forward["max_seq_len_kv"] = keys
            return g.operand([5, dims[1], size, dims[3]])
        if form == "ragged" and g.chance(0.7):
            tokens = g.numbers.integers(-3, 4, dims).astype(g.data_type).swapaxes(1, 2).copy().swapaxes(1, 2)
            g.call("ragged", tensor := g.feed(tokens, may_be_constant=False), offsets(dims[2]), tensor.stride[2])
            g.exact.remove(tensor)
            return tensor
        return g.operand(dims)

    q = matrix("q", [batch, heads, queries, depth])
    k, v = (matrix(port, [batch, g.choice([1, heads]), keys, d]) for port, d in (("k", depth), ("v", width)))
    o, stats = g.op("sdpa", q, k, v, generate_stats=True, **options, **forward)
    if form != "paged" and g.chance(0.5):
        dbias = "bias" in options and g.chance(0.7)
        o, *_ = g.op("sdpa_backward", q, k, v, o, matrix("do", o.dim), stats, compute_dbias=dbias, **options)
    if form == "ragged" and g.chance(0.5):
        g.call("output", o, (0, 2, 1, 3))
        # Offsets in order, since rows that overlap have no defined winner.
        starts = g.feed(np.arange(batch + 1, dtype="int32").reshape(-1, 1, 1, 1) * queries + 1)
        g.call("ragged", o, starts, o.stride[2])
        g.pool = [tensor for tensor in g.pool if tensor is not o]


def experts(g):
    (tokens, depth, width), count = g.dims(3), g.between(1, 3)
    token, weight = g.operand([1, tokens, depth]), g.operand([count, depth, width])
    groups, mode = count * g.between(1, 2), g.between(0, 2)
    starts = g.numbers.integers(-1, tokens + 2, (groups, 1, 1), "int32")
    offsets = g.feed(np.sort(starts, 0) if g.chance(0.8) else starts)
    rows = g.choice(g.sizes) if mode == 1 else tokens
    routing = [g.new([1, rows, 1], "int32", -1, most) for most in (tokens, count)][:mode]
    top_k = {"top_k": g.between(1, count)} if mode == 2 else {}
    g.op("moe_grouped_matmul", token, weight, offsets, *routing, is_exact=True, **top_k)
    if g.chance(0.5):
        g.op("moe_grouped_matmul_bwd", g.operand([1, tokens, width]), token, offsets, is_exact=True)


def block_scales(g):
    x = g.source(is_exact=True)
    axis = g.order(len(x.dim))[0]
    size = g.choice([n for n in range(1, 33) if x.dim[axis] % n == 0])
    scale_type = g.choice(["fp8_e8m0", "fp8_e4m3", "float32", "float16", "bfloat16"])
    types = {"data_type": g.choice([*SMALL_TYPES, "int8"]), "scale_data_type": scale_type}
    y, scale = g.op("block_scale_quantize", x, size, axis, transpose=g.chance(0.3), **types)
    # Arithmetic on these would round to a small type, which makes a step of the least error.
    g.pool = [tensor for tensor in g.pool if tensor not in (y, scale)]
    (real,) = g.call("block_scale_dequantize", y, scale, [size] + [1] * (len(x.dim) - 1 - axis))
    g.op("identity", real)


FAMILIES = [pointwise, cast, reduction, view, matmul, convolution, pooling, batchnorm, row_norm]
FAMILIES += [region, region, attention, attention, experts, block_scales]
