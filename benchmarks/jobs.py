"""What the worker processes do. A job prepares, yields, measures with the machine to itself, and yields a result."""

import math
import os
import platform
import re
import statistics
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

import hipgraph as hg
from benchmarks import onnx_peers, peers, timing
from benchmarks.case import Case
from benchmarks.interfaces import INTERFACES
from benchmarks.layers import NotWrittenError
from benchmarks.rows import ROWS
from benchmarks.workers import UNFINISHED

TUNED = "+tuned"
NCHW = " nchw"
XLA, CUDNN = "xla", "cudnn-graph"
# Tuning with these knobs compiles every candidate, while other rows do too. Its winners are kept under another key.
_REHEARSAL = {"global.workspace_size_limit": 2**60}


def row(name, device, engines, peer_names):
    calls, batches, errors, problems, workspace, cudnn_plans = {}, {}, {}, {}, {}, {}
    residents = {}  # contenders with arrays and a queue of their own, which CUDA can neither capture nor time

    @contextmanager
    def isolated(contender):
        try:
            yield
        except NotWrittenError:
            pass
        except Exception as error:
            if contender in engines:
                traceback.print_exc(limit=-6)
            problems[contender] = f"{type(error).__name__}: {error}"

    def add_peer(peer, layout):
        if peer in (XLA, CUDNN) and (case.row.is_model or case.row.is_quantized):
            raise NotWrittenError
        if peer == XLA:
            from benchmarks.xla_peer import Xla

            calls[peer] = residents[peer] = Xla(case)
        elif peer == CUDNN:
            from benchmarks import cudnn_peer

            cudnn_plans[peer] = partial(cudnn_peer.fastest, cudnn_peer.plans(case), case)
        else:
            prepare = onnx_peers.prepare if peer in onnx_peers.RUNTIMES else peers.prepare
            calls[peer + layout] = prepare(peer, case, nchw=layout == NCHW)

    def add(engine):
        with isolated(engine):
            if through := INTERFACES.get(engine.removesuffix(TUNED)):
                calls[engine] = through(case, "opencl" if device == "cpu" else "cupy", engine.endswith(TUNED))
                return
            plan = _build(case.graph, engine, device)
            if plan.device.id.startswith("opencl:"):
                from benchmarks.resident import Resident

                residents[engine] = Resident(case, plan.device.stream(None))
            bound = plan.bind(residents.get(engine, case).arrays)
            calls[engine], workspace[engine] = partial(case.results_of, bound), plan.workspace_size

    # PyTorch keeps cuDNN's choices per thread, so those made while other rows share the GPU end with this one.
    with ThreadPoolExecutor(1) as thread:
        case = thread.submit(Case, ROWS[name], device).result()
        for peer in peer_names:
            for layout in _layouts(peer, case):
                with isolated(peer + layout):
                    thread.submit(add_peer, peer, layout).result()
    peers.configure()
    torch.cuda.empty_cache()
    for engine in engines:
        if not engine.endswith(TUNED):
            add(engine)
    if tuned := [engine for engine in engines if engine.endswith(TUNED)]:
        yield UNFINISHED  # the peers tune as they compile, and must not be disturbed

        for engine in tuned:
            if engine.removesuffix(TUNED) not in INTERFACES:
                with isolated(engine):
                    _build(case.graph, engine, device, _REHEARSAL)
    yield

    for engine in tuned:  # tuning needs the device to itself
        add(engine)
    for peer, choose in cudnn_plans.items():
        with isolated(peer):
            calls[peer] = choose()
    for contender, call in calls.items():
        with isolated(contender):
            if resident := residents.get(contender):
                ways = {contender: resident.batch(call)}
            else:
                ways = {contender: timing.captured(call) if device == "cuda" else timing.repeated(call, device)}
                if device == "cuda" and contender in engines:
                    ways[f"{contender} plain"] = timing.repeated(call, device)
            for way, batch in ways.items():
                case.poison()
                errors[way] = case.check(resident.through_device(batch.run) if resident else batch.run())
            batches |= ways
    seconds = timing.medians(batches)
    for peer in peer_names:
        if peer + NCHW in seconds:
            seconds[peer] = min(seconds[peer + NCHW], seconds.get(peer, math.inf))
        if peer in problems and problems[peer] == problems.get(peer + NCHW):
            del problems[peer + NCHW]
    yield {
        "seconds": seconds,
        "errors": errors,
        "problems": problems,
        "workspace": workspace,
        "bytes": case.nbytes,
        "flop": case.flop,
        "data_type": case.row.data_type,
    }


