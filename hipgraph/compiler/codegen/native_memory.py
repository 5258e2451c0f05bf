"""Moves a CPU's vectors: whole wherever the lanes are evenly spaced, and past edges without a branch."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from hipgraph.compiler import ir
from hipgraph.compiler.codegen.dialect import Dialect
from hipgraph.compiler.codegen.native import NativeWriter
from hipgraph.compiler.codegen.writer import INDEX
from hipgraph.compiler.ir import Buffer, Expr, Store, Type
from hipgraph.compiler.scheduling.schedule import WIDEST_STEP
from hipgraph.plugin import DataType, TensorInfo

LONGEST_BLANK = 2**14  # elements
LINE_BYTES = 64
AHEAD_BYTES = 4096
AHEAD_TRIPS = 8  # at least, in a long inner loop that leaps, as down a column

# Hints that OpenCL lacks, or has only for addresses inside a buffer. Other compilers go without.
_FETCH = """#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define FETCH(address, is_written) __builtin_prefetch(address, is_written)
#else
#define FETCH(address, is_written)
#endif"""
_STREAM = """#if defined(__clang__) && defined(__x86_64__)
#define STREAM(T, at, v) if ((size_t)(at) % sizeof(T) == 0) __builtin_nontemporal_store(v, (global T*)(at)); else
#else
#define STREAM(T, at, v)
#endif"""

# The slow ways, out of line: a tile of them unrolled takes seconds to compile.
_LANE_LOOPS = {
    "load": """__attribute__((noinline, cold))
{vector} load_{vector}_{index}(global const {type}* b, {index} at, {index} step, int{n} mask) {{
  {type} lanes[{n}]; int live[{n}]; vstore{n}(mask, 0, live);
  for (int l = 0; l < {n}; ++l) lanes[l] = live[l] ? b[at + l * step] : 0;
  return vload{n}(0, lanes);
}}""",
    "store": """__attribute__((noinline, cold))
void store_{vector}_{index}(global {type}* b, {index} at, {index} step, int{n} mask, {vector} v) {{
  {type} lanes[{n}]; int live[{n}]; vstore{n}(v, 0, lanes); vstore{n}(mask, 0, live);
  for (int l = 0; l < {n}; ++l) if (live[l]) b[at + l * step] = lanes[l];
}}""",
}


