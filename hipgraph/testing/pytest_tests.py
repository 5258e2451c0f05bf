"""The kit as a parametrized pytest function."""

from collections.abc import Callable
from pathlib import Path

_NOT_IDLE = "accepts_something"


def conformance_tests(engine: str, device: str | None = None, *, rest: str | None = "numpy") -> Callable[..., None]:
    """A test for each check. Assign it to a name that starts with `test_`.

    `rest` runs the nodes that `engine` declines. With None, to decline one is a failure.
    """
    # Imported here, since pytest loads this package in every run and `hipgraph run` does without pytest.
    import pytest

    from hipgraph.testing.catalog import CHECKS
    from hipgraph.testing.conformance import check
    from hipgraph.testing.probes import smallest
    from hipgraph.testing.subject import Subject

    subject = Subject(engine, device, rest)

    @pytest.mark.parametrize("name", [_NOT_IDLE, *CHECKS])
    def test(name: str, request: pytest.FixtureRequest) -> None:
        subject.open()
        if name == _NOT_IDLE:
            if not smallest(subject):
                pytest.fail(f"engine {engine!r} declines every case", pytrace=False)
            return
        result = check(subject, name, Path(request.config.getoption("conformance_failures", "conformance-failures")))
        if result.outcome == "failed":
            pytest.fail(str(result), pytrace=False)
        if result.outcome == "declined":
            pytest.xfail(f"declined: {result}")  # not a skip, which would say that the test could not be made

    return test
