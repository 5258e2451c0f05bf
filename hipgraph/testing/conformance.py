"""Runs one check of the catalog, and keeps what is needed to see its failure again."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hipgraph.plugin import GraphView
from hipgraph.runtime.discovery import describe_failure
from hipgraph.testing.cases.case import Case
from hipgraph.testing.catalog import CHECKS, SEEDED
from hipgraph.testing.guard import Fault
from hipgraph.testing.subject import Declined, Subject


@dataclass(frozen=True)
class Result:
    name: str
    outcome: Literal["passed", "declined", "failed"]
    reason: str = ""
    replay: str | None = None  # the command that runs the saved graph

    def __str__(self) -> str:
        return self.reason + (f"\nreplay: {self.replay}" if self.replay else "")


def count(results: Iterable[Result]) -> dict[str, int]:
    counts = Counter[str](result.outcome for result in results)
    return {outcome: counts[outcome] for outcome in ("passed", "declined", "failed")}


def check(subject: Subject, name: str, failures: Path | None = None) -> Result:
    """A check is declined only if each of its graphs is. A graph that fails is saved in the folder `failures`."""
    trial, make = CHECKS[name]
    result = Result(name, "declined", "the engine takes no graph that this check could use")
    for case in make(subject):
        try:
            subject.expose(case)
            trial(subject, case)
            result = Result(name, "passed")
        except Declined as refusal:
            result = result if result.outcome == "passed" else Result(name, "declined", str(refusal))
        except Exception as error:
            reason = str(error) if isinstance(error, Fault) else describe_failure(error)
            return _failed(subject, name, reason, case, failures)
    return result


def crashed(subject: Subject, name: str, failures: Path | None) -> Result:
    """The result of a check that ended its process. Only a seeded case is known to be the graph that did it."""
    return _failed(subject, name, "the process died", SEEDED[name]()[0] if name in SEEDED else None, failures)


def _failed(subject: Subject, name: str, reason: str, case: Case | None, folder: Path | None) -> Result:
    try:
        return Result(name, "failed", reason, _save(subject, case, folder, name) if case and folder else None)
    except Exception as error:
        return Result(name, "failed", f"{reason}\nthe graph was not saved: {describe_failure(error)}")


def _save(subject: Subject, case: Case, folder: Path, name: str) -> str:
    stem = re.sub(r"[^\w-]+", "_", f"{subject.engine}-{name}")
    graph_file, inputs_file = folder / f"{stem}.bin", folder / f"{stem}.npz"
    folder.mkdir(parents=True, exist_ok=True)
    case.save(graph_file)  # as binary, since JSON has no NaN
    arrays: dict[str, Any] = {}
    for tensor in GraphView.of(case).tensors.values():
        if tensor.name in case.arrays:
            array = np.asarray(case.arrays[tensor.name], tensor.data_type.numpy)
            is_named = array.dtype.type.__module__ == "numpy"  # the format has no names for the types of ml_dtypes
            arrays[tensor.name] = array if is_named else array.view(f"V{array.itemsize}")
    np.savez(inputs_file, **arrays)
    where = "--engine", ",".join(subject.engines), "--device", subject.device or subject.open().id
    return shlex.join(["hipgraph", "run", str(graph_file), *where, "--inputs", str(inputs_file), "--check"])
