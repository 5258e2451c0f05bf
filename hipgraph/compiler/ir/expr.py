"""Scalar expressions. Equal expressions are one object, so common subexpressions are shared for free."""

from __future__ import annotations

import math
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import cache, cached_property, lru_cache, wraps
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np

from hipgraph.compiler import ir
from hipgraph.plugin import DataType


class Type(Enum):
    BOOL = "bool"
    I32 = "i32"
    I64 = "i64"
    F32 = "f32"
    F64 = "f64"
    INDEX = "index"  # never overflows: a kernel gets 64-bit indices if any could pass 32 bits

    __hash__ = object.__hash__  # Enum's own runs in Python

    @cached_property
    def is_float(self) -> bool:
        return self in (Type.F32, Type.F64)

    @cached_property
    def storage(self) -> DataType:
        """The data type that holds this one in memory, unchanged."""
        return DataType.parse(
            {"f32": "float", "f64": "double", "i32": "int32", "bool": "bool"}.get(self.value, "int64")
        )

    @staticmethod
    @cache
    def of(data_type: DataType) -> Type:
        """The type that holds a stored element in a register."""
        if data_type is DataType.BOOLEAN:
            return Type.BOOL
        return {"INT32": Type.I32, "INT64": Type.I64, "FLOAT": Type.F32, "DOUBLE": Type.F64}[data_type.widened.name]


class Expr:
    """A node of the expression graph. Build them with the functions of `ir`, which simplify as they go.

    op          args                 attr
    const                            the value
    var                              (name, extent): a loop index in 0 .. extent - 1
    param                            (slot, divisor, limit): a launch argument
    load        mask, *indices       the Buffer; 0 where the mask is false
    reduce      *values              (Reducer, vars); only `pick` reads it
    pick        reduce               which member of the tuple
    register    what it varies with  the name of a mutable variable in generated code
    sum         *terms               (coefficients, constant); of indices only, as are product, floordiv and mod
    mod         dividend, divisor    the quotient, if the divisor is a constant
    bounded     an integer value     the extent that it is known to lie in, as an index
    narrow      a value              the DataType that it is rounded or wrapped to
    byte_dot    a, b, c              None; c plus the products of a's four unsigned bytes with b's four signed ones
    reciprocal  a float, at least 1  None; unlike a division, it may err in the last bit, and flush a tiny result
    any other   its operands         None
    """

    __slots__ = (
        "__weakref__",
        "args",
        "attr",
        "depth",
        "hi",
        "is_const",
        "is_pure",
        "lo",
        "op",
        "rank",
        "type",
        "vars",
    )

    op: str
    type: Type
    args: tuple[Expr, ...]
    attr: Any
    vars: frozenset[Expr]  # the free loop indices
    lo: int  # for integers, bounds on the value
    hi: int
    depth: int
    is_const: bool
    is_pure: bool  # it has no load or reduction under it, so keeping it keeps no tensor alive
    rank: int  # orders terms alike in every process, so that equal kernels have equal source

    def __add__(self, other: Operand) -> Expr:
        return ir.apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return ir.apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return ir.apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return ir.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return ir.apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return ir.apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return ir.apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return ir.apply("div", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return ir.apply("floordiv", self, other)

    def __mod__(self, other: Operand) -> Expr:
        return ir.apply("mod", self, other)

    def __neg__(self) -> Expr:
        return ir.apply("neg", self)

    def __lt__(self, other: Operand) -> Expr:
        return ir.apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return ir.apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return ir.apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return ir.apply("le", other, self)

    def __and__(self, other: Expr) -> Expr:
        return ir.apply("and", self, other)

    def __or__(self, other: Expr) -> Expr:
        return ir.apply("or", self, other)

    def __invert__(self) -> Expr:
        return ir.apply("not", self)

    def equals(self, other: Operand) -> Expr:
        return ir.apply("eq", self, other)

    @property
    def extent(self) -> Expr:
        extent: Expr = self.attr[1]
        return extent

    def __repr__(self) -> str:
        if self.op in ("const", "var"):
            return str(self.attr if self.is_const else self.attr[0])
        return f"{self.op}{'' if self.attr is None else [self.attr]}{self.args}"


Operand = Expr | bool | int | float
Function = TypeVar("Function", bound=Callable[..., Any])
# Operations on floats that C, NumPy and Triton's libdevice all know by these names.
_UNARY = (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "exp", "expm1", "floor", "log"),
    *("log1p", "sin", "sinh", "tan", "tanh"),
)
FUNCTIONS = dict.fromkeys(_UNARY, "({0})") | dict.fromkeys(("fmod", "pow"), "({0}, {1})")
UNBOUNDED = (-(2**63), 2**63 - 1)
MOST_REMEMBERED = 8192  # results of each function that has a memory
_NO_VARS: frozenset[Expr] = frozenset()
_interned: WeakValueDictionary[Any, Expr] = WeakValueDictionary()
_interning = threading.RLock()  # its setdefault is not atomic, and threads may build at once


