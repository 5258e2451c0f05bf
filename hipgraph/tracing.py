"""`hg.jit`: a function that builds a graph, called as if it worked on arrays."""

import hashlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import numpy as np

from hipgraph.api import Graph
from hipgraph.errors import ExecutionError, InvalidGraphError, NotSupportedError
from hipgraph.graph import layout
from hipgraph.graph.tensor import Tensor
from hipgraph.plugin import DataType, KnobValue, TensorInfo, raw_bytes
from hipgraph.runtime.arrays import bad_argument, describe, is_array
from hipgraph.runtime.binding import Bound, bind_array
from hipgraph.runtime.plan import Plan
from hipgraph.runtime.recent import Recent

MAX_PLANS = 256  # that one function keeps
_ARGUMENT = TensorInfo((1,), (1,), DataType.FLOAT, "argument")  # only names an array that cannot be bound


class _Trace(NamedTuple):
    graph: Graph
    inputs: list[Tensor]  # one for each array of the call
    outputs: list[Tensor]
    returned: Any  # what the function gave, with a _Slot for each tensor


class _Slot(int):
    """A place among the outputs."""


@dataclass(frozen=True)
class _Self:
    instance: object


class _Entry(NamedTuple):
    plan: Plan
    picks: list[int]  # for each input of the plan, the call's array
    returned: Any


class Jitted:
    def __init__(self, function: Callable[..., Any], dynamic: bool, options: Mapping[str, Any]) -> None:
        update_wrapper(self, function)
        self._function, self._dynamic, self._options = function, dynamic, options
        self._entries: Recent[_Entry] = Recent(MAX_PLANS)
        self._roomy: Recent[tuple[Plan, list[tuple[int, ...]]]] = Recent(MAX_PLANS)  # with the dims that each allows
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Plans stay behind. pickle finds a function by its name, which the decorator has given to this object."""
        if getattr(sys.modules.get(self.__module__), getattr(self._function, "__qualname__", ""), None) is self:
            self._function.__qualname__ += ".__wrapped__"
        return Jitted, (self._function, self._dynamic, self._options)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it takes `self` and then the graph."""
        return self if instance is None else partial(self, _Self(instance))

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        values: list[Any] = []
        arrays: list[Bound] = []
        key = _key(args, values, arrays), (named and _key(named, values, arrays)) or None
        try:
            entry = self._entries.get(key)
        except (TypeError, ValueError) as error:
            raise bad_argument(f"an argument that is not an array must be hashable: {error}") from None
        if entry is None:
            with self._lock:
                entry = self._entries.get(key) or self._entries.keep(key, self._entry(args, named, arrays))
        plan, picks, returned = entry
        results = plan.run([values[pick] for pick in picks], [arrays[pick] for pick in picks])
        return (
            results[returned]
            if type(returned) is _Slot
            else _mapped(returned, _Slot.__instancecheck__, results.__getitem__)
        )

    def _entry(self, args: Sequence[Any], named: Mapping[str, Any], arrays: list[Bound]) -> _Entry:
        forms = [describe(bound.array) for bound in arrays]
        trace = self._trace(args, named, forms)
        if self._dynamic:
            # The rules of override shapes refuse a few arrays, such as those with other gaps, and a few ops.
            with suppress(ExecutionError, NotSupportedError):
                entry = _entry_of(trace, self._shared_plan(trace, partial(self._trace, args, named), forms))
                entry.plan.check([arrays[pick] for pick in entry.picks])
                return entry
        return _entry_of(trace, trace.graph.set_override_shape_enabled(False).build(**self._options))

    def _trace(self, args: Sequence[Any], named: Mapping[str, Any], forms: Sequence[tuple[str, TensorInfo]]) -> _Trace:
        graph, outputs = Graph(getattr(self._function, "__name__", "")), list[Tensor]()
        inputs = [graph.tensor(*form.shape, form.data_type, name=f"array {n}") for n, (_, form) in enumerate(forms)]
        for tensor, (device, _) in zip(inputs, forms, strict=True):
            tensor.example_device = device

        def output(result: Tensor) -> _Slot:
            is_fresh = graph.operand(result).producer and result not in outputs
            outputs.append((result if is_fresh else graph.identity(result)).set_output())
            return _Slot(len(outputs) - 1)

        pending: Iterator[Tensor] = iter(inputs)
        args, named = _mapped((tuple(args), named), is_array, lambda _: next(pending))
        leading = (args[0].instance, graph, *args[1:]) if args and isinstance(args[0], _Self) else (graph, *args)
        returned = _mapped(self._function(*leading, **named), Tensor.__instancecheck__, output)
        if not outputs:
            raise InvalidGraphError(f"function {graph.name!r} must return a tensor, or a tuple, list or dict with some")
        return _Trace(graph, inputs, outputs, returned)

    def _shared_plan(self, trace: _Trace, retrace: Callable[..., _Trace], forms: list[Any]) -> Plan:
        """A plan with override shapes that does what `trace` does, if the function's nodes do not depend on sizes."""
        signature, dims = _signature(trace), [tensor.dim for tensor in trace.inputs]
        plan, limits = self._roomy.get(signature) or (None, dims)
        pairs = [list(zip(dim, limit, strict=True)) for dim, limit in zip(dims, limits, strict=True)]
        if not plan or any(size > most for pair in pairs for size, most in pair):
            # A size that has grown is given room to double, so that a growing one is built for only a few times.
            limits = [
                tuple(most if size <= most else 2 << size.bit_length() - 1 for size, most in pair) for pair in pairs
            ]
            widened = [
                (device, form if form.dim == limit else TensorInfo(*layout.like(form.shape, limit), form.data_type))
                for (device, form), limit in zip(forms, limits, strict=True)
            ]
            roomy = trace
            with suppress(InvalidGraphError):
                roomy = retrace(widened) if limits != dims else trace
            roomy = roomy if _signature(roomy) == signature else trace
            plan = roomy.graph.set_override_shape_enabled().build(**self._options)
            self._roomy.keep(signature, (plan, [tensor.dim for tensor in roomy.inputs]))
        return plan


