"""Prints expressions as C statements, each once in its scope."""

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from hipgraph.compiler import ir
from hipgraph.compiler.codegen.dialect import Dialect
from hipgraph.compiler.ir import Buffer, Expr, Store, Type, Writes
from hipgraph.plugin import DataType

INDEX = "$"  # stands for the index type until the kernel's largest index is known

OPERATIONS = {
    **{name: name + operands for name, operands in ir.FUNCTIONS.items()},
    **{name: name + "({0})" for name in ("erf", "exp2", "rsqrt", "sqrt")},
    "abs": "fabs({0})",
    "fma": "fma({0}, {1}, {2})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "reciprocal": "1 / {0}",
    "neg": "-{0}",
    "floordiv": "{0} / {1}",
    "mod": "{0} % {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "!{0}",
    "bitand": "{0} & {1}",
    "xor": "{0} ^ {1}",
    "shr": "{0} >> {1}",
    "select": "{0} ? {1} : {2}",
}
_STORAGE = {DataType.FLOAT: "float", DataType.DOUBLE: "double", DataType.INT32: "int"}
_WORDS = {16: "uint4", 8: "uint2", 4: "unsigned int", 2: "unsigned short"}


class Writer:
    """A value that depends on `lane` is a vector, held as a small array that the C compiler keeps in registers."""

    def __init__(self, dialect: Dialect, buffers: Mapping[Buffer, str], lane: Expr) -> None:
        self.dialect, self.buffers, self.lane = dialect, buffers, lane
        self.shared: dict[Type, int] = {}  # the length of an array that the group shares, for each type
        self.far: Collection[Buffer] = ()  # these two are as in `Schedule`
        self.streamed: Collection[Buffer] = ()
        self.lines: list[str] = []
        self.params: dict[Expr, str] = {}
        self.helpers: dict[str, None] = {}
        if not dialect.native_vectors:
            self.helpers['#define LANES(n) _Pragma("unroll") for (int l = 0; l < n; ++l)'] = None
        self.largest_index = 0
        self._names: ChainMap[Expr, str] = ChainMap()
        self._count = 0

    @property
    def width(self) -> int:
        return self.lane.hi + 1

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._names.maps) + text)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(opening + " {")
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        self.line("}")

    @contextmanager
    def loop(self, extent: Expr, pragma: str = "", bounds: tuple[Expr, Expr] | None = None) -> Iterator[Expr]:
        name, (begin, end) = self.fresh("i"), map(self.value, bounds or (ir.ZERO, extent))
        index = ir.var(name, extent)
        if pragma:
            self.line(pragma)
        with self.block(f"for ({INDEX} {name} = {begin}; {name} < {end}; ++{name})"):
            self.bind(index, name)
            yield index

    def fresh(self, prefix: str = "v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def is_vector(self, expr: Expr) -> bool:
        return self.lane in expr.vars

    def type_name(self, type: Type) -> str:
        return {"bool": "bool", "i32": "int", "f32": "float", "f64": "double", "index": INDEX}.get(
            type.value, self.dialect.int64
        )

    def storage_name(self, data_type: DataType) -> str:
        names = {**_STORAGE, DataType.INT8: self.dialect.int8, DataType.INT64: self.dialect.int64}
        return names.get(data_type, "unsigned short" if data_type.itemsize == 2 else "unsigned char")

    def bind(self, variable: Expr, text: str) -> None:
        """Names a var that the caller's code defines."""
        if not variable.is_const:
            self._names[variable] = text
            self.largest_index = max(self.largest_index, variable.hi + 1)

    def bind_group(self, group: Expr, groups: Expr, is_backward: bool) -> None:
        number = f"(({INDEX}){self.dialect.group_id})"
        self.bind(group, f"({self.value(groups - 1)} - {number})" if is_backward else number)

    def can_compute(self, expr: Expr, given: Expr | None = None) -> bool:
        """Whether every loop that `expr` depends on is open, but for that of `given`."""
        return all(variable in self._names or variable is self.lane or variable is given for variable in expr.vars)

    def value(self, root: Expr) -> str:
        """The text of `root` in the current lane, after writing the statements that it needs."""
        for expr in ir.postorder([root], lambda e: e in self._names or self._is_leaf(e)):
            for arg in expr.args:
                self._leaf(arg)
            self._define(expr)
        self._leaf(root)
        return self._reference(root)

    def register(self, type: Type, is_vector: bool, slot: Expr | None = None) -> Expr:
        """Declares a mutable variable, or an array with one for each value of the var `slot`."""
        name = self.fresh("r")
        self._declare(name if slot is None else f"{name}[{slot.hi + 1}]", type, is_vector)
        return ir.node(
            "register", type, (self.lane if is_vector else ir.FALSE, ir.FALSE if slot is None else slot), name
        )

    def assign(self, registers: Sequence[Expr], values: Sequence[Expr]) -> None:
        """All values are computed before any register changes."""
        for value in values:
            self.value(value)
        for register, value in zip(registers, values, strict=True):
            self.set(register, self._operand(value, self.is_vector(register)))
        stale, scope = set(registers), self._names.maps[0]
        for expr in ir.postorder(scope):  # what was computed from the old contents must be computed anew
            if not stale.isdisjoint(expr.args):
                stale.add(expr)
                scope.pop(expr, None)

    def set(self, register: Expr, text: str) -> None:
        self.for_lanes(register, f"{self.value(register)} = {text};")

    def for_lanes(self, model: Expr, statement: str) -> None:
        self.line(f"LANES({self.width}) {statement}" if self.is_vector(model) else statement)

    def all_buffers(self) -> dict[Buffer, str]:
        """With any that the statements added."""
        return dict(self.buffers)

    def store_all(self, stores: Sequence[Store]) -> None:
        for store in stores:
            self.store(store)

    def store(self, store: Store) -> None:
        (offset,), data_type = store.position, store.buffer.data_type
        if store.mask is ir.FALSE:
            return
        self.value(store.value)
        start = self._run(store.buffer, offset, store.mask)
        if start is not None and store.writes is not Writes.LARGEST:
            self._store_run(store, start)
            return
        model = next(filter(self.is_vector, store.exprs), offset)  # a scatter's lanes may all name one cell
        for mask, place, value in self._scattered(store.mask, offset, store.value):
            target = f"{self.buffers[store.buffer]}[{place}]"
            write = f"{target} = {self._narrowed(value, data_type)}"
            statement = self.dialect.atomic_max.format(f"&{target}", value) if store.writes is Writes.LARGEST else write
            self.for_lanes(model, f"{statement};" if store.mask is ir.TRUE else f"if ({mask}) {statement};")

    def _scattered(self, *exprs: Expr) -> Sequence[Sequence[str]]:
        """The texts of `exprs`, for each statement that it takes to cover the lanes one at a time."""
        return [[self.value(expr) for expr in exprs]]

    def _is_leaf(self, expr: Expr) -> bool:
        """Loads and registers choose which of their operands to compute."""
        return expr.op in ("load", "register")

    def _leaf(self, expr: Expr) -> None:
        if expr in self._names or not self._is_leaf(expr):
            return
        if expr.op == "register":
            lane, slot = expr.args
            name = expr.attr if slot is ir.FALSE else f"{expr.attr}[{self.value(slot)}]"
            self._names[expr] = self._element(name, lane.attr) if lane.is_const and lane is not ir.FALSE else name
        else:
            self._names[expr] = self._load(expr)

    def _load(self, load: Expr) -> str:
        start = self._run(load.attr, load.args[1], load.args[0])
        return self._load_each(load) if start is None else self._load_run(load, start)

    def _define(self, expr: Expr) -> None:
        if expr in self._names:
            return
        if expr.type is Type.INDEX:
            self.largest_index = max(self.largest_index, ir.reach(expr))
        if expr.is_const:
            self._names[expr] = self._literal(expr)
        elif expr is self.lane:
            self._names[expr] = self._lane_text()
        elif expr.op == "param":
            name = self.params.setdefault(expr, f"p{len(self.params)}")
            self._names[expr] = f"(({INDEX}){name})" if expr.type is Type.INDEX else name
        elif (
            expr.op in ("min", "max")
            and (expr.op, expr.type) not in self.dialect.operations
            and not self._own_helper(expr)
        ):
            a, b = expr.args
            wins = ir.node("lt", Type.BOOL, (a, b) if expr.op == "min" else (b, a))
            chosen = ir.select(wins | ir.is_nan(a), a, b)
            if b.is_const and b.attr == b.attr:  # one comparison, and on most CPUs one instruction
                chosen = ir.select(ir.node("le", Type.BOOL, wins.args[::-1]), b, a)
            self.value(chosen)
            self._names[expr] = self._names[chosen]
        else:
            self._names[expr] = self._variable(expr, self._formula(expr))

    def _formula(self, expr: Expr) -> str:
        args = [self._operand(arg, self.is_vector(expr)) for arg in expr.args]
        match expr.op:
            case "sum":
                parts = [a if c == 1 else f"{a} * {c}" for a, c in zip(args, expr.attr[0], strict=True)]
                return " + ".join(parts + [str(expr.attr[1])] * bool(expr.attr[1]))
            case "product":
                return " * ".join(args)
            case "cast" | "bounded":
                return self._converted(args[0], self.type_name(expr.type), self.is_vector(expr))
            case "to_bits" | "from_bits":
                return self._helper(expr.op, args[0], self.is_vector(expr))
            case "narrow":
                is_vector = self.is_vector(expr)
                return self._widened(self._narrowed(args[0], expr.attr, is_vector), expr.attr, is_vector)
            case "byte_dot":
                return self._helper("byte_dot", ", ".join(args), self.is_vector(expr))
        if name := self._own_helper(expr):
            return self._helper(name, ", ".join(args), self.is_vector(expr))
        template = self.dialect.operations.get((expr.op, expr.args[-1].type)) or OPERATIONS[expr.op]
        return self._operation(expr, template, args)

    def _own_helper(self, expr: Expr) -> str | None:
        name = f"{expr.op}_{self.type_name(expr.type)}"
        return name if name in self.dialect.helpers else None

    def _operation(self, expr: Expr, template: str, args: list[str]) -> str:
        # Unsigned, data wraps as it should, and indices, which are never negative here, divide faster.
        wraps = expr.type in (Type.I32, Type.I64) and expr.op in ("add", "sub", "mul", "neg")
        if wraps or expr.op in ("floordiv", "mod"):
            name = self.type_name(expr.type)
            return f"({name})({template.format(*(f'(unsigned {name}){arg}' for arg in args))})"
        return template.format(*args)

    def _literal(self, expr: Expr) -> str:
        value, name = expr.attr, self.type_name(expr.type)
        if expr.type is Type.BOOL:
            return str(value).lower()
        if not expr.type.is_float:
            return f"(({name})({value + 1} - ({name})1))" if value == -(2**63) else f"(({name}){value})"
        if math.isfinite(value):
            return f"({value!r}{'f' * (expr.type is Type.F32)})"
        return f"(({name}){'-' * (value < 0)}{self.dialect.nan if math.isnan(value) else self.dialect.infinity})"

    def _widened(self, text: str, data_type: DataType, is_vector: bool = False) -> str:
        if data_type.itemsize == 2:
            return self._helper(f"from_{data_type}", text, is_vector)
        return self._converted(text, "int", is_vector) if data_type.itemsize == 1 else text

    def _narrowed(self, text: str, data_type: DataType, is_vector: bool = False) -> str:
        if data_type.itemsize == 2:
            return self._helper(f"to_{data_type}", text, is_vector)
        return self._converted(text, self.storage_name(data_type), is_vector) if data_type.itemsize == 1 else text

    def _helper(self, name: str, text: str, is_vector: bool) -> str:
        suffix = str(self.width) if is_vector and self.dialect.native_vectors else ""
        self.helpers[self.dialect.helpers[name].replace("{n}", suffix)] = None
        return f"{name}{suffix}({text})"

    def _load_each(self, load: Expr) -> str:
        texts = []
        for mask, place in self._scattered(*load.args):
            element = self._widened(f"{self.buffers[load.attr]}[{place}]", load.attr.data_type)
            texts.append(element if load.args[0] is ir.TRUE else f"({mask} ? {element} : 0)")
        return self._variable(load, self._joined(texts, load.type))

    # The rest is how vectors are held and moved, which native vectors replace.

    def _declare(self, name: str, type: Type, is_vector: bool) -> None:
        self.line(f"{self.type_name(type)} {name}{f'[{self.width}]' * is_vector};")

    def _variable(self, expr: Expr, formula: str) -> str:
        name, type = self.fresh(), self.type_name(expr.type)
        is_vector = self.is_vector(expr)
        self.line(
            f"{type} {name}[{self.width}]; LANES({self.width}) {name}[l] = {formula};"
            if is_vector
            else f"{type} {name} = {formula};"
        )
        return name

    def _lane_text(self) -> str:
        return f"(({INDEX})l)"

    def _reference(self, expr: Expr) -> str:
        return self._names[expr] + "[l]" * (self.is_vector(expr) and expr is not self.lane)

    def _operand(self, expr: Expr, in_vector: bool) -> str:
        return self._reference(expr)

    def _element(self, name: str, lane: int) -> str:
        return f"{name}[{lane}]"

    def _joined(self, texts: Sequence[str], type: Type) -> str:
        return texts[0]

    def _converted(self, text: str, type: str, is_vector: bool) -> str:
        return f"({type})({text})"

    def _run(self, buffer: Buffer, offset: Expr, mask: Expr) -> Expr | None:
        """The first offset, if the lanes can move together in words of several elements."""
        start = ir.run_along(offset, self.lane) if self.is_vector(offset) and not self.is_vector(mask) else None
        return start if start is not None and self._word_bytes(buffer, start) > buffer.data_type.itemsize else None

    def _word_bytes(self, buffer: Buffer, start: Expr) -> int:
        size = buffer.data_type.itemsize
        return math.gcd(16, buffer.tensor.alignment, ir.alignment(start) * size, self.width * size)

    def _words(self, buffer: Buffer, start: Expr, mask: Expr, const: str) -> tuple[str, Callable[[str], None]]:
        """Declares a union of words and elements. Returns its name, and a way to move each word under `mask`."""
        size = self._word_bytes(buffer, start)
        word, count = _WORDS[size], self.width * buffer.data_type.itemsize // size
        pointer = self.dialect.pointer.format(type=const + word)
        address, guard = f"(({pointer})({self.buffers[buffer]} + {self.value(start)}))", self.value(mask)
        name = self.fresh("u")
        elements = f"{self.storage_name(buffer.data_type)} e[{self.width}]"
        self.line(f"union {{ {word} w[{count}]; {elements}; }} {name};")

        def move(template: str) -> None:
            moves = " ".join(template.format(word=f"{name}.w[{n}]", memory=f"{address}[{n}]") for n in range(count))
            self.line(moves if mask is ir.TRUE else f"if ({guard}) {{ {moves} }}")

        return name, move

    def _load_run(self, load: Expr, start: Expr) -> str:
        return self._variable(load, self._widened(self._load_stored(load, start), load.attr.data_type))

    def _load_stored(self, load: Expr, start: Expr) -> str:
        """The lane's element in the type that memory has."""
        name, move = self._words(load.attr, start, load.args[0], "const ")
        if load.args[0] is not ir.TRUE:
            self.line(f"LANES({self.width}) {name}.e[l] = 0;")
        move("{word} = {memory};")
        return f"{name}.e[l]"

    def _store_run(self, store: Store, start: Expr) -> None:
        name, move = self._words(store.buffer, start, store.mask, "")
        self.line(
            f"LANES({self.width}) {name}.e[l] = {self._narrowed(self.value(store.value), store.buffer.data_type)};"
        )
        move("{memory} = {word};")