def _layouts(peer, case):
    """A peer on the CPU also tries NCHW, and its better time counts. PyTorch's networks are best as they are."""
    row = case.row
    has_choice = case.device == "cpu" and peer != XLA and row.channels_last and any(len(dim) == 4 for dim in row.inputs)
    return ["", NCHW] if has_choice and (peer in onnx_peers.RUNTIMES or not row.is_model) else [""]


def machine(device):
    """The hardware, the versions, and on a GPU the ceilings that give a row's floor.

    A CPU has no floors: its rows fit caches whose speed no one figure describes.
    """
    packages = ["hipgraph.*", "numpy", "torch", "triton", "cupy.*", "pyopencl", "nvidia-cudnn.*", "jaxlib"]
    wanted = re.compile("|".join([*packages, *onnx_peers.RUNTIMES]))
    versions = {d.name: d.version for d in metadata.distributions() if wanted.fullmatch(d.name or "")}
    yield

    yield {
        "hardware": torch.cuda.get_device_name() if device == "cuda" else f"{_cpu_name()}, {os.cpu_count()} cores",
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
        **(_ceilings() if device == "cuda" else {}),
    }


def _ceilings(size=8192):
    peers.configure()
    source = torch.randn(2**28, device="cuda")
    work = {"copy": partial(torch.empty_like(source).copy_, source)}
    for data_type in ("float32", "float16", "bfloat16"):
        matrix = torch.randn(size, size, device="cuda", dtype=getattr(torch, data_type))
        work[data_type] = partial(torch.mm, matrix, matrix)
    seconds = timing.medians({name: timing.repeated(call, "cuda") for name, call in work.items()}, rounds=3)
    return {
        "bytes_per_second": 2 * source.nbytes / seconds.pop("copy"),
        "flop_per_second": {name: 2 * size**3 / value for name, value in seconds.items()},
        "cache_bytes": torch.cuda.get_device_properties(0).L2_cache_size,
    }


def build(name, device, engine):
    """The time to build a row. The caller decides whether the caches are empty."""
    graph = ROWS[name].graph()
    hg.engines()  # opening the device is no part of building
    yield

    start = time.perf_counter()
    _build(graph, engine, device)
    yield {"cost": time.perf_counter() - start}


def call(style, device, engine):
    """The host time of a call with three small tensors."""
    a, b, c = (torch.randn(256, device=device) for _ in range(3))
    g = hg.Graph()
    (g.tensor_like(a, name="a") + g.tensor_like(b, name="b")).set_output(True).set_name("c")
    plan = _build(g, engine, device)
    run = plan.bind({"a": a, "b": b, "c": c}) if style == "bind" else partial(plan, a=a, b=b)
    if style == "hg.jit":
        run = partial(hg.jit(lambda g, a, b: {"c": a + b}, engine=plan.engines), a, b)
    results = run()
    torch.testing.assert_close(results["c"] if results else c, a + b)
    yield

    readings = []
    for _ in range(15):
        if device == "cuda":
            torch.cuda.synchronize()  # a full queue would make the host wait
        start = time.perf_counter()
        for _ in range(200):
            run()
        readings.append((time.perf_counter() - start) / 200)
    yield {"cost": statistics.median(readings)}


def _build(graph, contender, device, knobs=None):
    """A contender is an engine's name, or "all", or a device such as "opencl:1", and may end in "+tuned"."""
    engine = contender.removesuffix(TUNED).partition(":")[0]
    device_id = _device_id(contender, device)
    return graph.build(None if engine == "all" else engine, device_id, knobs=knobs, autotune=contender.endswith(TUNED))


def _device_id(contender, device):
    name = contender.removesuffix(TUNED)
    if name.startswith("opencl:"):
        return name
    if name == "opencl" and device == "cuda":
        return "opencl:0"
    return device if device == "cpu" else f"{'rocm' if torch.version.hip else 'cuda'}:0"


def _cpu_name():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
