"""What pytest loads: an option, and a count of declined cases. It changes nothing for other tests."""

from typing import Any


def pytest_addoption(parser: Any) -> None:
    parser.getgroup("hipgraph").addoption(
        "--conformance-failures",
        metavar="DIR",
        default="conformance-failures",
        help="where hipgraph's conformance tests save the graphs that fail (default: %(default)s)",
    )


def pytest_report_teststatus(report: Any) -> tuple[str, str, str] | None:
    is_declined = getattr(report, "wasxfail", "").removeprefix("reason: ").startswith("declined: ")
    return ("declined", "d", "DECLINED") if is_declined else None
