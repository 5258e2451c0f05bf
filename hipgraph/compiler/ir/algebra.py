"""Building and rewriting expressions."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce

import ml_dtypes

from hipgraph.compiler.ir import index
from hipgraph.compiler.ir.expr import FALSE, TRUE, UNBOUNDED, Expr, Operand, Type, const, node, postorder, remembered
from hipgraph.plugin import DataType

_INDEX_OPS: dict[str, Callable[..., Expr]] = {
    "add": index.add,
    "sub": index.subtract,
    "neg": lambda a: index.weighted_sum([(a, -1)]),
    "mul": index.multiply,
    "floordiv": index.floordiv,
    "mod": index.mod,
    "min": index.minimum,
    "max": index.maximum,
    "lt": index.less,
    "le": lambda a, b: index.less(a, b + 1),
}


def apply(op: str, *operands: Operand) -> Expr:
    """An operation on operands of one type. Plain numbers take that type."""
    args = _of_one_type(operands)
    type = args[0].type
    if type is Type.INDEX and op in _INDEX_OPS:
        return _INDEX_OPS[op](*args)
    if op in ("and", "or"):
        absorbing, neutral = (FALSE, TRUE) if op == "and" else (TRUE, FALSE)
        kept = tuple(dict.fromkeys(arg for arg in args if arg is not neutral))
        if absorbing in kept or len(kept) < 2:
            return absorbing if absorbing in kept else kept[0] if kept else neutral
    if op == "not" and args[0].is_const:
        return const(not args[0].attr, type)
    if op == "eq" and not type.is_float:
        a, b = args
        if a is b or a.hi < b.lo or b.hi < a.lo:
            return const(a is b, Type.BOOL)
    if op in ("add", "sub") and not type.is_float and args[1].is_const:
        a, b = args[0], args[1].attr if op == "add" else -args[1].attr
        if not b or (a.is_const and abs(a.attr + b) < 2**31):
            return const(a.attr + b, type) if b else a
    if op in ("mul", "div") and args[1] is const(1, type):
        return args[0]
    return node(op, Type.BOOL if op in ("lt", "le", "eq") else type, args)


def _of_one_type(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    if len(operands) == 1 and isinstance(operands[0], Expr):
        return (operands[0],)
    if len(operands) == 2:  # by far the most common case
        a, b = operands
        if isinstance(a, Expr) and not isinstance(b, Expr):
            return a, const(b, a.type)
        if isinstance(a, Expr) and isinstance(b, Expr) and a.type is b.type:
            return a, b
    types = {operand.type for operand in operands if isinstance(operand, Expr)}
    assert len(types) == 1, f"operands of mixed types: {types}"
    return tuple([operand if isinstance(operand, Expr) else const(operand, *types) for operand in operands])


def every(conditions: Iterable[Expr]) -> Expr:
    return reduce(Expr.__and__, conditions, TRUE)


def is_nan(value: Expr) -> Expr:
    return ~value.equals(value)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    type = next(value.type for value in (if_true, if_false) if isinstance(value, Expr))
    a, b = (value if isinstance(value, Expr) else const(value, type) for value in (if_true, if_false))
    if condition.is_const or a is b:
        return a if condition is TRUE else b
    if type is Type.BOOL:
        return (condition & a) | (~condition & b)
    if a.op == "load" and a.args[0] is condition and b is const(0, type):
        return a
    return node("select", type, (condition, a, b), bounds=(min(a.lo, b.lo), max(a.hi, b.hi)))


def cast(value: Expr, type: Type) -> Expr:
    """C's conversion. A float must be in the range of the integer that it becomes."""
    if value.type is type:
        return value
    if type is Type.BOOL:
        return ~value.equals(0)
    if value.type is Type.BOOL:
        return select(value, const(1, type), 0)
    keeps_value = not type.is_float and -(2**31) <= value.lo <= value.hi < 2**31
    if value.is_const and (keeps_value or type.is_float):
        return const(value.attr, type)
    return node("cast", type, (value,), bounds=(value.lo, value.hi) if keeps_value else UNBOUNDED)


def bounded(value: Expr, extent: Expr) -> Expr:
    """An integer that was loaded or computed, as an index. It must lie below `extent`, or be masked."""
    return node("bounded", Type.INDEX, (value,), extent.hi, (0, extent.hi - 1))


