"""What only a GPU can show: streams, graph replay, captures, and other libraries' arrays."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from needs import need, need_module

import hipgraph as hg
from hipgraph.runtime.schedule import allocate

pytestmark = pytest.mark.gpu
DIM = (4, 16, 12, 12)
SLOW_FILL = """extern "C" __global__ void fill(float* x, const float* values, int count) {
  for (long long start = clock64(); clock64() - start < 100000000;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) x[i] = values[i];
}"""


@pytest.fixture
def cupy():
    status = next((s for s in hg.engines() if s.name == "cupy"), None)
    need(status and status.available, f"engine cupy: {status.reason if status else 'it is not installed'}", "gpu")
    return need_module("cupy", "gpu")


@pytest.fixture
def torch(cupy):
    module = need_module("torch", "gpu")
    need(module.cuda.is_available(), "this PyTorch has no GPU support", "gpu")
    return module


def image(seed, dim=DIM):
    """Small whole numbers, so that every engine's sums are exact."""
    return np.random.default_rng(seed).integers(-3, 4, dim).astype(np.float32)


def network(example, overridable=False):
    """Enough kernels to be replayed from a graph, with intermediates in the arena."""
    g = hg.Graph(is_override_shape_enabled=overridable)
    y = g.tensor_like(example, name="x")
    for seed in range(2):
        y = g.max_pool(g.relu(g.conv_fprop(y, g.constant(image(seed, (16, 16, 3, 3))), padding=1)), 2)
    y.set_output().set_name("y")
    return g


def expected(x):
    return network(x).build("numpy")(x=x)["y"]


def assert_right(y, x):
    np.testing.assert_array_equal(y.get() if hasattr(y, "get") else y.cpu().numpy(), expected(x))


def test_example_arrays_choose_the_gpu_and_results_are_of_their_kind(cupy):
    x = cupy.asarray(image(0))
    plan = network(x).build()
    assert plan.engines == ["cupy"]
    y = plan(x=x)["y"]
    assert isinstance(y, cupy.ndarray)
    assert_right(y, image(0))
    assert isinstance(plan(x=image(0))["y"], np.ndarray)


def test_new_addresses_edit_the_graph_and_never_recapture(cupy, monkeypatch):
    from hipgraph_cupy.launcher import Recording

    captures, capture = [], Recording._capture
    monkeypatch.setattr(Recording, "_capture", lambda self: captures.append(capture(self)))
    inputs = [cupy.asarray(image(seed)) for seed in range(6)]
    plan = network(inputs[0]).build()
    results = [plan(x=x)["y"] for x in inputs]  # all queued before any is read
    for seed, y in enumerate(results):
        assert_right(y, image(seed))
    assert len(captures) == 1


def test_new_sizes_edit_the_graph(cupy):
    plan = network(cupy.asarray(image(0)), overridable=True).build()
    inputs = [image(batch, (batch, *DIM[1:])) for batch in (4, 2, 3, 1, 4, 3)]
    for x, y in [(x, plan(x=cupy.asarray(x))["y"]) for x in inputs]:
        assert_right(y, x)


@pytest.mark.parametrize("how", ["current", "argument"])
def test_work_follows_the_callers_stream(cupy, how):
    x, values = cupy.asarray(image(0)), cupy.asarray(image(1))
    plan = network(x).build()
    y = plan(x=x)["y"]
    fill, stream = cupy.RawKernel(SLOW_FILL, "fill"), cupy.cuda.Stream(non_blocking=True)
    for _ in range(3):  # launched directly at first, then replayed
        x[...] = 0
        cupy.cuda.Device().synchronize()
        with stream:
            fill((1,), (256,), (x, values, np.int32(x.size)))
            if how == "current":
                plan.execute({"x": x, "y": y})
        if how == "argument":
            plan.execute({"x": x, "y": y}, stream=stream)
        np.testing.assert_array_equal(y.get(stream=stream), expected(image(1)))


def delay(cupy, stream):
    """What is queued on `stream` next starts some 50 ms later."""
    with stream:
        cupy.RawKernel(SLOW_FILL, "fill")((1,), (1,), (np.uint64(0), np.uint64(0), np.int32(0)))


