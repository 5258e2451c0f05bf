"""What cases are written with."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from hipgraph.api import Graph
from hipgraph.graph.layout import Dims
from hipgraph.graph.quantization import Quantization
from hipgraph.graph.tensor import Tensor
from hipgraph.plugin import DataType, layout
from hipgraph.plugin.device import strided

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

Array = NDArray[Any]
Options = dict[str, Any]
Build = Callable[..., None]
Library = dict[str, Callable[[], tuple["Case", Options]]]
T = TypeVar("T")

ALL: Library = {}


def cases(rows: Mapping[str, Sequence[Any]] | Iterable[Any], library: Library = ALL) -> Callable[[Build], Build]:
    """Registers `build(case, *row)` for each row. `rows` maps labels to rows, or lists rows that label themselves."""
    if not isinstance(rows, Mapping):
        rows = [row if isinstance(row, tuple) else (row,) for row in rows]
        rows = {"-".join(map(str, row)): row for row in rows}

    def register(build: Build) -> Build:
        for label, row in rows.items():
            name = f"{build.__name__}-{label}".rstrip("-")

            def make(name: str = name, row: Sequence[Any] = row) -> tuple[Case, Options]:
                graph = Case(name)
                build(graph, *row)
                return graph, graph.arrays

            if library.setdefault(name, make) is not make:
                raise ValueError(f"two cases are named {name}")
        return build

    return register


case = cases([()])


def dtype_of(name: str) -> np.dtype[Any]:
    return DataType.parse(name).numpy


def wide(dtype: str) -> str:
    """The type of the statistics and parameters that go with activations of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def strides(dim: Dims, form: str) -> Dims:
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


def laid_out(values: Array, form: str) -> Array:
    """A copy of `values` in the layout `form`, with junk in any gaps."""
    shape = layout.Shape(values.shape, strides(values.shape, form))
    memory = np.ones(layout.span(shape), values.dtype).view(np.uint8)
    array = strided(memory, shape, values.dtype)
    array[...] = values[:1] if form == "broadcast" else values
    return array


def present(tensor: Tensor | None) -> Tensor:
    """An optional result that was asked for."""
    if tensor is None:
        raise ValueError("the node has no such result")
    return tensor


class Case(Graph):
    """A graph that draws its own inputs, from a seed that its name gives."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.arrays: Options = {}
        self.exact: set[str] = set()  # the names of the outputs whose arithmetic is exact for these inputs
        self.stated: dict[str, tuple[ArrayLike, float]] = {}  # results that need no reference
        self.unjudged: set[str] = set()  # outputs that are there only to be guarded

    def feed(
        self,
        values: ArrayLike,
        dtype: str | None = None,
        form: str = "packed",
        constant: bool = False,
        quantization: Quantization | None = None,
    ) -> Tensor:
        values = np.asarray(values)
        array = laid_out(values.astype(dtype_of(dtype)) if dtype else values, form)
        if constant:
            return self.constant(array, quantization=quantization)
        name = f"in{len(self.arrays)}"
        self.arrays[name] = array
        return self.tensor_like(array, name=name, quantization=quantization)

    def draw(
        self,
        dim: Sequence[int],
        dtype: str = "float32",
        form: str = "packed",
        *,
        mean: float = 0,
        spread: float = 1,
        **options: Any,
    ) -> Tensor:
        """Normal floats, or integers from the whole of their range."""
        if DataType.parse(dtype).is_float:
            return self.feed(self.rng.normal(mean, spread, dim), dtype, form, **options)
        limits = ml_dtypes.iinfo(dtype_of("uint8" if dtype == "bool" else dtype))
        low, high = limits.min, 1 if dtype == "bool" else limits.max
        return self.whole(dim, low, high, dtype, form, **options)

    def whole(
        self, dim: Sequence[int], low: int, high: int, dtype: str = "float32", form: str = "packed", **options: Any
    ) -> Tensor:
        """Whole numbers from `low` to `high`. Few of them make ties, and sums that are exact in any order."""
        return self.feed(self.rng.integers(low, high, dim, endpoint=True), dtype, form, **options)

    def uniform(
        self, dim: Sequence[int], low: float, high: float, dtype: str = "float32", form: str = "packed", **options: Any
    ) -> Tensor:
        return self.feed(self.rng.uniform(low, high, dim), dtype, form, **options)

    def sprinkled(
        self,
        dim: Sequence[int],
        specials: Sequence[float],
        dtype: str = "float32",
        form: str = "packed",
        share: float = 0.05,
    ) -> Tensor:
        """Normal values, of which a share is replaced by each of `specials` in turn."""
        values = self.rng.normal(size=dim)
        places = self.rng.permutation(values.size)[: max(int(share * values.size), len(specials))]
        values.flat[places] = np.resize(specials, len(places))
        return self.feed(values, dtype, form)

    def parameter(self, value: float, dtype: str) -> Tensor:
        """A scalar that the call passes as a number."""
        name = f"in{len(self.arrays)}"
        self.arrays[name] = value
        return self.tensor(data_type=dtype, name=name).set_as_runtime_parameter()

    def indexed_pool(self, x: Tensor, *geometry: Any, **options: Any) -> tuple[Tensor, Tensor]:
        options["generate_index"] = True
        y, index = self.resample(x, "maxpool", *geometry, **options)
        return y, present(index)

    def out(
        self, tensor: Tensor | None, dtype: str | None = None, form: str | None = None, exact: bool = False
    ) -> Tensor:
        """Makes `tensor` an output, whose name tells which op made it."""
        if not (tensor and tensor.producer):
            raise ValueError("only the result of a node can be an output")
        tensor.set_name(f"out{len(self.outputs)}:{tensor.producer.op.describe()}").set_output()
        if dtype:
            tensor.set_data_type(dtype)
        if form:
            tensor.set_stride(strides(tensor.dim, form))
        if exact:
            self.exact.add(tensor.name)
        return tensor

    def outs(self, tensors: Iterable[Tensor | None], **options: Any) -> list[Tensor]:
        return [self.out(tensor, **options) for tensor in tensors if tensor]

    def states(self, tensor: Tensor | None, values: ArrayLike, rtol: float = 0) -> None:
        """Makes `tensor` an output that must hold `values`, in logical order."""
        self.stated[self.out(tensor).name] = values, rtol

    def pick(self, choices: Sequence[T]) -> T:
        return choices[int(self.rng.integers(len(choices)))]
