"""Options, fallbacks, aliasing, mutation, shapes and weights."""

import copy
import gc
import os
import subprocess
import sys
import weakref

import pytest
from torch_backend.harness import assert_same, gradients, leaving, on, torch

import hipgraph as hg

nn, F = torch.nn, torch.nn.functional


def small_model(target):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1)).to(target.device)


def test_the_backend_needs_no_import_and_the_core_no_torch():
    core = "import sys, hipgraph; hipgraph.engines(); assert 'torch' not in sys.modules"
    user = "import torch; assert torch.compile(lambda x: x * 2, backend='hipgraph')(torch.ones(2)).sum() == 4"
    for script in (core, user):
        subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"HIPGRAPH_PROVIDERS": "numpy"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"freeze": True}}, "unknown option 'freeze'; choose from engine, autotune, freezing"),
        ({"options": {"freezing": "no"}}, "option 'freezing' takes a bool"),
        ({"options": {"engine": "absent"}}, "absent"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
    ],
)
def test_a_wrong_setting_is_an_error(settings, message):
    with pytest.raises((hg.HipgraphError, torch._dynamo.exc.BackendCompilerFailed), match=message):
        torch.compile(lambda x: x * 2, backend="hipgraph", **settings)(torch.ones(2))


@on("opencl")
def test_the_engine_and_autotuning_reach_the_build(target, plans, monkeypatch):
    tunings, tuned = [], hg.api.tuned
    monkeypatch.setattr(hg.api, "tuned", lambda *args: tunings.append(args) or tuned(*args))
    x = target.randn(8)
    assert_same(target.compile(lambda x: x * 2, autotune=True)(x), x * 2)
    assert tunings and plans[0].engines == [target.engine]


@on("numpy")
def test_one_warning_lists_what_stays_in_pytorch(target, plans):
    def function(x):
        ordered = (x * 2).t().sort().values.t()
        return (ordered + 1).lgamma() + x.to(torch.int16)

    compiled = target.compile(function, dynamic=True)
    with pytest.warns(UserWarning) as caught:
        for rows in (3, 4):
            x = target.randn(rows, 5)
            assert_same(compiled(x), function(x))
    (message,) = (str(warning.message) for warning in caught if "hipgraph" in str(warning.message))
    assert all(text in message for text in ("aten.sort", "aten.lgamma", "torch.int16"))


@on("numpy")
def test_an_op_that_waits_for_no_plan_splits_none(target, plans):
    x = target.randn(5)
    with leaving("aten.lgamma"):
        assert_same(target.compile(lambda x: x.exp() + x.lgamma())(x), x.exp() + x.lgamma())
    assert len(plans) == 1


@on("numpy")
def test_dropout_draws_the_numbers_of_eager(target):
    def function(x):
        return F.dropout(x.exp(), 0.3).sin()

    x, results = target.randn(4, 8, requires_grad=True), []
    with leaving("aten.native_dropout"):
        for candidate in (target.compile(function), function):
            torch.manual_seed(3)
            results.append([y := candidate(x), gradients(y, [x])])
    assert_same(*results)


@on("numpy")
def test_sizes_that_depend_on_data_stay_in_pytorch(target):
    def function(x):
        return (x.exp()[x > 0] * 2).sum() + x

    compiled = target.compile(function)
    with pytest.warns(UserWarning, match="depends on data"):
        for x in (target.randn(9), -target.randn(9).abs()):
            assert_same(compiled(x), function(x))


@on("numpy")
def test_a_custom_op_writes_in_its_turn(target):
    @torch.library.custom_op("hipgraph_tests::double_", mutates_args=["x"])
    def double_(x: torch.Tensor) -> None:
        x *= 2

    def function(x):
        y = x + 1
        before = y.exp()
        double_(y)
        return before + y

    x = target.randn(5)
    with pytest.warns(UserWarning, match="leaves these ops"):
        assert_same(target.compile(function)(x), function(x))