class Foreign:
    """An array that offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("how", ["call", "bind", "dlpack"])
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_an_input_may_be_dropped_while_another_stream_has_yet_to_read_it(cupy, torch, library, how):
    def upload(values):
        return cupy.asarray(values) if library == "cupy" else torch.tensor(values, device="cuda")

    x, stream = upload(image(0)), cupy.cuda.Stream(non_blocking=True)
    plan = network(x).build()
    for _ in range(2):  # after these, a call neither allocates nor captures, either of which might wait
        y = plan(x=x, stream=stream)["y"]
        cupy.cuda.Device().synchronize()
    x = upload(image(1))
    cupy.cuda.Device().synchronize()
    delay(cupy, stream)
    if how == "call":
        y = plan(x=x, stream=stream)["y"]
    elif how == "bind":
        plan.bind({"x": x, "y": y}, stream=stream)()
    else:
        with stream:
            plan.execute({"x": Foreign(x), "y": Foreign(y)})
    del x
    junk = [upload(image(2)) for _ in range(4)]  # one of which would get its bytes
    cupy.cuda.Device().synchronize()
    del junk
    assert_right(y, image(1))


def test_an_array_is_let_go_once_its_work_is_done(cupy):
    x, stream = cupy.asarray(image(0)), cupy.cuda.Stream()
    network(x).build()(x=x, stream=stream)
    alive, deadline = weakref.ref(x), time.monotonic() + 10
    del x
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() is None


def test_a_bound_call_keeps_its_stream_and_the_memory_of_its_tensors(cupy, torch):
    x = torch.tensor(image(0), device="cuda")
    plan = network(x).build()
    y, stream = torch.zeros_like(plan(x=x)["y"]), cupy.cuda.Stream()
    call, alive = plan.bind({"x": x, "y": y}, stream=stream), weakref.ref(stream)
    del stream
    x.data = torch.zeros(1, device="cuda")
    junk = [torch.ones(DIM, device="cuda") for _ in range(4)]
    assert alive() is not None
    call()
    cupy.cuda.Device().synchronize()
    del junk
    assert_right(y, image(0))


def test_streams_and_the_plan_may_go_while_their_work_is_queued(cupy):
    inputs = [cupy.asarray(image(seed)) for seed in range(4)]
    plan = network(inputs[0]).build()
    results = [cupy.zeros_like(plan(x=x)["y"]) for x in inputs]
    cupy.cuda.Device().synchronize()
    for x, y in zip(inputs, results, strict=True):
        delay(cupy, stream := cupy.cuda.Stream(non_blocking=True))
        plan.execute({"x": x, "y": y}, stream=stream)
        del stream
    del plan
    gc.collect()
    cupy.cuda.Device().synchronize()
    for seed, y in enumerate(results):
        assert_right(y, image(seed))


def test_a_new_stream_with_the_handle_of_a_dropped_one_has_another_timeline(cupy):
    """CUDA reuses a handle at once, while the work on it may still use that timeline's arena."""
    device = network(cupy.asarray(image(0))).build().device
    for _ in range(4):
        delay(cupy, stream := cupy.cuda.Stream(non_blocking=True))
        timeline, event = device.timeline(stream.ptr), stream.record()
        del stream
        others = [cupy.cuda.Stream(non_blocking=True) for _ in range(8)]
        assert timeline not in [device.timeline(other.ptr) for other in others]
        event.synchronize()


def test_a_call_on_another_stream_leaves_the_one_that_the_caller_chose_with_use(cupy):
    x, chosen = cupy.asarray(image(0)), cupy.cuda.Stream()
    plan = network(x).build()
    try:
        chosen.use()
        y = plan(x=x, stream=cupy.cuda.Stream.ptds)["y"]
        assert cupy.cuda.get_current_stream() is chosen
    finally:
        cupy.cuda.Stream.null.use()
    cupy.cuda.Device().synchronize()
    assert_right(y, image(0))


def test_managed_memory_comes_through_dlpack(cupy):
    x = cupy.ndarray(DIM, np.float32, cupy.cuda.malloc_managed(image(0).nbytes))
    x.set(image(0))
    assert_right(network(Foreign(x)).build()(x=Foreign(x))["y"], image(0))


def test_a_tensor_whose_storage_was_freed_is_refused(torch):
    x = torch.tensor(image(0), device="cuda")
    plan = network(x).build()
    x.untyped_storage().resize_(0)
    with pytest.raises(hg.ExecutionError, match="storage has been freed"):
        plan(x=x)


def test_running_out_of_memory_leaves_the_device_usable(cupy, monkeypatch):
    g, x = hg.Graph(), cupy.asarray(image(0))
    column, row = cupy.empty((2**20, 1), "f"), cupy.empty((1, 2**20), "f")
    (g.tensor_like(column) + g.tensor_like(row)).set_output()
    plan = network(x).build()
    monkeypatch.setattr(plan.device, "memory_bytes", 2**50)  # as if others had taken what it lacks
    huge = g.build()
    for call in (lambda: huge(column, row), lambda: allocate(plan.device, 2**42)):
        with pytest.raises(hg.ExecutionError, match="cannot allocate") as caught:
            call()
        assert caught.value.status == "ALLOC_FAILED"
        assert_right(plan(x=x)["y"], image(0))


def test_memory_that_lies_idle_in_cupys_pool_is_taken_back(cupy, monkeypatch):
    x, pool, malloc = cupy.asarray(image(0)), cupy.get_default_memory_pool(), cupy.cuda.runtime.malloc
    plan = network(x).build()
    with cupy.cuda.Stream():  # whose blocks no other array shares
        cupy.empty(2**28, "u1")
    full = pool.total_bytes()
    monkeypatch.setattr(cupy.cuda.runtime, "malloc", lambda size: malloc(2**42 if pool.total_bytes() >= full else size))
    assert_right(plan(x=x)["y"], image(0))
    assert pool.total_bytes() < full


