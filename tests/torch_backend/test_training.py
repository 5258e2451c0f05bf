"""Training follows eager PyTorch, in one process and in two."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch_backend.architectures import example, small, transformers
from torch_backend.harness import LARGE, error, leaving, on, torch


def resnet18(target):
    """Narrower on the CPU, where its kernels would take a minute to compile and run."""
    width = 64 if target.device == "cuda" or LARGE else 8
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, embedding_size=width, hidden_sizes=[width << stage for stage in range(4)]
    )
    return transformers.ResNetForImageClassification(config).to(target.device)


def twenty_steps(target, model, keeps_in_step=False):
    """For each step, the errors against eager of the loss, the gradients and the new state."""
    twin, compiled, errors = copy.deepcopy(model.train()), target.compile(model), []
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.002, momentum=0.9) for each in (model, twin)]
    for _ in range(20):
        batch, outcomes = example(model, batch=8), []
        batch["labels"] = batch.get("input_ids", torch.randint(2, (8,), device=target.device))
        for owner, candidate, optimizer in zip((model, twin), (compiled, twin), optimizers, strict=True):
            optimizer.zero_grad()
            (loss := candidate(**batch).loss).backward()
            optimizer.step()
            state = [x for x in owner.state_dict().values() if x.is_floating_point()]
            outcomes.append((loss, [weight.grad for weight in owner.parameters()], state))
        errors.append([error(*pair) for pair in zip(*outcomes, strict=True)])
        if keeps_in_step:
            model.load_state_dict(twin.state_dict())
    return torch.tensor(errors)


@on("numpy")
def test_resnet_18_follows_eager_in_double(target):
    with leaving():
        assert twenty_steps(target, resnet18(target).double()).max() < 1e-7


@on("opencl")
def test_resnet_18_takes_the_steps_of_eager_in_float32(target):
    """A rounding that flips one ReLU moves a gradient by percents, and eager soon leaves its own course in double.

    So each step starts from eager's weights, and the typical one is judged.
    """
    with leaving():
        losses, gradients, _ = twenty_steps(target, resnet18(target), keeps_in_step=True).T
    assert losses.max() < 1e-4 and gradients.median() < 1e-4


@on("opencl")
def test_a_transformer_follows_eager(target):
    config = small("gpt2", n_layer=2, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False).config
    model = transformers.GPT2LMHeadModel(config).to(target.device)
    model.loss_type = "ForCausalLM"  # or it logs, which Dynamo cannot trace
    with leaving("aten.embedding_dense_backward"):
        assert twenty_steps(target, model).max() < 1e-5


@on("numpy")
@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_autocast_is_as_close_to_float32_as_eager(target, name):
    model = small(name).to(target.device).train()
    batch, weights = example(model), list(model.parameters())

    def gradients(candidate, enabled=True):
        with torch.autocast(target.device, torch.bfloat16, enabled):
            y = candidate(**batch)[0]
        return torch.autograd.grad(y.float().sin().sum(), weights, allow_unused=True, materialize_grads=True)

    with leaving():
        got, eager, expected = gradients(target.compile(model)), gradients(model), gradients(model, False)
    assert error(got, expected) < 2 * error(eager, expected)


def test_two_processes_train_one_model(tmp_path):
    script = Path(__file__).with_name("data_parallel.py")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    workers = [subprocess.Popen([sys.executable, script, str(rank), tmp_path], env=env) for rank in range(2)]
    try:
        assert [worker.wait(timeout=200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first["compiled"], second["compiled"], rtol=0, atol=0)
    torch.testing.assert_close(first["compiled"], first["eager"])
    assert error(first["compiled"], first["initial"]) > 0.01
