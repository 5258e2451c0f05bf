"""The GPU schedules, on a real GPU and on whatever OpenCL device there is, and the limits of devices."""

import re
from dataclasses import replace

import numpy as np
import pytest
from needs import need, need_module

import hipgraph as hg
from hipgraph import compiler
from hipgraph.plugin import GraphView
from hipgraph.testing.cases import ALL
from hipgraph.testing.catalog import CHECKS
from hipgraph.testing.conformance import check
from hipgraph.testing.subject import Subject


def opencl_devices(kind="tools"):
    status = next((s for s in hg.engines() if s.name == "opencl"), None)
    need(status and status.available, f"engine opencl: {status.reason if status else 'it is not installed'}", kind)
    return status.devices


def device_as(dialect, **traits):
    """A device in a new context, which gets the kernels of another."""
    import pyopencl as cl
    from hipgraph_opencl.contexts import device_for
    from hipgraph_opencl.queues import queue_of

    device = device_for(cl.Context([queue_of(opencl_devices()[0]).native]))
    device.queue.dialect, device.queue.target = dialect, replace(device.queue.target, **traits)
    return device


@pytest.fixture(scope="module")
def as_gpu():
    opencl_devices()
    return device_as(need_module("hipgraph_opencl.dialect").GPU, is_gpu=True, cores=16, vector_bytes=16)


@pytest.mark.parametrize("name", [*list(ALL)[::4], "reduction_keeps_every_nan"])
def test_case_with_gpu_schedules(name, as_gpu):
    result = check(Subject("opencl", as_gpu.id, rest=None), name)
    assert result.outcome == "passed", result.reason


def test_a_team_sums_only_the_channels_that_a_call_has(as_gpu):
    def network(x, w):
        g = hg.Graph(is_override_shape_enabled=True)
        g.conv_fprop(g.tensor_like(x, name="x"), g.tensor_like(w, name="w")).set_output().set_name("y")
        return g

    rng = np.random.default_rng(0)
    calls = [[rng.integers(-2, 3, dim).astype(np.float32) for dim in ((1, c, 200), (2, c, 33))] for c in (6, 4, 3)]
    plan = network(*calls[0]).build("opencl", as_gpu.id)
    assert "teams of" in plan.explain()
    for x, w in calls:
        np.testing.assert_array_equal(plan(x=x, w=w)["y"], network(x, w).build("numpy")(x=x, w=w)["y"])


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("name", ["quantized_filter-signed", "quantized_filter-depthwise", "pool_unpool-overlapping"])
def test_case_on_other_cpus(name, vector_bytes):
    """Each width sums bytes in its own way, when there is no VNNI."""
    opencl_devices()
    cpu = need_module("hipgraph_opencl.dialect").CPU
    helpers = {name: text.replace("#define HAS_VNNI", "") for name, text in cpu.helpers.items()}
    device = device_as(replace(cpu, helpers=helpers), is_gpu=False, vector_bytes=vector_bytes)
    result = check(Subject("opencl", device.id, rest=None), name)
    assert result.outcome == "passed", result.reason


@pytest.mark.parametrize("workers", [1, 2, 7])
def test_a_relay_is_right_with_any_number_of_workers_and_programs(monkeypatch, workers):
    """More workers than the runtime has threads must not wait for each other."""
    need(any(device.id == "cpu" for device in opencl_devices()), "no CPU runs OpenCL")
    from hipgraph_opencl import queues, relay

    queue = queues.queues()["cpu"]
    monkeypatch.setattr(relay, "MOST_FUNCTIONS", 2)
    monkeypatch.setattr(relay, "usable_cores", lambda: workers)
    monkeypatch.setattr(queue, "target", replace(queue.target, cores=7))
    x = wanted = np.random.default_rng(0).integers(0, 9, (200, 96)).astype(np.float32)
    g = hg.Graph()
    y = g.tensor_like(x, name="x")
    for width in (96, 80, 80, 80, 64, 48):  # each step reads what every worker wrote in the one before
        choice = np.eye(y.dim[1], width, dtype=np.float32)[::-1]
        y, wanted = g.transpose(y @ g.constant(choice) + 1), (wanted @ choice + 1).T
    y.set_output().set_name("y")
    plan = g.build("opencl", "cpu")
    for _ in range(50):
        np.testing.assert_array_equal(plan(x=x)["y"], wanted)


