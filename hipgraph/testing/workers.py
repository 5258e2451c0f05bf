"""Runs checks in other processes, so that one which crashes costs only itself."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path
from queue import SimpleQueue

from hipgraph.testing.conformance import Result, check, crashed
from hipgraph.testing.subject import Subject


def check_in_workers(subject: Subject, names: Sequence[str], failures: Path | None, jobs: int) -> Iterator[Result]:
    """The results, in order. Each worker is a pool of its own, since a crash breaks a whole pool."""
    idle: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()
    for _ in range(jobs):
        idle.put(_worker())

    def delegate(name: str) -> Result:
        worker = idle.get()
        try:
            result = worker.submit(check, subject, name, failures).result()
        except BrokenProcessPool:
            result = crashed(subject, name, failures)
        except BaseException:
            idle.put(worker)
            raise
        if result.outcome == "failed":  # the fault may have spoilt the heap, or the device's context
            worker.shutdown()
            worker = _worker()
        idle.put(worker)
        return result

    threads = ThreadPoolExecutor(jobs)
    try:
        yield from threads.map(delegate, names)
    finally:
        threads.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().shutdown()


def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))  # a forked child could not use the device
