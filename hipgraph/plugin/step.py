"""The units of work that engines build and the core orders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hipgraph.graph.tensor import Scalar
from hipgraph.plugin.view import NodeInfo, TensorInfo

Memory = Any  # a device's handle on one tensor's bytes, starting at their lowest address
Stream = Any  # a device's handle on a queue of work; None if it has only one
Arguments = Sequence[Scalar]  # one call's run-time scalars and sizes, by slot
Runner = Callable[[Sequence[Memory], Arguments, Stream], None]


class Launcher:
    """Turns consecutive steps into one callable. A provider subclasses it to batch or capture launches."""

    def record(
        self, steps: Sequence["Step"], owned: Mapping[TensorInfo, Memory], borrowed: Mapping[TensorInfo, int]
    ) -> Runner:
        """Called once for each context, so the runner is never used by two threads at a time.

        Tensors in `owned` never move. Those in `borrowed` are the caller's: their handles are at the
        given places in the runner's first argument, and may differ on each call.
        """

        def run(memories: Sequence[Memory], arguments: Arguments, stream: Stream) -> None:
            memory = {**owned, **{tensor: memories[slot] for tensor, slot in borrowed.items()}}
            for step in steps:
                step.work(memory, stream)

        return run


DIRECT = Launcher()


@dataclass(frozen=True, eq=False)
class Step:
    """Work that touches only the tensors it declares.

    The core uploads a read tensor that has `data`, and finds room in the arena for any other that is
    not the caller's. Scratch is a tensor that a step writes and no later step reads.
    """

    label: str  # shown by Plan.explain()
    reads: Sequence[TensorInfo]
    writes: Sequence[TensorInfo]
    work: Any  # for the default launcher, work(memory: Mapping[TensorInfo, Memory], stream)
    launcher: Launcher = DIRECT
    nodes: Sequence[NodeInfo] = ()  # those whose work it does, which drawings show as one group
    # If `work` finds its own room for intermediates: the tensors of each of its phases, to check that they will fit.
    phases: Sequence[Sequence[TensorInfo]] = ()
