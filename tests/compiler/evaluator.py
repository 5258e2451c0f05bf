"""An engine that evaluates fused stages in NumPy. It compiles nothing, and checks every access and index bound."""

import math
from functools import cache

import numpy as np
from compiler.willing import WillingEngine

from hipgraph import compiler
from hipgraph.compiler import ir
from hipgraph.compiler.passes.fold import _FUNCTIONS
from hipgraph.plugin import SMALL_TYPES, DataType, Launcher, raw_bytes

FUNCTIONS = _FUNCTIONS | {
    "erf": np.vectorize(math.erf),
    "fma": lambda a, b, c: a * b + c,
    "shr": np.right_shift,
    "byte_dot": lambda a, b, c: c + sum((a >> bit & 255) * (b >> bit).astype(np.int8) for bit in (0, 8, 16, 24)),
}


@cache
def merger(reducer, types):
    """Two states of placeholders, and their combination."""
    a, b = (tuple(ir.node("register", type, attr=f"{side}{n}") for n, type in enumerate(types)) for side in "ab")
    return a + b, reducer.combine(a, b)


class Scope:
    """The values of expressions, with one array axis for each bound var."""

    def __init__(self, memory, arguments, bound=None, rank=0):
        self.memory, self.arguments, self.bound, self.rank = memory, arguments, bound or {}, rank
        self.known = dict(self.bound)

    def within(self, variables):
        """Each new var gets a new leading axis."""
        bound = dict(self.bound)
        for axis, variable in enumerate(variables, self.rank):
            bound[variable] = np.arange(self[variable.extent]).reshape(-1, *[1] * axis)
        return Scope(self.memory, self.arguments, bound, self.rank + len(variables))

    def spread(self, exprs, variables):
        return np.broadcast_arrays(*(self[e] for e in (*exprs, *variables)))[: len(exprs)]

    def __getitem__(self, expr):
        if expr.op == "reduce" and expr not in self.known:
            self.known[expr] = self._reduce(expr)
        elif expr not in self.known:
            value = self.known[expr] = np.asarray(self._compute(expr)).astype(expr.type.storage.numpy, copy=False)
            if expr.type is ir.Type.INDEX:
                assert expr.lo <= value.min() and value.max() <= expr.hi, f"a {expr.op} leaves its bounds"
        return self.known[expr]

    def _compute(self, expr):
        args = [self[arg] for arg in expr.args]
        match expr.op:
            case "const":
                return expr.attr
            case "param":
                slot, divisor, _ = expr.attr
                return self.arguments[slot] // divisor if expr.type is ir.Type.INDEX else self.arguments[slot]
            case "pick":
                return args[0][expr.attr]
            case "sum":
                return sum((term * c for term, c in zip(args, expr.attr[0], strict=True)), expr.attr[1])
            case "narrow":
                return args[0].astype(expr.attr.numpy)
            case "load":
                (mask, offset), array = args, self.memory[expr.attr.tensor]
                array = array[: array.size // 4 * 4].view(np.int32) if expr.attr.is_read_as_words else array
                assert not (mask & ((offset < 0) | (offset >= array.size))).any(), "a load is out of bounds"
                return np.where(mask, array.take(offset, mode="clip"), np.zeros((), array.dtype))
            case "floordiv" | "mod":
                assert args[0].min() >= 0 and args[1].min() > 0, "C would divide this differently"
        return FUNCTIONS[expr.op](*args)

    def _reduce(self, expr):
        """A tree of the reducer's own combinations, over the part of the loop that a kernel would run."""
        reducer, variables = expr.attr
        inner, live, last = self.within(variables), ir.live_range(expr, []), variables[-1]
        terms = inner.spread(reducer.where((last >= live.begin) & (last < live.end), expr.args), variables)
        state = [term.reshape(-1, *term.shape[len(variables) :]) for term in terms]
        size = 1 << len(state[0]).bit_length()
        state = [
            np.concatenate([member, np.broadcast_to(self[rest], (size - len(member), *member.shape[1:]))])
            for member, rest in zip(state, reducer.identity(expr.args), strict=True)
        ]
        holes, merged = merger(reducer, tuple(arg.type for arg in expr.args))
        while size := size // 2:
            halves = [member[:size] for member in state] + [member[size:] for member in state]
            scope = Scope(self.memory, self.arguments, dict(zip(holes, halves, strict=True)))
            state = [scope[member] for member in merged]
        return [member[0] for member in state]


def run_stage(stage, memory, arguments):
    assert set(stage.reads).isdisjoint(stage.writes), "a kernel reads what it writes"
    for store in stage.stores:
        variables = [*stage.outer, *(v for v in stage.inner if v in store.vars)]
        value, mask, offset = Scope(memory, arguments).within(variables).spread(store.exprs, variables)
        array, value, offset = memory[store.buffer.tensor], value[mask], offset[mask]
        assert ((offset >= 0) & (offset < array.size)).all(), "a store is out of bounds"
        if store.writes is ir.Writes.LARGEST:
            np.maximum.at(array, offset, value)
        else:
            array[offset] = value.astype(array.dtype)


def elements(memory, data_type):
    """Kernels see small types as their codes."""
    return raw_bytes(memory).view(np.uint8 if data_type in SMALL_TYPES else data_type.numpy)


class Evaluator(WillingEngine, Launcher):
    name = "evaluator"
    data_types = frozenset(DataType)

    def __init__(self, target, generate):
        """`generate` turns a stage into a kernel. Its source is never run, but writing it must not fail."""
        self.target, self.generate = target, generate

    def build(self, part, device):
        kernels = map(self.generate, compiler.fused_stages(part, self.target))
        return [kernel.step(kernel, self) for kernel in kernels]

    def record(self, steps, owned, borrowed):
        def run(memories, arguments, stream):
            memory, written = {**owned, **{tensor: memories[slot] for tensor, slot in borrowed.items()}}, set()
            for kernel in (step.work for step in steps):
                for tensor in {buffer.tensor for buffer in kernel.stage.writes} - written:
                    raw_bytes(memory[tensor]).fill(0x7F)  # so that an element which nothing writes shows
                    written.add(tensor)
                arrays = {tensor: elements(memory[tensor], tensor.data_type) for tensor in kernel.tensors}
                with np.errstate(all="ignore"):
                    run_stage(kernel.stage, arrays, arguments)

        return run
