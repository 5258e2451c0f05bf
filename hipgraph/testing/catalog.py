"""Everything that the kit checks, by name."""

from collections.abc import Callable, Iterable

from hipgraph.testing import trials
from hipgraph.testing.cases import ALL
from hipgraph.testing.cases.case import Case
from hipgraph.testing.subject import Subject

Trial = Callable[[Subject, Case], None]
CHECKS: dict[str, tuple[Trial, Callable[[Subject], Iterable[Case]]]] = {
    name: (trials.twice, lambda _, make=make: [make()[0]]) for name, make in ALL.items()
}


def accepted(subject: Subject) -> Iterable[Case]:
    for make in ALL.values():
        try:
            subject.share(case := make()[0])
        except Exception:
            continue
        yield case
