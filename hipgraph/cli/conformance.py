"""The command that runs the conformance kit."""

import json
from argparse import Namespace
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path

from hipgraph.cli.files import reported, write
from hipgraph.cli.terminal import say
from hipgraph.errors import HipgraphError


def conformance(args: Namespace) -> int:
    """Hold an engine to the NumPy reference, on all that it says it supports."""
    # Imported here, so that the other commands start sooner.
    from tqdm import tqdm

    from hipgraph.testing.catalog import CHECKS
    from hipgraph.testing.conformance import check, count
    from hipgraph.testing.subject import Subject
    from hipgraph.testing.workers import check_in_workers

    subject = Subject(args.engine, Subject(args.engine, args.device, args.rest).open().id, args.rest)
    names = [name for name in CHECKS if fnmatchcase(name, f"*{args.pattern}*")]
    if not names:
        raise HipgraphError(f"no case has a name that matches {args.pattern!r}", "BAD_PARAM")
    if args.report:  # a bad path should not wait for the end of the run
        with reported("write", args.report):
            open(args.report, "a").close()
    folder, results = Path(args.failures), []
    pending = (
        check_in_workers(subject, names, folder, args.jobs) if args.jobs else (check(subject, n, folder) for n in names)
    )
    with tqdm(total=len(names), unit="case", leave=False, disable=None) as bar:
        for result in pending:
            results.append(result)
            bar.set_postfix(count(results), refresh=False)
            bar.update()
            if result.outcome == "failed":
                with tqdm.external_write_mode():
                    say(f"FAILED {result.name}\n  " + str(result).replace("\n", "\n  "))

    counts = count(results)
    conforms = counts["passed"] > 0 and not counts["failed"]
    say(f"{subject.engine} on {subject.device}: " + ", ".join(f"{n} {outcome}" for outcome, n in counts.items()))
    if counts["declined"] == len(results):
        say(f"FAILED: the engine declines every case, such as {results[0].name}: {results[0].reason}")
    report = {**asdict(subject), "conforms": conforms, **counts, "cases": [asdict(result) for result in results]}
    if args.report:
        write(args.report, f"{json.dumps(report, indent=2)}\n".encode())
    return 0 if conforms else 1
