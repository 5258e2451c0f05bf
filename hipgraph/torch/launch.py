"""Calls a plan on PyTorch's tensors.

Checking every array of a model takes longer than a GPU takes to run it. But Dynamo's guards have already fixed their
forms, and PyTorch's allocator repeats its addresses, so a plan is bound once for each set of addresses.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from hipgraph.plugin import TensorInfo
from hipgraph.runtime.plan import Plan
from hipgraph.torch.forms import Form

MAX_BINDINGS = 16


class Launch:
    def __init__(
        self, plan: Plan, tensors: Sequence[TensorInfo], inputs: Sequence[Form], results: Sequence[Form]
    ) -> None:
        """`tensors` are the plan's inputs and then its outputs. The forms say how PyTorch sees their memory."""
        self._plan, self._tensors, self._inputs, self._results = plan, tensors, inputs, results
        self._strides = [form.strides for form in inputs]
        self._scalars = [slot for slot, tensor in enumerate(tensors) if tensor.is_runtime_scalar]
        self._arrays = [lru_cache(MAX_BINDINGS)(partial(_borrowed, tensor, results[0].device)) for tensor in tensors]
        self._bound = lru_cache(MAX_BINDINGS)(self._bind)

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if list(map(torch.Tensor.stride, inputs)) != self._strides:  # no guard covers what a backward pass is given
            inputs = tuple(map(Form.conform, self._inputs, inputs))
        results = [form.allocate() for form in self._results]
        places = list(map(torch.Tensor.data_ptr, (*inputs, *results)))
        for slot in self._scalars:
            places[slot] = inputs[slot].item()
        self._bound(*places)()
        return results

    def _bind(self, *places: Any) -> Callable[[], None]:
        """A place is an address, or the number itself for a scalar."""
        addresses = {slot: place for slot, place in enumerate(places) if slot not in self._scalars}
        if odd := [slot for slot, address in addresses.items() if address % self._tensors[slot].data_type.itemsize]:
            warnings.warn(
                "hipgraph copies tensors that are not aligned to their item size on every call. Weights mapped from "
                "some safetensors files are such; clone them once, or use freezing",
                stacklevel=1,
            )
            return partial(self._run_on_copies, places, odd)
        arrays = (self._arrays[slot](place) if slot in addresses else place for slot, place in enumerate(places))
        return self._plan.bind(dict(zip(self._tensors, arrays, strict=True)))

    def _run_on_copies(self, places: Sequence[Any], slots: Sequence[int]) -> None:
        copies = {slot: self._arrays[slot](places[slot]).untyped_storage().clone() for slot in slots}
        self._bound(*(copies[slot].data_ptr() if slot in copies else place for slot, place in enumerate(places)))()


def _borrowed(tensor: TensorInfo, device: torch.device, address: int) -> torch.Tensor:
    """It does not own its memory, so a binding keeps none alive. It is used only in calls with this address."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, tensor.nbytes)
    dtype = getattr(torch, tensor.data_type.numpy.name)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, tensor.dim, tensor.stride)
