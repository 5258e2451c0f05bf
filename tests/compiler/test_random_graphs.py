"""Random graphs give the NumPy engine's results after lowering and fusion, and every access is in bounds."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from compiler.evaluator import Evaluator
from compiler.random_graphs import QuantizedGraph, RandomGraph, attention
from needs import need_module

import hipgraph as hg
from hipgraph import compiler
from hipgraph.runtime.discovery import provider_registered

TARGETS = ["cpu", "gpu", "matrix_units"]


@pytest.fixture(params=TARGETS)
def first_seed(request):
    """Registers the evaluator for each kind of target, and gives each its own graphs."""
    if request.param == "matrix_units":
        need_module("triton")
        gpu = need_module("hipgraph_cupy.gpu").Gpu(cores=132, architecture="sm_90", shared_bytes=232448, warp_size=32)
        evaluator = Evaluator(gpu, gpu.generate)
    else:
        dialects, is_gpu = need_module("hipgraph_opencl.dialect"), request.param == "gpu"
        target, dialect = (
            compiler.Target(is_gpu, 16, 16 if is_gpu else 32, has_byte_dot=True, cache_bytes=256 * is_gpu),
            dialects.GPU if is_gpu else dialects.CPU,
        )
        evaluator = Evaluator(target, partial(compiler.c_kernel, target=target, dialect=dialect))
    with provider_registered(evaluator):
        yield 1000 * TARGETS.index(request.param)


@contextmanager
def showing(seed, script):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"seed {seed} fails:\n{script}") from error


def check(plan, script):
    results, wanted = plan(script.inputs), script.graph.build("numpy")(script.inputs)
    precision = 3e-2 if any(tensor.data_type.itemsize == 2 for tensor in script.graph.tensors) else 1e-3
    for tensor in script.graph.outputs:
        got, want = results[tensor.name].astype(float), wanted[tensor].astype(float)
        assert got.shape == want.shape
        tolerance = precision * np.abs(want[np.isfinite(want)]).max(initial=1) if tensor.data_type.is_float else 0
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, err_msg=tensor.name)


@pytest.mark.parametrize(
    ("count", "draw"),
    [(40, RandomGraph), (5, partial(RandomGraph, families=[attention], sizes=[(1, 9, 70, 130)])), (30, QuantizedGraph)],
    ids=["any", "long_attention", "quantized"],
)
def test_graphs_agree_with_numpy(first_seed, count, draw):
    for seed in range(first_seed, first_seed + count):
        with showing(seed, script := draw(seed)):
            if script.graph.outputs:
                check(script.graph.build(Evaluator.name), script)


@pytest.mark.parametrize("draw", [RandomGraph, QuantizedGraph])
def test_smaller_shapes_agree_with_a_graph_built_for_them(first_seed, draw):
    compared = 0
    for seed in range(first_seed + 500, first_seed + 512):
        script = draw(seed, is_resizable=True)
        if not script.graph.outputs or has_fixed_dims(script):
            continue
        plan = script.graph.set_override_shape_enabled(True).build(Evaluator.name)
        for size in sorted({d for array in script.inputs.values() for d in array.shape if d > 3}):
            try:
                smaller = script.resized({size: script.between(2, size - 1)})
                smaller.graph.validate()
            except hg.InvalidGraphError:
                continue
            with showing(seed, f"{script}\nat the size of\n{smaller}"):
                check(plan, smaller)
            compared += 1
    assert compared


def has_fixed_dims(script):
    """Whether a node was told dims, which a plan keeps while a graph built anew gets smaller ones."""
    told = {"reshape", "conv_dgrad", "conv_wgrad", "resample_bwd"}
    return any(node.op.method in told for node in script.graph.nodes)
