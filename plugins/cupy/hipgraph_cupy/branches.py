"""Finds which steps of a recording may run side by side."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hipgraph.plugin import Step, TensorInfo

REACH = 8  # a step starts only after all that come this much earlier, which keeps the search linear

Span = tuple[int, int]


class _Footprint(NamedTuple):
    writes: list[Span]
    touches: list[Span]

    def meets(self, other: "_Footprint") -> bool:
        return _overlap(self.writes, other.touches) or _overlap(other.writes, self.touches)


def predecessors(
    steps: Sequence[Step], owned: Mapping[TensorInfo, int], borrowed: Mapping[TensorInfo, int]
) -> list[list[int]]:
    """For each step, the fewest that it must wait for. Tensors of the arena share bytes, so those count."""

    def span(tensor: TensorInfo) -> Span:
        if tensor in borrowed:  # its address may change, but an output shares no element with another array
            return -borrowed[tensor] - 1, -borrowed[tensor]
        return owned[tensor], owned[tensor] + tensor.nbytes

    prints = [_Footprint([*map(span, step.writes)], [*map(span, (*step.reads, *step.writes))]) for step in steps]
    waits: list[list[int]] = []
    ancestors: list[set[int]] = []  # the recent ones
    for number, own in enumerate(prints):
        waits.append([])
        known: set[int] = set()
        recent = range(max(0, number - 2 * REACH + 1), number)
        for earlier in reversed(recent):
            if earlier not in known and (number - earlier >= REACH or own.meets(prints[earlier])):
                waits[-1].append(earlier)
                known |= {earlier, *ancestors[earlier]}
        ancestors.append(known.intersection(recent))
    return waits


def _overlap(these: Sequence[Span], those: Sequence[Span]) -> bool:
    return any(start < other_end and other_start < end for start, end in these for other_start, other_end in those)
