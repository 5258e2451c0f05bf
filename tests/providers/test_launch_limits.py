"""Shapes past the limits of a grid: 65,535 along its second and third axes, and 2**32 threads along its first."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from needs import need, need_module

import hipgraph as hg
from hipgraph.compiler import grid
from hipgraph.testing.cases.case import Case
from hipgraph.testing.guard import run
from hipgraph.testing.subject import Subject
from hipgraph.testing.trials import judge

MANY = 65_537


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cupy", "cudnn"])
def test_more_than_65535_batches_or_channels(engine):
    status = next(s for s in hg.engines() if s.name == engine)
    need(status.available, f"engine {engine}: {status.reason}", "gpu")
    g = Case("many")
    draw = partial(g.draw, dtype="float16")
    g.out(draw((MANY, 2, 8)) @ draw((MANY, 8, 8)))
    g.out(g.conv_fprop(draw((MANY, 8, 2, 2), form="channels_last"), draw((8, 8, 2, 2), form="channels_last")))
    g.out(g.max_pool(draw((1, MANY, 2, 2)), 2))
    g.out(g.sdpa(*(draw((MANY, 1, 2, 8)) for _ in "qkv"))[0])
    judge(Subject(engine), g, run(g.build([engine, "cupy"]), g.arrays))


@pytest.fixture(params=["opencl", pytest.param("cupy", marks=pytest.mark.gpu)])
def narrow(request, monkeypatch):
    """An engine and a device whose grids hold one group, so that kernels are folded, into rows of three."""
    status = next(s for s in hg.engines() if s.name == request.param)
    need(status.available, f"engine {status.name}: {status.reason}", "gpu" if status.name == "cupy" else "tools")
    monkeypatch.setattr(grid, "ROW", 3)
    if status.name == "cupy":
        monkeypatch.setattr(status.devices[0], "most_groups", lambda threads: 1)
        return status.name, status.devices[0].id
    from hipgraph_opencl import building, contexts, dialect, queues

    device = contexts.device_for(need_module("pyopencl").Context([queues.queue_of(status.devices[0]).native]))
    device.queue.dialect, device.queue.target = dialect.GPU, replace(device.queue.target, is_gpu=True, vector_bytes=16)
    monkeypatch.setattr(building, "MOST_THREADS", 1)
    return status.name, device.id


def test_a_grid_that_is_too_long_is_folded(narrow):
    g, weights = hg.Graph(is_override_shape_enabled=True), np.eye(128, dtype=np.float32)[::-1]
    product = g.tensor((200, 128), data_type="float", name="x") @ g.constant(weights)
    g.reduction(product, "max", axes=(1,)).set_output().set_name("most")
    product.set_output().set_name("y")
    plan = g.build(*narrow)
    for seed, rows in enumerate((200, 7, 131, 200)):
        x = np.random.default_rng(seed).integers(0, 999, (rows, 128)).astype(np.float32)
        results = plan(x=x)
        np.testing.assert_array_equal(results["y"], x[:, ::-1])
        np.testing.assert_array_equal(results["most"], x.max(1, keepdims=True))


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cupy"], indirect=True)
def test_more_threads_than_rocm_launches_along_one_axis(engine, monkeypatch):
    cupy, g = need_module("cupy", "gpu"), hg.Graph()
    values = (np.arange(2 * MANY + 1) % 61).astype(np.int8)
    column, row = cupy.asarray(values[:, None]), cupy.asarray(values[None, :MANY])
    (g.tensor_like(column) + g.tensor_like(row)).set_output().set_data_type("int8").set_name("y")
    (device, *_) = next(status.devices for status in hg.engines() if status.name == engine)
    monkeypatch.setattr(device, "most_groups", lambda threads: (2**32 - 1) // threads)
    rows, grid_of = [], grid.grid_of
    monkeypatch.setattr(
        "hipgraph_cupy.launcher.grid_of", lambda *args: rows.append(grid_of(*args)[1]) or grid_of(*args)
    )
    y = g.build(engine)(column, row)["y"]  # 8.6 GB, with two elements for each thread
    for place in (0, 4097, MANY, 2 * MANY - 1, 2 * MANY):
        np.testing.assert_array_equal(y[place].get(), values[place] + values[:MANY])
    assert min(rows) > 1
