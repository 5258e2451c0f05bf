"""A built graph, and the three ways to call it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hipgraph.errors import ExecutionError, InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.layout import Shape
from hipgraph.graph.structure import GraphStructure
from hipgraph.graph.tensor import integers
from hipgraph.plugin import HOST, Device, GraphView, Memory, Stream, TensorInfo
from hipgraph.plugin.view import VECTOR_ALIGNMENT
from hipgraph.runtime.arrays import NUMPY, bad_argument, describe, in_kind_of
from hipgraph.runtime.binding import (
    Bound,
    Directory,
    Key,
    Results,
    bind_array,
    check_disjoint,
    check_fit,
    checked_shape,
    fits,
)
from hipgraph.runtime.discovery import describe_failure
from hipgraph.runtime.explain import explain
from hipgraph.runtime.overrides import check_override
from hipgraph.runtime.schedule import Schedule
from hipgraph.runtime.selection import Assignment
from hipgraph.runtime.variants import Recent, Variants

Overrides = Mapping[Key, tuple[Sequence[int], Sequence[int]]]


class Route(NamedTuple):
    """What was worked out for one combination of array forms, so that the next such call need not."""

    schedule: Schedule
    tensors: list[TensorInfo]  # by slot, at this call's shapes
    sizes: tuple[int, ...]
    leader: int | None  # the slot of the array whose library's stream the call follows
    recast: list[int]  # the slots of host buffers that an override reads at a smaller shape


class Plan:
    """Immutable, and safe to share between threads and streams. `Graph.build` makes one."""

    def __init__(self, graph: GraphStructure, view: GraphView, assignment: Assignment) -> None:
        originals = [*graph.inputs, *graph.outputs]
        uids = [tensor.uid for tensor in originals if tensor.uid is not None]
        tensors, count = [view.tensors[uid] for uid in uids], len(graph.inputs)
        self._uids = uids
        self._inputs = Directory("inputs", tensors[:count], originals[:count])
        self._outputs = Directory("outputs", tensors[count:], originals[count:])
        self._all = Directory("inputs and outputs", tensors, originals)
        self._scalars = [slot for slot, tensor in enumerate(tensors) if tensor.is_runtime_scalar]
        self._model = next((slot for slot in range(count) if slot not in self._scalars), None)
        self._variants = Variants(graph, view, assignment, uids)
        self._routes: Recent[Route] = Recent(1024)
        self._captured: set[Schedule] = set()

    @property
    def inputs(self) -> Sequence[TensorInfo]:
        return tuple(self._inputs.tensors)

    @property
    def outputs(self) -> Sequence[TensorInfo]:
        return tuple(self._outputs.tensors)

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
        homes = tuple(HOST if tensor.is_runtime_scalar else self.device for tensor in self._all.tensors)
        with self._variants.lock:
            arena = self._variants.schedule(self._variants.first, homes).arenas.get(self.device)
        return arena.nbytes if arena else 0

    def explain(self) -> str:
        """Who runs which nodes, as which kernels, and why the others do not."""
        return explain(self._variants.first.parts, self._variants.assignment, self.workspace_size)

    def __call__(self, *given: Any, stream: object = None, overrides: Overrides | None = None, **named: Any) -> Results:
        """Runs the plan and returns new arrays, of the kind and on the device of the first input.

        Inputs come by name, as one mapping, or in the order of `plan.inputs`.
        """
        if len(given) == 1 and isinstance(given[0], Mapping):
            values = self._inputs.arrange(given[0], named)
        elif len(given) > len(self._inputs.tensors):
            raise bad_argument(f"the plan has {len(self._inputs.tensors)} inputs, but {len(given)} were given")
        else:
            values = self._inputs.arrange(dict(zip(self._uids, given, strict=False)), named)
        handle = None if stream is None else self._stream(stream)
        arrays = [bind_array(t, value, handle) for t, value in zip(self._inputs.tensors, values, strict=True)]
        route = self._route(arrays, overrides)
        model = None if self._model is None else arrays[self._model]
        kind, like = (model.kind, model.array) if model else (NUMPY, None)
        for tensor in route.tensors[len(arrays) :]:
            try:
                result = kind.empty(tensor, like, handle)
            except Exception as error:
                raise ExecutionError(f"cannot allocate {tensor}: {describe_failure(error)}", "ALLOC_FAILED") from error
            arrays.append(Bound(kind, result, *kind.inspect(result)))
        self._runner(route, arrays, handle, None)()
        results = [bound.array for bound in arrays[len(values) :]]
        if self._model is not None and like is not values[self._model]:
            if handle is not None:  # DLPack hands results over on the current stream, not on this one
                route.schedule.device.synchronize(handle)
            results = [in_kind_of(values[self._model], result) for result in results]
        return Results(self._outputs, results)

    def execute(
        self,
        arrays: Mapping[Any, Any],
        workspace: Any = None,
        *,
        stream: object = None,
        overrides: Overrides | None = None,
    ) -> None:
        """Runs the plan on the caller's input and output arrays."""
        self.bind(arrays, workspace, stream=stream, overrides=overrides)()

    def bind(
        self,
        arrays: Mapping[Any, Any],
        workspace: Any = None,
        *,
        stream: object = None,
        overrides: Overrides | None = None,
    ) -> Callable[[], None]:
        """Checks the arguments of `execute` once. The callable reads the arrays' contents on each call."""
        if not isinstance(arrays, Mapping):
            raise bad_argument(f"expected a mapping from tensors, uids or names to arrays, got {type(arrays).__name__}")
        handle = None if stream is None else self._stream(stream)
        values, count = self._all.arrange(arrays), len(self._inputs.tensors)
        bound = [bind_array(t, value, handle) for t, value in zip(self._all.tensors, values, strict=True)]
        route = self._route(bound, overrides)
        tensors, scratch = route.tensors, None
        if workspace is not None:
            tensor, scratch = self._workspace(workspace, route.schedule, handle)
            tensors = [*tensors, tensor]
        check_disjoint(tensors, [*bound, scratch] if scratch else bound, count)
        return self._runner(route, bound, handle, scratch)

    def _stream(self, stream: object) -> Stream:
        devices = self._variants.assignment.devices.values()
        return (self.device if self.device is not HOST else next((d for d in devices if d is not HOST), HOST)).stream(
            stream
        )

    def _runner(self, route: Route, arrays: list[Bound], stream: Stream, workspace: Bound | None) -> Callable[[], None]:
        schedule = route.schedule
        memories = [bound.memory for bound in arrays]
        for slot in route.recast:
            memories[slot] = HOST.place(memories[slot], 0, route.tensors[slot])
        arguments = (*(memories[slot].item() for slot in self._scalars), *route.sizes)
        scratch: tuple[int, Memory] | None = (workspace.address, workspace.memory) if workspace else None

        def run() -> None:
            current = stream
            if current is None and route.leader is None:
                current = schedule.device.stream(None)
            elif current is None and route.leader is not None:
                current = arrays[route.leader].kind.current_stream(arrays[route.leader].array)
            schedule.run(memories, arguments, current, scratch)
            if schedule.is_captured:
                self._captured.add(schedule)

        run.keeps_alive = (arrays, workspace)  # type: ignore[attr-defined]
        return run

    def _route(self, arrays: Sequence[Bound], overrides: Overrides | None) -> Route:
        shapes = self._override_shapes(overrides) if overrides else {}
        key: Hashable = (
            *shapes.items(),
            *[(bound.form, bound.address % VECTOR_ALIGNMENT) for bound in arrays],
        )
        if route := self._routes.get(key):
            return route
        with self._variants.lock:
            return self._routes.keep(key, self._find_route(arrays, shapes))

    def _override_shapes(self, overrides: Overrides) -> dict[int, Shape]:
        if not self._variants.allows_overrides:
            raise ExecutionError("overrides= needs set_override_shape_enabled() before the build", "INVALID_VALUE")
        shapes: dict[int, Shape] = {}
        try:
            for key, (dim, stride) in overrides.items():
                if (slot := self._all.slot(key)) in shapes:
                    raise bad_argument(f"tensor {self._all.tensors[slot]} is overridden twice")
                shapes[slot] = Shape(integers("dim", dim), integers("stride", stride))
        except (AttributeError, InvalidGraphError, TypeError, ValueError) as error:
            raise bad_argument(f"overrides= maps each tensor to (dim, stride): {error}") from None
        return shapes

    def _find_route(self, arrays: Sequence[Bound], overrides: Mapping[int, Shape]) -> Route:
        """Checks the arrays, which may lack the outputs, and finds or builds what runs them."""
        variants, declared, count = self._variants, self._all.tensors, len(self._inputs.tensors)
        shapes = [checked_shape(declared[slot], bound, slot >= count) for slot, bound in enumerate(arrays)]
        homes = [self._home(declared[slot], bound) for slot, bound in enumerate(arrays)]
        # As in hipDNN, a dense buffer of the declared shape may hold an overridden tensor.
        roomy = [
            s for s in overrides if s < len(arrays) and fits(shapes[s], declared[s].shape) and _is_dense(shapes[s])
        ]
        given = dict(enumerate(shapes)) | dict(overrides) if variants.allows_overrides else {}
        view, sizes = variants.reshaped(
            {self._uids[s]: check_override(declared[s], shape) for s, shape in given.items()}
        )
        tensors = [view.tensors[uid] for uid in self._uids]
        misaligned = set()
        for slot, bound in enumerate(arrays):
            if slot not in roomy:
                check_fit(tensors[slot], shapes[slot])
            if bound.address % tensors[slot].data_type.itemsize:
                raise bad_argument(f"tensor {tensors[slot]}: the array's address is not a multiple of its item size")
            if bound.address % tensors[slot].alignment:
                misaligned.add(self._uids[slot])
        homes += [HOST if self._model is None else homes[self._model]] * (len(tensors) - len(arrays))
        variant = variants.variant(view, frozenset(misaligned), set(homes) <= {HOST, variants.device})
        schedule = variants.schedule(variant, tuple(homes))
        leader = next((slot for slot in range(len(arrays)) if homes[slot] is schedule.device is not HOST), None)
        return Route(schedule, tensors, sizes, leader, [slot for slot in roomy if homes[slot] is HOST])

    def _home(self, tensor: TensorInfo, bound: Bound) -> Device:
        devices = {HOST.id: HOST, **self._variants.assignment.devices}
        if bound.form[0] not in devices:
            raise bad_argument(
                f"tensor {tensor}: the array is on device {bound.form[0]}, "
                f"but the plan takes arrays on {' or '.join(devices)}"
            )
        return devices[bound.form[0]]

    def _workspace(self, workspace: Any, schedule: Schedule, stream: Stream) -> tuple[TensorInfo, Bound]:
        device, tensor = describe(workspace)
        tensor = replace(tensor, name="workspace")
        bound, arena = bind_array(tensor, workspace, stream), schedule.arenas.get(schedule.device)
        needed = arena.nbytes if arena else 0
        if device != schedule.device.id:
            raise bad_argument(f"the workspace is on device {device}, but the plan runs on {schedule.device.id}")
        if not (_is_dense(tensor.shape) and bound.form[4]) or bound.address % VECTOR_ALIGNMENT:
            raise bad_argument(f"the workspace must be writable, dense and aligned to {VECTOR_ALIGNMENT} bytes")
        if tensor.nbytes < needed:
            raise bad_argument(f"the workspace has {tensor.nbytes:,} bytes, but this call needs {needed:,}")
        return tensor, bound


def _is_dense(shape: Shape) -> bool:
    return 0 in shape.dim or fits(shape, layout.like(shape, shape.dim))
