"""What is done with a case. Each trial raises if the engine does wrong."""

from hipgraph.testing.agreement import assert_agree
from hipgraph.testing.cases.case import Case
from hipgraph.testing.guard import run
from hipgraph.testing.subject import Subject


def twice(subject: Subject, case: Case) -> None:
    plan = subject.build(case)
    assert_agree(case, run(plan, case.arrays), case.build("numpy")(case.arrays))
