"""Finds a plan's tensors by the keys that calls and results take."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import ref

import numpy as np

from hipgraph.errors import ExecutionError
from hipgraph.graph.tensor import Tensor
from hipgraph.plugin import TensorInfo
from hipgraph.runtime.arrays import bad_argument

Key = Tensor | TensorInfo | int | str
_LABELS = (str, int, TensorInfo, np.integer)
_ABSENT = object()


class Directory:
    """Gives the slot, a place in `tensors`, for a Tensor, TensorInfo, uid or name."""

    def __init__(self, role: str, tensors: Sequence[TensorInfo], originals: Sequence[Tensor]) -> None:
        self.role, self.tensors = role, tuple(tensors)
        self._by_object = {ref(tensor): slot for slot, tensor in enumerate(originals)}
        self._by_label: dict[object, int | None] = {}  # None for a name that several have
        for slot, tensor in enumerate(tensors):
            self._by_label[tensor] = self._by_label[tensor.uid] = slot
            self._by_label[tensor.name] = None if tensor.name in self._by_label else slot

    def __reduce__(self) -> tuple[Any, ...]:
        """The graph's own tensors stay behind."""
        return Directory, (self.role, self.tensors, ())

    def slot(self, key: Key) -> int:
        slot = None
        if isinstance(key, _LABELS):
            slot = self._by_label.get(key)
        elif isinstance(key, Tensor):
            slot = self._by_object.get(ref(key))
        if slot is not None:
            return slot
        if isinstance(key, str) and key in self._by_label:
            uids = ", ".join(str(tensor.uid) for tensor in self.tensors if tensor.name == key)
            raise bad_argument(f"the name {key!r} is ambiguous: use one of the uids {uids}")
        known = ", ".join(str(tensor) for tensor in self.tensors[:20]) + (", ..." * (len(self.tensors) > 20))
        raise bad_argument(f"{key!r} is not among the plan's {self.role}: {known or 'it has none'}")

    def label(self, tensor: TensorInfo) -> Any:
        """Its name, or its uid if the name is empty or shared."""
        return tensor.name if tensor.name and self._by_label[tensor.name] is not None else tensor.uid

    def arrange(self, leading: Sequence[Any], *keyed: Mapping[Any, Any]) -> list[Any]:
        """Values by slot: the `leading` ones in order, the others by key. Every tensor must get exactly one."""
        absent = len(self.tensors) - len(leading)
        if absent < 0:
            raise bad_argument(f"the plan has {len(self.tensors)} {self.role}, but {len(leading)} were given")
        values = [*leading, *[_ABSENT] * absent]
        for source in keyed:
            for key, value in source.items():
                slot = self.slot(key)
                if values[slot] is not _ABSENT:
                    raise bad_argument(f"tensor {self.tensors[slot]} is given twice")
                values[slot] = value
            absent -= len(source)
        if absent:
            missing = [str(tensor) for tensor, value in zip(self.tensors, values, strict=True) if value is _ABSENT]
            raise bad_argument(f"nothing was given for {', '.join(missing)}")
        return values


class Results(Mapping[Any, Any]):
    """A call's outputs, found by Tensor, uid or name."""

    def __init__(self, directory: Directory, arrays: Sequence[Any]) -> None:
        self._directory, self._arrays = directory, arrays

    def __getitem__(self, key: Key) -> Any:
        try:
            return self._arrays[self._directory.slot(key)]
        except ExecutionError as error:
            raise UnknownOutputError(str(error), error.status) from None

    def __iter__(self) -> Iterator[Any]:
        return map(self._directory.label, self._directory.tensors)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Results({dict(self)!r})"


class UnknownOutputError(ExecutionError, KeyError):
    __str__ = ExecutionError.__str__
