"""Finds the program for a call. One is made at the first call with new sizes, or with other frozen weights."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import Parameter

from hipgraph.torch.forms import Symbols, main_device
from hipgraph.torch.options import Options
from hipgraph.torch.program import make_program

MAX_SHAPES = 32


class ByShape:
    def __init__(self, module: fx.GraphModule, options: Options, frozen: Mapping[int, Callable[[], Any]]) -> None:
        """`frozen` has a weak reference to the weight in each slot that is a constant."""
        self._symbols, device = Symbols(module.graph), main_device(module.graph)
        self._program = lru_cache(MAX_SHAPES)(partial(make_program, module, options, device, frozen, self._symbols))
        self._may_lose_captured = device.type == "cuda" and bool(self._symbols.sources)
        self._captured: set[Any] = set()  # a CUDA graph may replay these at any time, so they outlast the cache

    def __call__(self, inputs: Sequence[Any]) -> Any:
        program = self._program(self._symbols.read(inputs))
        if self._may_lose_captured and torch.cuda.is_current_stream_capturing():
            self._captured.add(program)
        return program(*inputs)


class _Instance(NamedTuple):
    run: ByShape
    frozen: dict[int, Callable[[], Any]]
    versions: dict[int, int]  # of the frozen buffers, by slot


class ByWeights:
    """Dynamo gives all instances of a module one graph, but each has constants of its own.

    A model may update a buffer in another graph, so one that is seen to change becomes an input.
    """

    def __init__(self, module: fx.GraphModule, options: Options, slots: Sequence[int]) -> None:
        self._module, self._options, self._slots = module, options, slots
        self._instances: dict[tuple[int, ...], _Instance] = {}

    def __call__(self, inputs: Sequence[Any]) -> Any:
        key = tuple([id(inputs[slot]) for slot in self._slots])
        if key not in self._instances:
            forget = partial(self._instances.pop, key)  # once a weight is gone, its id may be reused
            slots = [s for s in self._slots if isinstance(inputs[s], Parameter) or not inputs[s].is_inference()]
            self._instances[key] = self._instance({s: weakref.ref(inputs[s], forget) for s in slots}, inputs)
        _, frozen, versions = self._instances[key]
        if changed := [slot for slot, version in versions.items() if inputs[slot]._version != version]:
            self._instances[key] = self._instance({s: ref for s, ref in frozen.items() if s not in changed}, inputs)
        return self._instances[key].run(inputs)

    def _instance(self, frozen: dict[int, Callable[[], Any]], inputs: Sequence[Any]) -> _Instance:
        versions = {slot: inputs[slot]._version for slot in frozen if not isinstance(inputs[slot], Parameter)}
        return _Instance(ByShape(self._module, self._options, frozen), frozen, versions)
