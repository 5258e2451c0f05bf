"""Prints IR expressions as Triton, in which each value is a scalar or a 2-D block that broadcasts."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Store, Type
from hipgraph.plugin import DataType

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "//", "floordiv": "//", "mod": "%", "product": "*"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|", "bitand": "&", "xor": "^", "shr": ">>"}
_OPERATIONS = {
    **{name: f"libdevice.{name}{operands}" for name, operands in ir.FUNCTIONS.items()},
    "erf": "libdevice.erf({0})",
    "rsqrt": "libdevice.rsqrt({0})",
    "abs": "tl.abs({0})",
    "exp2": "tl.exp2({0})",
    "from_bits": "{0}.to(tl.float32, bitcast=True)",
    "to_bits": "{0}.to(tl.int32, bitcast=True)",
    "fma": "tl.fma({0}, {1}, {2})",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "reciprocal": "1 / {0}",
    "neg": "{0} * -1",  # Triton's minus is 0 - x, which loses the sign of zero
    "not": "~{0}",
    "select": "tl.where({0}, {1}, {2})",
}
# The plain forms of these are approximate in float32.
_FLOAT_OPERATIONS = {
    ("div", Type.F32): "tl.div_rn({0}, {1})",
    ("exp2", Type.F64): "libdevice.exp2({0})",
    ("div", Type.F64): "{0} / {1}",
    ("sqrt", Type.F32): "tl.sqrt_rn({0})",
    ("sqrt", Type.F64): "tl.sqrt({0})",
}
_TYPES = {"bool": "tl.int1", "i32": "tl.int32", "i64": "tl.int64", "f32": "tl.float32", "f64": "tl.float64"}
INDEX = "INDEX_TYPE"  # replaced once the kernel's largest index is known


def storage_type(data_type: DataType) -> str:
    is_byte = data_type.itemsize == 1 and data_type is not DataType.INT8
    return "tl.uint8" if is_byte else f"tl.{data_type.numpy.name}"


class Printer:
    """Inside a loop, a value that does not depend on it is still computed before it."""

    def __init__(self, buffers: Mapping[Buffer, str]) -> None:
        self.buffers = buffers
        self.blocks: dict[Expr, str] = {}  # each block var, with the index that gives it its axis
        self.lines: list[str] = []
        self.params: dict[Expr, str] = {}
        self.largest_index = 0
        self.moving: set[Expr] = set()  # the var of the open loop
        self._body: list[str] = []
        self._names: dict[object, str] = {}
        self._numbers = itertools.count()

    def down(self, name: str, size: int) -> Expr:
        self.blocks[ir.var(name, size)] = ":, None"
        return ir.var(name, size)

    def across(self, name: str, size: int) -> Expr:
        self.blocks[ir.var(name, size)] = "None, :"
        return ir.var(name, size)

    def line(self, text: str) -> None:
        (self._body if self.moving else self.lines).append(text)

    @contextmanager
    def loop(self, name: str, extent: Expr, begin: Expr, end: Expr) -> Iterator[Expr]:
        """Runs from `begin` to `end`, which lie within `extent`."""
        if (begin, end, extent) == (ir.ZERO, ir.ONE, ir.ONE):
            yield ir.ZERO
            return
        step, bounds = ir.var(name, ir.apply("max", extent, 2)), f"{self.value(begin)}, {self.value(end)}"
        self.moving, self._body = {step}, [f"{name} = tl.cast({name}_trip, {INDEX})"]
        yield step
        self.lines += [f"for {name}_trip in range({bounds}):", *(f"    {line}" for line in self._body)]
        self.moving = set()

    def value(self, root: Expr) -> str:
        for expr in ir.postorder([root], lambda e: e in self._names or e.op in ("load", "sum", "register")):
            self._name(expr)
        return self._name(root)

    def raw(self, load: Expr) -> str:
        """A load in its stored type."""
        if ("raw", load) not in self._names:
            mask, offset = load.args
            address = self._address(load.attr, offset, mask)
            guard = "" if mask is ir.TRUE else f", mask={self.value(mask)}, other=0"
            self._names["raw", load] = self._assign(load, f"tl.load({address}{guard})")
        return self._names["raw", load]

    def store(self, store: Store) -> None:
        value = f"{self.value(store.value)}.to({storage_type(store.buffer.data_type)})"
        guard = "" if store.mask is ir.TRUE else f", mask={self.value(store.mask)}"
        address = self._address(store.buffer, store.position[0], store.mask)
        # A result with one row has no row in its address, but the pointers must have the value's shape.
        address += "".join(f" + {v.attr[0]} * 0" for v in self.blocks if v in store.vars - store.position[0].vars)
        self.lines.append(f"tl.store({address}, {value}{guard})")

    def _address(self, buffer: Buffer, offset: Expr, mask: Expr) -> str:
        self._track(offset)
        still, moving = self._split(offset)
        base = self._assign(still, f"{self.buffers[buffer]} + {self.value(still)}")
        if offset.vars.isdisjoint(self.blocks) and not mask.vars.isdisjoint(self.blocks):
            base += " + tl.zeros([1, 1], tl.int32)"  # a block mask needs a block of pointers
        return base if moving is ir.ZERO else f"{base} + {self.value(moving)}"

    def _split(self, index: Expr) -> tuple[Expr, Expr]:
        """The terms that stay the same through the loop, and the rest."""
        moving = ir.weighted_sum((t, c) for t, c in ir.terms(index)[0].items() if t.vars & self.moving)
        return index - moving, moving

    def _assign(self, model: Expr, formula: str) -> str:
        name = f"v{next(self._numbers)}"
        (self._body if model.vars & self.moving else self.lines).append(f"{name} = {formula}")
        return name

    def _track(self, index: Expr) -> None:
        self.largest_index = max(self.largest_index, ir.reach(index))

    def _name(self, expr: Expr) -> str:
        if expr not in self._names:
            if expr.type is Type.INDEX:
                self._track(expr)
            is_atom = expr.op in ("var", "register") or (expr.is_const and expr.type is Type.INDEX)
            self._names[expr] = self._formula(expr) if is_atom else self._assign(expr, self._formula(expr))
        return self._names[expr]

    def _formula(self, expr: Expr) -> str:
        type = _TYPES.get(expr.type.value, INDEX)
        match expr.op:
            case "var":
                return str(expr.attr[0])
            case "register":
                return str(expr.attr)
            case "const":
                number = repr(expr.attr) if math.isfinite(expr.attr) else f'float("{expr.attr}")'
                return f"({number})" if expr.type is Type.INDEX else f"tl.full([], {number}, {type})"
            case "param":
                return f"tl.cast({self.params.setdefault(expr, f'p{len(self.params)}')}, {type})"
            case "load":
                return f"{self.raw(expr)}.to({type})"
            case "sum":
                return self._sum(expr)
        args = [self.value(arg) for arg in expr.args]
        if expr.op in ("cast", "bounded"):
            return f"tl.cast({args[0]}, {type})"
        if expr.op == "narrow":
            return f"{args[0]}.to({storage_type(expr.attr)}).to({type})"
        template = _FLOAT_OPERATIONS.get((expr.op, expr.type)) or _OPERATIONS.get(expr.op)
        return template.format(*args) if template else f" {_INFIX[expr.op]} ".join(args)

    def _sum(self, expr: Expr) -> str:
        still, moving = self._split(expr)
        if ir.ZERO not in (still, moving) and not still.is_const:
            return f"{self.value(still)} + {self.value(moving)}"
        steps, constant = ir.terms(expr)
        ordered = sorted(
            steps, key=lambda term: sorted(v.attr[0] for v in term.vars & self.blocks.keys())
        )  # scalars first
        parts = [self.value(term) + f" * {steps[term]}" * (steps[term] != 1) for term in ordered]
        return " + ".join([str(constant)] * bool(constant) + parts)