def narrow(value: Expr, data_type: DataType) -> Expr:
    """The value after a trip through memory of `data_type`."""
    if data_type.itemsize >= 4 or data_type is DataType.BOOLEAN:
        return value
    return node("narrow", value.type, (value,), data_type)


def convert(value: Expr, data_type: DataType) -> Expr:
    """A value for a tensor of `data_type`. Floats become integers by truncating and saturating, NaN being 0."""
    type = Type.of(data_type)
    if value.type is Type.F64 and data_type is DataType.HALF:
        return _to_odd(value)
    if not data_type.is_integer:
        return cast(value, type)
    if not value.type.is_float:
        return narrow(cast(value, type), data_type)
    limits = ml_dtypes.iinfo(data_type.numpy)
    inside = (value > float(limits.min)) & (value < float(limits.max))
    outside = select(value > 0, limits.max, select(value < 0, const(limits.min, type), 0))
    return select(inside, cast(select(inside, value, 0), type), outside)


def _to_odd(value: Expr) -> Expr:
    """A double as a float32 whose last bit is set if it is inexact, so that rounding it again rounds only once."""
    near = cast(value, Type.F32)
    back = cast(near, Type.F64)
    toward_zero = to_bits(near) - cast(apply("abs", back) > apply("abs", value), Type.I32)
    return select(back.equals(value) | is_nan(value), near, from_bits(apply("bitand", toward_zero, -2) + 1))


def to_bits(x: Expr) -> Expr:
    return node("to_bits", Type.I32, (x,))


def from_bits(bits: Expr) -> Expr:
    return node("from_bits", Type.F32, (bits,))


def lowest(type: Type) -> Expr:
    return const(-math.inf if type.is_float else -(2 ** (63 if type is Type.I64 else 31)), type)


def highest(type: Type) -> Expr:
    return const(math.inf if type.is_float else -1 - lowest(type).attr, type)


def rebuild(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """`expr` on other operands, simplified anew."""
    if args == expr.args:
        return expr
    match expr.op:
        case "sum":
            return _sum_like(expr, *args)
        case "product":
            return reduce(index.multiply, args)
        case "select":
            return select(*args)
        case "cast":
            return cast(args[0], expr.type)
        case "load" if args[0] is FALSE:
            return const(0, expr.type)
        case "load" | "reduce" | "pick" | "register" | "bounded" | "narrow" | "to_bits" | "from_bits":
            return node(expr.op, expr.type, args, expr.attr, (expr.lo, expr.hi))
    return apply(expr.op, *args)


@remembered
def _sum_like(model: Expr, *terms: Expr) -> Expr:
    return index.weighted_sum(zip(terms, model.attr[0], strict=True), model.attr[1])


def rewrite(roots: Sequence[Expr], rule: Callable[[Expr], Expr]) -> list[Expr]:
    """Applies `rule` to each expression, after its operands."""
    new: dict[Expr, Expr] = {}
    for expr in postorder(roots):
        rebuilt = rebuild(expr, tuple([new[arg] for arg in expr.args])) if expr.args else expr
        new[expr] = rule(rebuilt) if rebuilt.op == expr.op else rebuilt  # or else it is an operand, already done
    return [new[root] for root in roots]


def substitute(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Replaces all the given expressions at once."""
    if all(key.op == "var" for key in replacements):
        new = {variable: value for variable, value in replacements.items() if value is not variable}
        changed = frozenset(new)
        order = postorder(roots, lambda e: changed.isdisjoint(e.vars) or e in changed) if changed else []
    else:
        new, order = dict(replacements), postorder(roots, replacements.__contains__)
    for expr in order:
        new[expr] = rebuild(expr, tuple([new.get(arg, arg) for arg in expr.args]))
    return [new.get(root, root) for root in roots]


def guarded(roots: Sequence[Expr], mask: Expr) -> list[Expr]:
    """The same values where `mask` holds, reading no memory where it does not."""
    if mask is TRUE:
        return list(roots)
    return rewrite(roots, lambda e: rebuild(e, (e.args[0] & mask, *e.args[1:])) if e.op == "load" else e)
