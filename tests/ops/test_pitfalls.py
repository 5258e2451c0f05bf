"""The pitfalls that lie in how plans are called. Those of engines are in the conformance kit."""

import numpy as np

import hipgraph as hg
from hipgraph.testing.conformance import check
from hipgraph.testing.subject import Subject


def test_an_array_may_have_any_stride_on_a_size_one_axis(engine):
    g = hg.Graph(io_data_type="float32")
    y = (g.tensor((1, 1, 2)) * 2).set_output()
    plan = g.build(engine=engine)
    for stride in (2, 2, 1), (1, 1, 1), (99, 7, 1):
        array = np.lib.stride_tricks.as_strided(np.float32([3, -4]), (1, 1, 2), [4 * s for s in stride])
        assert plan(array)[y].tolist() == [[[6, -8]]]


def test_caches_tell_devices_apart(engine):
    for device in next(status for status in hg.engines() if status.name == engine).devices:
        result = check(Subject(engine, device.id, None), "pitfall-the_graph_says_where_the_causal_diagonal_lies")
        assert result.outcome == "passed", result
