"""The same statements in OpenCL's vector types, which a CPU's compiler maps onto its SIMD registers."""

from collections.abc import Sequence

from hipgraph.compiler import ir
from hipgraph.compiler.codegen.writer import INDEX, Writer
from hipgraph.compiler.ir import Buffer, Expr, Store, Type

_SHORT_NAMES = {"unsigned short": "ushort", "unsigned char": "uchar", "bool": "int"}


class NativeWriter(Writer):
    """A vector of booleans is a vector of int, each 0 or -1."""

    def for_lanes(self, model: Expr, statement: str) -> None:
        self.line(statement)

    def store(self, store: Store) -> None:
        """Evenly spaced lanes are stored in a loop. Unrolled, a tile of them takes seconds to compile."""
        (offset,), data_type = store.position, store.buffer.data_type
        start, step = self._progression(offset)
        if step in (0, 1) or self.is_vector(store.mask) or store.writes is ir.Writes.LARGEST:
            super().store(store)
            return
        self.value(store.value)
        value, lanes = self._narrowed(self._operand(store.value, True), data_type, True), self.fresh("t")
        target, guard = (
            f"{self.buffers[store.buffer]}[{self.value(start)} + l * ({INDEX}){step}]",
            self.value(store.mask),
        )
        self.line(f"{self.storage_name(data_type)} {lanes}[{self.width}]; vstore{self.width}({value}, 0, {lanes});")
        self.line(f"if ({guard}) {{ {self._lane_loop(f'{target} = {lanes}[l];')} }}")

    def _lane_loop(self, statement: str) -> str:
        return f'_Pragma("nounroll") for (int l = 0; l < {self.width}; ++l) {statement}'

    def _progression(self, index: Expr) -> tuple[Expr, int]:
        """Lane 0 of an index and the step from lane to lane. The step is 0 if there is no fixed one."""
        step = ir.terms(index)[0].get(self.lane, 0) if index.type is Type.INDEX else 0
        start = index - self.lane * step if step else index
        return start, 0 if self.is_vector(start) else step

    def _vector_of(self, type: str) -> str:
        return f"{_SHORT_NAMES.get(type, type)}{self.width}"

    def _type_of(self, type: Type, is_vector: bool) -> str:
        return self._vector_of(self.type_name(type)) if is_vector else self.type_name(type)

    def _declare(self, name: str, type: Type, is_vector: bool) -> None:
        self.line(f"{self._type_of(type, is_vector)} {name};")

    def _variable(self, expr: Expr, formula: str) -> str:
        name = self.fresh()
        self.line(f"{self._type_of(expr.type, self.is_vector(expr))} {name} = {formula};")
        return name

    def _lane_text(self) -> str:
        return self._joined([str(lane) for lane in range(self.width)], Type.INDEX)

    def _reference(self, expr: Expr) -> str:
        return self._names[expr]

    def _operand(self, expr: Expr, in_vector: bool) -> str:
        text = self._reference(expr)
        if self.is_vector(expr) or not in_vector:
            return text
        return f"({self._type_of(expr.type, True)})({f'-(int){text}' if expr.type is Type.BOOL else text})"

    def _element(self, name: str, lane: int) -> str:
        return f"{name}.s{lane:x}"

    def _joined(self, texts: Sequence[str], type: Type) -> str:
        return f"({self._type_of(type, True)})({', '.join(texts)})" if len(texts) > 1 else texts[0]

    def _converted(self, text: str, type: str, is_vector: bool) -> str:
        return f"convert_{self._vector_of(type)}({text})" if is_vector else f"({type})({text})"

    def _operation(self, expr: Expr, template: str, args: list[str]) -> str:
        if not self.is_vector(expr):
            return super()._operation(expr, template, args)
        if expr.op in self.dialect.scalar_only:
            lanes, width = self.fresh("t"), self.width
            self.line(f"{self.type_name(expr.type)} {lanes}[{width}]; vstore{width}({args[0]}, 0, {lanes});")
            self.line(self._lane_loop(f"{lanes}[l] = {template.format(f'{lanes}[l]')};"))
            return f"vload{width}(0, {lanes})"
        # Comparing and selecting use masks as wide as the values.
        mask_type = {Type.F64: "long", Type.I64: "long", Type.INDEX: INDEX}.get(expr.args[-1].type)
        if expr.op == "select":
            mask = self._converted(args[0], mask_type, True) if mask_type else args[0]
            return f"select({args[2]}, {args[1]}, {mask})"
        text = template.format(*args)
        return self._converted(text, "int", True) if expr.type is Type.BOOL and mask_type else text

    def _scattered(self, *exprs: Expr) -> Sequence[Sequence[str]]:
        if not any(map(self.is_vector, exprs)):
            return super()._scattered(*exprs)
        return [[self._in_lane(expr, lane) for expr in exprs] for lane in range(self.width)]

    def _in_lane(self, expr: Expr, lane: int) -> str:
        start, step = self._progression(expr)
        if step:
            return self.value(start + lane * step)
        text = self.value(expr)
        return self._element(f"({text})", lane) if self.is_vector(expr) else text

    def _run(self, buffer: Buffer, offset: Expr, mask: Expr) -> Expr | None:
        return ir.run_along(offset, self.lane) if self.is_vector(offset) and not self.is_vector(mask) else None

    def _load_run(self, load: Expr, start: Expr) -> str:
        text = f"vload{self.width}(0, {self.buffers[load.attr]} + {self.value(start)})"
        text = self._widened(text, load.attr.data_type, True)
        if load.args[0] is not ir.TRUE:
            text = f"{self.value(load.args[0])} ? {text} : ({self._type_of(load.type, True)})(0)"
        return self._variable(load, text)

    def _store_run(self, store: Store, start: Expr) -> None:
        value = self._narrowed(self._operand(store.value, True), store.buffer.data_type, True)
        write = f"vstore{self.width}({value}, 0, {self.buffers[store.buffer]} + {self.value(start)});"
        self.line(write if store.mask is ir.TRUE else f"if ({self.value(store.mask)}) {write}")
