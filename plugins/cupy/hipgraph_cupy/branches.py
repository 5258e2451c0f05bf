"""Finds which steps may run side by side, and keeps the arena from putting them in each other's way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from hipgraph.plugin import Step, TensorInfo

REACH = 8  # a step starts only after all that come this much earlier, which bounds the memory and the search


@dataclass(frozen=True, eq=False)
class Holding(Step):
    """The last of its `reads` are only there to keep their bytes, for earlier steps that may still be running."""

    held: int = 0


def keeping_bytes(steps: Sequence[Step]) -> list[Step]:
    """The same steps, such that no two which could run side by side get the same bytes of the arena."""

    def meets(these: Sequence[TensorInfo], those: Sequence[TensorInfo]) -> bool:
        return not set(these).isdisjoint(those)

    result = []
    for step, (_, beside) in zip(steps, _ordered(steps, meets), strict=True):
        held = dict.fromkeys(tensor for other in beside for tensor in _touched(steps[other]) if tensor.data is None)
        result.append(replace(Holding(**vars(step)), reads=[*step.reads, *held], held=len(held)) if held else step)
    return result


def predecessors(steps: Sequence[Step], addresses: Mapping[TensorInfo, int]) -> list[list[int]]:
    """For each step, the fewest that it must wait for. `addresses` leaves out the caller's arrays.

    Those may move, but an output shares no element with another.
    """

    def overlaps(a: TensorInfo, b: TensorInfo) -> bool:
        return a is b or (a in addresses and b in addresses and -a.nbytes < addresses[a] - addresses[b] < b.nbytes)

    return [waits for waits, _ in _ordered(steps, lambda *sides: any(overlaps(*pair) for pair in product(*sides)))]


def _ordered(steps: Sequence[Step], meets: Callable[..., bool]) -> Iterator[tuple[list[int], list[int]]]:
    """For each step, the earlier ones that it waits for directly, and those that it does not wait for at all."""
    touched, ancestors = [*map(_touched, steps)], dict[int, set[int]]()
    for number, step in enumerate(steps):
        waits, known, recent = [], set[int](), range(max(0, number - 2 * REACH + 1), number)
        for other in reversed(recent):
            if other not in known and (
                number - other >= REACH
                or meets(steps[other].writes, touched[number])
                or meets(step.writes, touched[other])
            ):
                waits.append(other)
                known |= {other, *ancestors[other]}
        ancestors[number] = known.intersection(recent)
        ancestors.pop(number - 2 * REACH, None)
        yield waits, [other for other in recent if other not in known]


def _touched(step: Step) -> list[TensorInfo]:
    return [*step.reads[: len(step.reads) - (step.held if isinstance(step, Holding) else 0)], *step.writes]
