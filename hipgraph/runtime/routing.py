"""Checks the forms of a call's arrays and finds the schedule that runs them, once for each combination."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from hipgraph.errors import ExecutionError, InvalidGraphError
from hipgraph.graph.layout import Shape
from hipgraph.graph.tensor import integers
from hipgraph.plugin import HOST, SMALL_TYPES, Device, TensorInfo
from hipgraph.plugin.view import VECTOR_ALIGNMENT
from hipgraph.runtime.arrays import bad_argument
from hipgraph.runtime.binding import Bound, check_fit, checked_shape, fits, is_dense
from hipgraph.runtime.keys import Directory, Key
from hipgraph.runtime.overrides import check_override
from hipgraph.runtime.recent import Recent
from hipgraph.runtime.schedule import Schedule
from hipgraph.runtime.variants import Variant, Variants

Overrides = Mapping[Key, tuple[Sequence[int], Sequence[int]]]
MAX_ROUTES = 1024


class Route(NamedTuple):
    variant: Variant
    schedule: Schedule
    tensors: list[TensorInfo]  # by slot, at this call's shapes
    sizes: tuple[int, ...]
    leader: int | None  # the slot of the array whose library's stream the call follows
    recast: list[int]  # the slots of host buffers that are read at a smaller shape, or that may carry a small type


class Router:
    def __init__(self, variants: Variants, directory: Directory, first_output: int, model: int | None) -> None:
        """Outputs that a call leaves out will be made on the device of the array in slot `model`."""
        self._variants, self._directory = variants, directory
        self._first_output, self._model = first_output, model
        self._routes: Recent[Route] = Recent(MAX_ROUTES)

    def route(self, arrays: Sequence[Bound], overrides: Overrides | None) -> Route:
        """`arrays` are by slot, and may lack the outputs."""
        shapes = self._parsed(overrides) if overrides else {}
        key: Hashable = (*shapes.items(), *[(bound.form, bound.address % VECTOR_ALIGNMENT) for bound in arrays])
        if route := self._routes.get(key):
            return route
        with self._variants.lock:
            route = self._find(arrays, shapes)
            # A route would otherwise keep the constants and arenas of a build that has been dropped.
            kept = self._variants.kept
            for stale in [old for old, other in self._routes.items() if other.variant not in kept]:
                del self._routes[stale]
            return self._routes.keep(key, route)

    def _parsed(self, overrides: Overrides) -> dict[int, Shape]:
        if not self._variants.allows_overrides:
            raise ExecutionError("overrides= needs set_override_shape_enabled() before the build", "INVALID_VALUE")
        shapes: dict[int, Shape] = {}
        try:
            for key, (dim, stride) in overrides.items():
                if (slot := self._directory.slot(key)) in shapes:
                    raise bad_argument(f"tensor {self._directory.tensors[slot]} is overridden twice")
                shapes[slot] = Shape(integers("dim", dim), integers("stride", stride))
        except (AttributeError, InvalidGraphError, TypeError, ValueError) as error:
            raise bad_argument(f"overrides= maps each tensor to (dim, stride): {error}") from None
        return shapes

    def _find(self, arrays: Sequence[Bound], overrides: Mapping[int, Shape]) -> Route:
        variants, declared = self._variants, self._directory.tensors
        shapes = [checked_shape(declared[slot], bound, slot >= self._first_output) for slot, bound in enumerate(arrays)]
        homes = [self._home(declared[slot], bound) for slot, bound in enumerate(arrays)]
        homes += [HOST if self._model is None else homes[self._model]] * (len(declared) - len(arrays))
        # As in hipDNN, a dense buffer of the declared shape may hold an overridden tensor.
        roomy = {s for s in overrides if s < len(arrays) and fits(shapes[s], declared[s].shape) and is_dense(shapes[s])}
        given = dict(enumerate(shapes)) | dict(overrides) if variants.allows_overrides else {}
        view, sizes = variants.reshaped({declared[s].uid: check_override(declared[s], given[s]) for s in given})
        tensors = [view.tensors[uid] for uid in variants.uids]
        misaligned = set()
        for slot, bound in enumerate(arrays):
            if slot not in roomy:
                check_fit(tensors[slot], shapes[slot])
            if bound.address % tensors[slot].data_type.itemsize:
                raise bad_argument(f"tensor {tensors[slot]}: the array's address is not a multiple of its item size")
            # An array on a device where no engine works is only copied, and its copy is aligned.
            if bound.address % tensors[slot].alignment and homes[slot].id in variants.assignment.devices:
                misaligned.add(variants.uids[slot])
        variant = variants.variant(view, frozenset(misaligned), homes)
        schedule = variants.schedule(variant, tuple(homes))
        leader = next((slot for slot in range(len(arrays)) if homes[slot] is schedule.device is not HOST), None)
        recast = roomy | {slot for slot, tensor in enumerate(tensors) if tensor.data_type in SMALL_TYPES}
        return Route(variant, schedule, tensors, sizes, leader, [slot for slot in recast if homes[slot] is HOST])

    def _home(self, tensor: TensorInfo, bound: Bound) -> Device:
        devices = {HOST.id: HOST, **self._variants.assignment.devices}
        if bound.form[0] not in devices:
            raise bad_argument(
                f"tensor {tensor}: the array is on device {bound.form[0]}, "
                f"but the plan takes arrays on {' or '.join(devices)}; "
                "build for the array's device, by declaring the inputs with tensor_like(array) or with device="
            )
        return devices[bound.form[0]]
