"""Matrix multiplication, plain and grouped by expert."""

from dataclasses import dataclass
from typing import Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.choice import Choice
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Shape
from hipgraph.graph.node import Node, Op, not_set
from hipgraph.graph.tensor import Tensor, integer
from hipgraph.ops.builder import NodeOptions
from hipgraph.ops.movement import MovementBuilder
from hipgraph.ops.rules import check_dims, check_integer


class MoeGroupedMatmulMode(Choice):
    NONE = 0
    GATHER = 1
    SCATTER = 2


@dataclass(frozen=True)
class Contraction(Op):
    def result_type(self, node: Node) -> DataType:
        result = super().result_type(node)
        return result if result.is_float and result.itemsize > 1 else result.widened


@dataclass(frozen=True)
class Matmul(Contraction):
    method, label = "matmul", "Matmul"
    inputs, outputs = ("a", "b"), ("c",)

    def shapes(self, node: Node) -> dict[str, Shape]:
        a, b = node.inputs["a"].dim, node.inputs["b"].dim
        if len(a) != len(b) or len(a) < 2:
            raise InvalidGraphError(f"A {a} and B {b} need the same rank, at least 2")
        if a[-1] != b[-2]:
            raise InvalidGraphError(f"A {a} has {a[-1]} columns, but B {b} has {b[-2]} rows")
        batches = list(zip(a[:-2], b[:-2], strict=True))
        if any(max(pair) % min(pair) for pair in batches):
            raise InvalidGraphError(f"of each pair of batch dims in A {a} and B {b}, one must divide the other")
        return {"c": layout.packed((*map(max, batches), a[-2], b[-1]))}


_ROUTING = ("first_token_offset", "token_index", "token_ks")


@dataclass(frozen=True)
class Grouped(Contraction):
    def operands(self, node: Node) -> list[Tensor]:
        return [tensor for port, tensor in node.inputs.items() if port not in _ROUTING]

    def fixed_types(self, node: Node) -> dict[str, DataType]:
        for port in node.inputs.keys() & _ROUTING:
            check_integer(port, node.inputs[port])
        return {}


@dataclass(frozen=True)
class MoeGroupedMatmul(Grouped):
    method, label = "moe_grouped_matmul", "MoeGroupedMatmul"
    inputs, outputs, optional = ("token", "weight", *_ROUTING), ("output",), _ROUTING[1:]

    mode: MoeGroupedMatmulMode = MoeGroupedMatmulMode.NONE
    top_k: int = 0

    def shapes(self, node: Node) -> dict[str, Shape]:
        _, tokens, depth = check_dims("token", node.inputs["token"], 1, "T", "K")
        experts, _, width = check_dims("weight", node.inputs["weight"], "E", depth, "N")
        groups = check_dims("first_token_offset", node.inputs["first_token_offset"], "G", 1, 1)[0]
        if groups % experts:
            raise InvalidGraphError(f"the {groups} groups of first_token_offset are no multiple of {experts} experts")
        wanted = self.optional[: self.mode.value]
        for port in self.optional:
            if port in wanted and port not in node.inputs:
                raise not_set(f"mode {self.mode} needs {port}")
            if port in node.inputs and port not in wanted:
                raise InvalidGraphError(f"mode {self.mode} takes no {port}")
        rows = tokens
        if self.mode is MoeGroupedMatmulMode.GATHER:
            rows = check_dims("token_index", node.inputs["token_index"], 1, "R", 1)[1]
        elif self.mode is MoeGroupedMatmulMode.SCATTER:
            for port in wanted:
                check_dims(port, node.inputs[port], 1, tokens, 1)
            if not 1 <= self.top_k <= experts:
                raise InvalidGraphError(f"top_k must be from 1 to the {experts} experts, got {self.top_k}")
        return {"output": layout.packed((1, rows, width))}


@dataclass(frozen=True)
class MoeGroupedMatmulBwd(Grouped):
    method, label = "moe_grouped_matmul_bwd", "MoeGroupedMatmulBwd"
    inputs, outputs = ("doutput", "token", "first_token_offset"), ("dweight",)

    def shapes(self, node: Node) -> dict[str, Shape]:
        _, tokens, depth = check_dims("token", node.inputs["token"], 1, "T", "K")
        width = check_dims("doutput", node.inputs["doutput"], 1, tokens, "N")[2]
        experts = check_dims("first_token_offset", node.inputs["first_token_offset"], "E", 1, 1)[0]
        return {"dweight": layout.packed((experts, depth, width), (0, 2, 1))}


class MatmulBuilder(MovementBuilder):
    def matmul(self, A: Tensor, B: Tensor, **options: Unpack[NodeOptions]) -> Tensor:
        """[..., M, K] times [..., K, N]. The matrix of lower rank gets leading axes of size 1."""
        ranks = self.rank_of(A), self.rank_of(B)
        a, b = (self.raised(matrix, max(ranks)) if min(ranks) > 1 else matrix for matrix in (A, B))
        return self.apply(Matmul(), {"a": a, "b": b}, **options)

    def moe_grouped_matmul(
        self,
        token: Tensor,
        weight: Tensor,
        first_token_offset: Tensor,
        token_index: Tensor | None = None,
        token_ks: Tensor | None = None,
        *,
        mode: MoeGroupedMatmulMode | str | None = None,
        top_k: int = 0,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Multiplies each group of rows by its expert's weight. The mode follows from the routing tensors given."""
        implied = MoeGroupedMatmulMode((token_index is not None) + (token_ks is not None))
        op = MoeGroupedMatmul(MoeGroupedMatmulMode.parse(mode or implied), integer("top_k", top_k))
        if op.top_k and op.mode is not MoeGroupedMatmulMode.SCATTER:
            raise InvalidGraphError(f"moe_grouped_matmul: mode {op.mode} takes no top_k")
        tensors = (token, weight, first_token_offset, token_index, token_ks)
        return self.apply(op, dict(zip(op.inputs, tensors, strict=True)), **options)

    def moe_grouped_matmul_bwd(
        self, doutput: Tensor, token: Tensor, first_token_offset: Tensor, **options: Unpack[NodeOptions]
    ) -> Tensor:
        """The gradient of each expert's weight."""
        inputs = {"doutput": doutput, "token": token, "first_token_offset": first_token_offset}
        return self.apply(MoeGroupedMatmulBwd(), inputs, **options)
