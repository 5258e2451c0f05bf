"""On a GPU, a kernel starts at the end where the one before it stopped, since that data is still in the cache."""

from collections.abc import Sequence
from dataclasses import replace

from hipgraph.compiler.ir import Stage
from hipgraph.compiler.target import Target


def turn_about(stages: Sequence[Stage], target: Target) -> list[Stage]:
    if not (target.is_gpu and target.cache_bytes):
        return list(stages)
    turned, last = [], None  # the latest stage that moved enough to matter
    for stage in stages:
        if _bytes(stage) >= target.cache_bytes / 8:
            has_own_order = stage.nested_reductions and not stage.window  # attention starts with its longest tiles
            if last and not last.is_backward and not has_own_order and _follows(stage, last, target.cache_bytes):
                stage = replace(stage, is_backward=True)
            last = stage
        turned.append(stage)
    return turned


def _bytes(stage: Stage) -> int:
    return sum(buffer.tensor.nbytes for buffer in {*stage.reads, *stage.writes})


def _follows(stage: Stage, last: Stage, cache_bytes: int) -> bool:
    """Whether it reads a large buffer of `last`, whose start may have left the cache."""
    shared = {*last.reads, *last.writes}.intersection(stage.reads)
    return _bytes(last) > cache_bytes / 2 and any(buffer.tensor.nbytes >= cache_bytes / 16 for buffer in shared)
