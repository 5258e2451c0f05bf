"""Fusion from the reader's side: a map is recomputed where it is read, and never stored."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Stage, Type

# Limits on one kernel. They keep compile time, argument lists and recursion small.
MAX_BUFFERS = 24
MAX_SCALARS = 48  # with the buffers, they stay within the 1,024 bytes of arguments that OpenCL promises
MAX_EXPRESSIONS = 400
MAX_NODES = 256  # views add no expressions, and a chain of them would hand an ever longer list along
DECODING = 3  # operations in a dequantize node
CHEAP = 12  # operations that cost less than a trip through memory


def inline_maps(stages: Sequence[Stage]) -> list[Stage]:
    readers: dict[Buffer, list[Stage]] = {}
    for stage in stages:
        for buffer in stage.reads:
            readers.setdefault(buffer, []).append(stage)
    writers = Counter(buffer for stage in stages for buffer in stage.writes)
    definitions: dict[Buffer, Stage] = {}
    anchored: set[Buffer] = set()  # results of reductions, and of the maps that will ride on them
    kept = []
    for stage in stages:
        stage = _expanded(stage, definitions)
        result = stage.stores[0].buffer
        rides = any(buffer.size == result.size for buffer in anchored.intersection(stage.reads))
        is_map = stage.is_map
        is_free = is_map and not (result.is_external or result.is_pinned) and writers[result] == 1
        if is_free and _is_small(stage) and _pays(stage, readers[result], rides):
            definitions[result] = stage
            continue
        if rides or not is_map:
            anchored.update(stage.writes)
        kept.append(stage)
    return kept


def is_within_limits(stage: Stage, share: int = 1) -> bool:
    return (
        len(stage.reads) + len(stage.stores) <= MAX_BUFFERS // share
        and len(stage.exprs) <= MAX_EXPRESSIONS // share
        and len([e for e in stage.exprs if e.op == "param" and e.type is not Type.INDEX]) <= MAX_SCALARS // share
    )


def _is_small(stage: Stage) -> bool:
    return len(stage.nodes) < MAX_NODES and is_within_limits(stage, share=3)  # a reader may take in several


def _is_view(stage: Stage) -> bool:
    """A plain load at computed positions. A gather is not one: its positions are loads too."""
    return stage.stores[0].value.op in ("load", "const") and len(stage.loads) <= 1


def _pays(stage: Stage, readers: Sequence[Stage], rides: bool) -> bool:
    result = stage.stores[0].buffer
    if _is_view(stage):
        return True
    if any(reader.is_contraction for reader in readers):
        return False  # a contraction reads each element many times, and fastest straight from memory
    if (
        any(b.data_type.itemsize == 1 and b.size == result.size for b in stage.reads)
        and _cost(stage) <= DECODING
        and _bytes(stage.reads) < _bytes([result])
    ):
        return True  # bytes that stand for floats stay bytes in memory
    if rides:
        return False
    if len(readers) == 1 and stage.reads and _trips(readers[0]) <= result.size:
        return True  # nothing is computed twice
    is_parameter = all(result.size * 16 <= _trips(reader) for reader in readers)
    if is_parameter or not stage.reads or len(readers) == 1:
        return _cost(stage) <= CHEAP
    # For the two passes of one op, reading three inputs twice moves no more than storing their result would.
    is_one_op = len(readers) == 2 and readers[0].nodes == readers[1].nodes
    return is_one_op and _cost(stage) <= CHEAP and sum(buffer.size for buffer in stage.reads) < 4 * result.size


def _cost(stage: Stage) -> int:
    return sum(e.type is not Type.INDEX and e.op not in ("load", "const") for e in stage.exprs)


def _bytes(buffers: Sequence[Buffer]) -> int:
    return sum(buffer.size * buffer.data_type.itemsize for buffer in buffers)


def _trips(stage: Stage) -> int:
    sweeps = [stage.inner, *(reduction.attr[1] for reduction in stage.reductions)]
    return ir.points(stage.outer) * max(map(ir.points, sweeps))


def _expanded(stage: Stage, definitions: Mapping[Buffer, Stage]) -> Stage:
    sources = [definitions[buffer] for buffer in stage.reads if buffer in definitions]
    if not sources:
        return stage

    def expand(expr: Expr) -> Expr:
        if expr.op != "load" or expr.attr not in definitions:
            return expr
        (store,), (mask, *position) = definitions[expr.attr].stores, expr.args
        place = {a: p for a, p in zip(store.position, position, strict=True) if p is not a and not a.is_const}
        if mask is ir.TRUE:
            return ir.substitute([store.value], place)[0] if place else store.value
        (value,) = ir.substitute(ir.guarded([store.value], _MASK), place)
        return ir.select(mask, ir.substitute([value], {_MASK: mask})[0], 0)

    nodes = dict.fromkeys(chain(*[source.nodes for source in sources], stage.nodes))
    expanded = stage.with_roots(ir.rewrite(stage.roots, expand), tuple(nodes))
    expanded.borrow_exprs(sources)  # or each link of a chain would walk all those before it
    return expanded


# Stands in for the reader's mask while the definition's own vars, which may have the same names, are replaced.
_MASK = ir.node("register", Type.BOOL, attr="mask")
