"""Times hipgraph beside its peers in one run. Every result is checked before it is timed.

The peers are PyTorch and, on the CPU, ONNX Runtime and OpenVINO, from the `benchmarks` extra. On the CPU a peer gets
the images of a channels-last row both that way and as NCHW, and its better time counts. On a GPU, xla times single ops
through JAX, and cudnn-graph times forward convolutions and attention through cuDNN's frontend.

The engine opencl:N is opencl on that device, with pyopencl arrays. With --device cuda, opencl means opencl:0.
The engines hg.jit, onnx and torch.compile run a row through that interface, on cupy or, on the CPU, on opencl.
Weights are frozen, but in training. A contender for which a row has no form shows a dash.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import workers
from benchmarks.report import PEERS, Report
from benchmarks.rows import GROUPS, ROWS
from benchmarks.workers import Job

COSTS = ["build", "host"]
CACHES = ["HIPGRAPH_CACHE_DIR", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"]


def parse_arguments() -> argparse.Namespace:
    listing = [f"{group}: {' '.join(row.name for row in rows)}" for group, rows in GROUPS.items()]
    listing.append("with --device cpu, families means cpu-families")
    listing.append("costs: build (of ResNet-50, cold and warm) and host (the time of a call)")
    listing.append("by name alone: tune (a cold build of ResNet-50 with autotuning)")
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog="; ".join(listing))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if shutil.which("nvidia-smi") else "cpu")
    parser.add_argument("--rows", nargs="+", help="names, patterns or groups (default: all of the device's)")
    parser.add_argument("--peers", nargs="*", choices=sorted(set().union(*PEERS.values())), help=f"default: {PEERS}")
    parser.add_argument(
        "--engines",
        nargs="+",
        help="an engine, all or an interface, each perhaps with +tuned; the ratio is the first one's",
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many rows compile at a time")
    parser.add_argument("--timeout", type=float, default=900, help="seconds that a row may take to compile, or to run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="rewritten after every row")
    args = parser.parse_args()

    on_gpu = args.device == "cuda"
    args.engines = args.engines or (["cupy"] if on_gpu else ["opencl", "numpy"])
    if args.peers is None:
        args.peers = PEERS[args.device]
    groups = {group: [row.name for row in rows] for group, rows in GROUPS.items()} | {"costs": COSTS}
    if not on_gpu:
        groups["families"] = groups["cpu-families"]
    names = []
    for word in args.rows or (
        ["open", "tight", "untuned", "families", "costs"] if on_gpu else ["cpu", "cpu-untuned", "families", "costs"]
    ):
        found = groups.get(word) or [name for name in (*ROWS, *COSTS, "tune") if fnmatch(name, word)]
        if not found:
            parser.error(f"no row or group matches {word!r}; --help lists them")
        names += found
    args.rows = list(dict.fromkeys(names))
    return args


def list_jobs(args: argparse.Namespace, empty_folder: Path) -> list[Job]:
    device, engine = args.device, args.engines[0]
    # torch.compile keeps state that would reach the next row, and XLA keeps memory.
    is_tidy = not any("compile" in name or name in ("max-autotune", "xla") for name in (*args.peers, *args.engines))
    jobs = [Job("machine", "machine", (device,), {}, is_tidy)]
    # A wave waits for its slowest compilation, so the models go together. Only they repay a pool of compilers.
    for row in sorted((ROWS[name] for name in args.rows if name in ROWS), key=lambda row: not row.is_model):
        threads = {"TORCHINDUCTOR_COMPILE_THREADS": str(min(8, os.cpu_count()) if row.is_model else 1)}
        jobs.append(Job(row.name, "row", (row.name, device, args.engines, args.peers), threads, is_tidy))
    if "host" in args.rows:
        jobs += [
            Job(f"host time, {style}", "call", (style, device, engine), {}) for style in ("bind", "plan(...)", "hg.jit")
        ]
    name = "resnet50-b1" if device == "cuda" else "cpu-resnet50-b1"
    if "tune" in args.rows:
        caches = {variable: str(empty_folder / "tuned" / variable) for variable in CACHES}
        jobs.append(Job(f"build {name}, cold and tuned", "build", (name, device, "all+tuned"), caches))
    if "build" in args.rows:
        caches = {variable: str(empty_folder / variable) for variable in CACHES}
        jobs += [Job(f"build {name}, {state}", "build", (name, device, engine), caches) for state in ("cold", "warm")]
    return jobs


def main() -> int:
    args = parse_arguments()
    report = Report(args.device, args.engines, args.peers)
    with tempfile.TemporaryDirectory() as folder:
        print(report.header(), flush=True)
        for job, result in workers.run(list_jobs(args, Path(folder)), max(args.jobs, 1), args.timeout):
            print(report.add(job.name, result), flush=True)
            if args.json:
                args.json.write_text(json.dumps(report.results, indent=1))
    print(f"\n{report.table()}")
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
