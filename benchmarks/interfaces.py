"""A row through each of hipgraph's interfaces but the Graph API. Each function gives a call that is already built."""

from functools import partial

import hipgraph as hg
from benchmarks import peers
from benchmarks.layers import GraphLayers


def through_jit(case, engine, autotune):
    row = case.row

    @hg.jit(engine=engine, autotune=autotune)
    def work(g, inputs, trainables):
        return row.results(GraphLayers(g, row.data_type, row.channels_last, trainables), *inputs)

    call = partial(work, case.inputs, case.peer_weights if row.is_training else [])
    call()
    return call


def through_onnx(case, engine, autotune):
    from benchmarks.onnx_layers import imported

    graph, arrays = imported(case)
    plan = graph.build(engine, "cpu" if case.device == "cpu" else None, autotune=autotune)
    return partial(case.results_of, plan.bind(arrays))


INTERFACES = {"hg.jit": through_jit, "onnx": through_onnx, "torch.compile": peers.through_hipgraph}
