"""Checks that several ops share."""

from typing import TypeVar

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.layout import Dims
from hipgraph.graph.node import Node, not_set, type_of
from hipgraph.graph.tensor import Tensor

T = TypeVar("T")


def required(what: str, value: T | None) -> T:
    if value is None:
        raise not_set(f"{what} is not set")
    return value


def spatial_rank(x: Tensor) -> int:
    if len(x.dim) < 3:
        raise InvalidGraphError(f"the input needs batch, channel and spatial axes, got dims {x.dim}")
    return len(x.dim) - 2


def check_per_axis(count: int, least: int, **settings: Dims) -> None:
    for what, values in settings.items():
        if not values:
            raise not_set(f"{what} is not set")
        if len(values) != count:
            raise InvalidGraphError(f"{what} {values} needs one entry for each of the {count} spatial axes")
        if min(values) < least:
            raise InvalidGraphError(f"{what} must be at least {least}, got {values}")


def checked_axis(axis: int, dim: Dims) -> int:
    """`axis` counted from the front. Negative axes count from the back."""
    if not -len(dim) <= axis < len(dim):
        raise InvalidGraphError(f"axis {axis} is out of range for dims {dim}")
    return axis % len(dim)


def check_scalar(what: str, tensor: Tensor) -> None:
    if not tensor.is_pass_by_value:
        raise InvalidGraphError(f"{what} must be a scalar passed by value, got tensor {tensor} {tensor.dim}")


def check_integer(what: str, tensor: Tensor) -> None:
    if not type_of(tensor).is_integer:
        raise InvalidGraphError(f"{what} must have an integer type, got {tensor.data_type}")


def check_dims(what: str, tensor: Tensor, *wanted: int | str) -> Dims:
    """A string in `wanted` stands for any size, and names it in the message."""
    dim = tensor.dim
    if len(dim) != len(wanted) or any(d != w for d, w in zip(dim, wanted, strict=True) if isinstance(w, int)):
        raise InvalidGraphError(f"{what} must have dims ({', '.join(map(str, wanted))}), got {dim}")
    return dim


def check_per_channel(what: str, tensor: Tensor, dim: Dims) -> None:
    """`tensor` must hold one value for each channel of an image of `dim`."""
    forms = (dim[1],), (1, dim[1]) + (1,) * (len(dim) - 2)
    if tensor.dim not in forms:
        raise InvalidGraphError(f"{what} must have dims {forms[0]} or {forms[1]}, got {tensor.dim}")


def check_together(node: Node, *ports: str) -> None:
    missing = [port for port in ports if port not in node.inputs and port not in node.outputs]
    if 0 < len(missing) < len(ports):
        raise not_set(f"{', '.join(ports)} come together, but {' and '.join(missing)} is missing")