def _entry_of(trace: _Trace, plan: Plan) -> _Entry:
    """Graphs that share a plan have their tensors in the same order, and so have the same uids."""
    trace.graph.validate().assign_uids()
    places = {tensor.uid: place for place, tensor in enumerate(trace.inputs)}
    if stray := next((tensor for tensor in plan.inputs if tensor.uid not in places), None):
        raise InvalidGraphError(f"tensor {stray} is not an argument of the function; pass its array, or use constant")
    slots = {tensor.uid: _Slot(slot) for slot, tensor in enumerate(plan.outputs)}
    returned = _mapped(trace.returned, _Slot.__instancecheck__, lambda slot: slots[trace.outputs[slot].uid])
    return _Entry(plan, [places[tensor.uid] for tensor in plan.inputs], returned)


def _signature(trace: _Trace) -> Hashable:
    """All that a graph computes, less the dims and strides of its inputs."""
    graph, inputs = trace.graph.validate(), set(trace.inputs)
    graph.assign_uids()
    numbers = {tensor: number for number, tensor in enumerate(graph.tensors)}

    def contents(tensor: Tensor) -> Hashable:
        if tensor in inputs:
            return tensor.example_device, layout.axis_order(tensor.stride)
        digest = tensor.data is not None and hashlib.sha256(raw_bytes(tensor.data).data).digest()
        return repr(tensor.value), digest, tensor.declared.dim, tensor.declared.stride

    return (
        graph.defaults,
        tuple((t.uid, t.data_type, t.is_virtual, len(t.dim), contents(t)) for t in graph.tensors),
        tuple(
            (node.op, node.compute_data_type, *((port, numbers[t]) for port, t in (node.inputs | node.outputs).items()))
            for node in graph.nodes
        ),
    )


def _key(value: Any, values: list[Any], arrays: list[Bound]) -> Any:
    """What a plan depends on. The arrays are added to both lists on the way."""
    kind = type(value)
    if isinstance(value, tuple | list):
        return kind, *[_key(item, values, arrays) for item in value]
    if is_array(value):
        values.append(value.reshape(1) if getattr(value, "ndim", 1) == 0 else value)  # graphs have no rank 0
        arrays.append(bind_array(_ARGUMENT, values[-1], None, True))
        return arrays[-1].form[:4]
    if isinstance(value, dict):
        return kind, *[(name, _key(item, values, arrays)) for name, item in value.items()]
    return kind, repr(value) if isinstance(value, float | np.floating) else value  # 0.0 equals -0.0, and NaN nothing


def _mapped(value: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """The same tuples, lists and dicts, with their leaves changed in order."""
    if is_leaf(value):
        return change(value)
    if isinstance(value, dict):
        return {name: _mapped(item, is_leaf, change) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([_mapped(item, is_leaf, change) for item in value])
    return value


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    dynamic: bool = False,
    engine: str | Sequence[str] | None = None,
    device: object = None,
    knobs: Mapping[str, KnobValue] | None = None,
    autotune: bool = False,
) -> Any:
    """Makes `function(graph, *tensors)` callable with arrays. The options but `dynamic` are those of `Graph.build`.

    It keeps a plan for each shape, type, layout and device of the arrays, and for each value of the other arguments.
    With `dynamic`, calls of different sizes share kernels.
    """
    options = {"engine": engine, "device": device, "knobs": knobs, "autotune": autotune}
    decorate = partial(Jitted, dynamic=dynamic, options=options)
    return decorate if function is None else decorate(function)
