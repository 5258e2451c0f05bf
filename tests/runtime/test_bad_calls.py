"""A wrong argument gets an error that names the cause, before any output is written."""

import numpy as np
import pytest
from needs import need_module
from runtime.mocks import Card, CardArrays, Mock, chain, whole

import hipgraph as hg
from hipgraph.plugin import HOST

X = whole(4, 6)


def two_outputs():
    g = chain()
    g.neg(g.inputs[0]).set_output().set_name("z")
    return g


class Elsewhere:
    def __dlpack_device__(self):
        return 7, 0


def unaligned():
    return np.ndarray((4, 6), np.float32, HOST.allocate(100), 1)


BAD_ARRAYS = {
    "shape": (lambda: whole(4, 5), r"has shape \(4, 6\), but the array has \(4, 5\)"),
    "rank": (lambda: whole(24), r"but the array has \(24,\)"),
    "rank 0": (lambda: np.array(1, np.float32), r"but the array has \(\)"),
    "empty": (lambda: whole(0, 6), r"but the array has \(0, 6\)"),
    "type": (lambda: X.astype(np.int32), "has data type float32, but the array has int32"),
    "unknown type": (lambda: X.astype(np.complex64), "'complex64' is not a data type"),
    "objects": (lambda: X.astype(object), "'object' is not a data type"),
    "byte-swapped": (lambda: X.astype(X.dtype.newbyteorder()), "byte-swapped"),
    "layout": (lambda: np.asfortranarray(X), r"strides \(6, 1\), but the array has strides \(1, 4\)"),
    "reversed": (lambda: X.copy()[::-1], r"but the array has strides \(-6, 1\)"),
    "field": (lambda: np.zeros((4, 6), "f4, u1")["f0"], "not whole elements"),
    "address": (unaligned, "not a multiple of its item size"),
    "masked": (lambda: np.ma.array(X.copy()), "got MaskedArray"),
    "list": (X.tolist, "expected a NumPy, CuPy, PyTorch or DLPack array, got list"),
    "None": (lambda: None, "got NoneType"),
    "device": (Elsewhere, "no installed provider takes arrays on DLPack device type 7"),
}


@pytest.mark.parametrize("key", ["x", "z"])
@pytest.mark.parametrize("fault", BAD_ARRAYS)
def test_a_bad_array_is_refused_even_after_a_good_call(engine, key, fault):
    make, message = BAD_ARRAYS[fault]
    plan, arrays = two_outputs().build(engine), {"x": X, "y": X.copy(), "z": X.copy()}
    plan.execute(arrays)
    arrays["y"][...] = 0
    with pytest.raises(hg.ExecutionError, match=f"tensor '{key}'.*{message}") as caught:
        plan.execute(arrays | {key: make()})
    assert caught.value.status == "INVALID_VARIANT_PACK"
    assert not arrays["y"].any()


def test_only_an_input_may_be_read_only(engine):
    plan, frozen, y = two_outputs().build(engine), np.broadcast_to(X, X.shape), np.zeros_like(X)
    with pytest.raises(hg.ExecutionError, match="tensor 'z' is an output, but the array is read-only"):
        plan.execute({"x": X.copy(), "y": y, "z": frozen})
    assert not y.any()
    assert np.array_equal(plan(frozen)["z"], -X)


def test_an_array_on_another_device_is_refused(install):
    install(Mock("mock", Card()))
    with pytest.raises(hg.ExecutionError, match="on device card:1, but the plan takes arrays on cpu or card:0"):
        chain().build()(Card("card:1").hold(X))


def test_pytorch_tensors_that_are_not_plain_memory_are_refused():
    torch = need_module("torch")
    plan, x = chain().build("numpy"), torch.tensor(X)
    for tensor in (x.to("meta"), x.to_sparse(), x._neg_view(), x.to(torch.complex128), x[:1].expand(4, 6)):
        with pytest.raises(hg.ExecutionError, match="tensor 'x'"):
            plan(tensor)


@pytest.mark.parametrize(("start", "nbytes"), [(0, 0), (2**20, 0), (0, 16), (2, 100)])
def test_a_pytorch_tensor_whose_storage_has_shrunk_is_refused(start, nbytes):
    x = need_module("torch").ones(start + 24)[start:].view(4, 6)
    x.untyped_storage().resize_(nbytes)
    with pytest.raises(hg.ExecutionError, match="tensor 'x': its storage has been freed or shrunk"):
        chain().build("numpy")(x)