def node(
    op: str, type: Type, args: tuple[Expr, ...] = (), attr: Any = None, bounds: tuple[int, int] = UNBOUNDED
) -> Expr:
    """The one Expr with these parts, with no simplification."""
    key = (op, type, args, repr(attr) if op == "const" else attr)  # repr tells 0.0 from -0.0, and finds NaN
    if (found := _interned.get(key)) is not None:
        return found
    expr = Expr()
    expr.op, expr.type, expr.args, expr.attr = op, type, args, attr
    expr.lo, expr.hi = bounds
    depth, is_pure, variables = 0, op not in ("load", "reduce"), _NO_VARS
    for arg in args:
        depth, is_pure = arg.depth if arg.depth > depth else depth, is_pure and arg.is_pure
        if not arg.vars <= variables:
            variables = arg.vars if variables <= arg.vars else variables | arg.vars
    expr.depth, expr.is_const, expr.is_pure, expr.vars = depth + 1, op == "const", is_pure, variables
    if op == "var":
        expr.vars, expr.is_pure = frozenset([expr]), attr[1].is_pure
    if op == "reduce":
        expr.vars -= set(attr[1])
    label = attr[0] if op in ("var", "param") else attr if op in ("const", "sum") else None
    expr.rank = hash((zlib.crc32(f"{op}{label}".encode()), *[arg.rank for arg in args]))
    with _interning:
        return _interned.setdefault(key, expr)


def remembered(function: Function) -> Function:
    """Keeps the results for pure expressions. The blocks of a network repeat the same index arithmetic."""
    with_memory = lru_cache(MOST_REMEMBERED)(function)

    @wraps(function)
    def call(*operands: Expr) -> Any:
        for operand in operands:
            if not operand.is_pure:
                return function(*operands)
        return with_memory(*operands)

    return cast(Function, call)


def postorder(
    roots: Iterable[Expr], skip: Callable[[Expr], bool] | None = None, known: Mapping[Expr, list[Expr]] | None = None
) -> list[Expr]:
    """Each expression under `roots` once, operands first. A skipped one hides its operands too.

    `known` has the result for some expressions, which are then not walked.
    """
    order: dict[Expr, None] = {}
    path: list[tuple[Expr, Iterator[Expr]]] = []  # each with the siblings that come after it
    waiting = iter(roots)
    while True:
        for expr in waiting:
            if expr not in order and not (skip and skip(expr)):
                if not expr.args:
                    order[expr] = None
                elif known and expr in known:
                    order |= dict.fromkeys(known[expr])
                else:
                    path.append((expr, waiting))
                    waiting = iter(expr.args)
                    break
        else:
            if not path:
                return list(order)
            expr, waiting = path.pop()
            order[expr] = None


def const(value: bool | int | float, type: Type = Type.INDEX) -> Expr:
    return _const(value, type, not value and math.copysign(1, value) < 0)


@lru_cache(MOST_REMEMBERED)
def _const(value: bool | int | float, type: Type, is_minus_zero: bool) -> Expr:
    """The last argument only keeps the two zeros apart in the cache."""
    if type.is_float:
        with np.errstate(over="ignore"):
            return node("const", type, attr=float(np.float32(value) if type is Type.F32 else value))
    whole = bool(value) if type is Type.BOOL else int(value)
    return node("const", type, attr=whole, bounds=(whole, whole))


def var(name: str, extent: Expr | int) -> Expr:
    """A loop index. One that can only be 0 is that constant."""
    size = extent if isinstance(extent, Expr) else const(extent)
    return const(0) if size.hi == 1 else node("var", Type.INDEX, attr=(name, size), bounds=(0, size.hi - 1))


TRUE, FALSE, ZERO, ONE = const(True, Type.BOOL), const(False, Type.BOOL), const(0), const(1)
