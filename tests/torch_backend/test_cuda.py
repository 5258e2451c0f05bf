"""Streams and CUDA graphs."""

import gc

import pytest
from torch_backend.harness import assert_same, error, gradients, leaving, on, torch

nn = torch.nn
pytestmark = on()


def small_model():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 32)).cuda()


def test_a_call_follows_the_current_stream(target):
    model, x, side = small_model(), target.randn(16, 64), torch.cuda.Stream()
    compiled, buffer = target.compile(model), torch.zeros_like(x)
    with leaving(), torch.no_grad():
        for _ in range(3):
            compiled(buffer)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            for scale in (1, 2, 3):
                torch.cuda._sleep(200_000_000)  # work on any other stream would read the old contents
                got = compiled(buffer.copy_(x * scale))
                assert_same(got, model(x * scale))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_captured_call_replays_on_new_contents(target, dynamic, monkeypatch):
    monkeypatch.setattr("hipgraph.torch.specialization.MAX_SHAPES", 1)
    model, x, graph = small_model(), target.randn(16, 64), torch.cuda.CUDAGraph()

    def function(x):
        return model(x)[:, :3] * torch.tensor([1.0, 2.0, 3.0], device=x.device)  # eager could not capture this copy

    compiled = target.compile(function, dynamic)
    with leaving(), torch.no_grad():
        compiled(x)
        with torch.cuda.graph(graph):
            y = compiled(x)
        for rows in (5, 7):  # these would evict the captured plan
            compiled(target.randn(rows, 64))
            gc.collect()
            x.normal_()
            model[0].weight.mul_(0.9)
            graph.replay()
            assert_same(y, function(x))


def test_a_training_step_can_be_captured(target):
    model, x, graph, side = small_model(), target.randn(16, 64), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    compiled, weights = target.compile(model), list(model.parameters())

    def step(candidate):
        return torch.autograd.grad(candidate(x).square().sum(), weights)

    side.wait_stream(torch.cuda.current_stream())
    with leaving(), torch.cuda.stream(side):
        step(compiled)
    with torch.cuda.graph(graph, stream=side):
        got = step(compiled)
    x.normal_()
    graph.replay()
    assert error(got, step(model)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
def test_attention_is_taken_whichever_kernel_pytorch_picks(target, kernel, dtype):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(*operands):
        return nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands), is_causal=True)

    inputs = [target.randn(2, 72, 4, 64, dtype=dtype, requires_grad=True) for _ in range(3)]
    with leaving(), sdpa_kernel(getattr(SDPBackend, kernel)):
        got, expected = target.compile(attend)(*inputs), attend(*inputs)
        pairs = zip([got, *gradients(got, inputs)], [expected, *gradients(expected, inputs)], strict=True)
    assert all(error(*pair) < 4 * torch.finfo(dtype).eps for pair in pairs)
