"""Fusion into a window kernel: it computes the pixels under its tile from the 1x1 convolution that makes them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Stage
from hipgraph.compiler.passes.contraction import Contraction
from hipgraph.compiler.passes.inline import is_within_limits
from hipgraph.compiler.target import Target


def feed_windows(stages: Sequence[Stage], target: Target) -> list[Stage]:
    """The stages that were taken in remain, with nothing that reads them."""
    loads = Counter(load.attr for stage in stages for load in stage.loads)
    sources: dict[Buffer, Stage] = {}
    result = []
    for stage in stages:
        contraction = Contraction.of(stage) if stage.window else None
        source = sources.get(contraction.left.attr) if contraction and contraction.left.op == "load" else None
        fed = _fed(stage, contraction, source) if contraction and source else None
        result.append(fed if fed and fed.window and target.has_window_kernel(fed.window) else stage)
        image = stage.writes[0]
        if Contraction.of(stage) and stage.is_plain and loads[image] == 1 and not (image.is_external or stage.window):
            sources[image] = stage
    return result


def _fed(stage: Stage, contraction: Contraction, source: Stage) -> Stage | None:
    window, (mask, *position) = stage.window, contraction.left.args
    if not window or len(source.reductions) != 1:
        return None
    value = source.value_at(position, "source")
    (product,) = (expr for expr in ir.postorder([value]) if expr.op == "reduce")
    (depth, *others), (pixels, weights, *_) = product.attr[1], product.args[0].args
    if others or not depth.extent.is_const:
        return None
    if any(side.op != "load" or side.attr.data_type is not window.data_type for side in (pixels, weights)):
        return None
    total = ir.node("register", product.type, attr="total")  # a constant could simplify a selection away
    (epilogue,) = ir.substitute([value], {ir.picks(product)[0]: total})
    channels = {window.group, window.channel}
    if not (channels.isdisjoint(pixels.vars | mask.vars) and weights.vars | epilogue.vars <= {*channels, depth}):
        return None
    if any(expr.op == "load" and total in ir.postorder([expr]) for expr in ir.postorder([epilogue])):
        return None  # the kernel loads the epilogue's operands before it sums
    image = ir.select(mask, ir.substitute([value], {pixels: ir.guarded([pixels], mask)[0]})[0], 0)
    fed = stage.substituted({contraction.left: image})
    fed = replace(fed, nodes=tuple(dict.fromkeys(source.nodes + stage.nodes)), window=window._replace(source=depth))
    return fed if is_within_limits(fed) else None
