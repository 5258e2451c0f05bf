"""The Graph that users hold: the builder methods, with arrays, files and building added."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from hipgraph import drawing, formats
from hipgraph.errors import InvalidGraphError, NotSupportedError
from hipgraph.graph.quantization import Quantization
from hipgraph.graph.structure import Snapshot
from hipgraph.graph.tensor import Tensor
from hipgraph.ops import GraphBuilder
from hipgraph.plugin import GraphView, KnobValue
from hipgraph.runtime import arrays
from hipgraph.runtime.autotune import tuned
from hipgraph.runtime.collector import MANY_NODES, collections_deferred
from hipgraph.runtime.discovery import engines, vendor_op
from hipgraph.runtime.knobs import warn_about, with_settings
from hipgraph.runtime.plan import Plan
from hipgraph.runtime.selection import select
from hipgraph.runtime.support import Verdict, check_support


class Graph(GraphBuilder):
    def tensor_like(
        self,
        example: Any,
        *,
        name: str = "",
        uid: int | None = None,
        quantization: Quantization | None = None,
    ) -> Tensor:
        """Declares an input with the dims, strides and type of an array or of another tensor."""
        device, form = (example.example_device, example) if isinstance(example, Tensor) else arrays.describe(example)
        tensor = self.tensor(form.dim, form.stride, form.data_type, name=name, uid=uid, quantization=quantization)
        tensor.example_device = device
        return tensor

    def constant(
        self, array: Any, *, name: str = "", uid: int | None = None, quantization: Quantization | None = None
    ) -> Tensor:
        """A snapshot of `array`, which engines may fold and repack. Weights that change are inputs."""
        data = arrays.snapshot(np.asarray(array) if isinstance(array, np.generic) else array)
        tensor = self.tensor_like(data, name=name, uid=uid, quantization=quantization)
        tensor.data, tensor.example_device = data, None
        return tensor

    def check_support(self) -> list[Verdict]:
        """For each engine, device and node: yes, or why not."""
        return check_support(GraphView.of(self))

    def build(
        self,
        engine: str | Sequence[str] | None = None,
        device: object = None,
        knobs: Mapping[str, KnobValue] | None = None,
        autotune: bool = False,
    ) -> Plan:
        """Validates the graph, picks its engines and compiles it.

        `engine` is hard: that engine, or those in a list in their order, or an error.
        `device` is an id from `hipgraph.engines()`, which also lists the ids that `knobs` may set,
        or else a name or a library's object that a provider knows, such as a queue.
        `autotune` times the allowed engines and their knobs on each fused group, and remembers the fastest.
        """
        with collections_deferred() if len(self.nodes) > MANY_NODES and not autotune else nullcontext():
            view = GraphView.of(self)
            if not view.nodes:
                raise InvalidGraphError("the graph is empty, so there is nothing to build", "BAD_PARAM")
            if not view.outputs:
                raise InvalidGraphError("the graph has no output; mark a result with set_output(True)")
            view = with_settings(view.pruned(), knobs)
            homes = [tensor.example_device for tensor in self.inputs if tensor.example_device]
            example_device = next((home for home in homes if home != "cpu"), homes[0] if homes else None)
            assignment = select(view, engine, device, self.preferred_engine, example_device)
            warn_about(view.knobs, [candidate.engine for tier in assignment.tiers for candidate in tier])
            named = device if isinstance(device, str) else None
            rebuild = partial(_rebuilt, Snapshot(self), copy(engine), named, knobs and dict(knobs), autotune)
            return Plan(self, view, tuned(view, assignment) if autotune else assignment, rebuild)

    def _repr_svg_(self) -> str:
        """A picture, which notebooks show. An invalid graph is drawn with what can be inferred."""
        graph = self.copy()
        with suppress(InvalidGraphError):
            graph.validate()
        return drawing.draw(graph.name, graph.nodes)

    def to_binary(self) -> bytes:
        """hipDNN's binary form. A graph with constants needs `save`."""
        return formats.to_binary(self)

    def to_json(self) -> str:
        """hipDNN's JSON form. A graph with constants needs `save`."""
        return formats.to_json(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON if `path` ends in .json, else binary, with any constants in a safetensors file beside it."""
        formats.save(self, path)


def _rebuilt(contents: Graph | Snapshot[Graph], engine: Any, device: str | None, knobs: Any, autotune: bool) -> Plan:
    """A plan in another process. A device that it lacks is chosen anew."""
    known = {found.id for status in engines() for found in status.devices}
    graph = contents.copy()
    for tensor in graph.tensors:
        tensor.example_device = tensor.example_device if tensor.example_device in known else None
    if device is not None and device not in known:
        try:
            return graph.build(engine, device, knobs, autotune)  # it may be a name
        except NotSupportedError:
            device = None
    return graph.build(engine, device, knobs, autotune)


def load(source: str | os.PathLike[str] | bytes) -> Graph:
    """Reads a hipDNN graph, binary or JSON, from a path or from bytes. It is not validated."""
    if isinstance(source, str | os.PathLike):
        return formats.read_file(source, Graph, vendor_op)
    return formats.read_bytes(source, Graph, vendor_op)
