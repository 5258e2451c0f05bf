"""Runs each job in a process of its own, so that a crash or a poisoned GPU context costs one row."""

import importlib
import multiprocessing
import os
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple


class Job(NamedTuple):
    name: str
    function: str  # of benchmarks.jobs, which only workers import
    arguments: tuple
    environment: dict[str, str]


def run(jobs: Sequence[Job], timeout: float) -> Iterator[tuple[Job, dict]]:
    """Prepares all the jobs side by side, then lets them measure one at a time."""
    workers = [_Worker(job) for job in jobs]
    try:
        deadline = time.monotonic() + timeout
        failures = [worker.receive(deadline) for worker in workers]
        for job, worker, failure in zip(jobs, workers, failures, strict=True):
            yield job, failure or worker.measure(time.monotonic() + timeout)
    finally:
        for worker in workers:
            worker.dismiss()
        for worker in workers:
            worker.stop(grace=5)


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs))
        self._process.start()
        theirs.close()

    def receive(self, deadline: float) -> dict | None:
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
        with suppress(OSError):  # if it has died, receive says so
            self._pipe.send("go")
        return self.receive(deadline)

    def dismiss(self) -> None:
        self._pipe.close()

    def stop(self, grace: float) -> None:
        self._process.join(grace)
        self._process.kill()
        self._process.join()


def _serve(job: Job, pipe) -> None:
    os.environ.update(job.environment)
    try:
        for result in getattr(importlib.import_module("benchmarks.jobs"), job.function)(*job.arguments):
            pipe.send(result)
            pipe.recv()  # idles until told to go on, or dismissed
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc(limit=-6)
        pipe.send({"problems": {"worker": f"{type(error).__name__}: {error}"}})