@on("opencl")
def test_mutation_and_aliasing_are_those_of_eager(target):
    def function(x, y):
        x[1:].mul_(y[0])
        z = y.exp()
        return x, y.t()[1:], z, z[2], y.clone(), z.clone(), z.sum().expand(3)

    inputs = [target.randn(3, 4), target.randn(3, 4)]
    twins = [x.clone() for x in inputs]
    with leaving():
        got, expected = target.compile(function)(*inputs), function(*twins)
    assert got[0] is inputs[0]
    for place in range(6):
        got[place].add_(1), expected[place].add_(1)
        assert_same([got, inputs], [expected, twins])


@on("opencl")
def test_results_of_earlier_calls_are_left_alone(target):
    compiled, inputs = target.compile(lambda x: x.exp()), [target.randn(5) for _ in range(40)]
    assert_same([compiled(x) for x in inputs], [x.exp() for x in inputs])
    result = weakref.ref(compiled(inputs[0]).untyped_storage())
    assert result() is None


@on("opencl")
def test_inputs_of_any_layout_give_the_strides_of_eager(target):
    model, x = small_model(target).eval(), target.randn(3, 3, 7, 8)
    compiled = target.compile(lambda x: (model[:3](x), model(x), x + 1), dynamic=False)
    with leaving(), torch.no_grad():
        for x in (x[1:, :, :, 1:], x.contiguous(memory_format=torch.channels_last), x[:1].expand(2, 3, 7, 8)):  # noqa: B020
            assert_same(compiled(x), (model[:3](x), model(x), x + 1))


def test_an_input_at_an_odd_address_is_copied_on_every_call():
    """Weights mapped from a safetensors file with an unpadded header lie so."""
    x = torch.frombuffer(bytearray(41), dtype=torch.float32, offset=1)
    compiled = torch.compile(lambda x: x.exp(), backend="hipgraph")
    with pytest.warns(UserWarning, match="not aligned"):
        for _ in range(2):
            assert_same(compiled(x.copy_(torch.randn(10))), x.exp())


@on("numpy")
def test_a_hook_may_change_the_layout_of_saved_tensors(target):
    def function(x, row):
        return x.t().sin() * row.expand(4, 3)

    inputs = [target.randn(3, 4, requires_grad=True), target.randn(3, requires_grad=True)]
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.contiguous(), lambda saved: saved):
        got = target.compile(function)(*inputs)
    torch.testing.assert_close(gradients(got, inputs), gradients(function(*inputs), inputs))


@on("numpy")
def test_a_gradient_may_be_lazily_negated_or_zero(target):
    compiled, x = target.compile(lambda x: x * x), torch.tensor(3.0, device=target.device, requires_grad=True)
    y = compiled(x)
    assert torch.autograd.grad((torch.complex(y.detach(), y).conj() * 2j).real, x)[0] == 12
    assert torch.autograd.grad(compiled(x).sgn(), x)[0] == 0


@on("opencl")
def test_numbers_and_host_scalars_may_change(target):
    compiled, x = target.compile(lambda x, a, n, s: x * a + n - s), target.randn(5)
    with leaving():
        for a, n in ((0.5, 2), (1.5, 3), (2.5, 4)):
            assert_same(compiled(x, a, n, torch.tensor(a)), x * a + n - a)


@on("numpy")
@pytest.mark.parametrize("dynamic", [None, True])
def test_shapes_may_change_in_both_directions(target, dynamic):
    def function(x, w):
        y = torch.cat([x, x[:, 1:] * x.shape[1]], 1) @ w
        return y.flatten(0, 1).softmax(0) + torch.arange(y.shape[0] * y.shape[1], device=x.device)[:, None]

    compiled, w = target.compile(function, dynamic), target.randn(4, 6, requires_grad=True)
    inputs = [target.randn(*shape, 4, requires_grad=True) for shape in ((2, 3), (5, 3), (3, 7), (5, 3), (1, 2))]
    with leaving():
        for x, got in zip(inputs, [compiled(x, w) for x in inputs], strict=True):
            expected = function(x, w)
            assert_same([got, gradients(got, [x, w])], [expected, gradients(expected, [x, w])])


