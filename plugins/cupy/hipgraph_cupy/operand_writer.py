"""The C writer, with what it takes to move 16-bit operands as they are."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hipgraph.compiler import Dialect, Kernel, ir
from hipgraph.compiler.codegen.function import finished
from hipgraph.compiler.codegen.writer import Writer
from hipgraph.compiler.ir import Expr, Stage, Store, Type
from hipgraph.compiler.kernel import parameters
from hipgraph.plugin import DataType

UNROLL, ROLLED = "#pragma unroll", "#pragma unroll 1"
CELL = 8  # the terms in 16 bytes
TERM = ir.var("term", CELL)  # the lanes of a cell
PAIR = ir.var("pair", 2)  # the lanes of a register


class OperandKernel(Kernel):
    """Its launch provides its `local_bytes`, as the array `cells`."""


class OperandWriter(Writer):
    def __init__(self, stage: Stage, dialect: Dialect, resident: int) -> None:
        """`resident` groups should fit a multiprocessor."""
        bounds = dialect.kernel.replace("{threads}", f"{{threads}}, {resident}")
        super().__init__(replace(dialect, kernel=bounds), parameters(stage), PAIR)
        self.stage = stage
        self._started: dict[Expr, str] = {}
        self.line("extern __shared__ __align__(1024) uint4 cells[];")

    def finished(self, groups: Expr, threads: int, schedule: str, shared_bytes: int) -> Kernel:
        kernel = OperandKernel(**vars(finished(self, self.stage, groups, threads, schedule)))
        return replace(kernel, local_bytes=shared_bytes)

    def start_load(self, load: Expr) -> None:
        """Its lanes stay as memory has them until they are used, which must be in this scope."""
        if load.op == "load" and (start := self._run(load.attr, load.args[1], load.args[0])) is not None:
            self._started[load] = self._load_stored(load, start)

    def _load_stored(self, load: Expr, start: Expr) -> str:
        return self._started.get(load) or super()._load_stored(load, start)

    def is_run(self, store: Store) -> bool:
        return store.mask is ir.FALSE or self._run(store.buffer, store.position[0], store.mask) is not None

    def store_together(self, stores: Sequence[Store]) -> None:
        """Every load comes before any store, so that they are in flight together."""
        for store in stores:
            self.value(store.value)
        self.store_all(stores)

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
        """The element of `cells` at `place`, in each lane."""
        value = self.register(Type.F32, True)
        self.set(value, self._widened(f"((const unsigned short*)cells)[{self.value(place)}]", data_type))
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
