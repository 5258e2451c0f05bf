"""Times built parts on scratch memory."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from hipgraph.errors import ExecutionError
from hipgraph.plugin import Device, GraphView, Memory, TensorInfo, layout
from hipgraph.runtime.partition import Part
from hipgraph.runtime.schedule import Constants, Schedule, allocate

BATCH_SECONDS = 1e-3  # enough work in one call that launching it costs little
MOST_REPEATS = 20
ROUNDS = 3
HOPELESS = 3  # a contender this many times slower than the best is not timed again


class Stopwatch:
    """Holds the inputs of one graph: random floats, and zeros for integers, which may steer addresses."""

    def __init__(self, graph: GraphView, device: Device) -> None:
        self._device, self._stream = device, device.stream(None)
        self._arguments = (1,) * len(graph.scalar_slots)
        self._blocks: list[Any] = []
        self._inputs = {(device, tensor): self._filled(tensor) for tensor in graph.inputs if tensor.data is None}

    def _filled(self, tensor: TensorInfo) -> Memory:
        sample = np.random.default_rng(0).uniform(0.01, 1, 4099) * tensor.data_type.is_float
        contents = np.resize(sample.astype(tensor.data_type.numpy), layout.span(tensor.shape))
        self._blocks.append(allocate(self._device, tensor.nbytes))
        memory = self._device.place(self._blocks[-1], 0, tensor)
        self._device.upload(memory, contents.view(np.uint8), self._stream)
        return memory

    def seconds(self, contenders: Sequence[Sequence[Part]]) -> list[float]:
        """The least time of each. It is infinite for one that fails, as an op may on random inputs."""
        times: list[float] = []
        for parts in contenders:
            try:
                times.append(self._time(parts, HOPELESS * min(times, default=math.inf)))
            except ExecutionError as error:
                warnings.warn(f"autotuning could not time a candidate: {error}", stacklevel=2)
                times.append(math.inf)
        return times

    def _time(self, parts: Sequence[Part], limit: float) -> float:
        constants = Constants.upload(parts)
        constants.memory |= self._inputs  # so nothing is the caller's, and a device can replay all of it

        def measure(repeats: int, rounds: int) -> float:
            schedule = Schedule([*parts] * repeats, constants, {}, self._device)
            run = partial(schedule.run, (), self._arguments, self._stream)
            self._device.time(run, 2)  # loads code, and lets the device record
            return min(self._device.time(run, 1) for _ in range(rounds)) / repeats

        rough = measure(1, 1)
        if rough > max(limit, BATCH_SECONDS):
            return rough
        return measure(min(math.ceil(BATCH_SECONDS / max(rough, 1e-9)), MOST_REPEATS), ROUNDS)
