"""What every op's lowering works with."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Stage, Store, Type
from hipgraph.compiler.lowering.codes import Codes
from hipgraph.compiler.target import Target
from hipgraph.ops import Op
from hipgraph.plugin import DataType, GraphView, NodeInfo, Size, TensorInfo, layout

Rule = TypeVar("Rule", bound=Callable[["Lowering", Any], None])
RULES: dict[type[Op], Callable[["Lowering", Any], None]] = {}


def lowers(*op_types: type[Op]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def axes(prefix: str, extents: Iterable[Expr | int]) -> list[Expr]:
    """Loop indices. By convention `a` is for a result's axes, `r` for reduced ones and `j` for inner ones."""
    return [ir.var(f"{prefix}{number}", extent) for number, extent in enumerate(extents)]


def broadcast(position: Sequence[Expr], dims: Sequence[Expr], source: Sequence[Expr]) -> list[Expr]:
    """Where `position` in `dims` falls in `source`, aligned at the right. Each source dim divides its partner."""
    skipped = len(dims) - len(source)
    pairs = zip(position[skipped:], dims[skipped:], source, strict=True)
    return [ir.ZERO if have is ir.ONE else p if have is want else p // (want // have) for p, want, have in pairs]


def inside(position: Sequence[Expr], plane: Sequence[Expr]) -> Expr:
    return ir.every(ir.within(p, extent) for p, extent in zip(position, plane, strict=True))


def checked_index(value: Expr, extent: Expr) -> tuple[Expr, Expr]:
    """A loaded integer as an index that is always in bounds, and whether it was."""
    is_valid = ir.within(value, ir.cast(extent, value.type))
    return ir.bounded(ir.select(is_valid, value, 0), extent), is_valid


def clamped_index(value: Expr, most: Expr) -> Expr:
    """A loaded integer as an index from 0 to `most`."""
    return ir.bounded(ir.apply("min", ir.apply("max", value, 0), ir.cast(most, value.type)), most + 1)


class Lowering:
    """Collects the stages of a part. Its methods speak of the ports of the node being lowered."""

    node: NodeInfo

    def __init__(self, part: GraphView, target: Target) -> None:
        self.part, self.target = part, target
        self.stages: list[Stage] = []
        self.window_indices: dict[TensorInfo, Buffer] = {}  # a pool's index in the cheapest form, by its real index
        self.codes: dict[TensorInfo, Codes] = {}  # of the real tensors that have them
        self.tables: dict[object, Buffer] = {}  # of scales and zero points, by their contents
        self._buffers: dict[TensorInfo, Buffer] = {}
        self._outputs = set(part.outputs)
        self._constants = {tensor for tensor in part.inputs if tensor.data is not None}
        for node in part.nodes:
            if len(node.inputs) == 1 and self._constants.issuperset(node.inputs.values()):
                self._constants.update(node.outputs.values())

    @property
    def type(self) -> Type:
        return Type.of(self.node.compute_data_type)

    def tensor(self, port: str) -> TensorInfo:
        return self.node.inputs.get(port) or self.node.outputs[port]

    def dims(self, port: str) -> tuple[Expr, ...]:
        return self.dims_of(self.tensor(port))

    def strides(self, port: str) -> tuple[Expr, ...]:
        """The declared ones."""
        return _sizes(self.part.sizes(self.tensor(port)).stride)

    def dims_of(self, tensor: TensorInfo) -> tuple[Expr, ...]:
        return _sizes((self.part.varying.get(tensor) or tensor).dim)

    def is_constant(self, port: str) -> bool:
        """Whether an input is a constant, or a chain of one-input nodes on one, such as a transpose."""
        return self.node.inputs[port] in self._constants

    def buffer(self, port: str) -> Buffer:
        return self._buffer_of(self.node.inputs[port])

    def stored(self, port: str, position: Iterable[Expr], mask: Expr = ir.TRUE) -> Expr:
        """An input's element in its own type, or 0 where `mask` fails."""
        return self.stored_in(self.node.inputs[port], position, mask)

    def stored_in(self, tensor: TensorInfo, position: Iterable[Expr], mask: Expr = ir.TRUE) -> Expr:
        type = Type.of(tensor.data_type)
        if tensor.value is not None:
            return ir.select(mask, ir.const(tensor.value, type), 0)
        if tensor.is_runtime_scalar:
            passed_as = Type.I32 if type is Type.BOOL else type
            argument = ir.node("param", passed_as, attr=(self.part.scalar_slots[tensor], 1, None))
            return ir.select(mask, ir.cast(argument, type), 0)
        return self._buffer_of(tensor).load(position, mask)

    def read(self, port: str, position: Iterable[Expr], mask: Expr = ir.TRUE) -> Expr:
        """An input's element in the compute type."""
        return ir.cast(self.stored(port, position, mask), self.type)

    def store(
        self,
        port: str,
        position: Iterable[Expr],
        value: Expr,
        *,
        mask: Expr = ir.TRUE,
        order: Sequence[int] | None = None,
        rounds: bool = False,
    ) -> Store:
        """Defines an output. If it stays inside the part, its axes are in `order`, or like its largest input's.

        A virtual 16-bit float is left wider than its type, unless it `rounds`.
        """
        tensor = self.node.outputs[port]
        if tensor in self._outputs:
            buffer = self._buffer_of(tensor)
        else:
            fresh = Buffer.temporary(self.dims(port), tensor.data_type, order or self.inherited_order(tensor))
            buffer = self._buffers.setdefault(tensor, fresh)
        value = ir.convert(value, tensor.data_type)
        if tensor.data_type.is_float and (rounds or not tensor.is_virtual or tensor.data_type.itemsize == 1):
            value = ir.narrow(value, tensor.data_type)
        return Store(buffer, tuple(position), value, mask)

    def emit(
        self, outer: Iterable[Expr], *stores: Store, inner: Iterable[Expr] = (), is_contraction: bool = False
    ) -> None:
        self.stages.append(Stage(ir.loops(outer), ir.loops(inner), stores, (self.node,), is_contraction))

    def tabulate(
        self,
        value: Expr,
        variables: Sequence[Expr],
        data_type: DataType,
        order: Sequence[int] | None = None,
        *,
        is_pinned: bool = False,
    ) -> Buffer:
        """A buffer with one axis for each var, holding `value`. It is filled at build time if it can be."""
        buffer = Buffer.temporary([ir.ONE if v.is_const else v.extent for v in variables], data_type, order)
        buffer.is_pinned = is_pinned
        self.emit(variables, Store(buffer, tuple(variables), ir.convert(value, data_type)))
        return buffer

    def keep_codes(self, port: str, codes: Codes) -> None:
        """Lets the readers of an output take its codes, unless its type must round what they stand for."""
        tensor = self.node.outputs[port]
        if tensor.data_type.is_float and tensor.data_type.itemsize >= (2 if tensor.is_virtual else 4):
            self.codes[tensor] = codes

    def inherited_order(self, result: TensorInfo) -> Sequence[int]:
        peers = [self.buffer(port) for port, t in self.node.inputs.items() if len(t.dim) == len(result.dim)]
        return max(peers, key=lambda peer: peer.size).order if peers else layout.axis_order(result.stride)

    def _buffer_of(self, tensor: TensorInfo) -> Buffer:
        """In its declared form, unless a store has chosen another."""
        if tensor not in self._buffers:
            dims, strides = map(_sizes, self.part.sizes(tensor))
            self._buffers[tensor] = Buffer(dims, strides, tensor, is_external=tensor in self._outputs)
        return self._buffers[tensor]


@lru_cache(maxsize=1024)
def _sizes(sizes: tuple[int | Size, ...]) -> tuple[Expr, ...]:
    return tuple(map(_size, sizes))


def _size(size: int | Size) -> Expr:
    """A varying size is passed divided by its known factor, so that the simplifier sees its alignment."""
    if not isinstance(size, Size):
        return ir.const(size)
    limit = size.limit // size.multiple_of
    return ir.node("param", Type.INDEX, attr=(size.slot, size.multiple_of, limit), bounds=(1, limit)) * size.multiple_of
