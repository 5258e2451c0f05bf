"""Lays tensors with known lifetimes into one block."""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

from hipgraph.plugin import TensorInfo

ALIGNMENT = 256


class Arena(NamedTuple):
    offsets: dict[TensorInfo, int]
    nbytes: int


def plan_arena(uses: Sequence[Sequence[TensorInfo]]) -> Arena:
    """`uses` lists the tensors that each step touches. Two share bytes only if their lifetimes are apart."""
    last_use = {tensor: step for step, tensors in enumerate(uses) for tensor in tensors}
    offsets: dict[TensorInfo, int] = {}
    holes: list[tuple[int, int]] = []  # (start, end), in order, none touching another
    top = 0
    for step, tensors in enumerate(uses):
        for tensor in sorted(tensors, key=_room, reverse=True):
            if tensor not in offsets:
                offsets[tensor] = _take(holes, _room(tensor), top)
                top = max(top, offsets[tensor] + _room(tensor))
        for tensor in dict.fromkeys(tensors):
            if last_use[tensor] == step:
                _release(holes, offsets[tensor], offsets[tensor] + _room(tensor))
    return Arena(offsets, top)


def _room(tensor: TensorInfo) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT


def _take(holes: list[tuple[int, int]], nbytes: int, top: int) -> int:
    """The start of the tightest hole that fits. If none does, the block grows at its end."""
    fits = [(end - start, place) for place, (start, end) in enumerate(holes) if end - start >= nbytes]
    if not fits:
        return holes.pop()[0] if holes and holes[-1][1] == top else top
    size, place = min(fits)
    start, end = holes[place]
    holes[place : place + 1] = [(start + nbytes, end)] if size > nbytes else []
    return start


def _release(holes: list[tuple[int, int]], start: int, end: int) -> None:
    place = bisect(holes, (start, end))
    if place < len(holes) and holes[place][0] == end:
        end = holes.pop(place)[1]
    if place and holes[place - 1][1] == start:
        place -= 1
        start = holes.pop(place)[0]
    holes.insert(place, (start, end))
