"""Two matrix products of one shape whose results meet become one kernel, so that neither result is stored.

A residual block's shortcut and a gated linear layer are such pairs.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Stage
from hipgraph.compiler.passes.contraction import Contraction
from hipgraph.compiler.passes.inline import is_within_limits
from hipgraph.compiler.target import Target


def pair_products(stages: Sequence[Stage], target: Target) -> list[Stage]:
    """The stages that were taken in remain, with nothing that reads them."""
    loads = Counter(load.attr for stage in stages for load in stage.loads)
    sources: dict[Buffer, Stage] = {}
    result = []
    for stage in stages:
        if not stage.window and (product := Contraction.of(stage)):
            operands = ir.postorder([product.reduction])
            met = [load for load in stage.loads if load.attr in sources and load not in operands]
            paired = _paired(stage, met[0], sources[met[0].attr]) if met else None
            if paired and (products := Contraction.each_of(paired)) and target.pairs_products(products):
                stage = paired
            elif (
                stage.is_plain
                and len(stage.reductions) == 1
                and loads[stage.writes[0]] == 1
                and not stage.writes[0].is_external
            ):
                sources[stage.writes[0]] = stage
        result.append(stage)
    return result


def _paired(stage: Stage, load: Expr, source: Stage) -> Stage | None:
    mask, *position = load.args
    if mask is not ir.TRUE or not stage.visits_once(position):
        return None
    value = source.value_at(position, "other")
    paired = replace(stage.substituted({load: value}), nodes=tuple(dict.fromkeys(source.nodes + stage.nodes)))
    return paired if is_within_limits(paired) else None
