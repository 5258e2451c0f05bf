"""Whatever the data that steers addresses holds, results are the reference's, and nothing else is read or written."""

import numpy as np
import pytest

from hipgraph.plugin import GraphView
from hipgraph.testing.cases import ALL
from hipgraph.testing.guard import run
from hipgraph.testing.subject import Subject
from hipgraph.testing.trials import judge

PORTS = ("index", "seq_len", "page_table", "ragged_offset", "token_")
# Times a stride or an item size, some of these wrap back into range.
WILD = [
    -(2**63),
    -(2**32),
    -(2**31),
    -128,
    -1,
    0,
    127,
    2**24 + 1,
    2**30 + 1,
    2**31 - 1,
    2**32 + 1,
    2**61 + 1,
    2**63 - 1,
]


@pytest.mark.parametrize(
    "name",
    [
        "gather-embedding",
        "regions-gaps-uint8",
        "unpool_flat-float16-int64-channels_last",
        "unpool_window-int32-int32-reversed",
        "pool_backward_stray_indices",
        "sdpa_paged-decode",
        "sdpa_ragged-lengths",
        "sdpa_backward_ragged-stray-offsets",
        "moe-ragged",
        "moe_stray_routing",
    ],
)
def test_wild_indices_tables_lengths_and_offsets(engine, name):
    case, arrays = ALL[name]()
    ports = [item for node in GraphView.of(case).nodes for item in node.inputs.items()]
    steering = {
        t.name: arrays[t.name].copy() for port, t in ports if t.name in arrays and any(p in port for p in PORTS)
    }
    assert steering
    plan, rng = case.build(engine), np.random.default_rng(0)
    for share in (1, 0.3, 0.1):
        for key, tame in steering.items():
            limits = np.iinfo(tame.dtype)
            wild = rng.choice([value for value in WILD if limits.min <= value <= limits.max], tame.shape)
            arrays[key][...] = np.where(rng.random(tame.shape) < share, wild, tame)
        judge(Subject(engine), case, run(plan, arrays))
