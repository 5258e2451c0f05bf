"""Builds and runs recipes with cuDNN's frontend."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ctypes import addressof, c_float
from functools import cache, lru_cache
from typing import Any

from hipgraph.errors import NotSupportedError
from hipgraph.plugin import DataType, Device, GraphView, Memory, Step, Stream, TensorInfo
from hipgraph_cudnn import groups
from hipgraph_cudnn.recipe import Call, Named, Slot
from hipgraph_cudnn.translate import translate

try:
    import cudnn
except Exception as error:
    message = "cuDNN is not usable; install hipgraph-cudnn with the extra cuda12 or cuda13"
    raise NotSupportedError(f"{message} ({error})") from error

# These would give other bits on each run, or less precision than the types promise.
_BARRED_NOTES = ("NONDETERMINISTIC", "DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "FFT", "WINOGRAD")
_MOST_ATTEMPTS = 8  # at building a plan, each of which may be a compilation


def versions() -> object:
    return cudnn.__version__, cudnn.backend_version()


def load_runtime() -> None:
    """The frontend opens CUDA's runtime by its bare name, which finds pip's copy only once that is loaded."""
    with suppress(ImportError, RuntimeError):  # the frontend then says what is missing
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("cudart")


class Handle:
    """cuDNN's state for one device. It has a current stream, so one thread uses it at a time."""

    def __init__(self) -> None:
        load_runtime()
        self.raw, self.lock = cudnn.create_handle(), threading.Lock()


@cache
def _handle(device: Device) -> Handle:
    return Handle()


class Plan:
    def __init__(self, calls: Sequence[Call], skipped: int, handle: Handle) -> None:
        self._handle = handle
        self._scalars: dict[int, c_float] = {}
        types = dict.fromkeys(("intermediate_data_type", "compute_data_type"), cudnn.data_type.FLOAT)
        self._graph = graph = cudnn.pygraph(handle=handle.raw, **types)
        self._describe(calls)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        first = next(value for _, value in calls[0].arguments if isinstance(value, Slot))
        barred = _BARRED_NOTES + ("TENSOR_CORE",) * (first.data_type is DataType.FLOAT)  # which would mean TF32
        graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in barred])
        if any(call.method == "relu" for call in calls):
            graph.select_numeric_notes([cudnn.numerical_note.STRICT_NAN_PROP])
        graph.check_support()
        self._index = self._build_first(skipped)
        self.name: str = graph.get_plan_name_at_index(self._index)
        self.workspace_size: int = graph.get_workspace_size_plan_at_index(self._index)

    def _describe(self, calls: Sequence[Call]) -> None:
        made: dict[Slot, Any] = {}

        def argument(value: object) -> object:
            if isinstance(value, Named):
                return getattr(getattr(cudnn, value.enum), value.member)
            if isinstance(value, Slot):
                return made[value] if value in made else self._input(value)
            return list(value) if isinstance(value, tuple) else value

        for method, arguments, slots in calls:
            results = getattr(self._graph, method)(**{name: argument(value) for name, value in arguments})
            for slot, tensor in zip(slots, results if len(slots) > 1 else [results], strict=True):
                if slot:
                    tensor.set_dim(list(slot.shape.dim)).set_stride(list(slot.shape.stride)).set_uid(slot.uid)
                    made[slot] = tensor.set_data_type(_type(slot)).set_output(not slot.is_virtual)

    def _input(self, slot: Slot) -> Any:
        if slot.value is not None:
            self._scalars[slot.uid] = c_float(slot.value)
        dim, stride = map(list, slot.shape)
        return self._graph.tensor(dim, stride, _type(slot), is_pass_by_value=slot.value is not None, uid=slot.uid)

    def _build_first(self, skipped: int) -> int:
        """The place in the ranking of the first plan that builds, after those to skip if there are more."""
        graph, failures = self._graph, []
        places = range(graph.get_execution_plan_count())
        for place in (*places[skipped:], *places[:skipped]):
            try:
                # The frontend's own Python engines compile with another toolchain, and carry no numerical notes.
                if graph.select_plan(place).selected_engine is None:
                    graph.build_plans()
                    return int(place)
            except ValueError:  # a note bars it
                continue
            except cudnn.cudnnGraphNotSupportedError as error:
                failures.append(str(error))
                if len(failures) == _MOST_ATTEMPTS:
                    break
        raise NotSupportedError(failures[0] if failures else "none is deterministic and precise enough")

    def run(self, addresses: dict[int, int], workspace: int, stream: Stream) -> None:
        addresses |= {uid: addressof(scalar) for uid, scalar in self._scalars.items()}
        with self._handle.lock:
            cudnn.set_stream(self._handle.raw, stream)
            self._graph.execute(addresses, workspace, self._handle.raw)


def _type(slot: Slot) -> Any:
    return getattr(cudnn.data_type, slot.data_type.name)


@lru_cache(maxsize=512)
def _plan(calls: tuple[Call, ...], skipped: int, device: Device) -> Plan | str:
    """A plan, or why there is none. Answering for support builds it, so that a yes is certain."""
    with device.made_current():
        handle = _handle(device)
        try:
            with handle.lock:
                cudnn.set_stream(handle.raw, 0)  # the last caller's stream may be gone
                return Plan(calls, skipped, handle)
        except (cudnn.cudnnGraphNotSupportedError, NotSupportedError, ValueError) as error:
            return _refusal(error)
        except RuntimeError as error:  # not remembered, since the cause may pass, as a lack of memory does
            raise NotSupportedError(_refusal(error)) from error


def _refusal(error: Exception) -> str:
    return f"cuDNN has no plan for it: {str(error).strip().partition(chr(10))[0][:200]}"


def step(group: groups.Group, graph: GraphView, device: Device) -> Step:
    recipe = translate(group)
    plan = _plan(tuple(recipe.calls), graph.knobs["cudnn.plan"], device)
    if isinstance(plan, str):
        raise NotSupportedError(plan)
    tensors = recipe.reads | recipe.writes
    workspace = TensorInfo.scratch(max(plan.workspace_size, 1))

    def work(memory: Mapping[TensorInfo, Memory], stream: Stream) -> None:
        plan.run({uid: memory[tensor] for uid, tensor in tensors.items()}, memory[workspace], stream)

    label = f"cuDNN plan {plan.name} for {', '.join(repr(node.name) for node in group.nodes)}"
    writes = [*recipe.writes.values(), workspace]
    return Step(label, list(recipe.reads.values()), writes, work, device.launcher, group.nodes)
