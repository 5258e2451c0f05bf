"""Records what PyTorch's decomposition of an op does, on tensors that have only a form."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from hipgraph.torch.forms import UnsupportedError
from hipgraph.torch.segment import Value


class Step(NamedTuple):
    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op.namespace != "prim":  # those only ask for a tensor's device or layout
            self.steps.append(Step(op, args, kwargs or {}, result))
        return result


def decompose(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Step], Sequence[Any], dict[int, Value]]:
    """The steps, the results, and the value that each of the operands' stand-ins has, by its id."""
    values: dict[int, Value] = {}
    stand_ins = []

    def stand_in(value: Value) -> torch.Tensor:
        stand_ins.append(value.form.allocate())
        values[id(stand_ins[-1])] = value
        return stand_ins[-1]

    try:
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast(), FakeTensorMode():
            args, kwargs = tree_map_only(Value, stand_in, (args, kwargs))
            with _Recorder() as recorder:
                result = decomposition_table.get(op, op.decompose)(*args, **kwargs)
    except Exception as error:  # a decomposition need not cover all that its op does
        raise UnsupportedError from error
    if result is NotImplemented:
        raise UnsupportedError
    return recorder.steps, result if isinstance(result, list | tuple) else [result], values
