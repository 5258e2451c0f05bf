"""Compares a compiled function with eager PyTorch."""

import os
import warnings
from contextlib import contextmanager
from typing import NamedTuple

import pytest
from needs import need_module

torch = need_module("torch")
leaves = torch.utils._pytree.tree_leaves
LARGE = bool(os.environ.get("HIPGRAPH_LARGE_TESTS"))


class Target(NamedTuple):
    engine: str
    device: str

    def compile(self, function, dynamic=None, fullgraph=True, **options):
        options = {"engine": self.engine, **options}
        return torch.compile(function, backend="hipgraph", dynamic=dynamic, fullgraph=fullgraph, options=options)

    def randn(self, *shape, **options):
        return torch.randn(shape, device=self.device, **options)


def on(*engines):
    """Runs a test with these engines on CPU tensors, and with cupy on CUDA tensors."""
    return pytest.mark.parametrize("target", [*engines, pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)


@contextmanager
def leaving(*ops):
    """Exactly these ops must stay in PyTorch."""
    from hipgraph.torch import FallbackWarning

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(warning.message) for warning in caught if warning.category is FallbackWarning]
    words = {word.strip(",") for message in messages for word in message.split()}
    assert {word for word in words if "." in word and not word.startswith("torch.")} == set(ops), messages
    assert bool(messages) == bool(ops), messages


def assert_same(got, expected, **tolerance):
    """Values, types, and the strides that mean anything."""
    torch.testing.assert_close(got, expected, equal_nan=True, **tolerance)
    for ours, theirs in zip(leaves(got), leaves(expected), strict=True):
        if isinstance(ours, torch.Tensor) and ours.numel():
            assert ours.squeeze().stride() == theirs.squeeze().stride()


def error(got, expected):
    """The largest difference, relative to the largest value."""
    got, expected = (torch.cat([x.detach().double().flatten() for x in leaves(side)]) for side in (got, expected))
    return float((got - expected).abs().max() / expected.abs().max())


def gradients(results, inputs):
    """Of a fixed, random projection of all the results."""
    results = [y for y in leaves(results) if y.requires_grad]
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(y.shape, generator=generator).to(y) for y in results]
    return torch.autograd.grad(results, inputs, weights, allow_unused=True, materialize_grads=True)
