"""Reductions, scans and softmax."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from hipgraph.graph.tensor import Tensor
from hipgraph.torch.converters.site import Site, converts

Axes = int | Sequence[int] | None


def _axes(x: Tensor, given: Axes) -> list[int]:
    """To ATen, no axes means all of them."""
    axes = [given] if isinstance(given, int) else given or range(len(x.dim))
    return [axis % len(x.dim) for axis in axes]


def _reduce(mode: str, at: Site, x: Tensor, axes: Axes = None, *form: Any) -> Tensor:
    return at.g.reduction(at.cast(x, at.dtype), mode, _axes(x, axes))


def _reduce_all(mode: str, at: Site, x: Tensor, *form: Any) -> Tensor:
    return _reduce(mode, at, x)


def _reduce_primitive(mode: str, at: Site, x: Tensor, axes: Sequence[int] | None, *form: Any) -> Tensor:
    """To a primitive, no axes means none."""
    return x if axes is not None and not axes else _reduce(mode, at, x, axes)


def _position(mode: str, at: Site, x: Tensor, axis: int | None, keepdim: bool) -> Any:
    return getattr(at.g, f"arg{mode}")(*((at.reshape(x, [math.prod(x.dim)]), 0) if axis is None else (x, axis)))


def _extreme(mode: str, at: Site, x: Tensor, axis: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _reduce(mode, at, x, axis), _position(mode, at, x, axis, keepdim)


for _name, _mode in {"sum.dim_IntList": "add", "mean.dim": "avg", "prod.dim_int": "mul"}.items():
    converts(_name)(partial(_reduce, _mode))
    converts(_name.partition(".")[0])(partial(_reduce_all, _mode))
for _name, _mode in {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}.items():
    converts(f"prims.{_name}")(partial(_reduce_primitive, _mode))
for _mode in ("max", "min"):
    converts(_mode, f"a{_mode}")(partial(_reduce, _mode))
    converts(f"arg{_mode}")(partial(_position, _mode))
    converts(f"{_mode}.dim")(partial(_extreme, _mode))


@converts("any", "any.dim", "any.dims")
def any_true(at: Site, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    truth = at.cast(x, torch.bool)
    return truth if axes in ([], ()) else at.g.reduction(truth, "max", _axes(x, axes))


@converts("var_mean.correction", "var.correction")
def var_mean(at: Site, x: Tensor, axes: Axes, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    mean, variance = at.g.moments(at.widened(x), _axes(x, axes))
    count = math.prod(x.dim) // math.prod(mean.dim)
    freedom = count - (1 if correction is None else correction)
    return variance if freedom == count else variance * (count / freedom if freedom > 0 else math.inf), mean


@converts("cumsum")
def cumsum(at: Site, x: Tensor, axis: int, dtype: object) -> Tensor:
    return at.g.cumsum(at.cast(x, at.dtype), axis)


@converts("_softmax")
def softmax(at: Site, x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    return at.g.softmax(at.cast(x, at.dtype), axis)


@converts("_log_softmax")
def log_softmax(at: Site, x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    return at.g.log_softmax(at.cast(x, at.dtype), axis)
