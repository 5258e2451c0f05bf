"""Builder methods that add several plain nodes, which act as one op in their types, names and errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.data_type import DataType
from hipgraph.graph.node import Node, Op, common_type
from hipgraph.graph.tensor import Tensor, text
from hipgraph.ops.builder import Builder, NodeOptions, check_options


@dataclass(eq=False, kw_only=True)
class Member(Node):
    """A node of a composition. Files need no trace of this, since they state the type of every tensor."""

    method: str
    real_valued: bool
    is_result: bool

    def __str__(self) -> str:
        return f"{self.method} {self.name!r}"


@dataclass(frozen=True)
class Composable(Op):
    """As a member, it keeps values on their way wide, and gives a result the type that one op would."""

    @property
    def widens(self) -> bool:
        """Whether the natural type might be too narrow for a value on its way."""
        return True

    def typed_by(self, node: Node) -> list[Tensor]:
        """The tensors that decide the natural type. For a result, those that the composition was given."""
        if not (isinstance(node, Member) and node.is_result):
            return self.operands(node)
        sources = list(_sources(node, set()))
        return sources[:1] if node.real_valued else sources  # as in a norm, parameters do not widen x

    def result_type(self, node: Node) -> DataType:
        result = common_type(self.typed_by(node))
        if not result.is_float and (self.real_valued or (isinstance(node, Member) and node.real_valued)):
            return DataType.FLOAT
        return result

    def fixed_types(self, node: Node) -> dict[str, DataType]:
        if not isinstance(node, Member) or node.is_result:
            return {}
        natural = self.result_type(node)
        if self.widens:
            natural = (
                DataType.DOUBLE if natural.is_float and node.compute_data_type is DataType.DOUBLE else natural.widened
            )
        return dict.fromkeys(node.outputs, natural)


def _sources(node: Node, seen: set[Tensor]) -> Iterator[Tensor]:
    """Each once, since the paths through a composition may double at every step."""
    for tensor in node.op.operands(node):
        if tensor in seen:
            continue
        seen.add(tensor)
        if isinstance(tensor.producer, Member) and not tensor.producer.is_result:
            yield from _sources(tensor.producer, seen)
        else:
            yield tensor


class CompositionBuilder(Builder):
    @contextmanager
    def _acting_as(self, method: str, options: NodeOptions) -> Iterator[str]:
        """Gives the name for the method's node. Errors speak of the method, and not of the nodes that it adds."""
        name = text("a name", options.get("name", "")) or f"{method}_{len(self.nodes)}"
        try:
            yield name
        except InvalidGraphError as error:
            # Validation raises a rule's error again, with the node in front.
            is_wrapped = error.__suppress_context__ and isinstance(error.__context__, InvalidGraphError)
            rule = error.__context__ if is_wrapped else error
            raise InvalidGraphError(f"{method} {name!r}: {rule}", error.status) from None

    @contextmanager
    def _composing(self, method: str, options: NodeOptions, *, real_valued: bool = True) -> Iterator[None]:
        """Makes members of the nodes that the block adds. Those that nothing reads give the results."""
        check_options(method, options)
        first, asked = len(self.nodes), options.get("compute_data_type")
        with self._acting_as(method, options) as name:
            compute = None if asked is None else DataType.parse(asked)
            yield
        added = self.nodes[first:]
        read = {tensor for node in added for tensor in node.inputs.values()}
        del self.nodes[first:]
        for tensor in (tensor for node in added for tensor in node.inputs.values()):
            tensor.consumers.pop()  # the added nodes are its latest readers
        for place, node in enumerate(added):
            if isinstance(node.op, Composable):
                ((port, result),) = node.outputs.items()
                label = name if node is added[-1] else f"{name}::{place}"
                result.name = f"{label}::{port.upper()}"
                traits = {"real_valued": real_valued, "is_result": result not in read}
                node = Member(node.op, node.inputs, node.outputs, label, compute, method=method, **traits)
            self.attach(node)
            self._infer_early(node)
