"""Runs many kernels on the CPU in one launch, since waking a runtime's threads takes longer than a small layer.

Each kernel becomes a function, and one work-item for each core calls them in order. The device shares the host's
address space, so a table of plain addresses stands in for buffers, and nothing is mapped or copied.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pyopencl as cl

from hipgraph import compiler
from hipgraph.compiler import Kernel
from hipgraph.compiler.ir import Stage
from hipgraph.plugin import HOST, Arguments, DataType, Launcher, Memory, Runner, Step, Stream, TensorInfo, raw_bytes
from hipgraph.plugin.device import address_of
from hipgraph.plugin.parallel import usable_cores
from hipgraph_opencl.caches import kernel_of
from hipgraph_opencl.launcher import Resizer
from hipgraph_opencl.process import check_process
from hipgraph_opencl.queues import Queue

MOST_FUNCTIONS = 64  # in one program, whose time to compile grows faster than its length
_TYPES = {DataType.INT32: "int", DataType.INT64: "long", DataType.FLOAT: "float", DataType.DOUBLE: "double"}
_LINE = 16  # counters in a cache line
_ready: WeakValueDictionary[tuple[Queue, str], Any] = WeakValueDictionary()  # the programs that have been launched

# A worker takes the groups of its own share first, whose inputs its core wrote, and then helps the others. It waits
# only for groups that another is running, so it ends however few of the workers the runtime runs at once.
# Without the hint, Intel's compiler takes minutes to vectorize every function across work-items.
_RELAY = """
kernel __attribute__((reqd_work_group_size(1, 1, 1))) __attribute__((vec_type_hint(float16)))
void relay(global const long* table, volatile global int* counters) {
  int workers = get_num_groups(0), steps = table[0], pitch = table[1];
  for (int step = 0; step < steps; ++step) {
    global const long* a = table + table[2 + step];
    int groups = a[1], finished = 0;
    for (int turn = 0; turn < workers; ++turn) {
      int owner = (get_group_id(0) + turn) % workers, end = (owner + 1L) * groups / workers;
      int first = (long)owner * groups / workers, group;
      volatile global int* taken = counters + (owner + 1) * pitch + step;
      for (; first + *taken < end && (group = first + atomic_inc(taken)) < end; ++finished) switch (a[0]) {
CALLS
      }
    }
#if defined(__clang__) && defined(__x86_64__)
    __builtin_ia32_sfence();
    atomic_add(counters + step, finished);
    while (counters[step] < groups) __builtin_ia32_pause();
#else
    mem_fence(CLK_GLOBAL_MEM_FENCE);
    atomic_add(counters + step, finished);
    while (counters[step] < groups);
    atomic_add(counters + step, 0);
    mem_fence(CLK_GLOBAL_MEM_FENCE);
#endif
  }
}
"""


def relayed_steps(stages: Sequence[Stage], queue: Queue) -> list[Step]:
    write = partial(compiler.c_kernel, target=queue.target, dialect=replace(queue.dialect, group_id="group"))
    batches = list(_batches(compiler.kernels_for(stages, write)))
    sources = [_source(functions) for functions, _ in batches]
    programs, launcher = _ready_programs(sources, queue), RelayLauncher(queue)
    return [
        kernel.step((programs[source], kernel, number), launcher)
        for source, (_, calls) in zip(sources, batches, strict=True)
        for kernel, number in calls
    ]


def _ready_programs(sources: Sequence[str], queue: Queue) -> dict[str, Any]:
    programs = {source: _ready.get((queue, source)) for source in sources}
    for source, program in queue.programs(source for source in programs if programs[source] is None).items():
        _run([_Launch(program, [], queue)], queue)  # PoCL finishes compiling in the first launch
        programs[source] = _ready[queue, source] = program
    return programs


def _batches(kernels: Sequence[Kernel]) -> Iterator[tuple[list[Kernel], list[tuple[Kernel, int]]]]:
    """For each program: its functions, and consecutive kernels with the number of the function that each calls."""
    functions: dict[str, tuple[int, Kernel]] = {}
    calls: list[tuple[Kernel, int]] = []
    for kernel in kernels:
        if len(functions) == MOST_FUNCTIONS and kernel.source not in functions:
            yield [function for _, function in functions.values()], calls
            functions, calls = {}, []
        calls.append((kernel, functions.setdefault(kernel.source, (len(functions), kernel))[0]))
    yield [function for _, function in functions.values()], calls


def _source(kernels: Sequence[Kernel]) -> str:
    definitions = dict.fromkeys(definition for kernel in kernels for definition in kernel.definitions)
    functions, calls = [], []
    for number, kernel in enumerate(kernels):
        rest = kernel.source.partition(f" {kernel.name}(")[2]
        functions.append(f"__attribute__((noinline)) void step{number}(int group, {rest}")
        places = iter(range(2, 2 + len(kernel.tensors) + len(kernel.params)))
        arguments = [f"(global void*)a[{next(places)}], 0" for _ in kernel.tensors]
        for param in kernel.params:
            arguments.append(f"*(global const {_TYPES[param.type.storage]}*)(a + {next(places)})")
        calls.append(f"        case {number}: step{number}(group, {', '.join(arguments)}); break;")
    return "\n".join([*definitions, *functions, _RELAY.replace("CALLS", "\n".join(calls))])


class _Launch:
    """The table of consecutive steps of one program.

    It has the number of steps, the pitch of the counters, and where each step's entry starts. An entry has the
    function, the number of groups, an address for each tensor, and the params.
    """

    def __init__(self, program: Any, steps: Sequence[Step], queue: Queue) -> None:
        self.kernels: list[Kernel] = [step.work[1] for step in steps]
        sizes = (2 + len(kernel.tensors) + len(kernel.params) for kernel in self.kernels)
        *self.starts, length = accumulate(sizes, initial=2 + len(steps))
        self.workers = min(usable_cores(), queue.target.cores, max((k.groups.hi for k in self.kernels), default=1))
        pitch = (len(steps) // _LINE + 1) * _LINE
        self.table = HOST.allocate(8 * length).view(np.int64)
        self.counters = HOST.allocate(4 * pitch * (self.workers + 1))  # finished groups; those taken of each share
        self.table[: 2 + len(steps)] = len(steps), pitch, *self.starts
        self.table[self.starts] = [step.work[2] for step in steps]
        self.places: dict[TensorInfo, list[int]] = {}
        for start, kernel in zip(self.starts, self.kernels, strict=True):
            for place, tensor in enumerate(kernel.tensors, start + 2):
                self.places.setdefault(tensor, []).append(place)
        self.native, flags = kernel_of(program, "relay"), cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        self._buffers = [cl.Buffer(queue.commands.context, flags, 0, array) for array in (self.table, self.counters)]
        self.native.set_args(*self._buffers)

    def point(self, tensor: TensorInfo, array: Memory) -> None:
        address = address_of(raw_bytes(array) if min(array.strides, default=0) < 0 else array)
        for place in self.places.get(tensor, ()):
            self.table[place] = address

    def resize(self, arguments: Arguments) -> None:
        for start, kernel in zip(self.starts, self.kernels, strict=True):
            self.table[start + 1] = kernel.group_count(arguments)
            for place, packed in enumerate(kernel.packed_params(arguments), start + 2 + len(kernel.tensors)):
                self.table[place : place + 1] = np.frombuffer(packed.ljust(8, b"\0"), np.int64)


def _run(launches: Sequence[_Launch], queue: Queue) -> None:
    commands = queue.commands
    try:
        for launch in launches:
            launch.counters.fill(0)
            cl.enqueue_nd_range_kernel(commands, launch.native, (launch.workers,), (1,))
    finally:
        commands.finish()


class RelayLauncher(Launcher):
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def record(
        self, steps: Sequence[Step], owned: Mapping[TensorInfo, Memory], borrowed: Mapping[TensorInfo, int]
    ) -> Runner:
        check_process()
        launches = [
            _Launch(program, list(run), self._queue) for program, run in groupby(steps, lambda step: step.work[0])
        ]
        for launch in launches:
            for tensor in launch.places.keys() & owned.keys():
                launch.point(tensor, owned[tensor])
        lent = [(launch, t, borrowed[t]) for launch in launches for t in launch.places if t in borrowed]
        resize = Resizer(launches)

        def run(memories: Sequence[Memory], arguments: Arguments, stream: Stream) -> None:
            for launch, tensor, slot in lent:
                launch.point(tensor, memories[slot])
            resize(arguments)
            _run(launches, self._queue)

        run.keeps_alive = owned  # type: ignore[attr-defined]
        return run
