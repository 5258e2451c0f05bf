"""Launches kernels: from a captured graph where that pays, and otherwise one by one."""

from collections.abc import Mapping, Sequence
from ctypes import addressof, byref, c_uint64, c_void_p
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import cupy

from hipgraph.compiler import Kernel
from hipgraph.compiler.grid import FoldedKernel, grid_of
from hipgraph.plugin import Arguments, Launcher, Memory, Runner, Step, Stream, TensorInfo
from hipgraph_cupy import driver
from hipgraph_cupy.branches import predecessors
from hipgraph_cupy.gpu import SPARE_PARAMS

if TYPE_CHECKING:
    from hipgraph_cupy.device import GpuDevice

SHORTEST_GRAPH = 2  # one kernel launches as fast directly


class Loaded(NamedTuple):
    kernel: Kernel
    function: Any
    shared_bytes: int


class Launch:
    """One kernel with a block of arguments that is edited in place."""

    def __init__(self, loaded: Loaded, overlaps: bool) -> None:
        self.kernel, self._function = loaded.kernel, c_void_p(loaded.function.ptr)
        self.places = [(tensor, place) for place, tensor in enumerate(self.kernel.tensors)]
        self.has_sizes = (
            bool(self.kernel.params) or not self.kernel.groups.is_const or isinstance(self.kernel, FoldedKernel)
        )
        count = len(self.kernel.tensors) + len(self.kernel.params) + SPARE_PARAMS  # a folded kernel takes one of them
        self.values = (c_uint64 * count)()
        self._params = (c_void_p * count)(*(addressof(self.values) + 8 * place for place in range(count)))
        groups, threads = self.kernel.groups.hi, self.kernel.threads
        self._config = driver.LaunchConfig(groups, 1, 1, threads, 1, 1, loaded.shared_bytes)
        self._config.attributes, self._config.attribute_count = addressof(driver.OVERLAP), 1
        self._call = (byref(self._config), self._function, self._params, None)
        self.start = self._start_overlapped if overlaps else self._start

    def resize(self, arguments: Arguments) -> bool:
        """Sets the sizes and scalars. Returns whether any changed."""
        kernel, config, before = self.kernel, self._config, (bytes(self.values), self._config.groups)
        config.groups, config.groups_y = grid_of(kernel, kernel.group_count(arguments))
        for place, packed in enumerate(kernel.packed_params(arguments), len(kernel.tensors)):
            self.values[place] = int.from_bytes(packed, "little")
        return before != (bytes(self.values), config.groups)

    def update(self, executable: int, node: int) -> None:
        """Writes the arguments into a graph's node. Replays that are already queued keep the old ones."""
        params = driver.KernelNode(self._function, *self._shape(), addressof(self._params))
        driver.check(
            driver.library().cuGraphExecKernelNodeSetParams_v2(c_void_p(executable), c_void_p(node), byref(params))
        )

    def _shape(self) -> tuple[int, ...]:
        config = self._config
        return config.groups, config.groups_y, 1, config.threads, 1, 1, config.shared

    def _start(self, stream: int) -> None:
        cupy.cuda.driver.launchKernel(self._function.value, *self._shape(), stream, addressof(self._params), 0)

    def _start_overlapped(self, stream: int) -> None:
        self._config.stream = stream
        if status := driver.library().cuLaunchKernelEx(*self._call):
            driver.check(status)


class Call:
    """Another engine's step. A graph can hold its work, but cannot give it new addresses."""

    def __init__(self, step: Step) -> None:
        self.values: dict[TensorInfo, Memory] = dict.fromkeys((*step.reads, *step.writes))
        self.places = [(tensor, tensor) for tensor in self.values]
        self.start = partial(step.work, self.values)