class NativeMover(NativeWriter):
    def __init__(self, dialect: Dialect, buffers: Mapping[Buffer, str], lane: Expr) -> None:
        super().__init__(dialect, buffers, lane)
        self._loops: list[Expr] = []  # in the order that they were opened
        self._fetched: set[object] = set()
        self._blanks: dict[tuple[DataType, Expr], tuple[str, int]] = {}  # name and length, by type and content

    def bind(self, variable: Expr, text: str) -> None:
        super().bind(variable, text)
        self._loops.append(variable)

    def all_buffers(self) -> dict[Buffer, str]:
        found = super().all_buffers()
        for (data_type, fill), (name, length) in self._blanks.items():
            tensor = TensorInfo((length,), (1,), data_type, data=np.full(length, fill.attr, data_type.numpy))
            found[Buffer((ir.const(length),), (ir.ONE,), tensor)] = name
        return found

    def _is_leaf(self, expr: Expr) -> bool:
        """A load with a constant in its place where its mask fails is one too."""
        if expr.op != "select":
            return super()._is_leaf(expr)
        mask, load, fill = expr.args
        if not (load.op == "load" and load.args[0] is mask and fill.is_const) or self.is_vector(mask):
            return False
        with np.errstate(all="ignore"):
            fits = np.array(fill.attr).astype(_stored_as(load.attr).numpy) == fill.attr
        return bool(fits) and self._is_regular(load)

    def _is_regular(self, load: Expr) -> bool:
        return not self.is_vector(load) or 0 < abs(self._progression(load.args[1])[1]) <= WIDEST_STEP

    def _load(self, expr: Expr) -> str:
        load, fill = expr.args[1:] if expr.op == "select" else (expr, ir.const(0, expr.type))
        if not self._is_regular(load):
            return self._load_each(load)
        (mask, offset), buffer = load.args, load.attr
        start, step = self._progression(offset)
        reach = step * (self.width - 1)
        lowest, span = start + min(reach, 0), abs(reach) + 1
        if mask is ir.TRUE or self.is_vector(mask):
            address = f"{self.buffers[buffer]} + {self.value(lowest)}"
        else:
            address = self._redirected(buffer, lowest, span, mask, fill)
        for place in range(0, span, self.width) if step else ():
            self._fetch_ahead(buffer, lowest + place, is_written=False)
        text = self._gathered(buffer, address, step) if step else f"*({address})"
        if not self.is_vector(mask):
            return self._variable(load, self._widened(text, buffer.data_type, bool(step)))
        # Lanes that are masked may be read too, as long as they lie in the buffer.
        is_inside = self.value((lowest >= 0) & (lowest + span <= buffer.span))
        slowly = self._lane_loop_call("load", buffer, start, step, self.value(mask))
        text = self._widened(f"({is_inside} ? {text} : {slowly})", buffer.data_type, True)
        read = ir.node("register", load.type, (self.lane, ir.FALSE), self._variable(load, text))
        return self.value(ir.select(mask, read, 0))

    def _fetch_ahead(self, buffer: Buffer, offset: Expr, is_written: bool) -> None:
        """Asks for what this access will touch some trips later. The hardware's own guesses stop at each page."""
        size, shift = buffer.data_type.itemsize, ir.terms(offset)[1]
        line = buffer, offset - shift, shift * size // LINE_BYTES
        if buffer not in self.far or line in self._fetched:
            return
        self._fetched.add(line)
        ahead = AHEAD_BYTES
        for loop in reversed([loop for loop in self._loops if loop in offset.vars]):
            step = (ir.value_at(offset, {loop: 1}) - ir.value_at(offset, {})) * size
            is_innermost = loop is self._loops[-1]
            if is_innermost and abs(step) >= AHEAD_BYTES // 2 and 16 <= loop.hi < 64:
                ahead //= 4  # each trip is in a row of its own, and all of those are fetched along the next loop
            elif abs(step) * (loop.hi + 1) > 2 * ahead:
                trips = max(-(-ahead // abs(step)), AHEAD_TRIPS if is_innermost and loop.hi >= 255 else 1)
                address = f"{self.buffers[buffer]} + {self.value(offset - shift)} + ({shift + trips * step // size})"
                self.helpers[_FETCH] = None
                self.line(f"FETCH({address}, {int(is_written)});")
                return

    def _redirected(self, buffer: Buffer, offset: Expr, span: int, mask: Expr, fill: Expr) -> str:
        """The address, or where `mask` fails one in a row of `fill`. The choice stays out of the innermost loop."""
        innermost = self._loops[-1]
        moving = innermost * ir.terms(offset)[0].get(innermost, 0)
        if innermost in mask.vars or not 0 <= moving.lo <= moving.hi < LONGEST_BLANK:
            moving = ir.ZERO
        key = _stored_as(buffer), fill
        name, length = self._blanks.get(key, (f"blank{len(self._blanks)}", 0))
        self._blanks[key] = name, max(length, moving.hi + span)
        real = f"{self.buffers[buffer]} + {self.value(offset - moving)}"
        return f"({self.value(mask)} ? {real} : {name}) + {self.value(moving)}"

    def _gathered(self, buffer: Buffer, lowest: str, step: int) -> str:
        """Lanes `step` apart, picked from whole vectors. The last of those ends on the highest lane."""
        if step == 1:
            return self._vector_at(buffer, lowest)
        width, last = self.width, (abs(step) - 1) * (self.width - 1)
        places = [lane * abs(step) for lane in range(width)][:: 1 if step > 0 else -1]
        starts = [min(place - place % width, last) for place in places]
        lanes = [
            self._element(self._vector_at(buffer, f"{lowest} + {start}"), place - start)
            for place, start in zip(places, starts, strict=True)
        ]
        return f"({self._storage_vector(buffer)})({', '.join(lanes)})"

    def store_all(self, stores: Sequence[Store]) -> None:
        """Stores whose lanes are spaced alike, and side by side in memory, are turned so that they leave as vectors."""
        families: dict[object, list[tuple[int, Store]]] = {}
        for store in stores:
            start, step = self._progression(store.position[0])
            if step and store.writes is not ir.Writes.LARGEST:
                shift = ir.terms(start)[1]
                families.setdefault((store.buffer, start - shift, step), []).append((shift, store))
            else:
                self.store(store)
        for family in families.values():
            live = sorted((member for member in family if member[1].mask is not ir.FALSE), key=lambda m: m[0])
            for _, run in groupby(enumerate(live), lambda item: item[1][0] - item[0]):
                self._store_run_of([store for _, (_, store) in run])

    def _store_run_of(self, stores: Sequence[Store]) -> None:
        buffer, (start, step) = stores[0].buffer, self._progression(stores[0].position[0])
        values, conditions = [], []
        for store in stores:
            self.value(store.value)
            values.append(self._kept(buffer, self._narrowed(self._operand(store.value, True), buffer.data_type, True)))
            mask = self.value(store.mask)
            conditions.append(f"all({mask})" if self.is_vector(store.mask) else mask)
        address = f"{self.buffers[buffer]} + {self.value(start)}"
        with self.block(f"if ({' && '.join(dict.fromkeys(conditions))})"):
            for shift, count, text in self._turned(buffer, values, step):
                place = f"{address} + ({shift})"
                write = f"{self._vector_at(buffer, place, count)} = {text};"
                if buffer in self.streamed and count * buffer.data_type.itemsize == LINE_BYTES:
                    self.helpers[_STREAM] = None
                    write = f"STREAM({self._storage_vector(buffer, count)}, {place}, {text}) {write}"
                elif count == self.width:
                    self._fetch_ahead(buffer, start + shift, is_written=True)
                self.line(write)
        if any(self.is_vector(store.mask) or store.mask is not stores[0].mask for store in stores):
            with self.block("else"):
                for number, (store, value) in enumerate(zip(stores, values, strict=True)):
                    mask = self._operand(store.mask, True)
                    self.line(f"{self._lane_loop_call('store', buffer, start + number, step, mask, value)};")

    def _turned(self, buffer: Buffer, values: Sequence[str], step: int) -> Iterator[tuple[int, int, str]]:
        """The pieces that put lane l of value n at l * step + n: each one's place, length and text."""
        width, count = self.width, len(values)
        if count == step and count.bit_count() > 1 and count <= WIDEST_STEP:
            lanes = [self._element(value, lane) for lane in range(width) for value in values]
            for place in range(0, len(lanes), width):
                yield place, width, f"({self._storage_vector(buffer)})({', '.join(lanes[place : place + width])})"
            return
        size = min(1 << count.bit_length() - 1, width)
        for first in dict.fromkeys(min(first, count - size) for first in range(0, count, size)):
            vectors = values[first : first + size]
            for _ in range(size.bit_length() - 1):
                pairs = zip(vectors[: size // 2], vectors[size // 2 :], strict=True)
                vectors = [self._zipped(buffer, a, b, half) for a, b in pairs for half in ("lo", "hi")]
            length = width if size == step else size
            for place in range(0, size * width, length):
                lanes = [f"{lane % width:x}" for lane in range(place, place + length)]
                yield first + place // size * step, length, f"{vectors[place // width]}.s{''.join(lanes)}"

    def _zipped(self, buffer: Buffer, a: str, b: str, half: str) -> str:
        name = self._kept(buffer, a)
        self.line(f"{name}.even = {a}.{half}; {name}.odd = {b}.{half};")
        return name

    def _kept(self, buffer: Buffer, text: str) -> str:
        name = self.fresh("t")
        self.line(f"{self._storage_vector(buffer)} {name} = {text};")
        return name

    def _lane_loop_call(self, verb: str, buffer: Buffer, start: Expr, step: int, *rest: str) -> str:
        type, vector = self.storage_name(buffer.data_type), self._storage_vector(buffer)
        self.helpers[_LANE_LOOPS[verb].format(type=type, vector=vector, n=self.width, index=INDEX)] = None
        self.largest_index = max(self.largest_index, ir.reach(start + self.lane * step))
        return f"{verb}_{vector}_{INDEX}({', '.join([self.buffers[buffer], self.value(start), str(step), *rest])})"

    def _vector_at(self, buffer: Buffer, address: str, length: int = 0) -> str:
        """A vector in memory at any address. vload and vstore mean the same, but PoCL moves bytes one at a time."""
        if length == 1:
            return f"*({address})"
        type = self._storage_vector(buffer, length)
        self.helpers[f"typedef struct __attribute__((packed)) {{ {type} lanes; }} loose_{type};"] = None
        return f"((global loose_{type}*)({address}))->lanes"

    def _storage_vector(self, buffer: Buffer, length: int = 0) -> str:
        return self._vector_of(self.storage_name(buffer.data_type), length)

    def _progression(self, index: Expr) -> tuple[Expr, int]:
        """Lane 0 of an index and the step from lane to lane. The step is 0 if there is no fixed one."""
        step = ir.terms(index)[0].get(self.lane, 0) if index.type is Type.INDEX else 0
        start = index - self.lane * step if step else index
        return start, 0 if self.is_vector(start) else step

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


def _stored_as(buffer: Buffer) -> DataType:
    """Kernels see booleans and small types as plain bytes."""
    is_byte = buffer.data_type.itemsize == 1 and buffer.data_type is not DataType.INT8
    return DataType.UINT8 if is_byte else buffer.data_type
