"""Runs a plan so that a missing or stray write shows, in the memory of the device that does the work."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipgraph.plugin import HOST, Bytes, Device, Stream, TensorInfo, raw_bytes
from hipgraph.runtime.plan import Plan
from hipgraph.testing.resident import placed

POISON = 0x5B  # not 0, -1 or NaN, which are all right answers somewhere
MARGIN = 1024  # bytes


class Fault(AssertionError):
    """An engine did what it must not."""


class _Zone:
    """A tensor between two margins. They start out poisoned, as does a tensor with no contents."""

    def __init__(
        self, device: Device, stream: Stream, tensor: TensorInfo, contents: Any, poison: int, shift: int
    ) -> None:
        self._device, self._stream, self._tensor = device, stream, tensor
        self._offset = MARGIN + shift * tensor.data_type.itemsize
        self._before = np.full(self._offset + tensor.nbytes + MARGIN, poison, np.uint8)
        if contents is not None:
            self._before[self._offset : -MARGIN] = raw_bytes(contents)
        block = device.allocate(self._before.size)
        self._whole = device.place(block, 0, TensorInfo.scratch(self._before.size))
        device.upload(self._whole, self._before, stream)
        self.array = placed(device, block, self._offset, tensor)

    def check_unchanged(self) -> None:
        if not np.array_equal(self._download(), self._before):
            raise Fault(f"input {self._tensor} was changed, or the memory beside it")

    def result(self) -> NDArray[Any]:
        after = self._download()
        result: NDArray[Any] = HOST.place(after, self._offset, self._tensor).copy()
        if result.dtype == bool and result.view(np.uint8).max() > 1:
            raise Fault(f"output {self._tensor} holds bytes other than 0 and 1")
        self._bits(after)[...] = self._bits(self._before)
        if not np.array_equal(after, self._before):
            raise Fault(f"memory beside the elements of output {self._tensor} was written")
        return result

    def _bits(self, data: Bytes) -> NDArray[Any]:
        return HOST.place(data, self._offset, self._tensor).view(f"u{self._tensor.data_type.itemsize}")

    def _download(self) -> Bytes:
        data = np.empty_like(self._before)
        self._device.download(self._whole, data, self._stream)
        return data


def run(
    plan: Plan,
    inputs: Mapping[Any, Any],
    *,
    poison: int = POISON,
    shifts: tuple[int, int] = (0, 0),
    stream: object = None,
) -> dict[str, NDArray[Any]]:
    """The outputs by name. They start out poisoned, and nothing else may change: inputs, gaps or neighbours.

    `inputs` are by name or uid. `shifts` move the inputs and the outputs off their alignment, by so many elements.
    """
    device, handle = plan.device, plan.device.stream(stream)
    given = {t: inputs[t.uid if t.uid in inputs else t.name] for t in plan.inputs}
    read = {t: _Zone(device, handle, t, given[t], poison, shifts[0]) for t in given if not t.is_runtime_scalar}
    written = {t: _Zone(device, handle, t, None, poison, shifts[1]) for t in plan.outputs}
    plan.execute(given | {tensor: zone.array for tensor, zone in (read | written).items()}, stream=stream)
    results = {tensor.name: zone.result() for tensor, zone in written.items()}
    for zone in read.values():
        zone.check_unchanged()
    return results
