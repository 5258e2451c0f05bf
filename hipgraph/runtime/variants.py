"""The builds of one plan. Most plans have one; other shapes and misaligned arrays may add more."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from hipgraph.errors import ExecutionError, NotSupportedError
from hipgraph.graph.layout import Shape
from hipgraph.graph.structure import GraphStructure
from hipgraph.plugin import HOST, WORKSPACE_SIZE_LIMIT, Device, GraphView, TensorInfo
from hipgraph.runtime.capacity import check_arrays_fit, check_parts_fit
from hipgraph.runtime.overrides import Reshaper, SizePattern
from hipgraph.runtime.partition import Part, build_parts
from hipgraph.runtime.recent import Recent
from hipgraph.runtime.schedule import Constants, Schedule
from hipgraph.runtime.selection import Assignment, assign, require_covered

K = TypeVar("K")
MAX_BUILDS = 16


@dataclass(eq=False)
class Variant:
    graph: GraphView
    parts: list[Part]
    constants: Constants
    schedules: Recent[Schedule] = field(default_factory=lambda: Recent(8))


class Variants:
    def __init__(self, graph: GraphStructure, view: GraphView, assignment: Assignment, uids: Sequence[int]) -> None:
        """`uids` are those of the caller's tensors, in slot order."""
        self.lock = threading.RLock()
        self.declared, self.assignment, self.uids = view, assignment, uids
        devices = (assignment.owners[node].device for node in view.nodes)
        self.device = next((device for device in devices if device is not HOST), HOST)
        self._reshaper = Reshaper(graph) if graph.is_override_shape_enabled else None
        self._pattern = SizePattern.of(view, *self._smaller_batch(graph)) if self._reshaper else None
        self._built: Recent[Variant] = Recent(MAX_BUILDS)
        self.first = self._build(view, frozenset())

    @property
    def kept(self) -> set[Variant]:
        return {self.first, *self._built.values()}

    @property
    def allows_overrides(self) -> bool:
        return self._reshaper is not None

    def reshaped(self, given: Mapping[int | None, Shape]) -> tuple[GraphView, tuple[int, ...]]:
        """The graph at the `given` shapes, and the launch arguments for them."""
        if not (self._reshaper and self._pattern):
            return self.declared, ()
        view = replace(self._reshaper.view(given), knobs=self.declared.knobs)
        while (arguments := self._pattern.arguments(view)) is None:
            self._pattern = self._pattern.refined(view)
        return view, arguments

    def variant(self, view: GraphView, misaligned: frozenset[int], homes: Sequence[Device]) -> Variant:
        """The build that runs `view` when the arrays of the `misaligned` uids are aligned only to an element."""
        has_same_ops = [node.op for node in view.nodes] == [node.op for node in self.declared.nodes]
        if has_same_ops and set(homes) <= {HOST, self.device} and self._takes_any_size(self.first.parts):
            general = self._build(self.declared, misaligned)
            if self._takes_any_size(general.parts):  # misalignment may have brought in another engine
                return general
        return self._build(view, misaligned)

    def _takes_any_size(self, parts: Sequence[Part]) -> bool:
        return all(p.owner.engine.takes_size_arguments and p.owner.device is self.device for p in parts)

    def _build(self, view: GraphView, misaligned: frozenset[int]) -> Variant:
        key = (self._pattern, misaligned, *(view.tensors[uid].shape for uid in self.uids))
        if key in self._built:
            return self._built[key]
        assignment = self.assignment
        if misaligned:
            view = _with_alignment(view, misaligned)
        if view is not self.declared:
            assignment = require_covered(view, assign(view, assignment.tiers))
        check_arrays_fit(view, self.device)
        parts = build_parts(self._pattern.applied(view) if self._pattern else view, assignment)
        if not (self._reshaper and view is self.declared) or self._takes_any_size(parts):  # or it may never be run
            check_parts_fit(view, parts)
        variant = Variant(view, parts, Constants.upload(parts))
        limit = view.knobs.get(WORKSPACE_SIZE_LIMIT.id)
        if limit is not None and (needed := self.workspace_size(variant)) > limit:
            raise NotSupportedError(
                f"the plan needs {needed:,} bytes of workspace, but {WORKSPACE_SIZE_LIMIT.id} is {limit:,}"
            )
        return self._built.keep(key, variant)

    def workspace_size(self, variant: Variant) -> int:
        """When the caller's arrays live on the plan's device."""
        homes = tuple(HOST if variant.graph.tensors[uid].is_runtime_scalar else self.device for uid in self.uids)
        with self.lock:
            return self.schedule(variant, homes).workspace_size

    def schedule(self, variant: Variant, homes: tuple[Device, ...]) -> Schedule:
        if homes in variant.schedules:
            return variant.schedules[homes]
        places = {variant.graph.tensors[uid]: home for uid, home in zip(self.uids, homes, strict=True)}
        device = next((home for home in homes if home is not HOST), self.device)
        return variant.schedules.keep(homes, Schedule(variant.parts, variant.constants, places, device))

    def _smaller_batch(self, graph: GraphStructure) -> list[GraphView]:
        """The graph at batch 1, if it has one. The batch is what callers vary most, so it is dynamic at once."""
        inputs = [tensor for tensor in graph.inputs if tensor.dim[0] > 1]
        if self._reshaper and inputs:
            for batched in ([t for t in inputs if t.dim[0] == inputs[0].dim[0]], inputs[:1]):
                with suppress(ExecutionError):
                    return [self._reshaper.view({t.uid: Shape((1, *t.dim[1:]), t.stride) for t in batched})]
        return []


def _with_alignment(view: GraphView, misaligned: frozenset[int]) -> GraphView:
    loose = {
        view.tensors[uid]: replace(view.tensors[uid], alignment=view.tensors[uid].data_type.itemsize)
        for uid in misaligned
    }

    def swapped(tensors: Mapping[K, TensorInfo]) -> dict[K, TensorInfo]:
        return {key: loose.get(tensor, tensor) for key, tensor in tensors.items()}

    return replace(
        view,
        nodes=tuple(replace(n, inputs=swapped(n.inputs), outputs=swapped(n.outputs)) for n in view.nodes),
        tensors=swapped(view.tensors),
        outputs=tuple(loose.get(tensor, tensor) for tensor in view.outputs),
        scalar_slots={loose.get(tensor, tensor): slot for tensor, slot in view.scalar_slots.items()},
    )
