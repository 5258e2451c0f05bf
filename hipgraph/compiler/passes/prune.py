"""Drops the stores that nothing reads."""

from collections.abc import Sequence
from dataclasses import replace

from hipgraph.compiler.ir import Buffer, Stage


def prune(stages: Sequence[Stage]) -> list[Stage]:
    needed: set[Buffer] = set()
    live = []
    for stage in reversed(stages):
        stores = [store for store in stage.stores if store.buffer.is_external or store.buffer in needed]
        if stores:
            live.append(stage if len(stores) == len(stage.stores) else replace(stage, stores=tuple(stores)))
            needed.update(live[-1].reads)
    return live[::-1]