def test_a_callers_capture_redoes_the_work_even_after_other_calls(cupy):
    x = cupy.asarray(image(0))
    plan = network(x).build()
    y = plan(x=x)["y"]
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        for _ in range(2):
            plan.execute({"x": x, "y": y})
        graph = stream.end_capture()
    for _ in range(40):  # more streams than a plan keeps arenas for
        plan(x=x, stream=(other := cupy.cuda.Stream()))
        other.synchronize()
    gc.collect()
    for seed in (1, 2):
        x.set(image(seed))
        cupy.cuda.Device().synchronize()
        graph.launch(stream)
        stream.synchronize()
        assert_right(y, image(seed))


def test_host_arrays_are_refused_inside_a_capture(cupy):
    plan, stream = network(image(0)).build("cupy"), cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        with pytest.raises(hg.ExecutionError, match="captured"):
            plan(x=image(0))
        stream.end_capture()


def test_threads_share_a_plan_on_their_own_streams(cupy):
    plan = network(image(0)).build("cupy")

    def work(seed):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x = cupy.asarray(image(seed))
            return [y.get(stream=stream) for y in [plan(x=x)["y"] for _ in range(20)]]

    with ThreadPoolExecutor(8) as pool:
        for seed, results in enumerate(pool.map(work, range(8))):
            np.testing.assert_array_equal(results, [expected(image(seed))] * 20)


def test_a_thread_that_never_touched_the_gpu_can_run_a_bound_call(cupy):
    x = cupy.asarray(image(0))
    plan = network(x).build()
    y = cupy.zeros_like(plan(x=x)["y"])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(plan.bind({"x": x, "y": y})).result()
    assert_right(y, image(0))


def test_views_that_are_misaligned_or_reversed(cupy):
    g = hg.Graph()
    (g.tensor((8,), name="x", data_type="float") * 2).set_output().set_name("y")
    plan, source, target = g.build("cupy"), cupy.arange(10, dtype="f"), cupy.full(10, -1, "f")
    plan.execute({"x": source[:8], "y": cupy.empty(8, "f")})
    plan.execute({"x": source[1:9], "y": target[1:9]})
    assert target.tolist() == [-1, 2, 4, 6, 8, 10, 12, 14, 16, -1]
    g = hg.Graph()
    (g.tensor_like(source[::-2], name="x") + 1).set_output().set_name("y")
    assert g.build()(x=source[::-2])["y"].tolist() == [10, 8, 6, 4, 2]


def test_the_caller_may_own_the_workspace(cupy):
    x = cupy.asarray(image(0))
    plan = network(x).build()
    y, workspace = cupy.zeros_like(plan(x=x)["y"]), cupy.zeros(plan.workspace_size, "u1")
    plan.execute({"x": x, "y": y}, workspace)
    assert_right(y, image(0))
    assert workspace.any()


def test_device_arrays_never_move_to_the_host_unasked(cupy):
    x = cupy.asarray(image(0))
    with pytest.raises(hg.ExecutionError, match="on device cuda:0"):
        network(x).build("numpy")(x=x)


def test_a_preferred_host_engine_takes_device_arrays(cupy):
    x = cupy.asarray(image(0))
    plan = network(x).set_preferred_engine("numpy").build()
    assert plan.engines == ["numpy"]
    assert_right(plan(x=x)["y"], image(0))


def test_constants_may_come_from_the_device(cupy):
    g = hg.Graph()
    (g.tensor((3, 2), data_type="float", name="x") + g.constant(cupy.arange(6, dtype="f").reshape(2, 3).T)).set_output()
    (y,) = g.build("numpy")(np.zeros((3, 2), "f")).values()
    assert y.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_pytorch_tensors_on_its_current_stream_and_in_its_graphs(torch):
    x = torch.tensor(image(0), device="cuda").to(memory_format=torch.channels_last)
    plan, values = network(x).build(), torch.tensor(image(1), device="cuda")
    assert_right(plan(x=x)["y"], image(0))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.copy_(values)
        assert_right(plan(x=x)["y"], image(1))
    assert_right(plan(x=x, stream=torch.cuda.default_stream())["y"], image(1))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = plan(x=x)["y"]
    x.copy_(torch.tensor(image(2)))
    graph.replay()
    assert_right(y, image(2))


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_bfloat16_arrays(cupy, torch, library):
    values = np.array([1.5, -2, 256], hg.DataType.BFLOAT16.numpy)
    x = cupy.asarray(values) if library == "cupy" else torch.tensor([1.5, -2, 256], device="cuda").bfloat16()
    g = hg.Graph()
    g.relu(g.tensor_like(x)).set_output()
    (y,) = g.build()(x).values()
    assert y.dtype == x.dtype
    assert y.tolist() == [1.5, 0, 256]


def test_jax_arrays_come_and_go_through_dlpack(cupy, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = need_module("jax", "gpu")
    x = jax.numpy.asarray(image(0))
    plan = network(x).build()
    assert plan.engines == ["cupy"]
    y = plan(x=x)["y"]
    assert isinstance(y, jax.Array)
    np.testing.assert_array_equal(y, expected(image(0)))
