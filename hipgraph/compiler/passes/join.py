"""Fusion from the writer's side: a stage joins the kernel that makes its input, and takes it from registers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Stage, Store
from hipgraph.compiler.passes.inline import is_within_limits


@dataclass(eq=False)
class _Kernel:
    stage: Stage
    needs: list["_Kernel"]
    priority: tuple[int, int]  # above that of every kernel it needs, which rules out cycles


def join_stages(stages: Sequence[Stage]) -> list[Stage]:
    kernels: list[_Kernel] = []
    writer: dict[Buffer, _Kernel] = {}
    reader: dict[Buffer | None, _Kernel] = {}  # the latest kernel that has this as its largest input
    for stage in stages:
        needs = list(dict.fromkeys(writer[b] for b in (*stage.reads, *stage.writes) if b in writer))
        host = max(needs, key=lambda kernel: kernel.priority, default=None)
        priority = (host.priority[0] + 1 if host else 0, len(kernels))
        largest = max(stage.reads, key=lambda buffer: buffer.size, default=None)
        joined = host and _joined(host.stage, stage)
        sibling = reader.get(largest)
        if not (joined and is_within_limits(joined)) and sibling and (not host or host.priority < sibling.priority):
            host, joined = sibling, _side_by_side(sibling.stage, stage)
        if host and joined and is_within_limits(joined):
            host.stage = joined
            host.needs += [kernel for kernel in needs if kernel is not host]
        else:
            host = reader[largest] = _Kernel(stage, needs, priority)
            kernels.append(host)
        writer.update(dict.fromkeys(stage.writes, host))
    return [kernel.stage for kernel in _in_order(kernels)]


def _in_order(kernels: Sequence[_Kernel]) -> list[_Kernel]:
    """As close to the graph's order as the needs allow, which keeps lifetimes short."""
    done: dict[_Kernel, None] = {}
    stack = list(reversed(kernels))
    while stack:
        waiting = [kernel for kernel in stack[-1].needs if kernel not in done]
        if waiting:
            stack += waiting
        else:
            done[stack.pop()] = None
    return list(done)


def _side_by_side(host: Stage, guest: Stage) -> Stage | None:
    """Two stages with the same loops and the same input, as one that reads it once."""
    loops = [(s.outer, s.inner, {reduction.attr[1] for reduction in s.reductions}) for s in (host, guest)]
    if loops[0] != loops[1] or host.is_contraction or guest.is_contraction or set(host.loads).isdisjoint(guest.loads):
        return None
    if host.scatters or guest.scatters or any(buffer.is_pinned for buffer in (*host.writes, *guest.writes)):
        return None
    return replace(host, stores=host.stores + guest.stores, nodes=tuple(dict.fromkeys(host.nodes + guest.nodes)))


def _joined(host: Stage, guest: Stage) -> Stage | None:
    """One stage that does both, if every point of the guest needs only what one point of the host makes."""
    made = {store.buffer: store for store in host.stores}
    loads = [load for load in guest.loads if load.attr in made]
    if guest.is_contraction or host.scatters or guest.scatters:
        return None
    if any(load.args[0] is not ir.TRUE for load in loads):
        return None
    place = _placement(guest, loads, made)
    if place is None:
        return None
    covered = {variable for position in place.values() for variable in position.vars}
    if guest.reductions and not (host.reductions or host.inner):  # a map turns into the first sweep over the rows
        inner = tuple(v for v in host.outer if v not in covered)
        host = replace(host, outer=tuple(v for v in host.outer if v in covered), inner=inner)
    extra = [axis for axis in guest.outer if axis not in place]
    if not covered >= set(host.outer) or not _suits(host, guest, extra, covered):
        return None
    sweep = [ir.var(f"j{number}", axis.extent) for number, axis in enumerate(extra)]
    place |= dict(zip(extra, sweep, strict=True))
    mask = ir.every(dict.fromkeys(made[load.attr].mask for load in loads))
    guest = guest.substituted(place)
    values = {load: _forwarded(load, made[load.attr], host) for load in guest.loads if load.attr in made}
    if None in values.values():
        return None
    guest = _fed(guest, {load: value for load, value in values.items() if value is not None}, mask)
    if any(not reduction.vars <= set(host.outer) for reduction in set(guest.reductions) - set(host.reductions)):
        return None
    return Stage(
        host.outer,
        tuple(dict.fromkeys((*host.inner, *guest.inner, *sweep))),
        (*host.stores, *(store._replace(mask=store.mask & mask) for store in guest.stores)),
        tuple(dict.fromkeys(host.nodes + guest.nodes)),
        host.is_contraction,
        host.window,
    )


def _fed(guest: Stage, values: dict[Expr, Expr], mask: Expr) -> Stage:
    """The host's values in place of loads. Its mask guards the guest's other loads, but must not copy the host's."""
    if mask is ir.TRUE:
        return guest.substituted(values)
    holes = {load: ir.node("register", load.type, attr=f"hole{number}") for number, load in enumerate(values)}
    filled = {holes[load]: value for load, value in values.items()}
    return guest.substituted(holes).mapped(lambda roots: ir.guarded(roots, mask)).substituted(filled)


def _placement(guest: Stage, loads: Sequence[Expr], made: dict[Buffer, Store]) -> dict[Expr, Expr] | None:
    """The guest's axes in terms of the host's vars, such that the host visits each of their points."""
    place: dict[Expr, Expr] = {}
    for load in loads:
        for mine, theirs, dim in zip(load.args[1:], made[load.attr].position, load.attr.dims, strict=True):
            if mine in guest.outer and mine.extent is dim:
                place.setdefault(mine, theirs)
    variables = [variable for position in place.values() for variable in position.vars]
    return place if len(variables) == len(set(variables)) else None


def _suits(host: Stage, guest: Stage, extra: Sequence[Expr], covered: set[Expr]) -> bool:
    """Whether the loops that the guest adds fit the host's schedule."""
    sweeps = [sweep for sweep in (extra, *(r.attr[1] for r in guest.reductions)) if sweep]
    if not (sweeps or guest.inner):
        return True
    if host.is_contraction or host.nested_reductions or not covered <= set(host.outer) or (extra and guest.inner):
        return False
    rows = [reduction.attr[1] for reduction in host.reductions] or [host.inner]
    return all(ir.points(sweep) == ir.points(rows[0]) for sweep in sweeps)


def _forwarded(load: Expr, store: Store, host: Stage) -> Expr | None:
    """The stored value as `load` sees it. An inner var may be rebound, since that only repeats arithmetic."""
    rebound = {}
    for mine, theirs in zip(load.args[1:], store.position, strict=True):
        if mine is not theirs:
            if theirs not in host.inner or store.mask is not ir.TRUE:
                return None
            rebound[theirs] = mine
    return ir.substitute([store.value], rebound)[0]
