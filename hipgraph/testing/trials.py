"""What is done with a case, inside this process. Each trial raises if the engine does wrong."""

from collections.abc import Mapping

import numpy as np

from hipgraph.testing.agreement import assert_agree, assert_as_stated, in_doubles
from hipgraph.testing.cases.case import Array, Case
from hipgraph.testing.guard import Fault, run
from hipgraph.testing.subject import Declined, Subject


def judge(subject: Subject, case: Case, results: Mapping[str, Array]) -> None:
    if case.stated:
        assert_as_stated(case, results)
    elif subject.engine == "numpy":  # held to doubles, which shows that a case is fair to wider engines
        assert_agree(case, results, in_doubles(case, case.arrays), case.unjudged)
    else:
        assert_agree(case, results, case.build("numpy")(case.arrays), case.unjudged)


def twice(subject: Subject, case: Case) -> None:
    """The second run has NaN for poison, so its bits differ if memory that holds no input was read or left alone."""
    plan = subject.build(case)
    first = run(plan, case.arrays)
    judge(subject, case, first)
    for name, second in run(plan, case.arrays, poison=0xFF).items():
        if second.tobytes() != first[name].tobytes():
            raise Fault(f"{name} has other bits on a second run, which differed only in its poison")


def unaligned(subject: Subject, case: Case) -> None:
    plan = subject.build(case)
    for shifts in (0, 0), (1, 1), (1, 0), (0, 1), (0, 0):
        try:
            judge(subject, case, run(plan, case.arrays, shifts=shifts))
        except Fault as fault:
            raise Fault(f"with inputs and outputs {shifts} elements past their alignment: {fault}") from None


def on_other_streams(subject: Subject, case: Case) -> None:
    """The kit's own copies wait only for the stream that the call was given."""
    streams = [subject.open().new_stream() for _ in range(2)]
    if streams[0] is None:
        raise Declined("its device offers no new_stream()")
    plan = subject.build(case)
    for stream in None, None, *streams, *streams:  # a second call may take another path, such as a replay
        judge(subject, case, run(plan, case.arrays, stream=stream))


def only_the_last_is_seven(subject: Subject, case: Case) -> None:
    """With neither guard zones nor a reference, which would each take gigabytes more."""
    (y,) = subject.build(case)(case.arrays).values()
    if y.flat[-1] != 7 or np.count_nonzero(y.view(np.uint16)) != 1:
        raise Fault(f"the last result is {y.flat[-1]}; it must be 7, and all the others 0")
