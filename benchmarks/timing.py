"""Times several contenders in interleaved rounds, so that drift in clocks and heat hits all alike."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

_ROUNDS = 11
_BATCH_SECONDS = {"cuda": 0.003, "cpu": 0.03}  # long enough to hide the launch of a graph, or waking threads


class Batch(NamedTuple):
    run: Callable[[], object]  # makes `calls` calls
    calls: int
    device: str  # whose clock times it


def repeated(call: Callable[[], object], device: str, finish: Callable[[], object] = lambda: None) -> Batch:
    """Enough plain calls to time. `finish` waits for calls that the device's clock would not wait for."""

    def run(calls):
        for _ in range(calls - 1):
            call()
        results = call()
        finish()
        return results

    run(1)
    seconds = medians({"one": Batch(partial(run, 1), 1, device)}, rounds=2)["one"]
    calls = max(2 if device == "cuda" else 1, min(100, round(_BATCH_SECONDS[device] / seconds)))
    return Batch(partial(run, calls), calls, device)


def captured(call: Callable[[], object]) -> Batch:
    """The same calls as one CUDA graph. Running it returns the last call's results."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        batch = repeated(call, "cuda")
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        results = batch.run()

    def replay():
        graph.replay()
        return results

    return batch._replace(run=replay)


def medians(batches: dict[str, Batch], rounds: int = _ROUNDS) -> dict[str, float]:
    """The median seconds of one call of each contender."""
    readings = {name: [] for name in batches}
    for _ in range(rounds):
        for name, batch in batches.items():
            clock = _time_on_gpu if batch.device == "cuda" else _time_on_host
            readings[name].append(clock(batch.run) / batch.calls)
    return {name: statistics.median(values) for name, values in readings.items()}


def _time_on_gpu(run) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # keeps the GPU busy while the timed batch is launched
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _time_on_host(run) -> float:
    _wait_for_idle_threads()
    run()  # wakes this contender's threads and fills the caches
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _wait_for_idle_threads() -> None:
    """Thread pools spin long after their work, and would take cores from the next contender."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return
