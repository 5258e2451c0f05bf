"""Callers' own pyopencl contexts, queues and arrays, on a CPU and on the first OpenCL GPU."""

import copy
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
from needs import need

import hipgraph as hg

cl = pytest.importorskip("pyopencl")
cla = pytest.importorskip("pyopencl.array")
tools = pytest.importorskip("pyopencl.tools")

X = np.arange(-24, 24, dtype=np.float32).reshape(6, 8)
W = np.arange(64, dtype=np.float32).reshape(8, 8) % 5 - 2


@pytest.fixture(params=["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def native(request):
    found = [d for p in cl.get_platforms() for d in p.get_devices() if d.type & getattr(cl.device_type, request.param)]
    need(found, f"no OpenCL {request.param}", "gpu" if request.param == "GPU" else "tools")
    return found[0]


@pytest.fixture
def queue(native):
    return cl.CommandQueue(cl.Context([native]))


def doubling(example):
    g = hg.Graph()
    (g.tensor_like(example, name="x") * 2).set_output().set_name("y")
    return g


def chain(example):
    """Several kernels, with a constant and a workspace."""
    g = hg.Graph()
    w = g.constant(W)
    (g.relu(g.tensor_like(example, name="x") @ w) @ w @ w).set_output().set_name("y")
    return g


def chained(x):
    return np.maximum(x @ W, 0) @ W @ W


@contextmanager
def held_back(queue):
    """Nothing that is enqueued inside runs until the end. A call that blocks is set free after a while, and fails."""
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    finished = threading.Event()

    def open_gate():
        in_time = finished.wait(30)
        gate.set_status(cl.command_execution_status.COMPLETE)
        queue.flush()
        return in_time

    with ThreadPoolExecutor(1) as pool:
        opened = pool.submit(open_gate)
        try:
            yield
        finally:
            finished.set()
    assert opened.result(), "a call waited for the queue"


def is_pending(array):
    """Assert this outside `held_back`: printing the array on a failure would wait for it."""
    time.sleep(0.1)  # long enough for work that did not wait
    return array.events[-1].command_execution_status != cl.command_execution_status.COMPLETE


def test_the_natural_flow_stays_in_the_callers_context(queue):
    x = cla.to_device(queue, X)
    plan = chain(x).build()
    y = plan(x=x)["y"]
    assert plan.engines == ["opencl"]
    assert isinstance(y, cla.Array) and y.context == queue.context and y.queue == queue
    np.testing.assert_array_equal(y.get(), chained(X))
    np.testing.assert_array_equal(plan(x=X)["y"], chained(X))


@pytest.mark.parametrize("owner", ["queue", "context"])
def test_tensors_declared_by_dims_build_for_a_queue_or_context(queue, owner):
    g = hg.Graph()
    weight = g.constant(cla.to_device(queue, W).T)
    (g.tensor(X.shape, data_type="float", name="x") @ weight).set_output().set_name("y")
    plan = g.build("opencl", device=queue if owner == "queue" else queue.context)
    y = cla.empty(queue, X.shape, X.dtype)
    plan.execute({"x": cla.to_device(queue, X), "y": y}, stream=queue)
    np.testing.assert_array_equal(y.get(), X @ W.T)
    assert g.build(device=plan.device.id).device is plan.device


def test_calls_do_not_block_and_results_are_ordered_across_queues(queue):
    other, x = cl.CommandQueue(queue.context), cla.to_device(queue, X)
    first, second = chain(x).build(), doubling(x).build()
    middle = cla.to_device(queue, np.zeros_like(X))
    run = first.bind({"x": x, "y": middle})
    with held_back(queue):
        for _ in range(30):
            run()
        y = second(x=middle, stream=other)["y"]
        waited = is_pending(y)
    assert waited and y.queue == other and len(middle.events) <= 2
    np.testing.assert_array_equal(y.get(queue), 2 * chained(X))


def test_an_inputs_pending_copy_is_awaited(queue):
    other, x = cl.CommandQueue(queue.context), cla.to_device(queue, np.zeros_like(X))
    plan, source = doubling(x).build(), cla.to_device(queue, X)
    with held_back(other):
        x.add_event(cl.enqueue_copy(other, x.base_data, source.base_data))
        y = plan(x=x)["y"]
        waited = is_pending(y)
    assert waited
    np.testing.assert_array_equal(y.get(), 2 * X)


def test_an_arrays_queue_is_flushed_before_another_waits_for_it(queue):
    class Watched(cl.CommandQueue):
        def flush(self):
            flushed.append(self)
            super().flush()

    flushed, home = [], Watched(queue.context)
    x = cla.to_device(home, X) + 1
    y = doubling(x).build()(x=x, stream=queue)["y"]
    assert flushed == [home]
    np.testing.assert_array_equal(y.get(), 2 * X + 2)


def test_out_of_order_queues_and_arrays_without_a_queue(queue):
    unordered = cl.CommandQueue(queue.context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    inputs = [cla.to_device(unordered, X + shift) for shift in range(20)]
    plan = chain(inputs[0]).build()
    for shift, y in enumerate([plan(x=x)["y"] for x in inputs]):
        np.testing.assert_array_equal(y.get(), chained(X + shift))
    np.testing.assert_array_equal(plan(x=inputs[0].with_queue(None))["y"].get(queue), chained(X))


@pytest.mark.parametrize("view", [np.s_[1:], np.s_[:, 1:5], np.s_[::-1, ::-2], np.s_[2, 3:], np.s_[::2, 4:]], ids=str)
def test_views_are_read_and_written_in_place(queue, view):
    x, whole, wanted = cla.to_device(queue, X)[view], cla.to_device(queue, X * 0), X * 0
    g = doubling(x)
    g.outputs[0].set_stride([stride // 4 for stride in x.strides])
    plan = g.build()
    plan.execute({"x": x, "y": whole[view]})
    wanted[view] = 2 * X[view]
    np.testing.assert_array_equal(whole.get(), wanted)
    reader = hg.Graph()
    reader.constant(plan(x=x)["y"], name="y")
    np.testing.assert_array_equal(reader.tensors[0].data, 2 * X[view])


def test_overlap_is_judged_by_element_and_through_sub_buffers(queue):
    whole = cla.to_device(queue, np.arange(4096, dtype=np.float32))
    plan = doubling(whole[:1024]).build()
    plan.execute({"x": whole[1:1025], "y": whole[1025:2049]})
    np.testing.assert_array_equal(whole.get()[1025:2049], 2 * np.arange(1, 1025))
    inner = cla.Array(queue, (1024,), np.float32, data=whole.base_data.get_sub_region(8192, 4096))
    plan.execute({"x": whole[:1024], "y": inner})
    for x, y in (whole[:1024], whole[1023:2047]), (whole[2000:3024], inner):
        with pytest.raises(hg.ExecutionError, match="overlaps"):
            plan.execute({"x": x, "y": y})


def test_a_workspace_is_used_and_shared_safely_between_queues(queue):
    other, x = cl.CommandQueue(queue.context), cla.to_device(queue, X)
    plan = chain(x).build()
    workspace = cla.to_device(queue, np.zeros(plan.workspace_size + 16, np.uint8))[16:]
    first, second = cla.empty_like(x), cla.empty_like(x)
    with held_back(queue):
        plan.execute({"x": x, "y": first}, workspace)
        plan.execute({"x": x, "y": second}, workspace, stream=other)
        waited = is_pending(second)
    assert waited
    np.testing.assert_array_equal([first.get(), second.get()], [chained(X)] * 2)
    assert workspace.get().any()


@pytest.mark.parametrize("is_pooled", [False, True])
def test_arrays_and_plans_may_go_while_their_work_is_queued(queue, is_pooled):
    other = cl.CommandQueue(queue.context)
    pool = tools.MemoryPool(tools.ImmediateAllocator(queue)) if is_pooled else None
    x = cla.to_device(queue, X, allocator=pool)
    plan = chain(x).build()
    with held_back(other):
        y = plan(x=x, stream=other)["y"]
        del x, plan
        gc.collect()
        junk = cla.to_device(queue, X * 0, allocator=pool)
    np.testing.assert_array_equal(y.get(), chained(X))
    assert not junk.get().any()


@pytest.mark.parametrize("dtype", [np.int8, np.float16, ml_dtypes.bfloat16])
def test_other_types(queue, dtype):
    x = cla.to_device(queue, X.astype(dtype))
    y = doubling(x).build()(x=x)["y"].get()
    assert y.dtype == dtype and np.array_equal(y.astype(np.float32), 2 * X)


def test_what_cannot_be_used_is_refused_with_the_cure(queue, native):
    x, stranger = cla.to_device(queue, X), cl.CommandQueue(cl.Context([native]))
    plan = doubling(x).build()
    with pytest.raises(hg.ExecutionError, match=r"the array is on device opencl:context.*tensor_like\(array\)"):
        plan(x=cla.to_device(stranger, X))
    with pytest.raises(hg.ExecutionError, match=r"another OpenCL context.*build\(device=queue\)"):
        plan(x=x, stream=stranger)
    with pytest.raises(hg.ExecutionError, match="takes a pyopencl CommandQueue"):
        plan(x=x, stream=0)
    with pytest.raises(hg.ExecutionError, match="outside its buffer"):
        plan(x=cla.Array(queue, X.shape, X.dtype, data=x.base_data, offset=4))
    with pytest.raises(hg.ExecutionError, match="shared virtual memory"):
        plan(x=cla.empty(queue, X.shape, X.dtype, allocator=tools.SVMAllocator(queue.context, queue=queue)))
    frozen = cla.Array(queue, X.shape, X.dtype, data=cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, X.nbytes))
    with pytest.raises(hg.ExecutionError, match="read-only"):
        plan.execute({"x": x, "y": frozen})
    blind = cla.Array(queue, X.shape, X.dtype, data=cl.Buffer(queue.context, cl.mem_flags.WRITE_ONLY, X.nbytes))
    plan.execute({"x": x, "y": blind})
    np.testing.assert_array_equal(blind.get(), 2 * X)
    with pytest.raises(hg.ExecutionError, match="a kernel reads 'x', but its buffer is WRITE_ONLY"):
        plan(x=blind)


def test_a_context_is_unlisted_and_goes_with_its_last_graph_and_plan(queue):
    before = [device.id for status in hg.engines() for device in status.devices]
    g = copy.deepcopy(chain(cla.to_device(queue, X)))
    gc.collect()
    plan = g.build()
    plan(x=cla.to_device(queue, X))["y"].get()
    assert [device.id for status in hg.engines() for device in status.devices] == before
    assert chain(X).build().device.id in before
    device, name = weakref.ref(plan.device), str(plan.device.id)
    del g, plan
    gc.collect()
    assert device() is None
    with pytest.raises(hg.NotSupportedError, match="pass its queue"):
        chain(X).build(device=name)


def test_a_pyopencl_device_names_itself(native):
    g = hg.Graph()
    g.relu(g.tensor((4,), data_type="float")).set_output()
    plan = g.build(device=native)
    assert (plan.engines, plan(np.float32([-1, 0, 1, 2]))[g.outputs[0]].tolist()) == (["opencl"], [0, 0, 1, 2])
