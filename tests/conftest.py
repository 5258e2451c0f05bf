"""Fixtures, and the rule that turns skips into failures.

A test that lacks something calls `need`. HIPGRAPH_REQUIRE lists the needs that must be met:
"tools" (all that works without a GPU) and "gpu". With "tools", any skip of a test that is not marked `gpu`
fails; with "gpu", any skip of one that is.
"""

import os
from pathlib import Path

import pytest
from needs import is_required, need

import hipgraph as hg


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_required((yield), "gpu" if item.get_closest_marker("gpu") else "tools")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """A module that skips itself whole hides its markers, so it may hold either kind of test."""
    return fail_if_required(fail_if_required((yield), "tools"), "gpu")


def fail_if_required(report, kind):
    if report.skipped and not hasattr(report, "wasxfail") and is_required(kind):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]} (HIPGRAPH_REQUIRE={kind} allows no skip)"
    return report


@pytest.fixture(params=["numpy", "opencl", pytest.param("cupy", marks=pytest.mark.gpu)])
def engine(request):
    """The name of each engine in turn."""
    status = {s.name: s for s in hg.engines()}.get(request.param)
    reason = status.reason if status else "it is not installed"
    need(reason is None, f"engine {request.param}: {reason}", "gpu" if request.param == "cupy" else "tools")
    return request.param


@pytest.fixture(scope="session")
def test_data():
    """The folder of other people's sample files."""
    folder = Path(os.environ.get("HIPGRAPH_TEST_DATA", Path(__file__).parents[2] / "shared"))
    need((folder / "hipdnn").is_dir(), "HIPGRAPH_TEST_DATA does not name a folder of sample files")
    return folder
