"""Lays tensors with known lifetimes into as few blocks as a device allows."""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

from hipgraph.plugin import TensorInfo

ALIGNMENT = 256


class Arena(NamedTuple):
    offsets: dict[TensorInfo, int]
    nbytes: int


def plan_arenas(uses: Sequence[Sequence[TensorInfo]], limit: float = math.inf) -> list[Arena]:
    """`uses` lists the tensors that each step touches. Two share bytes only if their lifetimes are apart.

    An arena is larger than `limit` only if one tensor is.
    """
    orders = [uses, uses[::-1]] if len(uses) > 2 else [uses]  # holes that one direction leaves, the other often fills
    return min((_laid_out(order, limit) for order in orders), key=lambda arenas: sum(arena.nbytes for arena in arenas))


def _laid_out(uses: Sequence[Sequence[TensorInfo]], limit: float) -> list[Arena]:
    last_use = {tensor: step for step, tensors in enumerate(uses) for tensor in tensors}
    homes: dict[TensorInfo, _Block] = {}
    blocks: list[_Block] = []
    for step, tensors in enumerate(uses):
        for tensor in sorted(tensors, key=_room, reverse=True):
            if tensor not in homes:
                room = _room(tensor)
                block = next((block for block in blocks if block.start_for(room) + room <= limit), None)
                if block is None:
                    blocks.append(block := _Block())
                homes[tensor], block.offsets[tensor] = block, block.take(room)
        for tensor in dict.fromkeys(tensors):
            if last_use[tensor] == step:
                start = homes[tensor].offsets[tensor]
                homes[tensor].release(start, start + _room(tensor))
    return [Arena(block.offsets, block.top) for block in blocks]


def _room(tensor: TensorInfo) -> int:
    return max(-(-tensor.nbytes // ALIGNMENT), 1) * ALIGNMENT


class _Block:
    """A best-fit allocator. Holes never touch, and are found by start, end or size with no scan."""

    def __init__(self) -> None:
        self.top = 0
        self.offsets: dict[TensorInfo, int] = {}
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._by_size: list[tuple[int, int]] = []  # (size, start), in order

    def start_for(self, nbytes: int) -> int:
        """The start of the tightest hole that fits. If none does, the block grows at its end."""
        place = bisect_left(self._by_size, (nbytes, 0))
        return self._by_size[place][1] if place < len(self._by_size) else self._start_of.get(self.top, self.top)

    def take(self, nbytes: int) -> int:
        start = self.start_for(nbytes)
        if start in self._end_of and (end := self._fill(start)) > start + nbytes:
            self.release(start + nbytes, end)
        self.top = max(self.top, start + nbytes)
        return start

    def release(self, start: int, end: int) -> None:
        if end in self._end_of:
            end = self._fill(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._fill(start)
        self._end_of[start], self._start_of[end] = end, start
        insort(self._by_size, (end - start, start))

    def _fill(self, start: int) -> int:
        """Forgets the hole at `start`, and returns its end."""
        end = self._end_of.pop(start)
        del self._start_of[end], self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end
