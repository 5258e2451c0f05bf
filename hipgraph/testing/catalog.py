"""Everything that the kit checks, by name."""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hipgraph.testing import probes, processes, trials
from hipgraph.testing.cases import ALL
from hipgraph.testing.cases.case import Case, Options
from hipgraph.testing.cases.pitfalls import PITFALLS
from hipgraph.testing.subject import Subject


class Check(NamedTuple):
    trial: Callable[[Subject, Case], None]
    graphs: Callable[[Subject], Iterable[Case]]


def _seeded(make: Callable[[], tuple[Case, Options]]) -> Check:
    return Check(trials.twice, lambda _: [make()[0]])


SEEDED = {f"pitfall-{name}": make for name, make in PITFALLS.items()} | ALL
CHECKS = {name: _seeded(make) for name, make in SEEDED.items()} | {
    "pitfall-unaligned_arrays": Check(trials.unaligned, probes.varied),
    "pitfall-cache_keys": Check(trials.twice, probes.lookalikes),
    "pitfall-streams": Check(trials.on_other_streams, probes.varied),
    "pitfall-disk_cache": Check(processes.with_a_troubled_cache, probes.smallest),
    "pitfall-fork": Check(processes.across_forks, probes.smallest),
}
if os.environ.get("HIPGRAPH_LARGE_TESTS") == "1":
    CHECKS["pitfall-offsets_pass_32_bits"] = Check(trials.only_the_last_is_seven, probes.enormous)
