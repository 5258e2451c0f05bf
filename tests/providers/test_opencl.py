"""The GPU schedules, run on whatever OpenCL device there is, so that a machine with no GPU checks them too."""

from dataclasses import replace

import pytest
from needs import need

import hipgraph as hg
from hipgraph.testing.cases import ALL
from hipgraph.testing.conformance import check
from hipgraph.testing.subject import Subject


@pytest.fixture
def as_gpu(monkeypatch):
    status = next((s for s in hg.engines() if s.name == "opencl"), None)
    need(status and status.available, f"engine opencl: {status.reason if status else 'it is not installed'}")
    from hipgraph_opencl.dialect import GPU
    from hipgraph_opencl.queues import queues

    for queue in queues().values():
        monkeypatch.setattr(queue, "dialect", GPU)
        monkeypatch.setattr(queue, "target", replace(queue.target, is_gpu=True, cores=16, vector_bytes=16))


@pytest.mark.parametrize("name", list(ALL)[::4])
def test_case_with_gpu_schedules(name, as_gpu):
    result = check(Subject("opencl", rest=None), name)
    assert result.outcome == "passed", result.reason
