"""Fixtures for tests that build a graph and read its results."""

import pytest
from needs import need_module
from ops.trial import Trial

from hipgraph.reference import blocks
from hipgraph.testing.cases.case import Case
from hipgraph.testing.guard import run


@pytest.fixture
def g(request):
    return Case(request.node.name)


@pytest.fixture
def compute(g, engine):
    """The values of some tensors of `g`."""

    def values(*tensors):
        names = [g.out(tensor).name for tensor in tensors]
        results = run(g.build(engine=engine), g.arrays)
        return [results[name] for name in names]

    return values


@pytest.fixture(scope="session")
def torch():
    return need_module("torch")


@pytest.fixture(scope="session")
def F(torch):
    return torch.nn.functional


@pytest.fixture(params=range(24))
def trial(request, torch, monkeypatch):
    """Odd seeds cut the work into tiny blocks, as only large tensors otherwise would."""
    if request.param % 2:
        monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 11 * request.param)
    return Trial(request.node.name, torch)
