"""The same statements in OpenCL's vector types, which a CPU's compiler maps onto its SIMD registers."""

from collections.abc import Sequence

from hipgraph.compiler.codegen.writer import INDEX, Writer
from hipgraph.compiler.ir import Expr, Type

_SHORT_NAMES = {"unsigned short": "ushort", "unsigned char": "uchar", "bool": "int"}


class NativeWriter(Writer):
    """A vector of booleans is a vector of int, each 0 or -1."""

    def for_lanes(self, model: Expr, statement: str) -> None:
        self.line(statement)

    def _vector_of(self, type: str, length: int = 0) -> str:
        return f"{_SHORT_NAMES.get(type, type)}{length or self.width}"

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
        # Comparing and selecting use masks as wide as the values.
        mask_type = {Type.F64: "long", Type.I64: "long", Type.INDEX: INDEX}.get(expr.args[-1].type)
        if expr.op == "select":
            mask = self._converted(args[0], mask_type, True) if mask_type else args[0]
            return f"select({args[2]}, {args[1]}, {mask})"
        text = template.format(*args)
        return self._converted(text, "int", True) if expr.type is Type.BOOL and mask_type else text
