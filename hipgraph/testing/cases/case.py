"""What cases are written with."""

import zlib

import ml_dtypes
import numpy as np

import hipgraph as hg
from hipgraph.plugin import layout

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int8", "uint8", "int32", "int64")
TYPES = (*FLOATS, *INTEGERS, "bool")
SMALL_FLOATS = (
    "fp8_e4m3",
    "fp8_e5m2",
    "fp8_e4m3_fnuz",
    "fp8_e5m2_fnuz",
    "fp8_e8m0",
    "fp6_e2m3",
    "fp6_e3m2",
    "fp4_e2m1",
)
LAYOUTS = ("packed", "channels_last", "transposed", "gaps", "reversed", "broadcast")

ALL = {}


def cases(rows):
    """Registers `build(case, *row)` for each row. `rows` maps labels to rows, or lists rows that label themselves."""
    if not isinstance(rows, dict):
        rows = [row if isinstance(row, tuple) else (row,) for row in rows]
        rows = {"-".join(map(str, row)): row for row in rows}

    def register(build):
        for label, row in rows.items():
            name = f"{build.__name__}-{label}".rstrip("-")

            def make(name=name, row=row):
                graph = Case(name)
                build(graph, *row)
                return graph, graph.arrays

            assert ALL.setdefault(name, make) is make, f"two cases are named {name}"
        return build

    return register


case = cases([()])


def dtype_of(name):
    return hg.DataType.parse(name).numpy


def wide(dtype):
    """The type of the statistics and parameters that go with activations of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def strides(dim, form):
    """The strides of one of `LAYOUTS`. Under "broadcast", axis 0 has stride 0."""
    match form:
        case "packed":
            return layout.packed(dim).stride
        case "channels_last":
            return layout.packed(dim, layout.channels_last_order(len(dim))).stride
        case "transposed":
            return layout.packed(dim, [*range(len(dim) - 2), *range(len(dim))[:-3:-1]]).stride
        case "tokens":  # attention's [B, H, S, ...] stored as [B, S, H, ...]
            return layout.packed(dim, (0, 2, 1, *range(3, len(dim)))).stride
        case "padded_rows":
            return layout.packed((*dim[:-1], dim[-1] + 8)).stride
        case "gaps":
            return tuple(2 * stride for stride in layout.packed([d + 1 for d in dim]).stride)
        case "reversed":
            return tuple(s if (len(dim) - a) % 2 == 0 else -s for a, s in enumerate(layout.packed(dim).stride))
        case "broadcast":
            return (0, *layout.packed(dim).stride[1:])
    raise ValueError(form)


def laid_out(values, form):
    """A copy of `values` in the layout `form`, with junk in any gaps."""
    shape, size = layout.Shape(values.shape, strides(values.shape, form)), values.itemsize
    memory = np.ones(layout.span(shape), values.dtype).view(np.uint8)
    array = np.ndarray(shape.dim, values.dtype, memory, layout.origin(shape) * size, [s * size for s in shape.stride])
    array[...] = values[:1] if form == "broadcast" else values
    return array


class Case(hg.Graph):
    """A graph that draws its own inputs, from a seed that its name gives."""

    def __init__(self, name):
        super().__init__(name)
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.arrays = {}
        self.exact = set()  # the names of the outputs whose arithmetic is exact for these inputs

    def feed(self, values, dtype=None, form="packed", constant=False, quantization=None):
        values = np.asarray(values)
        array = laid_out(values.astype(dtype_of(dtype)) if dtype else values, form)
        if constant:
            return self.constant(array, quantization=quantization)
        name = f"in{len(self.arrays)}"
        self.arrays[name] = array
        return self.tensor_like(array, name=name, quantization=quantization)

    def draw(self, dim, dtype="float32", form="packed", *, mean=0.0, spread=1.0, **options):
        """Normal floats, or integers from the whole of their range."""
        if hg.DataType.parse(dtype).is_float:
            return self.feed(self.rng.normal(mean, spread, dim), dtype, form, **options)
        limits = ml_dtypes.iinfo(dtype_of("uint8" if dtype == "bool" else dtype))
        low, high = limits.min, 1 if dtype == "bool" else limits.max
        return self.whole(dim, low, high, dtype, form, **options)

    def whole(self, dim, low, high, dtype="float32", form="packed", **options):
        """Whole numbers from `low` to `high`. Few of them make ties, and sums that are exact in any order."""
        return self.feed(self.rng.integers(low, high, dim, endpoint=True), dtype, form, **options)

    def uniform(self, dim, low, high, dtype="float32", form="packed", **options):
        return self.feed(self.rng.uniform(low, high, dim), dtype, form, **options)

    def sprinkled(self, dim, specials, dtype="float32", form="packed", share=0.05):
        """Normal values, of which a share is replaced by each of `specials` in turn."""
        values = self.rng.normal(size=dim)
        places = self.rng.permutation(values.size)[: max(int(share * values.size), len(specials))]
        values.flat[places] = np.resize(specials, len(places))
        return self.feed(values, dtype, form)

    def parameter(self, value, dtype):
        """A scalar that the call passes as a number."""
        name = f"in{len(self.arrays)}"
        self.arrays[name] = value
        return self.tensor(data_type=dtype, name=name).set_as_runtime_parameter()

    def out(self, tensor, dtype=None, form=None, exact=False):
        """Makes `tensor` an output, whose name tells which op made it."""
        tensor.set_name(f"out{len(self.outputs)}:{tensor.producer.op.describe()}").set_output()
        if dtype:
            tensor.set_data_type(dtype)
        if form:
            tensor.set_stride(strides(tensor.dim, form))
        if exact:
            self.exact.add(tensor.name)
        return tensor

    def outs(self, tensors, **options):
        return [self.out(tensor, **options) for tensor in tensors if tensor]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]
