"""Runs jobs in other processes, so that a crash or a poisoned GPU context costs one row."""

import gc
import importlib
import multiprocessing
import os
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

UNFINISHED = "unfinished"  # what a job yields to prepare further, once all in its wave have come so far


class Job(NamedTuple):
    name: str
    function: str  # of benchmarks.jobs, which only workers import
    arguments: tuple
    environment: dict[str, str]
    is_tidy: bool = False  # it leaves its process fit for another tidy job


def run(jobs: Sequence[Job], width: int, timeout: float) -> Iterator[tuple[Job, dict]]:
    """Prepares `width` jobs side by side, then lets them measure one at a time, and so on."""
    workers: list[_Worker] = []
    spare: list[_Worker] = []
    try:
        for start in range(0, len(jobs), width):
            wave = jobs[start : start + width]
            workers = [spare.pop() if job.is_tidy and spare else _Worker() for job in wave]
            for job, worker in zip(wave, workers, strict=True):
                worker.send(job)
            for job, worker, failure in zip(wave, workers, _prepare(workers, timeout), strict=True):
                result = failure or worker.measure(time.monotonic() + timeout)
                if job.is_tidy and not result.get("problems"):
                    spare.append(worker)
                yield job, result
            _stop([worker for worker in workers if worker not in spare])
    finally:
        _stop([*workers, *spare])


def _prepare(workers: Sequence["_Worker"], timeout: float) -> list[dict | None]:
    """The failure of each, if it has one."""
    replies, busy = {}, workers
    while busy:
        deadline = time.monotonic() + timeout
        replies |= {worker: worker.receive(deadline) for worker in busy}
        busy = [worker for worker in busy if replies[worker] == UNFINISHED]
        for worker in busy:
            worker.send("go")
    return list(replies.values())


def _stop(workers: Sequence["_Worker"]) -> None:
    for worker in workers:
        worker.dismiss()
    for worker in workers:
        worker.stop(grace=5)


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def send(self, message: object) -> None:
        with suppress(OSError):  # if it has died, receive says so
            self._pipe.send(message)

    def receive(self, deadline: float) -> dict | str | None:
        try:
            if self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return self._pipe.recv()
            problem = "it ran out of time"
        except (EOFError, OSError):
            self._process.join(5)
            problem = f"it died with exit code {self._process.exitcode}"
        self.stop(grace=0)
        return {"problems": {"worker": problem}}

    def measure(self, deadline: float) -> dict | None:
        self.send("go")
        return self.receive(deadline)

    def dismiss(self) -> None:
        self._pipe.close()

    def stop(self, grace: float) -> None:
        self._process.join(grace)
        self._process.kill()
        self._process.join()


def _serve(pipe) -> None:
    """Idles in `recv` until it is told to go on, or dismissed."""
    try:
        while job := pipe.recv():
            os.environ.update(job.environment)
            stages = getattr(importlib.import_module("benchmarks.jobs"), job.function)(*job.arguments)
            while not isinstance(result := next(stages), dict):
                pipe.send(result)
                pipe.recv()
            stages.close()
            gc.collect()  # before the next contender is timed
            pipe.send(result)
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc(limit=-6)
        pipe.send({"problems": {"worker": f"{type(error).__name__}: {error}"}})
