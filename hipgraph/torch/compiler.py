"""From Dynamo's graph to graphs of ATen ops, one for each direction.

AOTAutograd makes them free of mutation, and itself restores mutations and the aliasing of inputs around each call.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.source import ChainedSource, UnspecializedParamBufferSource
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, TangentAOTInput
from torch._guards import TracingContext

from hipgraph.errors import HipgraphError
from hipgraph.torch.options import Options
from hipgraph.torch.specialization import ByShape, ByWeights


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """What `torch.compile(model, backend="hipgraph")` calls for each graph that it captures."""
    if mode is not None:
        raise HipgraphError(f"hipgraph has no mode {mode!r}; it takes options=", "INVALID_VALUE")
    chosen = Options.parse(options or {})
    is_weight = [_is_weight(node) for node in module.graph.find_nodes(op="placeholder")]

    def forward(graph: fx.GraphModule, _: object) -> Callable[..., Any]:
        if chosen.freezing:
            warnings.warn("hipgraph freezes no weights while gradients are on; use torch.no_grad()", stacklevel=2)
        return _boxed(ByShape(graph, chosen, {}))

    def backward(graph: fx.GraphModule, _: object) -> Callable[..., Any]:
        gradients = [slot for slot, origin in enumerate(_origins(graph)) if isinstance(origin, TangentAOTInput)]
        return _boxed(ByShape(graph, chosen, {}), gradients)

    def inference(graph: fx.GraphModule, _: object) -> Callable[..., Any]:
        slots = _unchanging_slots(graph, is_weight) if chosen.freezing else []
        return _boxed(ByWeights(graph, chosen, slots) if slots else ByShape(graph, chosen, {}))

    return aot_autograd(fw_compiler=forward, bw_compiler=backward, inference_compiler=inference)(module, example_inputs)


def _is_weight(node: fx.Node) -> bool:
    """Whether Dynamo found this input among the parameters or buffers of a module."""
    source = getattr(node, "_dynamo_source", None)
    while isinstance(source, ChainedSource) and not isinstance(source, UnspecializedParamBufferSource):
        source = source.base
    return isinstance(source, UnspecializedParamBufferSource)


def _origins(graph: fx.GraphModule) -> list[Any]:
    return [node.meta.get("desc") for node in graph.graph.find_nodes(op="placeholder")]


def _unchanging_slots(graph: fx.GraphModule, is_weight: Sequence[bool]) -> list[int]:
    """The inputs that are weights, less those that the graph itself updates."""
    mutated = TracingContext.get().fw_metadata.mutated_inp_runtime_indices
    return [
        slot
        for slot, origin in enumerate(_origins(graph))
        if isinstance(origin, PlainAOTInput) and is_weight[origin.idx] and slot not in mutated
    ]


def _boxed(run: Callable[[list[Any]], Any], gradients: Sequence[int] = ()) -> Callable[..., Any]:
    """AOTAutograd's convention: the callee empties the list, which frees saved activations."""

    def call(inputs: list[Any]) -> Any:
        for slot in gradients:  # no guard covers them, and autograd may make one whose memory does not hold its values
            if (gradient := inputs[slot]) is not None and (gradient.is_neg() or gradient._is_zerotensor()):
                inputs[slot] = gradient.clone()
        results = run(inputs)
        inputs.clear()
        return results

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
