"""A model's inputs and outputs, as those of a graph."""

from collections.abc import Mapping, Sequence

from onnx import ValueInfoProto

from hipgraph.api import Graph
from hipgraph.errors import FormatError, InvalidGraphError, NotSupportedError, reason
from hipgraph.graph.layout import Dims
from hipgraph.graph.pruning import prune
from hipgraph.graph.tensor import Tensor, integer, integers
from hipgraph.onnx.importer import Importer
from hipgraph.onnx.model import Model, Source
from hipgraph.onnx.types import DType, dtype_of
from hipgraph.onnx.values import Value

Sizes = Mapping[str, int | Sequence[int]]


def load(model: Source, dims: Sizes | None = None) -> Graph:
    """An ONNX model as a graph. `dims` maps a symbolic dim to its size, or an input's name to its whole shape."""
    importer = Importer(Model(model))
    inputs: dict[str, Value | None] = {}
    for info, shape in _shapes(required_inputs(importer.model), dims or {}):
        inputs[info.name] = None
        with importer.declining("input", info.name):
            inputs[info.name] = importer.placeholder(info.name, shape, element_type(info))
    names = [info.name for info in importer.model.proto.graph.output]
    finish(importer, dict(zip(names, importer.outputs(inputs), strict=True)))
    return importer.graph


def finish(importer: Importer, outputs: Mapping[str, Value | None]) -> dict[str, Tensor]:
    """Makes `outputs` those of the graph, and drops what they do not need, such as what a pattern replaced."""
    graph, made = importer.graph, dict[str, Tensor]()
    for name, value in outputs.items():
        with importer.declining("output", name):
            if value:
                try:
                    tensor = value.on(graph)
                except MemoryError as error:  # a constant takes no room until it is stored
                    raise FormatError(f"output {name!r}: {reason(error)}") from None
                if not tensor.producer or not tensor.is_virtual:
                    tensor = graph.identity(tensor, name=name)
                made[name] = tensor.set_output().set_name(name)
    importer.check()
    prune(graph, made.values())
    # The outputs come last, so that they are in the model's order.
    graph.tensors = [*(t for t in graph.tensors if t.is_virtual or not t.producer), *made.values()]
    graph.assign_uids()
    return made


def required_inputs(model: Model) -> list[ValueInfoProto]:
    """An input that has an initializer is a weight."""
    return [info for info in model.proto.graph.input if info.name not in model.weights]


def element_type(info: ValueInfoProto) -> DType:
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise NotSupportedError(f"{kind or 'a missing type'} is not supported")
    return dtype_of(info.type.tensor_type.elem_type)


def declared_dims(info: ValueInfoProto) -> list[int | str] | None:
    """Sizes and the names of symbolic ones, which may be empty. None if even the rank is open."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    dims = info.type.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in dims]


def fits(shape: Dims, info: ValueInfoProto) -> bool:
    dims = declared_dims(info)
    if dims is None:
        return True
    return len(dims) == len(shape) and all(isinstance(d, str) or d == size for d, size in zip(dims, shape, strict=True))


def _shapes(inputs: Sequence[ValueInfoProto], dims: Sizes) -> list[tuple[ValueInfoProto, Dims]]:
    symbols = {d for info in inputs for d in declared_dims(info) or () if d and isinstance(d, str)}
    names = {info.name for info in inputs}
    if not isinstance(dims, Mapping):
        raise InvalidGraphError(f"dims must map names to sizes, got {dims!r}")
    if unknown := [key for key in dims if key not in symbols | names]:
        raise InvalidGraphError(
            f"dims names {unknown[0]!r}, but the model's symbolic dims are {sorted(symbols)} "
            f"and its inputs are {sorted(names)}"
        )
    found, missing = [], dict[str, None]()
    for info in inputs:
        declared, given, shape = declared_dims(info), dims.get(info.name), tuple[int, ...]()
        if given is not None and not (isinstance(given, int) and info.name in symbols):
            shape = integers(f"dims[{info.name!r}]", [given] if isinstance(given, int) else given)
        elif not info.type.HasField("tensor_type"):
            pass  # declined with the rest
        elif declared is None or "" in declared:
            missing[f"the shape of input {info.name!r}"] = None
        elif unset := [d for d in declared if isinstance(d, str) and d not in dims]:
            missing |= dict.fromkeys(map(repr, unset))
        else:
            shape = tuple(integer(f"dims[{d!r}]", dims[d]) if isinstance(d, str) else d for d in declared)
        if not missing and (min(shape, default=0) < 0 or not fits(shape, info)):
            raise InvalidGraphError(f"input {info.name!r} is declared as {declared}, and cannot be {list(shape)}")
        found.append((info, shape))
    if missing:
        raise InvalidGraphError(f"the model leaves {', '.join(missing)} open; set that in dims", "ATTRIBUTE_NOT_SET")
    return found
