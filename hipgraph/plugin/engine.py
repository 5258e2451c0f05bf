"""Engines: what they are asked, and what they answer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hipgraph.graph.data_type import STANDARD_TYPES, DataType
from hipgraph.graph.engine_id import engine_id
from hipgraph.graph.node import Op
from hipgraph.plugin.device import HOST, Device
from hipgraph.plugin.knob import Knob
from hipgraph.plugin.step import Step
from hipgraph.plugin.view import GraphView, NodeInfo


@dataclass(frozen=True)
class Support:
    """An engine's answer about one node. It is true if the engine accepts."""

    rank: int | None
    reason: str = ""
    group: tuple[NodeInfo, ...] = ()

    @classmethod
    def yes(cls, rank: int, group: Sequence[NodeInfo] = ()) -> "Support":
        """The highest rank wins: numpy has 0, opencl 50, cupy 100. A `group` is taken whole or not at all."""
        return cls(rank, group=tuple(group))

    @classmethod
    def no(cls, reason: str) -> "Support":
        return cls(None, reason)

    def __bool__(self) -> bool:
        return self.rank is not None

    def __str__(self) -> str:
        return "yes" if self else f"no: {self.reason}"


class Engine(ABC):
    name: str
    attribute_types: Collection[type[Op]]  # it is asked only about nodes of these types
    data_types: Collection[DataType] = STANDARD_TYPES  # and whose tensors have these types
    device_families: Collection[str] | None = None  # what its device ids start with, so that it is not woken in vain
    takes_size_arguments: bool = False  # if not, it is built anew for each overridden shape
    knobs: Sequence[Knob] = ()  # `support` and `build` find their values in the view's `knobs`
    guest_of: str | None = None  # an engine whose devices it shares; it then defines `devices_among`, not `devices`

    @property
    def id(self) -> int:
        return engine_id(self.name)

    def devices(self) -> Sequence[Device]:
        """Where it can run, best first. If nowhere, it raises an error that says why."""
        return [HOST]

    def find_device(self, wish: object) -> Device | None:
        """The device meant by a `device=`, or by an array's id, that is not listed. None if it is not this engine's.

        `wish` is text in one of `device_families`, or any other object. A bad one of its own raises a HipgraphError.
        """
        return None

    def device_name(self, device: Device) -> str:
        """For `hipgraph engines`. A shared device, such as the host, cannot say what this engine drives it with."""
        return device.name

    def devices_among(self, offered: Sequence[Device]) -> Sequence[Device]:
        """For a guest: those of the other engine's devices where it can run."""
        return offered

    def library_versions(self) -> object:
        """What its speed depends on, beside its own package. Tunings are remembered by the repr of this."""
        return ()

    def highest_rank(self, node: NodeInfo, graph: GraphView) -> float:
        """A limit on the rank that `support` may answer. It is asked only where that could win."""
        return math.inf

    def knows(self, op: Op) -> bool:
        """Whether it is asked about such nodes at all."""
        return type(op) in self.attribute_types

    @abstractmethod
    def support(self, node: NodeInfo, graph: GraphView, device: Device) -> Support:
        """Whether it will run `node` on `device`. It must then compute exactly what the node means."""

    @abstractmethod
    def build(self, part: GraphView, device: Device) -> Sequence[Step]:
        """The steps, in order, that write `part.outputs`."""
