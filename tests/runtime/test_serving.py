"""What a server does to a plan: threads, streams, dropped arrays, interruptions, and no end of calls."""

import gc
import inspect
import itertools
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from needs import need_module
from runtime.mocks import Mock, StreamedCard, chain, whole

import hipgraph as hg
from hipgraph.compiler import ir
from hipgraph.runtime import routing

X, W = whole(4, 6), whole(16, 16)


def products():
    g = hg.Graph(is_override_shape_enabled=True)
    w = g.constant(W)
    (g.tensor((8, 16), data_type="float") @ w @ w).set_output().set_name("y")
    return g


def test_eight_threads_share_a_plan_on_two_streams(engine):
    device = None
    if engine == "opencl":  # the device `cpu` has no streams
        device = need_module("pyopencl").create_some_context(interactive=False)
    plan = products().build(engine, device)
    streams = [plan.device.new_stream() for _ in range(2)]

    def call(seed):
        x = whole(1 + seed % 8, 16, seed=seed)
        return x, plan(x, stream=streams[seed % 2])["y"]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(call, range(200)))
    assert all(np.array_equal(y, x @ W @ W) for x, y in results)


def test_threads_that_build_at_once_get_the_same_expressions():
    barrier, interval = threading.Barrier(8), sys.getswitchinterval()

    def constants(_):
        barrier.wait()
        return [ir.const(10**6 + number) for number in range(20_000)]

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            first, *others = pool.map(constants, range(8))
    finally:
        sys.setswitchinterval(interval)
    assert all(mine is theirs for other in others for mine, theirs in zip(first, other, strict=True))


class Fenced(StreamedCard):
    """Its work counts as queued until `is_done` is set."""

    def __init__(self):
        super().__init__()
        self.is_done, self.fenced = threading.Event(), []

    def fence(self, stream):
        self.fenced.append(stream)
        return lambda: self.is_done.wait(30)


@pytest.fixture
def card(install):
    card = install(Mock("mock", Fenced())).device
    yield card
    card.is_done.set()


def goes(alive):
    deadline = time.monotonic() + 30
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.001)
    return alive() is None


@pytest.mark.parametrize("how", ["call", "execute", "bind", "workspace"])
def test_arrays_on_another_stream_last_until_its_work_is_done(card, how):
    plan, x, y = chain().build(), card.hold(X), card.hold(X)
    workspace = card.hold(np.zeros(plan.workspace_size, np.uint8))
    if how == "call":
        plan(x, stream="side")
    elif how == "bind":
        plan.bind({"x": x, "y": y}, stream="side")()
    else:
        plan.execute({"x": x, "y": y}, workspace if how == "workspace" else None, stream="side")
    alive = weakref.ref({"execute": y, "workspace": workspace}.get(how, x).block)
    del plan, x, y, workspace
    time.sleep(0.01)
    assert alive() is not None
    card.is_done.set()
    assert goes(alive)


def test_a_library_needs_no_help_on_its_own_stream(card):
    plan, x = chain().build(), card.hold(X)
    plan(x)
    plan(x, stream="the library's")
    plan(X, stream="side")
    assert card.fenced == []


def test_a_caller_far_ahead_of_its_stream_waits_before_held_arrays_fill_the_device(card):
    plan, done = chain().build(), []
    card.memory_bytes = 16 * 5 * 2 * X.nbytes

    def run_ahead():
        for _ in range(50):
            done.append(plan(card.hold(X), stream="side"))

    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(run_ahead)
        time.sleep(0.1)
        before = len(done)
        card.is_done.set()
        ahead.result()
    assert before <= 6


def test_a_bound_call_keeps_its_stream(card):
    class Stream:
        pass

    card.stream = lambda given: "a bare handle"
    call = chain().build().bind({"x": X, "y": X.copy()}, stream=(stream := Stream()))
    alive = weakref.ref(stream)
    del stream
    assert alive() is not None
    del call
    assert alive() is None


def test_the_checks_of_old_shapes_are_forgotten(monkeypatch):
    monkeypatch.setattr(routing, "MAX_ROUTES", 3)
    plan = chain(is_override_shape_enabled=True).build("numpy")
    for columns in (1, 2, 3, 4, 5, 6, 1):
        assert np.array_equal(plan(X[:, :columns].copy())["y"], abs(2 - X[:, :columns]))
    assert len(plan._router._routes) == 3


def test_a_dropped_plan_frees_its_memory_with_no_collection(engine, monkeypatch):
    device, blocks = products().build(engine).device, []
    allocate = device.allocate
    monkeypatch.setattr(device, "allocate", lambda nbytes: blocks.append(weakref.ref(b := allocate(nbytes))) or b)
    gc.disable()
    try:
        plan = products().build(engine)
        for _ in range(3):
            plan(W[:8])
        del plan
        assert blocks and all(block() is None for block in blocks)
    finally:
        gc.enable()


