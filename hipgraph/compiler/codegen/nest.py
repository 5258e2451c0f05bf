"""Writes a stage's loops, as its schedule says, in a C-like dialect."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce

from hipgraph.compiler import ir
from hipgraph.compiler.codegen.dialect import Dialect
from hipgraph.compiler.codegen.native import NativeWriter
from hipgraph.compiler.codegen.schedule import Schedule, accesses, memory_order
from hipgraph.compiler.codegen.writer import INDEX, Writer
from hipgraph.compiler.ir import Expr, Reducer, Stage, State, Store, Type
from hipgraph.compiler.kernel import Kernel, kernel_name, parameters

UNROLLED_TERMS = 80  # copies of a sweep's body, over all the points of a tile
UNROLLED_TRIPS = 8  # of a team along a row, which then stays in registers between sweeps

Visit = tuple[dict[Expr, Expr], Expr]  # values for a sweep's vars, and whether they are in range
Combine = Callable[[State, State], State]


def render(stage: Stage, schedule: Schedule, dialect: Dialect) -> Kernel:
    return _Nest(stage, schedule, dialect).kernel()


class _Nest:
    def __init__(self, stage: Stage, schedule: Schedule, dialect: Dialect) -> None:
        self.stage, self.schedule, self.dialect = stage, schedule, dialect
        self.lane = ir.var("lane", schedule.width)
        self.out = (NativeWriter if dialect.native_vectors else Writer)(dialect, parameters(stage), self.lane)
        self.moves = accesses(stage)
        self.steps = {
            axis: schedule.tiles.get(axis, 1) * (schedule.width if axis is schedule.vector else 1)
            for axis in schedule.order
        }
        self.counts = [ir.ceildiv(axis.extent, step) for axis, step in self.steps.items()]
        self.total = ir.volume(self.counts)
        self.thread = ir.var("thread", schedule.threads)
        self.teams = schedule.threads // schedule.team
        # Neighbouring threads must touch neighbouring memory: a team's along a row, or else those of other teams.
        self.member = self.thread % schedule.team if schedule.along_rows else self.thread // self.teams
        self.shared: dict[Type, int] = {}

    def kernel(self) -> Kernel:
        with self._points() as (point, is_active, groups):
            stores = self._reduced(self._tile(point, is_active))
            sweeps: dict[tuple[Expr, ...], list[Store]] = {}
            for store in stores:
                sweeps.setdefault(tuple(v for v in self.stage.inner if v in store.vars), []).append(store)
            for variables, members in sweeps.items():
                self._store(variables, members)
        name, tensors = kernel_name(self.stage), [buffer.tensor for buffer in self.out.buffers]
        source = self._source(name)
        return Kernel(
            name, source, self.stage, tensors, list(self.out.params), groups, self.schedule.threads, str(self.schedule)
        )

    @contextmanager
    def _points(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Gives this thread its point, or its run of points. Yields the point, whether it exists, and the grid."""
        out, schedule, point = self.out, self.schedule, ir.var("point", self.total)
        per_group = -(-self.total.hi // schedule.items) if schedule.items else self.teams
        groups = ir.ceildiv(self.total, per_group)
        group = ir.var("group", groups)
        out.bind(group, f"(({INDEX}){self.dialect.group_id})")
        out.bind(self.thread, f"(({INDEX}){self.dialect.thread_id})")
        out.bind(point, "point")
        if schedule.items:
            start, end = (
                out.value(e) for e in (group * per_group, ir.apply("min", (group + 1) * per_group, self.total))
            )
            with out.block(f"for ({INDEX} point = {start}; point < {end}; ++point)"):
                yield point, ir.TRUE, groups
            return
        mine = group * per_group + (self.thread // schedule.team if schedule.along_rows else self.thread % self.teams)
        exists = mine < self.total
        if schedule.team > 1:  # a spare team must still reach the barriers
            mine = ir.apply("min", mine, self.total - 1)
        elif exists is not ir.TRUE:
            out.line(f"if (!{out.value(exists)}) return;")
            exists = ir.TRUE
        out.line(f"{INDEX} point = {out.value(mine)};")
        yield point, exists, groups

    def _tile(self, point: Expr, is_active: Expr) -> Stage:
        """The stores of every point in this thread's tile. A last tile that would overhang moves back instead."""
        choices = []
        for (axis, step), block in zip(self.steps.items(), ir.unravel(point, self.counts), strict=True):
            is_ragged = ir.alignment(axis.extent) % step
            start = ir.apply("min", block * step, axis.extent - step) if is_ragged else block * step
            lane, unit = (self.lane, self.schedule.width) if axis is self.schedule.vector else (ir.ZERO, 1)
            places = [start + offset for offset in range(0, step, unit)]
            choices.append([(axis, place + lane, place + unit > block * step) for place in places])
        stores = []
        for choice in itertools.product(*choices):
            is_new = ir.every(fresh for _, _, fresh in choice) & is_active
            placed = self.stage.substituted({axis: place for axis, place, _ in choice})
            stores += [store._replace(mask=store.mask & is_new) for store in placed.stores]
        return Stage((), self.stage.inner, tuple(stores), ())

    def _reduced(self, tile: Stage) -> Sequence[Store]:
        """Runs the reductions, those that need no other first. Siblings share one sweep."""
        while tile.reductions:
            ready = [r for r in tile.reductions if not any(e.op == "reduce" for e in ir.postorder(r.args))]
            siblings = [r for r in ready if r.attr[1] == ready[0].attr[1]]
            results = zip(siblings, self._reduce(siblings), strict=True)
            tile = tile.substituted({p: v for r, state in results for p, v in zip(ir.picks(r), state, strict=True)})
        return tile.stores

    def _reduce(self, reductions: Sequence[Expr]) -> list[State]:
        variables, out = reductions[0].attr[1], self.out
        reducers: list[Reducer] = [reduction.attr[0] for reduction in reductions]
        is_spread, has_lanes = self._is_spread(), self._has_lanes(variables)

        def terms(reduction: Expr, visits: Sequence[Visit]) -> list[State]:
            return [reduction.attr[0].where(valid, ir.substitute(reduction.args, at)) for at, valid in visits]

        def step(reducer: Reducer) -> Combine:
            return (None if is_spread else reducer.append) or reducer.combine

        if not is_spread and not self._looped(variables, len(reductions)):
            with self._sweep(variables, len(reductions)) as visits:
                return [reduce(step(r.attr[0]), terms(r, visits)) for r in reductions]
        states = []
        for reduction, reducer in zip(reductions, reducers, strict=True):
            is_vector = has_lanes or out.is_vector(reduction)
            states.append(tuple(out.register(value.type, is_vector) for value in reduction.args))
            out.assign(states[-1], reducer.identity(reduction.type))
        with self._sweep(variables, len(reductions)) as visits:
            updates = [reduce(step(r.attr[0]), terms(r, visits), s) for r, s in zip(reductions, states, strict=True)]
            out.assign([r for state in states for r in state], [value for state in updates for value in state])
        return [self._gathered(reducer, state, has_lanes) for reducer, state in zip(reducers, states, strict=True)]

    def _gathered(self, reducer: Reducer, state: State, has_lanes: bool) -> State:
        """Combines the lanes, then the team. Every member ends with the same result."""
        if has_lanes:
            parts = [tuple(ir.substitute(state, {self.lane: ir.const(lane)})) for lane in range(self.schedule.width)]
            while len(parts) > 1:
                parts = [reducer.combine(a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
            state = parts[0]
        unit = 1 if self.schedule.along_rows else self.teams
        for level in range(self.schedule.team.bit_length() - 1):
            state = reducer.combine(state, tuple(self._exchanged(value, unit << level) for value in state))
        for value in state:
            self.out.value(value)  # here, rather than inside a later loop
        return state

    def _exchanged(self, value: Expr, distance: int) -> Expr:
        """`value` as the thread whose id differs by xor `distance` has it."""
        out, threads = self.out, self.schedule.threads
        text, other = out.value(value), out.register(value.type, out.is_vector(value))
        if self.dialect.shuffle and distance < self.dialect.shuffle_width <= threads:
            out.set(other, self.dialect.shuffle.format(text, distance))
            return other
        row = f"l * {threads} + " if out.is_vector(value) else ""
        size = threads * (self.schedule.width if row else 1)
        self.shared[value.type] = max(self.shared.get(value.type, 0), size)
        array, thread = f"shared_{value.type.value}", out.value(self.thread)
        out.for_lanes(value, f"{array}[{row}{thread}] = {text};")
        out.line(self.dialect.barrier)
        out.set(other, f"{array}[{row}({thread} ^ {distance})]")
        out.line(self.dialect.barrier)
        return other

    def _store(self, variables: Sequence[Expr], stores: Sequence[Store]) -> None:
        together = Stage((), (), tuple(stores), ())
        with self._sweep(variables, len(stores)) as visits:
            placed = [
                store._replace(mask=store.mask & valid)
                for at, valid in visits
                for store in together.substituted(at).stores
            ]
            for store in placed:  # every load comes before any store, so that they are in flight together
                self.out.value(store.value)
            for store in placed:
                self.out.store(store)

    def _is_spread(self) -> bool:
        """Whether a sweep is dealt out among lanes or threads, rather than run in order by one."""
        return self.schedule.team > 1 or (self.schedule.along_rows and self.schedule.width > 1)

    def _has_lanes(self, variables: Sequence[Expr]) -> bool:
        if not (variables and self.schedule.along_rows and self.schedule.width > 1):
            return False
        return ir.alignment(memory_order(variables, self.moves)[-1].extent) % self.schedule.width == 0

    def _looped(self, variables: Sequence[Expr], copies: int) -> Sequence[Expr]:
        """The leading vars, which get real loops. The rest are unrolled."""
        for count in range(len(variables), 0, -1):
            copies *= variables[count - 1].hi + 1
            if copies > UNROLLED_TERMS or variables[count - 1].hi >= 16 or not variables[count - 1].extent.is_const:
                return variables[:count]
        return ()

    @contextmanager
    def _sweep(self, variables: Sequence[Expr], copies: int) -> Iterator[list[Visit]]:
        """Opens the loops of a sweep, and yields what one pass through their body visits."""
        with ExitStack() as loops:
            if not self._is_spread():
                looped = self._looped(variables, copies)
                indices = [loops.enter_context(self._loop(variable.extent)) for variable in looped]
                unrolled = itertools.product(*(map(ir.const, range(v.hi + 1)) for v in variables[len(looped) :]))
                yield [(dict(zip(variables, (*indices, *rest), strict=True)), ir.TRUE) for rest in unrolled]
                return
            ordered = memory_order(variables, self.moves)
            width, lane = (self.schedule.width, self.lane) if self._has_lanes(variables) else (1, ir.ZERO)
            counts = [v.extent // width if v is ordered[-1] else v.extent for v in ordered]
            total, team = ir.volume(counts), self.schedule.team
            trips = ir.ceildiv(total, team)
            is_short = trips.is_const and trips.hi <= UNROLLED_TRIPS
            passes = (
                map(ir.const, range(trips.hi))
                if is_short
                else [loops.enter_context(self._loop(trips, self.dialect.long_loop))]
            )
            visits = []
            for trip in passes:
                flat = trip * team + self.member
                place = ir.unravel(ir.apply("min", flat, total - 1), counts)
                place[-1:] = [position * width + lane for position in place[-1:]]
                visits.append((dict(zip(ordered, place, strict=True)), flat < total))
            yield visits

    @contextmanager
    def _loop(self, extent: Expr, pragma: str = "") -> Iterator[Expr]:
        name, end = self.out.fresh("i"), self.out.value(extent)
        index = ir.var(name, extent)
        if pragma:
            self.out.line(pragma)
        with self.out.block(f"for ({INDEX} {name} = 0; {name} < {end}; ++{name})"):
            self.out.bind(index, name)
            yield index

    def _source(self, name: str) -> str:
        dialect, out = self.dialect, self.out
        declared, opening = [], [dialect.entry] * bool(dialect.entry)
        for buffer, label in out.buffers.items():
            const = "" if buffer in self.stage.writes else "const "
            pointer = dialect.pointer.format(type=const + out.storage_name(buffer.data_type))
            if dialect.takes_offsets:
                declared += [f"{pointer} {dialect.restrict} {label}_base", f"{dialect.int64} {label}_offset"]
                opening.append(f"{pointer} {label} = {label}_base + {label}_offset / {buffer.data_type.itemsize};")
            else:
                declared.append(f"{pointer} {dialect.restrict} {label}")
        declared += [
            f"{dialect.int64 if p.type is Type.INDEX else out.type_name(p.type)} {n}" for p, n in out.params.items()
        ]
        opening += [f"{dialect.shared} {out.type_name(t)} shared_{t.value}[{size}];" for t, size in self.shared.items()]
        lines = [
            dialect.prelude,
            *out.helpers,
            f'#define EACH_LANE _Pragma("unroll") for (int l = 0; l < {self.schedule.width}; ++l)',
            f"{dialect.kernel.format(threads=self.schedule.threads)} {name}({', '.join(declared)}) {{",
            *(f"  {line}" for line in opening),
            *out.lines,
            "}\n",
        ]
        source = "\n".join(lines).replace(INDEX, "int" if out.largest_index < 2**31 else dialect.int64)
        return dialect.double_prelude + source if "double" in source else source
