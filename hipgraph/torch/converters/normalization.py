"""Batch, layer and RMS norm, and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hipgraph.graph.tensor import Tensor
from hipgraph.torch.converters.site import Site, converts, require

Parameter = Tensor | None
Results = Sequence[Tensor | None]


def _affine(at: Site, dim: Sequence[int], scale: Parameter, bias: Parameter = None) -> tuple[Tensor, Tensor]:
    """The nodes need both, and PyTorch needs neither."""
    dtype = at.arguments[0].dtype
    return scale or at.full(1, dim, dtype), bias or at.full(0, dim, dtype)


@converts("_native_batch_norm_legit_no_training")
def batch_norm_inference(
    at: Site, x: Tensor, scale: Parameter, bias: Parameter, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> Results:
    y = at.g.batchnorm_inference_variance_ext(x, mean, variance, *_affine(at, mean.dim, scale, bias), eps)
    return y, mean, at.g.rsqrt(at.widened(variance) + eps)


@converts("_native_batch_norm_legit_functional")
def batch_norm(at: Site, x: Tensor, scale: Parameter, bias: Parameter, mean: Any, variance: Any, *rest: Any) -> Results:
    training, momentum, eps = rest
    if not training:
        return *batch_norm_inference(at, x, scale, bias, mean, variance, momentum, eps), mean, variance
    running = {"running_mean": mean, "running_variance": variance, "momentum": momentum} if mean else {}
    return at.g.batchnorm(x, *_affine(at, x.dim[1:2], scale, bias), eps, **running)


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(at: Site, x: Tensor, scale: Parameter, bias: Parameter, *rest: Any) -> Results:
    return batch_norm(at, x, scale, bias, None, None, *rest)


@converts("native_batch_norm_backward")
def batch_norm_backward(
    at: Site,
    dy: Tensor,
    x: Tensor,
    scale: Parameter,
    running_mean: Parameter,
    running_variance: Parameter,
    mean: Parameter,
    inv_variance: Parameter,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Results:
    require(training and mean and inv_variance, "it has no saved statistics")
    return at.g.batchnorm_backward(dy, x, _affine(at, x.dim[1:2], scale)[0], mean, inv_variance)


@converts("native_layer_norm")
def layer_norm(at: Site, x: Tensor, dim: Sequence[int], scale: Parameter, bias: Parameter, eps: float) -> Results:
    phase = "inference" if 1 in at.unused and 2 in at.unused else "training"
    return at.g.layernorm(x, *_affine(at, dim, scale, bias), eps, normalized_dim_count=len(dim), forward_phase=phase)


@converts("native_layer_norm_backward")
def layer_norm_backward(
    at: Site,
    dy: Tensor,
    x: Tensor,
    dim: Sequence[int],
    mean: Tensor,
    inv_variance: Tensor,
    scale: Parameter,
    bias: Parameter,
    wanted: Sequence[bool],
) -> Results:
    return at.g.layernorm_backward(dy, x, _affine(at, dim, scale)[0], mean, inv_variance, normalized_dim_count=len(dim))


def _rows(at: Site, x: Tensor, dim: Sequence[int]) -> Tensor:
    """An RMS norm finds its axes from the scale's dims, which is unambiguous with one axis and some before it."""
    return at.reshape(x, (*(x.dim[: -len(dim)] or (1,)), math.prod(x.dim[-len(dim) :])))


@converts("_fused_rms_norm")
def rms_norm(at: Site, x: Tensor, dim: Sequence[int], scale: Parameter, eps: float | None) -> Results:
    x, scale = _rows(at, x, dim), at.reshape(_affine(at, dim, scale)[0], [math.prod(dim)])
    eps = torch.finfo(at.wide).eps if eps is None else eps
    return at.g.rmsnorm(x, scale, None, eps, forward_phase="inference" if 1 in at.unused else "training")


@converts("_fused_rms_norm_backward")
def rms_norm_backward(
    at: Site, dy: Tensor, x: Tensor, dim: Sequence[int], inv_rms: Tensor, scale: Parameter, wanted: Sequence[bool]
) -> Results:
    dy, x, scale = _rows(at, dy, dim), _rows(at, x, dim), at.reshape(_affine(at, dim, scale)[0], [math.prod(dim)])
    return at.g.rmsnorm_backward(dy, x, scale, at.reshape(inv_rms, (*x.dim[:-1], 1)))
