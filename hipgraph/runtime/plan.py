"""A built graph, and the three ways to call it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hipgraph.errors import ExecutionError
from hipgraph.graph.structure import GraphStructure
from hipgraph.plugin import HOST, Arguments, Device, GraphView, Memory, Stream, TensorInfo
from hipgraph.plugin.view import VECTOR_ALIGNMENT
from hipgraph.runtime import dlpack
from hipgraph.runtime.arrays import NUMPY, bad_argument, describe, in_kind_of
from hipgraph.runtime.binding import Bound, bind_array, is_dense
from hipgraph.runtime.discovery import describe_failure
from hipgraph.runtime.explain import explain, picture
from hipgraph.runtime.holding import Hold, hold_for
from hipgraph.runtime.keys import Directory, Results
from hipgraph.runtime.overlap import check_disjoint
from hipgraph.runtime.routing import Overrides, Route, Router
from hipgraph.runtime.schedule import Schedule
from hipgraph.runtime.selection import Assignment
from hipgraph.runtime.variants import Variants


class Plan:
    """Immutable, and safe to share between threads and streams. `Graph.build` makes one."""

    def __init__(
        self, graph: GraphStructure, view: GraphView, assignment: Assignment, rebuild: Callable[[], "Plan"]
    ) -> None:
        """`rebuild` is what is pickled."""
        self._rebuild = rebuild
        originals, count = [*graph.inputs, *graph.outputs], len(graph.inputs)
        uids = [tensor.uid for tensor in originals if tensor.uid is not None]
        tensors = [view.tensors[uid] for uid in uids]
        self._inputs = Directory("inputs", tensors[:count], originals[:count])
        self._outputs = Directory("outputs", tensors[count:], originals[count:])
        self._all = Directory("inputs and outputs", tensors, originals)
        self._scalars = [slot for slot, tensor in enumerate(tensors) if tensor.is_runtime_scalar]
        self._model = next((slot for slot in range(count) if not tensors[slot].is_runtime_scalar), None)
        self._variants = Variants(graph, view, assignment, uids)
        self._router = Router(self._variants, self._all, count, self._model)
        self._captured: set[Schedule] = set()  # kept for good, since the caller may replay their work at any time

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, (self._rebuild,)

    @property
    def inputs(self) -> Sequence[TensorInfo]:
        return self._inputs.tensors

    @property
    def outputs(self) -> Sequence[TensorInfo]:
        return self._outputs.tensors

    @property
    def device(self) -> Device:
        """The device that does the work; the first other than the host, if there are several."""
        return self._variants.device

    @property
    def engines(self) -> list[str]:
        """The names of the engines that run it, in order of first use."""
        return list(dict.fromkeys(part.owner.engine.name for part in self._variants.first.parts))

    @property
    def workspace_size(self) -> int:
        """The bytes of intermediates on the plan's device, when the arrays live there too."""
        return self._variants.workspace_size(self._variants.first)

    def explain(self) -> str:
        """Who runs which nodes, as which kernels, and why the others do not."""
        return explain(self._variants.first.parts, self._variants.assignment, self.workspace_size)

    def _repr_svg_(self) -> str:
        """The graph's picture, with each node's engine and the groups that are fused. Notebooks show it."""
        return picture(self._variants.first.graph, self._variants.first.parts)

    def __call__(
        self, /, *given: Any, stream: object = None, overrides: Overrides | None = None, **named: Any
    ) -> Results:
        """Runs the plan and returns new arrays, of the kind and on the device of the first input.

        Inputs come by name, as one mapping, or in the order of `plan.inputs`.
        """
        if len(given) == 1 and isinstance(given[0], Mapping):
            values = self._inputs.arrange((), given[0], named)
        else:
            values = self._inputs.arrange(given, named)
        handle = None if stream is None else self._stream(stream)
        arrays = [bind_array(t, value, handle, True) for t, value in zip(self._inputs.tensors, values, strict=True)]
        return Results(self._outputs, self.run(values, arrays, handle, overrides))

    def check(self, arrays: Sequence[Bound]) -> None:
        """Raises as a call with these inputs would."""
        self._router.route(arrays, None)

    def run(
        self, values: Sequence[Any], arrays: list[Bound], handle: Stream = None, overrides: Overrides | None = None
    ) -> list[Any]:
        """A call whose inputs are already in order and bound. It is for the core's own use."""
        route = self._router.route(arrays, overrides)
        kind, like = (NUMPY, None) if self._model is None else arrays[self._model][:2]
        hold, results = hold_for(route, values, arrays, handle), []
        for tensor in route.tensors[len(values) :]:
            try:
                results.append(kind.empty(tensor, like, handle))
            except Exception as error:
                raise ExecutionError(f"cannot allocate {tensor}: {describe_failure(error)}", "ALLOC_FAILED") from error
            arrays.append(Bound(kind, results[-1], *kind.inspect(results[-1])))
        self._launch(route, arrays, *self._operands(route, arrays), handle, None, hold)
        if self._model is not None and like is not values[self._model]:
            if handle is not None:  # DLPack hands results over on the current stream, not on this one
                route.schedule.device.synchronize(handle)
            results = [in_kind_of(values[self._model], result) for result in results]
        return results

    def execute(
        self,
        arrays: Mapping[Any, Any],
        workspace: Any = None,
        *,
        stream: object = None,
        overrides: Overrides | None = None,
    ) -> None:
        """Runs the plan on the caller's input and output arrays."""
        self._launch(*self._checked(arrays, workspace, stream, overrides))

    def bind(
        self,
        arrays: Mapping[Any, Any],
        workspace: Any = None,
        *,
        stream: object = None,
        overrides: Overrides | None = None,
    ) -> Callable[[], None]:
        """Checks the arguments of `execute` once. The callable reads the arrays' contents on each call."""
        checked = self._checked(arrays, workspace, stream, overrides)
        call = partial(self._launch, *checked)
        # The launch has only their addresses.
        call.keeps_alive = stream, [bound.kind.anchor(bound.array) for bound in checked[1]]  # type: ignore[attr-defined]
        return call

    def _checked(
        self, arrays: Mapping[Any, Any], workspace: Any, stream: object, overrides: Overrides | None
    ) -> tuple[Any, ...]:
        """The arguments of `_launch`."""
        if not isinstance(arrays, dict) and not isinstance(arrays, Mapping):  # the first test is much the faster
            raise bad_argument(f"expected a mapping from tensors, uids or names to arrays, got {type(arrays).__name__}")
        handle = None if stream is None else self._stream(stream)
        values = self._all.arrange((), arrays)
        bound = [bind_array(t, value, handle) for t, value in zip(self._all.tensors, values, strict=True)]
        route = self._router.route(bound, overrides)
        first_output = len(self._inputs.tensors)
        check_disjoint(route.tensors, bound, first_output)
        for slot in range(first_output, len(bound)):
            if bound[slot].array is not values[slot] and dlpack.is_read_only(values[slot], bound[slot].kind, handle):
                cause = "the array is read-only, or exports only a copy"
                raise bad_argument(f"tensor {route.tensors[slot]} is an output, but {cause}")
        operands = self._operands(route, bound)
        scratch = None if workspace is None else self._workspace(workspace, route, bound, handle)
        if scratch:
            values, bound = [*values, workspace], [*bound, scratch]
        return route, bound, *operands, handle, scratch, hold_for(route, values, bound, handle)

    def _stream(self, stream: object) -> Stream:
        devices = (self.device, *self._variants.assignment.devices.values())
        return next((device for device in devices if device is not HOST), HOST).stream(stream)

    def _workspace(self, workspace: Any, route: Route, arrays: Sequence[Bound], stream: Stream) -> Bound | None:
        """The checked workspace, or None for a call that needs more than `workspace_size` and does not get it."""
        device, tensor = describe(workspace)
        tensor = replace(tensor, name="workspace")
        bound = bind_array(tensor, workspace, stream)
        if device != self.device.id:
            raise bad_argument(f"the workspace is on device {device}, but the plan runs on {self.device.id}")
        nbytes = 0 if 0 in tensor.dim else tensor.nbytes
        is_writable = bound.form[4] and (
            bound.array is workspace or not dlpack.is_read_only(workspace, bound.kind, stream)
        )
        if nbytes and not (is_dense(tensor.shape) and is_writable and bound.address % VECTOR_ALIGNMENT == 0):
            raise bad_argument(f"the workspace must be writable, dense and aligned to {VECTOR_ALIGNMENT} bytes")
        suffices = route.schedule.device is self.device and nbytes >= route.schedule.workspace_size
        if not suffices and nbytes < self.workspace_size:
            raise bad_argument(f"the workspace has {nbytes:,} bytes, but the plan needs {self.workspace_size:,}")
        if not (suffices and nbytes):
            return None
        check_disjoint([*route.tensors, tensor], [*arrays, bound], len(arrays))
        return bound

    def _operands(self, route: Route, arrays: Sequence[Bound]) -> tuple[list[Memory], Arguments]:
        memories = [bound.memory for bound in arrays]
        for slot in route.recast:
            memories[slot] = HOST.place(memories[slot], 0, route.tensors[slot])
        if not self._scalars:
            return memories, route.sizes  # the same object each time, so launchers see that nothing has changed
        return memories, (*[memories[slot].item() for slot in self._scalars], *route.sizes)

    def _launch(
        self,
        route: Route,
        arrays: Sequence[Bound],
        memories: Sequence[Memory],
        arguments: Arguments,
        stream: Stream,
        workspace: Bound | None,
        hold: Hold | None,
    ) -> None:
        schedule = route.schedule
        if stream is None:
            leader = None if route.leader is None else arrays[route.leader]
            stream = leader.kind.current_stream(leader.array) if leader else schedule.device.stream(None)
        schedule.run(memories, arguments, stream, (workspace.address, workspace.memory) if workspace else None)
        if schedule.is_captured:
            self._captured.add(schedule)
        if hold:
            hold.extend(stream)