@pytest.mark.parametrize("name", ["softmax-rows", "batchnorm_train-nchw", "reduction_keeps_every_nan"])
@pytest.mark.parametrize(("threads", "local_bytes"), [(1, 1024), (4, 1024), (256, 100)])
def test_kernels_keep_to_a_devices_limits(name, threads, local_bytes):
    dialect = need_module("hipgraph_opencl.dialect").GPU
    target = compiler.Target(True, 4, max_threads=threads, local_bytes=local_bytes)
    for stage in compiler.fused_stages(GraphView.of(ALL[name]()[0]).pruned(), target):
        kernel = compiler.c_kernel(stage, target, dialect)
        declared = re.findall(r"local (\w+) \w+\[(\d+)\]", kernel.source)
        assert sum(int(count) * (4 if type in ("int", "float") else 8) for type, count in declared) <= local_bytes
        assert kernel.threads <= threads


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [name for n, name in enumerate(CHECKS) if n % 3 == 0 or name.startswith(("quantized", "pitfall"))]
)
def test_case_on_a_gpu(name):
    devices = opencl_devices("gpu")
    from hipgraph_opencl.queues import queue_of

    gpus = [device for device in devices if queue_of(device).target.is_gpu]
    need(gpus, "no GPU runs OpenCL", "gpu")
    result = check(Subject("opencl", gpus[0].id, rest=None), name)
    assert result.outcome == "passed", result.reason


@pytest.fixture
def small(monkeypatch):
    """A device in a new context whose buffers hold 4 KiB, and the sizes of those that it has made."""
    device = opencl_devices()[0]
    import pyopencl as cl
    from hipgraph_opencl.contexts import device_for
    from hipgraph_opencl.queues import queue_of

    device, sizes = device_for(cl.Context([queue_of(device).native])), []
    device.max_block_bytes = device.queue.max_buffer_bytes = 4096
    allocate = device.allocate
    monkeypatch.setattr(device, "allocate", lambda nbytes: sizes.append(nbytes) or allocate(nbytes))
    return device, sizes


def test_arenas_and_constants_are_split_to_fit_a_buffer(small):
    device, sizes = small
    x = np.arange(32 * 32, dtype=np.float32).reshape(32, 32)
    g = hg.Graph()
    y = g.tensor_like(x, name="x")
    for shift in range(3):
        y = y @ g.constant(np.roll(np.eye(32, dtype=np.float32), shift, 1))
    y.set_output().set_name("y")
    plan = g.build(device=device.id)
    np.testing.assert_array_equal(plan(x=x)["y"], np.roll(x, 3, 1))
    assert max(sizes) == 4096 < plan.workspace_size


def test_a_tensor_or_a_temporary_that_fits_no_buffer_is_refused(small):
    device, _ = small
    g = hg.Graph()
    g.relu(g.tensor((1025,), data_type="float", name="x")).set_output()
    with pytest.raises(hg.NotSupportedError, match="'x' takes 4,100 bytes, more than the 4,096"):
        g.build(device=device.id)
    g = hg.Graph()  # the bytes fit, but not the integers that settle which source wins each cell
    x, index = g.tensor((1, 1, 8, 8), data_type="uint8"), g.tensor((1, 1, 8, 8), data_type="int32")
    g.max_unpool(x, index, window=8, stride=8, output_dim=(1, 1, 64, 64)).set_output()
    with pytest.raises(hg.NotSupportedError, match=r"a temporary takes [\d,]+ bytes, more than the 4,096"):
        g.build(device=device.id)


@pytest.mark.parametrize(
    ("side", "depth", "op", "engine"),
    [
        (8, 1, "relu", "numpy"),
        (8, 3, "matmul", "numpy"),
        (8, 8, "relu", "opencl"),
        (1024, 1, "relu", "opencl"),
        (128, 1, "relu", "numpy"),
        (128, 1, "gelu", "opencl"),
        (256, 1, "matmul", "opencl"),
        (1024, 1, "tan", "numpy"),
    ],
)
def test_a_tiny_graph_on_the_cpu_goes_to_numpy_as_a_whole(side, depth, op, engine):
    need(any(device.id == "cpu" for device in opencl_devices()), "no CPU runs OpenCL")
    g = hg.Graph()
    y = g.tensor((side, side), data_type="float")
    for _ in range(depth):
        y = y @ y if op == "matmul" else getattr(g, op)(y)
    y.set_output()
    assert g.build(device="cpu").engines == [engine]
