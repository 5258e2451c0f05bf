"""The compiler that every device shares. A provider gives it a Target and a Dialect, and launches its kernels."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from hipgraph.compiler.codegen.dialect import Dialect
from hipgraph.compiler.codegen.nest import render
from hipgraph.compiler.ir import Stage, once_per_form
from hipgraph.compiler.kernel import Kernel, kernel_name
from hipgraph.compiler.lowering import RULES, lower
from hipgraph.compiler.passes.chain import Chain
from hipgraph.compiler.passes.compensate import compensate
from hipgraph.compiler.passes.contraction import Contraction
from hipgraph.compiler.passes.dots import pack_dots
from hipgraph.compiler.passes.feed import feed_windows
from hipgraph.compiler.passes.flatten import flatten
from hipgraph.compiler.passes.fold import fold_constants
from hipgraph.compiler.passes.inline import inline_maps
from hipgraph.compiler.passes.join import join_stages
from hipgraph.compiler.passes.pair import pair_products
from hipgraph.compiler.passes.prune import prune
from hipgraph.compiler.passes.split import split_reductions
from hipgraph.compiler.passes.turn import turn_about
from hipgraph.compiler.passes.widen import widen_products
from hipgraph.compiler.scheduling.choice import choose_schedule
from hipgraph.compiler.target import Target, WeightLayout
from hipgraph.plugin import GraphView
from hipgraph.plugin.cache import cached
from hipgraph.plugin.parallel import in_parallel

__all__ = [
    "ATTRIBUTE_TYPES",
    "Chain",
    "Contraction",
    "Dialect",
    "Kernel",
    "Target",
    "WeightLayout",
    "c_kernel",
    "cached",
    "fused_stages",
    "in_parallel",
    "kernels_for",
]

ATTRIBUTE_TYPES = frozenset(RULES)


def fused_stages(part: GraphView, target: Target) -> list[Stage]:
    """The part as one stage for each kernel, in order."""
    stages = fold_constants(prune(lower(part, target)), target)
    stages = split_reductions(inline_maps(stages), target)
    stages = pair_products(feed_windows(prune(join_stages(stages)), target), target)
    stages = turn_about(widen_products(prune(stages), target), target)
    flat = once_per_form(stages, lambda stage: flatten(compensate(stage, target)))
    return [pack_dots(stage, target) for stage in flat]


def c_kernel(stage: Stage, target: Target, dialect: Dialect) -> Kernel:
    while (kernel := render(stage, choose_schedule(stage, target), dialect)).local_bytes > target.local_bytes:
        target = replace(target, max_threads=kernel.threads // 2)
    return kernel


def kernels_for(stages: Iterable[Stage], write: Callable[[Stage], Kernel]) -> list[Kernel]:
    """A kernel for each stage. `write` is called once for those that differ only in their tensors."""
    written: dict[Hashable, Kernel] = {}
    kernels = []
    for stage in stages:
        if (kernel := written.get(key := (kernel_name(stage), stage.form))) is None:
            kernel = written[key] = write(stage)
        kernels.append(kernel.reused_for(stage))
    return kernels
