"""ONNX's backend interface, which plans for the shapes that each call brings."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, defs, helper
from onnx.backend import base

from hipgraph.errors import ExecutionError, reason
from hipgraph.graph.tensor import integer
from hipgraph.onnx.importer import Importer
from hipgraph.onnx.model import Model, Source
from hipgraph.onnx.signature import declared_dims, element_type, finish, fits, required_inputs
from hipgraph.onnx.types import Array
from hipgraph.onnx.values import Value, known
from hipgraph.plugin import KnobValue
from hipgraph.runtime.discovery import engines
from hipgraph.runtime.plan import Plan


class _Program(NamedTuple):
    plan: Plan | None  # None if every output is known
    outputs: list[Value]


class PreparedModel(base.BackendRep):
    """It keeps the latest `max_plans` plans. The other settings are those of `Graph.build`."""

    def __init__(
        self,
        model: Source,
        engine: str | Sequence[str] | None = None,
        device: object = None,
        knobs: Mapping[str, KnobValue] | None = None,
        autotune: bool = False,
        max_plans: int = 16,
    ) -> None:
        self._source, self._model, self._settings = model, Model(model), (engine, device, knobs, autotune)
        self._max_plans = integer("max_plans", max_plans)
        self._inputs = {info.name: info for info in self._model.proto.graph.input}
        self._required = [info.name for info in required_inputs(self._model)]
        self._names = [info.name for info in self._model.proto.graph.output]
        self._outputs = base.namedtupledict("Outputs", self._names)
        self._deciding: set[str] = set()  # the inputs whose values are part of a plan
        self._programs: OrderedDict[Hashable, _Program] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Plans stay behind, and external data is read anew."""
        return PreparedModel, (self._source, *self._settings, self._max_plans)

    @property
    def plans(self) -> list[Plan]:
        """Those that it keeps, with the latest last."""
        with self._lock:
            return [program.plan for program in self._programs.values() if program.plan]

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes NumPy arrays, in the model's order or by name. The results may be indexed in both ways too."""
        if kwargs:
            raise ExecutionError(f"run takes no argument {next(iter(kwargs))!r}", "BAD_PARAM")
        try:
            return self._run(self._arrays(inputs))
        except MemoryError as error:
            raise ExecutionError(f"out of memory: {reason(error)}", "ALLOC_FAILED") from error

    def _run(self, arrays: Mapping[str, Array]) -> tuple[Any, ...]:
        plan, outputs = self._program(arrays)
        made: dict[str, Array] = {}
        if plan:
            results = plan({t.uid: np.require(arrays[t.name], None, ["C", "A"]).reshape(t.dim) for t in plan.inputs})
            made = {t.name: results[t] for t in plan.outputs}
        return self._outputs(*(made[v.name].reshape(v.shape) if v.array is None else v.array.copy() for v in outputs))

    def _arrays(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(self._required):
                raise ExecutionError(f"the model takes the inputs {self._required}, got {len(listed)}", "BAD_PARAM")
            inputs = dict(zip(self._required, listed, strict=True))
        if not set(self._required) <= inputs.keys() <= self._inputs.keys():
            raise ExecutionError(f"the model takes the inputs {self._required}, got {list(inputs)}", "BAD_PARAM")
        return {name: self._checked(name, inputs[name]) for name in self._inputs if name in inputs}

    def _checked(self, name: str, given: Any) -> Array:
        info = self._inputs[name]
        if not info.type.HasField("tensor_type"):
            return np.empty(0)  # the import declines it, with all else that it must
        array, dtype = _array(name, given), element_type(info)
        if (array.dtype != dtype and dtype.kind != "O") or not fits(array.shape, info):
            raise ExecutionError(
                f"input {name!r} must be {dtype} {declared_dims(info)}, got {array.dtype} {list(array.shape)}",
                "BAD_PARAM",
            )
        return array

    def _program(self, arrays: Mapping[str, Array]) -> _Program:
        with self._lock:
            program = self._programs.pop(self._key(arrays), None) or self._build(arrays)
            self._programs[self._key(arrays)] = program
            while len(self._programs) > max(self._max_plans, 0):
                self._programs.popitem(last=False)
            return program

    def _key(self, arrays: Mapping[str, Array]) -> Hashable:
        return tuple((name, a.shape, a.tobytes() if name in self._deciding else None) for name, a in arrays.items())

    def _build(self, arrays: Mapping[str, Array]) -> _Program:
        importer, inputs = Importer(self._model), dict[str, Value | None].fromkeys(arrays)
        for name, array in arrays.items():
            with importer.declining("input", name):
                dtype = element_type(self._inputs[name])
                is_fixed = name in self._deciding
                inputs[name] = known(array.copy()) if is_fixed else importer.placeholder(name, array.shape, dtype)
        outputs = dict(zip(self._names, importer.outputs(inputs), strict=True))
        if more := importer.wanted & (arrays.keys() - self._deciding):
            self._deciding |= more
            return self._build(arrays)
        tensors = finish(importer, {name: value for name, value in outputs.items() if not (value and value.is_known)})
        forms = [Value(v.shape, v.dtype, v.array, name=name) for name in self._names if (v := outputs[name])]
        return _Program(importer.graph.build(*self._settings) if tensors else None, forms)


class Backend(base.Backend):
    """A device is ONNX's "CPU" or "CUDA:N", or anything that `Graph.build` takes. By default hipgraph picks one."""

    @classmethod
    def prepare(cls, model: Source, device: Any = None, **kwargs: Any) -> PreparedModel:
        """The keywords are those of PreparedModel."""
        return PreparedModel(model, device=_device_id(device), **kwargs)

    @classmethod
    def run_model(cls, model: Source, inputs: Any, device: Any = None, **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: Any = None, outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`opset_version` is the newest by default. `outputs_info` is a hint that hipgraph does not need."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise ExecutionError(f"the node takes the inputs {names}, got {len(inputs)}", "BAD_PARAM")
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        codes = {name: _type_code(name, _array(name, array)) for name, array in given.items()}
        sources = [helper.make_tensor_value_info(name, code, None) for name, code in codes.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, sources, results), opset_imports=[opset])
        return cls.run_model(model, given, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return any(own.id == _device_id(device) for status in engines() for own in status.devices)


def _array(name: str, given: Any) -> Array:
    try:
        if isinstance(given, np.ma.MaskedArray):
            raise ValueError("its mask would be ignored")
        return np.asarray(given)
    except Exception as error:  # each library refuses in its own way
        raise ExecutionError(f"input {name!r} is not a plain array: {reason(error)}", "BAD_PARAM") from error


def _type_code(name: str, array: Array) -> int:
    try:
        return helper.np_dtype_to_tensor_dtype(array.dtype)
    except ValueError:
        raise ExecutionError(f"input {name!r} has the type {array.dtype}, which ONNX lacks", "BAD_PARAM") from None


def _device_id(device: object) -> object:
    if isinstance(device, str) and device.partition(":")[0] in ("CPU", "CUDA"):
        return {"CPU:0": "cpu", "CUDA": "cuda:0"}.get(device, device.lower())
    return device
