"""What the builder methods of every family share."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, Unpack

import numpy as np

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.layout import Dims
from hipgraph.graph.node import Op
from hipgraph.graph.structure import GraphStructure, Operand
from hipgraph.graph.tensor import Tensor, integer, integers

PerAxis = int | Iterable[int]


class NodeOptions(TypedDict, total=False):
    name: str
    compute_data_type: Any


class Builder(GraphStructure):
    def add_node(
        self, op: Op, inputs: Mapping[str, Operand | None], outputs: Iterable[str] | None = None, **options: Any
    ) -> dict[str, Tensor]:
        """Every method passes on the keywords that it does not know, so a wrong one ends up here."""
        check_options(op.method, options)
        return super().add_node(op, inputs, outputs, **options)

    def apply(
        self,
        op: Op,
        inputs: Mapping[str, Operand | None],
        dim: Iterable[int] | None = None,
        /,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Adds a node with one result, whose dims may be given."""
        port, declared = op.outputs[0], () if dim is None else integers("output_dim", dim)
        return self.add_node(op, inputs, {port: declared}, **options)[port]

    def rank_of(self, operand: Operand) -> int:
        tensor = self.operand(operand)
        if not tensor.dim:
            raise InvalidGraphError(f"tensor {tensor} needs its dims before this op is added", "ATTRIBUTE_NOT_SET")
        return len(tensor.dim)


def check_options(method: str, options: Mapping[str, object], known: Any = NodeOptions) -> None:
    if unknown := sorted(options.keys() - known.__optional_keys__):
        raise InvalidGraphError(f"{method} takes no argument {unknown[0]!r}")


def per_axis(what: str, value: PerAxis, count: int) -> Dims:
    """One integer stands for every spatial axis."""
    return integers(what, value) if np.iterable(value) else (integer(what, value),) * count


def paddings(padding: PerAxis, pre: PerAxis | None, post: PerAxis | None, count: int) -> tuple[Dims, Dims]:
    return (
        per_axis("padding", padding if pre is None else pre, count),
        per_axis("padding", padding if post is None else post, count),
    )


def number(what: str, value: object) -> float:
    if not isinstance(value, int | float | np.number) or (isinstance(value, int) and abs(value) >= 2**1023):
        raise InvalidGraphError(f"{what} must be a number, got {value!r}")
    return float(value)


def float32(what: str, value: object) -> float | None:
    """Files hold settings as float32. Rounding here makes a graph and its saved copy agree."""
    if value is None:
        return None
    with np.errstate(over="ignore"):
        return float(np.float32(number(what, value)))
