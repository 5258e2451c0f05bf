"""Writes a stage's loops, as its schedule says, in a C-like dialect."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce

from hipgraph.compiler import ir
from hipgraph.compiler.codegen.dialect import Dialect
from hipgraph.compiler.codegen.function import finished
from hipgraph.compiler.codegen.native_memory import NativeMover
from hipgraph.compiler.codegen.writer import INDEX, Writer
from hipgraph.compiler.ir import Expr, Reducer, Stage, State, Store
from hipgraph.compiler.kernel import Kernel, parameters
from hipgraph.compiler.scheduling.accesses import accesses, memory_order
from hipgraph.compiler.scheduling.schedule import Schedule

UNROLLED_TRIPS = 8  # of a team along a row, which then stays in registers between sweeps
EVEN_SHARE = 6  # pieces in each run on a CPU, so that one more or less does not matter

Visit = tuple[dict[Expr, Expr], Expr]  # values for a sweep's vars, and whether they are in range


def render(stage: Stage, schedule: Schedule, dialect: Dialect) -> Kernel:
    return _Nest(stage, schedule, dialect).kernel()


class _Nest:
    def __init__(self, stage: Stage, schedule: Schedule, dialect: Dialect) -> None:
        self.stage, self.schedule, self.dialect = stage, schedule, dialect
        self.lane = ir.var("lane", schedule.width)
        self.out = (NativeMover if dialect.native_vectors else Writer)(dialect, parameters(stage), self.lane)
        self.out.far, self.out.streamed = schedule.far, schedule.streamed
        self.moves = accesses(stage)
        self.steps = {
            axis: schedule.tiles.get(axis, 1) * (schedule.width if axis is schedule.vector else 1)
            for axis in schedule.order
            if axis is not schedule.held
        }
        self.counts = [ir.ceildiv(axis.extent, step) for axis, step in self.steps.items()]
        self.thread = ir.var("thread", schedule.threads)
        self.teams = schedule.threads // schedule.team
        # Neighbouring threads must touch neighbouring memory: a team's along a row, or else those of other teams.
        self.member = self.thread % schedule.team if schedule.along_rows else self.thread // self.teams
        self.has_vector_before = ir.TRUE  # whether this thread also does the tile before, along the lanes

    def kernel(self) -> Kernel:
        with self._runs() if self.schedule.items else self._points() as (blocks, is_active, groups):
            stores = dict.fromkeys(self._tile(blocks, is_active).mapped(self._resolved).stores)
            sweeps: dict[tuple[Expr, ...], list[Store]] = {}
            for store in stores:
                sweeps.setdefault(
                    tuple(v for v in (*self.stage.inner, self.schedule.held) if v and v in store.vars), []
                ).append(store)
            for variables, members in sweeps.items():
                self._store(variables, members)
        return finished(self.out, self.stage, groups, self.schedule.threads, str(self.schedule))

    @contextmanager
    def _runs(self) -> Iterator[tuple[list[Expr], Expr, Expr]]:
        """Gives a CPU's thread a run of tiles. Yields a tile's position, whether it exists, and the grid."""
        items, shared = self.schedule.items, len(self.counts)
        # The last axes get loops of their own, which spares the divisions, while the others still share out evenly.
        while shared > 1 and ir.volume(self.counts[: shared - 1]).hi >= EVEN_SHARE * items:
            shared -= 1
        total = ir.volume(self.counts[:shared])
        groups = ir.const(min(items, total.hi))
        group = self._group(groups)
        begin, end = group * total // groups, (group + 1) * total // groups
        with ExitStack() as loops:
            run = loops.enter_context(self.out.loop(total, bounds=(begin, end)))
            for place, axis in enumerate(list(self.steps)[:shared]):
                if axis is self.schedule.vector:
                    self.has_vector_before = run - ir.volume(self.counts[place + 1 : shared]) >= begin
            position = ir.unravel(run, self.counts[:shared])
            yield position + [loops.enter_context(self.out.loop(n)) for n in self.counts[shared:]], ir.TRUE, groups

    @contextmanager
    def _points(self) -> Iterator[tuple[list[Expr], Expr, Expr]]:
        """The same for a GPU, where each thread or team has one tile."""
        out, schedule, total = self.out, self.schedule, ir.volume(self.counts)
        groups, point = ir.ceildiv(total, self.teams), ir.var("point", total)
        out.bind(self.thread, f"(({INDEX}){self.dialect.thread_id})")
        out.bind(point, "point")
        team = self.thread // schedule.team if schedule.along_rows else self.thread % self.teams
        mine = self._group(groups) * self.teams + team
        exists = mine < total
        if schedule.team > 1:  # a spare team must still reach the barriers
            mine = ir.apply("min", mine, total - 1)
        elif exists is not ir.TRUE:
            out.line(f"if (!{out.value(exists)}) return;")
            exists = ir.TRUE
        out.line(f"{INDEX} point = {out.value(mine)};")
        yield ir.unravel(point, self.counts), exists, groups

    def _group(self, groups: Expr) -> Expr:
        group = ir.var("group", groups)
        self.out.bind_group(group, groups, self.stage.is_backward)
        return group

    def _tile(self, blocks: Sequence[Expr], is_active: Expr) -> Stage:
        """The stores of every point in this thread's tile. A last tile that would overhang moves back instead."""
        choices = []
        for (axis, step), block in zip(self.steps.items(), blocks, strict=True):
            is_ragged = ir.alignment(axis.extent) % step
            start = ir.apply("min", block * step, axis.extent - step) if is_ragged else block * step
            lane, unit = (self.lane, self.schedule.width) if axis is self.schedule.vector else (ir.ZERO, 1)
            places = [start + offset for offset in range(0, step, unit)]
            may_repeat = self.has_vector_before if unit > 1 else ir.TRUE
            # Lanes may be written twice, which keeps a vector whole, but never by two threads.
            is_new = [(p + unit > block * step) & (may_repeat | (p + lane >= block * step)) for p in places]
            choices.append([(axis, place + lane, fresh) for place, fresh in zip(places, is_new, strict=True)])
        stores = []
        for choice in itertools.product(*choices):
            mask = ir.every(fresh for _, _, fresh in choice) & is_active
            placed = self.stage.substituted({axis: place for axis, place, _ in choice})
            stores += [store._replace(mask=store.mask & mask) for store in placed.stores]
        return Stage((), self.stage.inner, tuple(stores), ())

    def _resolved(self, roots: list[Expr]) -> list[Expr]:
        """Runs the reductions that the open loops allow, those that need no other first. Siblings share a sweep."""
        while pending := [
            e for e in ir.postorder(roots) if e.op == "reduce" and self.out.can_compute(e, self.schedule.held)
        ]:
            waiting = set(pending)
            alike = (reduction for reduction in pending if reduction.attr[1] == pending[0].attr[1])
            siblings = [reduction for reduction in alike if waiting.isdisjoint(ir.postorder(reduction.args))]
            results = zip(siblings, self._reduce(siblings), strict=True)
            roots = ir.substitute(
                roots, {p: v for r, state in results for p, v in zip(ir.picks(r), state, strict=True)}
            )
        return roots

    def _reduce(self, reductions: Sequence[Expr]) -> list[State]:
        variables, out = reductions[0].attr[1], self.out
        has_lanes = self._has_lanes(variables)
        if not self._is_spread() and not self._looped(variables, len(reductions)):
            with self._sweep(variables, len(reductions)) as visits:
                return self._absorbed(reductions, [None] * len(reductions), visits)
        registers: dict[object, Expr] = {}
        starts: dict[Expr, Expr] = {}
        states: list[State] = []
        for reduction in reductions:
            keys = [(reduction.attr[0], *reduction.args[: n + 1]) for n in range(len(reduction.args))]
            for key, start in zip(keys, reduction.attr[0].identity(reduction.args), strict=True):
                if key not in registers:
                    varies = frozenset().union(*(member.vars for member in key[1:]))
                    slot = self.schedule.held if self.schedule.held in varies else None
                    registers[key] = out.register(start.type, has_lanes or self.lane in varies, slot)
                    starts[registers[key]] = start
            states.append(tuple(registers[key] for key in keys))
        self._assign(starts)
        with self._sweep(variables, len(reductions), reductions) as visits:
            pairs = zip(states, self._absorbed(reductions, states, visits), strict=True)
            updates = {register: value for state, new in pairs for register, value in zip(state, new, strict=True)}
            if (
                self._is_spread() and not self.schedule.items
            ):  # loads go first, or a division's branch would hold them up
                for load in (expr for expr in ir.postorder(updates.values()) if expr.op == "load"):
                    out.value(load)
            self._assign(updates)
        return [self._gathered(r.attr[0], state, has_lanes) for r, state in zip(reductions, states, strict=True)]

    def _assign(self, updates: dict[Expr, Expr]) -> None:
        """Arrays are updated in a loop, after all that their elements share, and before the rest change."""
        held = self.schedule.held
        arrays = {register: value for register, value in updates.items() if held in register.vars}
        if held and arrays:
            for expr in ir.postorder(arrays.values(), lambda e: held not in e.vars):
                for shared in (arg for arg in expr.args if held not in arg.vars):
                    self.out.value(shared)
            with self.out.loop(held.extent) as index:
                self.out.assign(*(ir.substitute(list(side), {held: index}) for side in (arrays, arrays.values())))
        rest = [register for register in updates if register not in arrays]
        self.out.assign(rest, [updates[register] for register in rest])

    def _absorbed(self, reductions: Sequence[Expr], states: Sequence[State | None], visits: list[Visit]) -> list[State]:
        """Each state after the terms of one pass through the sweep's body."""
        members = [member for reduction in reductions for member in reduction.args]
        values = iter(self._resolved([value for at, _ in visits for value in ir.substitute(members, at)]))
        terms = [[r.attr[0].where(valid, [next(values) for _ in r.args]) for r in reductions] for _, valid in visits]
        return [
            reduction.attr[0].absorb(state, own, in_order=not self._is_spread())
            for reduction, state, own in zip(reductions, states, zip(*terms, strict=True), strict=True)
        ]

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
        for value in filter(self.out.can_compute, state):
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
        out.shared[value.type] = max(out.shared.get(value.type, 0), size)
        array, thread = f"shared_{value.type.value}", out.value(self.thread)
        out.for_lanes(value, f"{array}[{row}{thread}] = {text};")
        out.line(self.dialect.barrier)
        out.set(other, f"{array}[{row}({thread} ^ {distance})]")
        out.line(self.dialect.barrier)
        return other

    def _store(self, variables: Sequence[Expr], stores: Sequence[Store]) -> None:
        together = Stage((), (), tuple(stores), ())
        with self._sweep(variables, len(stores) if self.schedule.held is None else self.schedule.most_terms) as visits:
            placed = [
                store._replace(mask=store.mask & valid)
                for at, valid in visits
                for store in together.substituted(at).stores
            ]
            for store in placed:  # every load comes before any store, so that they are in flight together
                self.out.value(store.value)
            self.out.store_all(placed)

    def _is_spread(self) -> bool:
        """Whether a sweep is dealt out among lanes or threads, rather than run in order by one."""
        return self.schedule.team > 1 or (self.schedule.along_rows and self.schedule.width > 1)

    def _has_lanes(self, variables: Sequence[Expr]) -> bool:
        if not (variables and self.schedule.along_rows and self.schedule.width > 1):
            return False
        extent, width = memory_order(variables, self.moves)[-1].extent, self.schedule.width
        return ir.alignment(extent) % width == 0 or (bool(self.schedule.items) and extent.lo > width)

    def _looped(self, variables: Sequence[Expr], copies: int) -> Sequence[Expr]:
        """The leading vars, which get real loops. The rest are unrolled."""
        for count in range(len(variables), 0, -1):
            variable = variables[count - 1]
            copies *= variable.hi + 1
            is_long = variable.hi >= 16 or not variable.extent.is_const or variable in self.schedule.unrolled
            if copies > self.schedule.most_terms or is_long:
                return variables[:count]
        return ()

    @contextmanager
    def _sweep(self, variables: Sequence[Expr], copies: int, reductions: Sequence[Expr] = ()) -> Iterator[list[Visit]]:
        """Opens the loops of a sweep, and yields what one pass through their body visits."""
        with ExitStack() as loops:
            if not self._is_spread():
                looped = self._looped(variables, copies)
                is_trimmed = bool(reductions) and len(looped) == len(variables)
                places = [[loops.enter_context(self.out.loop(v.extent))] for v in looped[: len(looped) - is_trimmed]]
                if is_trimmed:
                    opened = {v: index for v, (index,) in zip(looped, places, strict=False)}
                    places.append(loops.enter_context(self._live_loop(ir.substitute(reductions, opened))))
                places += [[ir.const(n) for n in range(v.hi + 1)] for v in variables[len(looped) :]]
                yield [(dict(zip(variables, place, strict=True)), ir.TRUE) for place in itertools.product(*places)]
                return
            ordered = memory_order([v for v in variables if v not in self.schedule.unrolled], self.moves)
            own = [[(v, ir.const(n)) for n in range(v.hi + 1)] for v in variables if v not in ordered]
            width, lane = (self.schedule.width, self.lane) if self._has_lanes(variables) else (1, ir.ZERO)
            counts = [ir.ceildiv(v.extent, width) if v is ordered[-1] else v.extent for v in ordered]
            total, team = ir.volume(counts), self.schedule.team
            trips = ir.ceildiv(total, team)
            is_short = trips.is_const and trips.hi <= (1 if own else UNROLLED_TRIPS)
            if is_short:
                passes = [ir.const(trip) for trip in range(trips.hi)]
            else:
                at_once = self.schedule.at_once if reductions or not self.schedule.items else 1
                pragma = "" if own or at_once > 1 else self.dialect.long_loop
                trip = loops.enter_context(self.out.loop(ir.ceildiv(trips, at_once), pragma))
                passes = [trip * at_once + number for number in range(at_once)]
            visits = []
            for trip in passes:
                flat = trip * team + self.member
                place = ir.unravel(ir.apply("min", flat, total - 1), counts)
                is_valid = flat < total
                if width > 1:  # a CPU's last vector moves back, and a sum must not count its first lanes again
                    start, extent = place[-1] * width, ordered[-1].extent
                    place[-1] = (
                        ir.apply("min", start, extent - width) if ir.alignment(extent) % width else start
                    ) + lane
                    is_valid &= place[-1] >= start if reductions else ir.TRUE
                shared = dict(zip(ordered, place, strict=True))
                visits += [(shared | dict(rest), is_valid) for rest in itertools.product(*own)]
            yield visits

    @contextmanager
    def _live_loop(self, reductions: Sequence[Expr]) -> Iterator[list[Expr]]:
        """The innermost loop, less the ends that every mask rules out. Yields the places of one pass."""
        variable = reductions[0].attr[1][-1]
        extent, step = variable.extent, self.schedule.unrolled.get(variable, 1)
        ranges = [ir.live_range(reduction, [self.lane]) for reduction in reductions]
        begin = reduce(partial(ir.apply, "min"), dict.fromkeys(live.begin for live in ranges))
        end = reduce(partial(ir.apply, "max"), dict.fromkeys(live.end for live in ranges))
        with self.out.loop(extent // step, bounds=(begin // step, ir.ceildiv(end, step))) as index:
            yield [index * step + offset for offset in range(step)]
