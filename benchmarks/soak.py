"""Runs and builds plans for long, and fails if memory grows: `python -m benchmarks.soak --engine E`. Linux only."""

import argparse
import gc
import importlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hipgraph as hg

BATCH, WIDTH = 8, 32
SAMPLES, SETTLING = 10, 2  # growth counts from the end of the second tenth, when caches have filled
MOST_GROWTH = 2.0  # MiB


class Usage(NamedTuple):
    host: float  # resident MiB
    device: float
    objects: int  # that Python's collector tracks


class Place:
    """The host, and its arrays."""

    def __init__(self, device: Any) -> None:
        self.device = device

    def put(self, array: np.ndarray) -> Any:
        return array.copy()

    def get(self, array: Any) -> np.ndarray:
        self.device.synchronize(self.device.stream(None))
        return array.get() if hasattr(array, "get") else array

    def device_bytes(self) -> int:
        return 0

    def usage(self) -> Usage:
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return Usage(resident / 2**20, self.device_bytes() / 2**20, len(gc.get_objects()))


class OnCupy(Place):
    def put(self, array: np.ndarray) -> Any:
        with self.device.made_current():
            return sys.modules["cupy"].asarray(array)

    def device_bytes(self) -> int:
        """As the driver counts them, so code and graphs are included, and so are other processes."""
        with self.device.made_current():
            free, total = sys.modules["cupy"].cuda.runtime.memGetInfo()
        return total - free


class OnOpencl(Place):
    def put(self, array: np.ndarray) -> Any:
        import pyopencl.array

        return pyopencl.array.to_device(self.device.stream(None), array)

    def device_bytes(self) -> int:
        """Of hipgraph's own buffers. OpenCL has no count for the device."""
        from hipgraph_opencl.process import live

        return sum(owner.buffer.size for owner in list(live) if hasattr(owner, "buffer"))


def whole(seed: int, *dim: int) -> np.ndarray:
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-2, 3, dim).astype(np.float32)


def layers(weights: np.ndarray, batch: int, **settings: Any) -> hg.Graph:
    g = hg.Graph(**settings)
    w = g.constant(weights)
    (g.relu(g.tensor((batch, WIDTH), data_type="float", name="x") @ w) @ w).set_output().set_name("y")
    return g


def check(y: np.ndarray, x: np.ndarray, weights: np.ndarray) -> None:
    np.testing.assert_array_equal(y, np.maximum(x @ weights, 0) @ weights)


def executions(engine: str, place: Place) -> Callable[[int], None]:
    """One plan, called in each of four ways at each batch size, on the device's stream and on a second one."""
    weights, side = whole(0, WIDTH, WIDTH), place.device.new_stream()
    plan = layers(weights, BATCH, is_override_shape_enabled=True).build(engine, place.device.id)
    inputs = [whole(batch, batch, WIDTH) for batch in range(1, BATCH + 1)]
    pairs = [{"x": place.put(x), "y": place.put(x * 0)} for x in inputs]
    bound = [plan.bind(pair) for pair in pairs]
    place.get(pairs[-1]["y"])

    def execute(number: int) -> None:
        way, size = number % 4, number // 4 % BATCH
        y, stream = pairs[size]["y"], side if way == 3 else None
        if way == 0:
            bound[size]()
        elif way == 1:
            plan.execute(pairs[size])
        else:
            y = plan(x=pairs[size]["x"], stream=stream)["y"]
        if number % 101 == 0:
            place.device.synchronize(place.device.stream(side))
            check(place.get(y), inputs[size], weights)

    return execute


def builds(engine: str, place: Place, shapes: int) -> Callable[[int], None]:
    """New graphs with new weights. Each plan is run twice, so that a GPU records it, and is dropped."""

    def build(number: int) -> None:
        weights, x = whole(number, WIDTH, WIDTH), whole(number, BATCH + number % shapes, WIDTH)
        plan = layers(weights, len(x)).build(engine, place.device.id)
        for _ in range(2):
            y = plan(x=place.put(x))["y"]
        check(place.get(y), x, weights)

    return build


def soak(title: str, work: Callable[[int], None], count: int, place: Place) -> Usage:
    """Prints the memory after each tenth of the work, and returns its growth."""
    print(f"{title:>10}  seconds  host MiB  device MiB  objects")
    samples, start = [], time.perf_counter()
    for sample in range(SAMPLES):
        end = (sample + 1) * count // SAMPLES
        for number in range(sample * count // SAMPLES, end):
            work(number)
        samples.append(now := place.usage())
        print(f"{end:10,} {time.perf_counter() - start:8.1f} {now.host:9.1f} {now.device:11.2f} {now.objects:8,}")
    growth = Usage(*(last - first for first, last in zip(samples[SETTLING - 1], samples[-1], strict=True)))
    print(f"{'growth':>10} {'':8} {growth.host:+9.1f} {growth.device:+11.2f} {growth.objects:+8,}\n", flush=True)
    return growth


def place_for(engine: str, device: str | None) -> Place:
    wish = importlib.import_module("pyopencl").create_some_context(False) if device == "context" else device
    found = layers(whole(0, WIDTH, WIDTH), BATCH).build(engine, wish).device
    return {"cpu": Place, "opencl": OnOpencl}.get(found.id.partition(":")[0], OnCupy)(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", required=True)
    parser.add_argument(
        "--device", help="an id, or `context` for a new OpenCL context, which has buffers even on a CPU"
    )
    parser.add_argument("--executions", type=int, default=100_000)
    parser.add_argument("--builds", type=int, default=2_000)
    parser.add_argument("--shapes", type=int, default=4, help="how many different sets of kernels the builds need")
    options = parser.parse_args()
    place = place_for(options.engine, options.device)
    print(f"{options.engine} on {place.device!r}\n")
    growths = [
        soak("executions", executions(options.engine, place), options.executions, place),
        soak("builds", builds(options.engine, place, options.shapes), options.builds, place),
    ]
    if any(max(growth.host, growth.device) > MOST_GROWTH for growth in growths):
        sys.exit(f"memory grew by more than {MOST_GROWTH} MiB")


if __name__ == "__main__":
    main()
