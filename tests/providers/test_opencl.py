"""The GPU schedules, on a real GPU and on whatever OpenCL device there is, and the limits of devices."""

from dataclasses import replace

import numpy as np
import pytest
from needs import need

import hipgraph as hg
from hipgraph.testing.cases import ALL
from hipgraph.testing.catalog import CHECKS
from hipgraph.testing.conformance import check
from hipgraph.testing.subject import Subject


def opencl_devices(kind="tools"):
    status = next((s for s in hg.engines() if s.name == "opencl"), None)
    need(status and status.available, f"engine opencl: {status.reason if status else 'it is not installed'}", kind)
    return status.devices


@pytest.fixture(scope="module")
def as_gpu():
    """A device in a new context, which gets the kernels of a GPU."""
    device = opencl_devices()[0]
    import pyopencl as cl
    from hipgraph_opencl.contexts import device_for
    from hipgraph_opencl.dialect import GPU
    from hipgraph_opencl.queues import queue_of

    device = device_for(cl.Context([queue_of(device).native]))
    device.queue.dialect, device.queue.target = (
        GPU,
        replace(device.queue.target, is_gpu=True, cores=16, vector_bytes=16),
    )
    return device


@pytest.mark.parametrize("name", [*list(ALL)[::4], "reduction_keeps_every_nan"])
def test_case_with_gpu_schedules(name, as_gpu):
    result = check(Subject("opencl", as_gpu.id, rest=None), name)
    assert result.outcome == "passed", result.reason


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