@on("numpy")
def test_only_recent_shapes_keep_their_plans(target, plans, monkeypatch):
    monkeypatch.setattr("hipgraph.torch.specialization.MAX_SHAPES", 3)
    compiled, x = target.compile(lambda x: x * 2, dynamic=True), target.randn(40)
    for start, size in ((2, 5), (9, 5), (3, 6), (3, 7), (3, 8), (4, 6)):
        assert_same(compiled(x[start : start + size]), x[start : start + size] * 2)
    alive = [weakref.ref(plan) for plan in plans]
    plans.clear()
    gc.collect()
    assert [plan() is not None for plan in alive] == [False, True, True, True]


@on("opencl")
@pytest.mark.parametrize("freezing", [False, True])
def test_changed_weights_are_seen_unless_frozen(target, plans, freezing):
    model, x = small_model(target).eval(), target.randn(2, 3, 6, 6)
    original, compiled = copy.deepcopy(model), target.compile(model, freezing=freezing)
    with leaving(), torch.no_grad():
        compiled(x)
        model[0].weight *= 2
        x += 1
        assert_same(compiled(x), (original if freezing else model)(x))
    assert [len(plan.inputs) for plan in plans] == [1 if freezing else 7]


@on("numpy")
def test_a_buffer_that_another_graph_updates_is_not_frozen(target):
    class Counting(torch.nn.Module):
        def forward(self, x):
            self.total.add_(x)
            torch._dynamo.graph_break()
            return x * self.total

    model, ones = Counting(), torch.ones(1, device=target.device)
    model.register_buffer("total", ones * 0)
    compiled = target.compile(model, fullgraph=False, freezing=True)
    with torch.no_grad():
        assert [compiled(ones).item() for _ in range(3)] == [1, 2, 3]


@on("numpy")
def test_integer_powers_are_exact(target):
    compiled = target.compile(lambda x: x**4)
    with leaving("aten.pow"):
        assert compiled(torch.tensor([65, 101], device=target.device)).tolist() == [65**4, 101**4]


@on("numpy")
def test_a_storage_offset_counts_from_the_storage_of_each_call(target):
    compiled, values = target.compile(lambda x: x.as_strided((2,), (1,), 4) + 1), torch.arange(20.0).to(target.device)
    with leaving("aten.as_strided"):
        assert [compiled(values[start : start + 8]).tolist() for start in (0, 2)] == [[5, 6], [5, 6]]


@on("numpy")
def test_each_frozen_instance_has_its_own_weights(target, plans):
    x = target.randn(2, 3, 6, 6)
    with torch.no_grad():
        for _ in range(3):
            model = small_model(target).eval()
            assert_same(target.compile(model, freezing=True)(x), model(x))
    alive = [weakref.ref(plan) for plan in plans]
    plans.clear()
    for _ in range(2):  # the model goes first, and then the program
        gc.collect()
    assert alive[-1]() and not alive[1]()


@on("numpy")
@pytest.mark.parametrize("freezing", [False, True])
def test_running_statistics_are_updated(target, freezing):
    model = small_model(target)
    twin, compiled = copy.deepcopy(model), target.compile(model, freezing=freezing)
    with leaving(), torch.no_grad():
        for x in target.randn(3, 2, 3, 6, 6):
            assert_same([compiled(x), model.state_dict()], [twin(x), twin.state_dict()])


@on("numpy")
def test_freezing_says_that_it_needs_gradients_off(target):
    with pytest.warns(UserWarning, match="freezes no weights"):
        target.compile(small_model(target), freezing=True)(target.randn(2, 3, 6, 6))
