"""Runs cases on Oclgrind's device: `oclgrind --data-races python grinder.py cpu|gpu CASE...`.

A case may be followed by `+overrun` or `+race`, which plants that fault in its kernels.
"""

import re
import sys
from dataclasses import replace

from hipgraph_opencl.dialect import CPU
from hipgraph_opencl.queues import queues

from hipgraph.plugin import Region
from hipgraph.testing.cases import ALL
from hipgraph.testing.subject import Subject
from hipgraph.testing.trials import judge

PLANTS = {
    "overrun": "b0_base[-1] = 0;",
    "race": "b0_base[0] = get_global_id(0);",
}


def prepare(schedules):
    (queue,) = (queue for queue in queues().values() if "Oclgrind" in queue.name)
    if schedules == "cpu":
        queue.dialect, queue.target = CPU, replace(queue.target, is_gpu=False, cores=2, vector_bytes=64)
    # Inside an arena, an overrun would land in a neighbour and go unseen.
    queue.device.place = lambda block, offset, tensor: Region(queue.device.allocate(tensor.nbytes), 0)
    return queue


def grind(queue, name):
    name, _, plant = name.partition("+")
    case, load = ALL[name]()[0], queue.program
    if plant:
        queue.program = lambda source: load(re.sub(r"}\s*$", PLANTS[plant] + "}", source))
    results = case.build("opencl", queue.device.id)(case.arrays)
    queue.program = load
    if not plant:
        judge(Subject("opencl"), case, results)


if __name__ == "__main__":
    oclgrind = prepare(sys.argv[1])
    for case_name in sys.argv[2:]:
        print(case_name, file=sys.stderr, flush=True)  # where Oclgrind reports, so that each finding follows its case
        grind(oclgrind, case_name)