class Recording:
    """The launches of one context. New addresses and sizes edit the captured graph, and never recapture it."""

    def __init__(
        self,
        device: "GpuDevice",
        steps: Sequence[Step],
        owned: Mapping[TensorInfo, Memory],
        borrowed: Mapping[TensorInfo, int],
        can_replay: bool,
    ) -> None:
        self._device, self._steps, self._owned = device, steps, owned
        self._launches = [Launch(s.work, device.gpu.overlaps) if isinstance(s.work, Loaded) else Call(s) for s in steps]
        self._sized = [launch for launch in self._launches if isinstance(launch, Launch) and launch.has_sizes]
        self._borrowed: list[tuple[int, Any, Any]] = []
        launch: Any
        for launch in self._launches:
            for tensor, place in launch.places:
                if tensor in borrowed:
                    self._borrowed.append((borrowed[tensor], launch, place))
                else:
                    launch.values[place] = owned[tensor]
        self._arguments: Arguments | None = None
        self._has_branches = device.replays and len(steps) >= SHORTEST_GRAPH
        self._wants_graph = can_replay and self._has_branches
        self._graph: Any = None
        self._nodes: dict[Launch | Call, list[int]] = {}
        self._stale: set[Launch] = set()

    def __call__(self, memories: Sequence[Memory], arguments: Arguments, stream: Stream) -> None:
        if not self._device.is_current():
            with self._device.made_current():
                self(memories, arguments, stream)
            return
        is_first = self._arguments is None
        for slot, launch, place in self._borrowed:
            if launch.values[place] != memories[slot]:
                launch.values[place] = memories[slot]
                self._stale.add(launch)
        if arguments is not self._arguments:
            self._stale.update([launch for launch in self._sized if launch.resize(arguments)])
            self._arguments = arguments
        if self._has_branches and cupy.cuda.runtime.streamIsCapturing(stream):
            self._add_nodes(stream)
            return
        if is_first or not self._wants_graph:
            for launch in self._launches:
                launch.start(stream)
            return
        if self._graph is None:
            self._capture()
        while self._stale:
            launch = self._stale.pop()
            launch.update(self._graph.graphExec, *self._nodes[launch])
        cupy.cuda.runtime.graphLaunch(self._graph.graphExec, stream)

    def _capture(self) -> None:
        side = cupy.cuda.Stream(non_blocking=True)
        with driver.outside_capture():
            side.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
            try:
                self._nodes = dict(zip(self._launches, self._add_nodes(side.ptr), strict=True))
            finally:
                graph = side.end_capture()
        self._graph = graph
        self._stale.clear()

    def _add_nodes(self, stream: int) -> list[list[int]]:
        """Captures each launch after only those that it needs, so that branches run side by side."""
        nodes: list[list[int]] = []
        before, loose = driver.capture_tails(stream), set(range(len(self._launches)))
        for launch, waits in zip(self._launches, self._predecessors, strict=True):
            driver.set_capture_tails(stream, [node for step in waits for node in nodes[step]] or before)
            launch.start(stream)
            nodes.append(driver.capture_tails(stream))
            loose.difference_update(waits)
        driver.set_capture_tails(stream, [node for step in sorted(loose) for node in nodes[step]])
        return nodes

    @cached_property
    def _predecessors(self) -> list[list[int]]:
        return predecessors(self._steps, self._owned)


class GpuLauncher(Launcher):
    def __init__(self, device: "GpuDevice") -> None:
        self._device = device

    def record(
        self, steps: Sequence[Step], owned: Mapping[TensorInfo, Memory], borrowed: Mapping[TensorInfo, int]
    ) -> Runner:
        def can_replay(step: Step) -> bool:
            return isinstance(step.work, Loaded) or borrowed.keys().isdisjoint((*step.reads, *step.writes))

        runs = [Recording(self._device, list(run), owned, borrowed, key) for key, run in groupby(steps, can_replay)]

        def run_all(memories: Sequence[Memory], arguments: Arguments, stream: Stream) -> None:
            for run in runs:
                run(memories, arguments, stream)

        return run_all if len(runs) > 1 else runs[0].__call__
