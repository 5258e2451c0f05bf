"""Whole networks, with no op left to PyTorch."""

import copy
import re
from dataclasses import replace

import pytest
from torch_backend.architectures import SMALL, example, small, transformers
from torch_backend.harness import LARGE, error, leaving, on, torch

PRETRAINED = [
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "sentence-transformers/all-MiniLM-L6-v2",
    "openai-community/gpt2",
]


def check(target, model, inputs, **options):
    """It may be twice as far from the exact result as eager is, which covers a different order of sums."""
    exact = copy.deepcopy(model).double()
    with leaving(), torch.no_grad():
        got, eager = target.compile(model, **options)(**inputs)[0], model(**inputs)[0]
        expected = exact(**{key: x.double() if x.is_floating_point() else x for key, x in inputs.items()})[0]
    assert (got.dtype, got.stride()) == (eager.dtype, eager.stride())
    assert error(got, expected) < max(2 * error(eager, expected), 1e-5)


@on("opencl")
@pytest.mark.parametrize("name", ["resnet", "vit", "bert", "gpt2"])
def test_a_small_model_is_one_plan(target, plans, name):
    model = small(name).to(target.device)
    check(target, model, example(model))
    assert len(plans) == 1


@on("opencl")
def test_a_linear_layer_fuses_with_its_activation(target, plans):
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.GELU()).to(target.device)
    with torch.no_grad():
        target.compile(model, freezing=True)(target.randn(2, 12, 32))
    assert plans[0].explain().count("step:") == 1


@on("numpy")
@pytest.mark.parametrize("name", [name for name in SMALL if name not in ("resnet", "vit", "bert", "gpt2")])
def test_more_architectures(target, name):
    model = small(name).to(target.device)
    if name == "mpnet" and target.device == "cuda":  # it makes its position buckets on the CPU, which stays PyTorch's
        with pytest.warns(match="on cpu"), torch.no_grad():
            torch.testing.assert_close(target.compile(model)(**(inputs := example(model)))[0], model(**inputs)[0])
    else:
        check(target, model, example(model))


@on(*["opencl"] * LARGE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["resnet", "mobilenet_v2", "vit", "bert", "gpt2"])
def test_a_full_size_model_with_random_weights(target, name, dtype):
    settings = {"initializer_range": 0.2} if name == "mobilenet_v2" else {}  # else its activations vanish
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings)).eval()
    if name in ("resnet", "mobilenet_v2"):
        settle_statistics(model)
    model.to(target.device, dtype)
    check(target, model, example(model, 224), freezing=dtype is torch.float16)


def settle_statistics(model):
    """With the initial ones, activations would leave the range of half."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(**example(model, 224))
    model.eval()


if LARGE:

    @on("opencl")
    @pytest.mark.parametrize("name", PRETRAINED)
    def test_a_pretrained_model(target, plans, name):
        config = transformers.AutoConfig.from_pretrained(name)
        model = getattr(transformers, config.architectures[0]).from_pretrained(name).to(target.device)
        check(target, model, example(model, 224))
        assert len(plans) == 1


@on("opencl")
def test_frozen_resnet_50_has_the_kernels_of_the_graph_api(target, plans):
    from benchmarks.case import Case
    from benchmarks.rows import ROWS

    row = ROWS["resnet50-b1" if target.device == "cuda" else "cpu-resnet50-b1"]
    with leaving(), torch.no_grad():
        case = Case(replace(row, inputs=[(1, 3, 32, 32)]), target.device)
        case.check(target.compile(case.module(), freezing=True)(*case.peer_inputs))
    case.graph.build(target.engine)
    through_torch, direct = (re.findall(r"step: (.*) for ", plan.explain()) for plan in plans)
    assert len(direct) > 50 and through_torch == direct
