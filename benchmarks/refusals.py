"""Times the refusal of files past each limit, under a memory cap. Run `python -m benchmarks.refusals`."""

import multiprocessing
import re
import resource
import tempfile
import time
from pathlib import Path

import hipgraph as hg
from benchmarks.oversized import GRAPHS, MODELS

CAP = 512 * 2**20  # of address space, beyond what the imports take


def status(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def refuse(path):
    """The message, the CPU seconds, and the bytes by which the peak of memory rose."""
    load = hg.onnx.load if path.suffix == ".onnx" else hg.load
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + CAP,) * 2)
    before, start = status("VmHWM"), time.process_time()
    try:
        load(path)
    except hg.FormatError as error:
        return str(error), time.process_time() - start, status("VmHWM") - before
    raise AssertionError("it was not refused")


def main():
    print("| Past the limit | File, MiB | Seconds | Memory, MiB |\n|---|--:|--:|--:|")
    for name, (make, expected) in (GRAPHS | MODELS).items():
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
            path = Path(folder, "model.onnx" if name in MODELS else "graph")
            size = path.write_bytes(make().SerializeToString() if name in MODELS else make())
            message, seconds, memory = pool.apply(refuse, [path])
        assert re.search(expected, message), message
        print(f"| {name} | {size / 2**20:.1f} | {seconds:.2f} | {memory / 2**20:.0f} |", flush=True)


if __name__ == "__main__":
    main()