def test_a_device_array_that_dlpack_marks_read_only_is_no_output(install, monkeypatch):
    card = install(Mock("mock", Card())).device

    class Exported:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: (2, 0)

    def adopt(self, array, device, stream):
        """As CuPy does, it overlooks the mark."""
        return card.hold(np.from_dlpack(array))

    monkeypatch.setattr(CardArrays, "adopt", adopt)
    plan, frozen = chain().build(), Exported(np.broadcast_to(X, X.shape))
    plan.execute({"x": frozen, "y": Exported(X.copy())})
    with pytest.raises(hg.ExecutionError, match="tensor 'y' is an output, but the array is read-only"):
        plan.execute({"x": X, "y": frozen})


def test_bad_keys_are_refused():
    g, y = chain(), np.zeros_like(X)
    plan, virtual = g.build("numpy"), g.nodes[0].outputs["out_0"]
    scalar = g.nodes[1].inputs["in_1"]
    for extra in ("typo", 99, 0.0, None, virtual, virtual.uid, scalar, chain().inputs[0]):
        with pytest.raises(hg.ExecutionError, match="is not among the plan's inputs and outputs: 'x', 'y'"):
            plan.execute({"x": X, "y": y, extra: X})
    for call, message in [
        (lambda: plan.execute({"y": y}), "nothing was given for 'x'"),
        (lambda: plan.execute({"x": X, "y": y, g.inputs[0]: X}), "tensor 'x' is given twice"),
        (lambda: plan.execute([X, y]), "expected a mapping"),
        (lambda: plan(), "nothing was given for 'x'"),
        (lambda: plan(X, x=X), "tensor 'x' is given twice"),
        (lambda: plan(X, y), "the plan has 1 inputs, but 2 were given"),
        (lambda: plan(x=X, y=y), "'y' is not among the plan's inputs: 'x'"),
        (lambda: plan.execute({"x": X, "y": y}, stream=1), "device cpu has no streams"),
    ]:
        with pytest.raises(hg.ExecutionError, match=message):
            call()
    assert not y.any()


@pytest.mark.parametrize(
    ("starts", "pair"),
    [((0, 0, 48), "yx"), ((20, 0, 48), "yx"), ((0, 24, 44), "zy"), ((0, 48, 23), "zx"), ((48, 0, 0), "zy")],
)
def test_an_output_may_not_overlap_another_array(starts, pair):
    plan, block = two_outputs().build("numpy"), np.ones(72, np.float32)

    def arrays(starts):
        return {key: block[start : start + 24].reshape(4, 6) for key, start in zip("xyz", starts, strict=True)}

    plan.execute(arrays((0, 24, 48)))
    block[...] = 5
    with pytest.raises(hg.ExecutionError, match="output '{}' overlaps the one for '{}'".format(*pair)):
        plan.execute(arrays(starts))
    assert (block == 5).all()


@pytest.mark.parametrize("seed", range(5))
def test_views_of_one_buffer_are_refused_exactly_when_an_output_shares_an_element(seed):
    rng, block = np.random.default_rng(seed), np.zeros(40, np.float32)
    for _ in range(40):
        steps = rng.choice([-3, -1, 1, 2, 4], 4)
        a, b, y, z = views = [block[rng.integers(12, 28) :: step][:3] for step in steps]
        g = hg.Graph()
        first, second = g.tensor_like(a), g.tensor_like(b)
        (first + second).set_output().set_stride(steps[2:3])
        (first - second).set_output().set_stride(steps[3:])
        arrays, plan = dict(zip([*g.inputs, *g.outputs], views, strict=True)), g.build("numpy")
        if any(np.shares_memory(*pair) for pair in ((a, y), (b, y), (a, z), (b, z), (y, z))):
            with pytest.raises(hg.ExecutionError, match="overlaps"):
                plan.execute(arrays)
        else:
            block[...] = whole(40)
            wanted = [a + b, a - b]
            plan.execute(arrays)
            assert np.array_equal([y, z], wanted)


def test_interleaved_outputs_are_both_written(engine):
    g, block = two_outputs(), np.zeros((4, 6, 2), np.float32)
    for tensor in g.outputs:
        tensor.set_stride((12, 2))
    g.build(engine).execute({"x": X, "y": block[..., 0], "z": block[..., 1]})
    assert np.array_equal(block, np.stack([abs(2 - X), -X], axis=-1))
