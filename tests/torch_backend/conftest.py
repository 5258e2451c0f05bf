import pytest
from needs import need, need_module

import hipgraph as hg


@pytest.fixture(autouse=True)
def fresh_compiler(request):
    """Dynamo keeps what it compiled, and float32 must mean float32 in eager too."""
    torch = need_module("torch", "gpu" if request.node.get_closest_marker("gpu") else "tools")
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def target(request):
    """An engine, and the device of its tensors. `harness.on` chooses them."""
    from torch_backend.harness import Target

    status = {s.name: s for s in hg.engines()}.get(request.param)
    reason = status.reason if status else "it is not installed"
    need(reason is None, f"engine {request.param}: {reason}", "gpu" if request.param == "cupy" else "tools")
    return Target(request.param, "cuda" if request.param == "cupy" else "cpu")


@pytest.fixture
def plans(monkeypatch):
    """Every plan that has been built during the test."""
    built, build = [], hg.Graph.build

    def recorded(*args, **kwargs):
        built.append(build(*args, **kwargs))
        return built[-1]

    monkeypatch.setattr(hg.Graph, "build", recorded)
    return built
