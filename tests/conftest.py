"""Fixtures, and the rule that turns skips into failures.

A test that lacks something calls `need`. HIPGRAPH_REQUIRE lists the needs that must be met:
"tools" (all that works without a GPU) and "gpu".
"""

import os
from pathlib import Path

import pytest
from needs import need

import hipgraph as hg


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