def test_a_dropped_plan_lets_its_weights_go(engine):
    graph = products()
    weights = weakref.ref(next(tensor.data for tensor in graph.tensors if tensor.data is not None))
    graph.build(engine)(W[:8])
    del graph
    gc.collect()
    assert weights() is None


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_short_soak_leaves_no_objects_behind():
    command = [sys.executable, "-m", "benchmarks.soak", "--engine=numpy", "--executions=1000", "--builds=100"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    growths = [int(line.split()[-1].replace(",", "")) for line in printed.splitlines() if "growth" in line]
    assert len(growths) == 2 and max(growths) < 40


def steps_of(work, interrupt_at=None):
    """Counts the calls of hipgraph's functions in this thread, and presses Ctrl-C at one of them."""
    count, previous = itertools.count(), sys.gettrace()

    def watch(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("hipgraph")
        # A generator is also entered to be closed, where Python drops any error.
        if is_ours and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(count) == interrupt_at:
            raise KeyboardInterrupt

    sys.settrace(watch)
    try:
        work()
    finally:
        sys.settrace(previous)
    return next(count)


def test_ctrl_c_during_a_build_or_a_first_call_leaves_the_graph_and_the_plan_usable(engine):
    graph, x = products(), W[:3]
    build = partial(graph.build, engine)
    build()(x)
    building, calling = steps_of(build), steps_of(partial(build(), x))
    for share in np.linspace(0.02, 0.95, 8):
        with pytest.raises(KeyboardInterrupt):
            steps_of(build, int(share * building))
        plan = build()
        with pytest.raises(KeyboardInterrupt):
            steps_of(partial(plan, x), int(share * calling))
        assert np.array_equal(plan(x)["y"], x @ W @ W)


FORK_BEFORE_THE_FIRST_CALL = """
import os, numpy, pyopencl, hipgraph
g = hipgraph.Graph()
(-g.tensor((2,), data_type="float")).set_output()
plan = g.build("opencl")
if not os.fork():
    pyopencl.Kernel = None  # it takes locks, which another thread of the parent may have held
    try:
        plan(numpy.ones(2, "float32"))
    except hipgraph.ExecutionError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.parametrize("engine", ["opencl"], indirect=True)
def test_a_forked_child_is_refused_before_it_touches_opencl(engine, python):
    (printed,) = python(FORK_BEFORE_THE_FIRST_CALL, HIPGRAPH_PROVIDERS=f"numpy,{engine}")
    assert "'spawn'" in printed


INTERRUPT_THE_COMPILER = """
import os, signal, numpy, hipgraph
from hipgraph.plugin import cache

os.setsid()
signal.signal(signal.SIGINT, signal.default_int_handler)
g, x, engine = hipgraph.Graph(), numpy.ones((32, 32), "float16"), os.environ["ENGINE"]
(g.tensor_like(x) @ g.constant(x)).set_output().set_name("y")
hipgraph.engines()
write, cache._write = cache._write, lambda *entry: (os.killpg(0, signal.SIGINT), write(*entry))
try:
    g.build(engine)
except KeyboardInterrupt:
    cache._write = write
    print(g.build(engine)(x)["y"].min())
"""


@pytest.mark.parametrize("engine", ["opencl", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
def test_ctrl_c_from_a_terminal_while_kernels_compile_leaves_the_cache_usable(engine, python, tmp_path):
    providers = f"numpy,{engine}"
    printed = python(INTERRUPT_THE_COMPILER, ENGINE=engine, HIPGRAPH_CACHE_DIR=tmp_path, HIPGRAPH_PROVIDERS=providers)
    assert printed == ["32.0"]
    assert not list(tmp_path.rglob("tmp*"))


AFTER_THE_MAIN_THREAD = """
import threading, numpy, pyopencl, pyopencl.array, pyopencl.tools, hipgraph
queue = pyopencl.CommandQueue(pyopencl.create_some_context(False))
pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))

def serve():
    threading.main_thread().join()
    x = pyopencl.array.to_device(queue, numpy.ones(2, "float32"), allocator=pool)
    print(hipgraph.jit(lambda g, x: -x)(x).get().tolist())

hipgraph.jit(lambda g, x: x + x, device=queue)(numpy.ones(2, "float32"))
threading.Thread(target=serve).start()
"""


@pytest.mark.parametrize("engine", ["opencl"], indirect=True)
def test_a_thread_builds_and_calls_after_the_main_one_has_ended(engine, python):
    assert python(AFTER_THE_MAIN_THREAD, HIPGRAPH_PROVIDERS=f"numpy,{engine}") == ["[-1.0, -1.0]"]


OUT_OF_MEMORY = """
import resource, numpy, pyopencl, pyopencl.array, hipgraph
cpu = next(d for p in pyopencl.get_platforms() for d in p.get_devices() if d.type & pyopencl.device_type.CPU)
queue, x = pyopencl.CommandQueue(pyopencl.Context([cpu])), numpy.ones((8192, 1), "float32")
g = hipgraph.Graph()
column = g.tensor_like(x)
(column + g.transpose(column, (1, 0))).set_output()
plan = g.build("opencl", queue)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 3 * 2**27, resource.getrlimit(resource.RLIMIT_AS)[1]))
for given in (x, pyopencl.array.to_device(queue, x)):
    try:
        held = plan(given), plan(given)
    except hipgraph.ExecutionError as error:
        print(error.status)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("engine", ["opencl"], indirect=True)
def test_an_opencl_cpu_that_runs_out_of_memory_raises(engine, python):
    assert python(OUT_OF_MEMORY, HIPGRAPH_PROVIDERS=f"numpy,{engine}") == ["ALLOC_FAILED\nALLOC_FAILED"]
