"""Calls a plan on PyTorch's tensors.

Checking every array of a model takes longer than a GPU takes to run it. But Dynamo's guards have already fixed their
forms, and PyTorch's allocator repeats its addresses, so a plan is bound once for each set of addresses.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import torch

from hipgraph.graph import layout
from hipgraph.graph.layout import Shape
from hipgraph.graph.tensor import Tensor
from hipgraph.runtime.plan import Plan
from hipgraph.torch.forms import Form

MAX_BINDINGS = 16


class Launch:
    def __init__(self, plan: Plan, inputs: Mapping[Tensor, Form], outputs: Mapping[Tensor, Form]) -> None:
        self._outputs = list(outputs.values())
        self._scalars = [slot for slot, tensor in enumerate(inputs) if tensor.is_pass_by_value]
        arrays = {
            tensor.uid: _itself if tensor.is_pass_by_value else lru_cache(MAX_BINDINGS)(partial(_borrow, form))
            for tensor, form in {**inputs, **outputs}.items()
        }

        def bind(*places: Any) -> Callable[[], None]:
            return plan.bind({uid: array(place) for (uid, array), place in zip(arrays.items(), places, strict=True)})

        self._bound = lru_cache(MAX_BINDINGS)(bind)

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        results = [form.allocate() for form in self._outputs]
        places = list(map(torch.Tensor.data_ptr, (*inputs, *results)))
        for slot in self._scalars:
            places[slot] = inputs[slot].item()
        self._bound(*places)()
        return results


def _borrow(form: Form, address: int) -> torch.Tensor:
    """A tensor that does not own its memory, so a binding keeps none alive. It is used only while its owner is."""
    nbytes = layout.span(Shape(form.dim, form.stride)) * form.dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, form.device, nbytes)
    return torch.empty(0, dtype=form.dtype, device=form.device).set_(storage, 0, form.dim, form.stride)


def _itself(number: float) -> float:
    return number
