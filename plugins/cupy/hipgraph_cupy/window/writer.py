"""The C writer, with what it takes to move 16-bit operands as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

from hipgraph.compiler import ir
from hipgraph.compiler.codegen.writer import Writer
from hipgraph.compiler.ir import Expr, Type
from hipgraph.plugin import DataType

UNROLL, ROLLED = "#pragma unroll", "#pragma unroll 1"


class OperandWriter(Writer):
    @contextmanager
    def along(self, lane: Expr) -> Iterator[None]:
        before, self.lane = self.lane, lane
        yield
        self.lane = before

    def zeros(self, slot: Expr | None = None) -> Expr:
        """Declares sums for the lanes, or an array of them."""
        sums = self.register(Type.F32, True, slot)
        self.lines[-1] = self.lines[-1].replace(";", " = {};")
        return sums

    def word(self, value: Expr, data_type: DataType) -> str:
        """The lanes of `value` in one word. Those of a load are not converted on the way."""
        if value.op != "load" or value.attr.data_type is not data_type:
            element = self._narrowed(self.value(value), data_type)
        elif (start := self._run(value.attr, value.args[1], value.args[0])) is None:
            element = f"{self.value(value.args[0])} ? {self.buffers[value.attr]}[{self.value(value.args[1])}] : 0"
        else:
            element = self._load_stored(value, start)
        name, word = self.fresh("u"), "unsigned" if self.width == 2 else "uint4"
        self.line(f"union {{ {word} w; unsigned short e[{self.width}]; }} {name};")
        self.for_lanes(self.lane, f"{name}.e[l] = {element};")
        return f"{name}.w"

    def element(self, place: Expr, data_type: DataType) -> Expr:
        """The patch's element at `place`, in each lane."""
        value = self.register(Type.F32, True)
        self.set(value, self._widened(f"((const unsigned short*)patch)[{self.value(place)}]", data_type))
        return value

    def copy_source(self, value: Expr, data_type: DataType) -> str | None:
        """The address of the lanes and whether to read it, if they lie in memory as a cell does."""
        is_stored = value.op == "load" and value.attr.data_type is data_type
        start = self._run(value.attr, value.args[1], value.args[0]) if is_stored else None
        if start is None or self._word_bytes(value.attr, start) < 16:
            return None
        return f"{self.buffers[value.attr]} + {self.value(start)}, {self.value(value.args[0])}"


def masked(value: Expr, mask: Expr) -> Expr:
    """0 where `mask` fails, with nothing loaded there."""
    (value,) = ir.guarded([value], mask)
    return value if value.op == "load" else ir.select(mask, value, 0)
