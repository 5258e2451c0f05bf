"""Trials that need new interpreters, which run this module: a fork, and a kernel cache that is shared or damaged."""

import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hipgraph.runtime.discovery import registry
from hipgraph.testing.cases.case import Case
from hipgraph.testing.guard import Fault, run
from hipgraph.testing.probes import smallest
from hipgraph.testing.subject import Declined, Subject
from hipgraph.testing.trials import judge

_PATIENCE = 300  # seconds, after which a child counts as hung
_NOT_INSTALLED = 3


def across_forks(subject: Subject, _: Case) -> None:
    if not hasattr(os, "fork"):
        raise Declined("this system has no fork")
    _spawn(subject, "fork")


def with_a_troubled_cache(subject: Subject, _: Case) -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: _spawn(subject, "sharing an empty cache", folder), range(4)))
        entries = [path for path in Path(folder).rglob("*") if path.is_file()]
        for entry in entries:
            os.truncate(entry, entry.stat().st_size // 2)
        if entries:
            _spawn(subject, "entries cut short", folder)
            _spawn(subject, "an unwritable cache", str(entries[0] / "cache"))  # not even root may write below a file


def _spawn(subject: Subject, situation: str, cache: str | None = None) -> None:
    command = [sys.executable, "-m", __name__, situation, subject.engine, subject.open().id, subject.rest or ""]
    environment = os.environ | ({"HIPGRAPH_CACHE_DIR": cache} if cache else {})
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=3 * _PATIENCE)
    if done.returncode == _NOT_INSTALLED:
        raise Declined("a new process does not find the engine, since its provider is not installed")
    if done.returncode:
        raise Fault(f"{situation}: the process ended with status {done.returncode}\n{done.stderr[-2000:]}".strip())


def _ready(subject: Subject) -> Callable[[], None]:
    """Builds a plan and runs it. The result runs it again."""
    if subject.engine not in registry().engines:
        os._exit(_NOT_INSTALLED)
    (case,) = smallest(subject)
    plan = subject.build(case)

    def again() -> None:
        judge(subject, case, run(plan, case.arrays))

    again()
    return again


def _in_fork(work: Callable[[], object], may_refuse: bool) -> None:
    if not (child := os.fork()):
        signal.alarm(_PATIENCE)
        try:
            work()
        except Exception as error:
            if not (may_refuse and "spawn" in str(error)):
                traceback.print_exc()
                os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == _NOT_INSTALLED:
        sys.exit(status)
    if status:
        duty = "work, or advise the 'spawn' start method" if may_refuse else "work, if no device was open"
        sys.exit(f"a forked child must {duty}, but it {'hung' if status == -signal.SIGALRM else 'failed'}")


def _main(situation: str, engine: str, device: str, rest: str) -> None:
    subject = Subject(engine, device, rest or None)
    if situation == "fork":
        _in_fork(lambda: _ready(subject), may_refuse=False)
        _in_fork(_ready(subject), may_refuse=True)
        _in_fork(lambda: _ready(subject), may_refuse=True)
    else:
        _ready(subject)


if __name__ == "__main__":
    _main(*sys.argv[1:])
