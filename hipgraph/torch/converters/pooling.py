"""Pools, their gradients, and unpooling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from hipgraph import ops
from hipgraph.graph.layout import Dims
from hipgraph.graph.tensor import Tensor
from hipgraph.torch.converters.site import Site, converts, per_axis, require

Setting = Sequence[int]


def _batched(at: Site, x: Tensor, rank: int) -> Tensor:
    return at.reshape(x, (1, *x.dim)[-rank - 2 :])


def _geometry(rank: int, large: Dims, small: Dims, window: Setting, stride: Setting, padding: Setting) -> Any:
    """The pooled dims show what `ceil_mode` did, which here is more padding at the end."""
    window, stride, padding = (per_axis(setting, rank) for setting in (window, stride or window, padding))
    axes = zip(large[-rank:], small[-rank:], window, stride, padding, strict=True)
    post = tuple(max(pad, (count - 1) * step + size - extent - pad) for extent, count, size, step, pad in axes)
    return {"window": window, "stride": stride, "pre_padding": padding, "post_padding": post}


def _max_geometry(rank: int, large: Dims, small: Dims, *settings: Any) -> Any:
    window, stride, padding, dilation, _ceil_mode = settings
    require(max(dilation) == 1, "it is dilated")
    return _geometry(rank, large, small, window, stride, padding)


def _average_geometry(rank: int, large: Dims, small: Dims, *settings: Any) -> tuple[Any, float]:
    """Also the factor that turns the pool's divisor into the one that was asked for."""
    window, stride, padding, _ceil_mode, counts_padding, divisor = settings
    geometry = _geometry(rank, large, small, window, stride, padding)
    if not divisor and counts_padding and geometry["pre_padding"] != geometry["post_padding"]:
        require(not any(padding), "it counts only some of its padding")
        counts_padding = False
    geometry["mode"] = "avgpool_include_padding" if counts_padding or divisor else "avgpool_exclude_padding"
    return geometry, math.prod(geometry["window"]) / divisor if divisor else 1


def _max_pool(rank: int, at: Site, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor | None]:
    geometry = _max_geometry(rank, x.dim, at.dim, *settings)
    return at.g.resample(_batched(at, x, rank), "maxpool", generate_index=1 not in at.unused or None, **geometry)


def _max_pool_backward(rank: int, at: Site, dy: Tensor, x: Tensor, *settings: Any) -> Tensor:
    geometry = _max_geometry(rank, x.dim, dy.dim, *settings[:-1])
    dy, x, index = (_batched(at, tensor, rank) for tensor in (dy, x, at.cast(settings[-1], torch.int32)))
    return at.g.resample_bwd(dy, "maxpool", index=index, output_dim=x.dim, **geometry)


def _average_pool(rank: int, at: Site, x: Tensor, *settings: Any) -> Tensor:
    require(at.dtype.is_floating_point, "it is on integers")
    geometry, factor = _average_geometry(rank, x.dim, at.dim, *settings)
    y = at.g.resample(_batched(at, x, rank), **geometry)[0]
    return y if factor == 1 else y * factor


def _average_pool_backward(rank: int, at: Site, dy: Tensor, x: Tensor, *settings: Any) -> Tensor:
    geometry, factor = _average_geometry(rank, x.dim, dy.dim, *settings)
    dx = at.g.resample_bwd(_batched(at, dy, rank), output_dim=_batched(at, x, rank).dim, **geometry)
    return dx if factor == 1 else dx * factor


def _adaptive_pool_backward(rank: int, at: Site, dy: Tensor, x: Tensor) -> Tensor:
    window, rest = zip(*map(divmod, x.dim[-rank:], dy.dim[-rank:]), strict=True)
    require(not any(rest), "its windows differ in size")
    return _average_pool_backward(rank, at, dy, x, window, window, [0], False, True, None)


def _unpool(rank: int, at: Site, x: Tensor, index: Tensor, *output_geometry: Any) -> Tensor:
    """An index that a pool of this plan made is taken from that pool, so the two can fuse."""
    x, dim = _batched(at, x, rank), (1, *at.dim)[-rank - 2 :]
    narrow = next(iter(index.producer.inputs.values())) if index.producer else index
    pool = narrow.producer
    if pool and isinstance(pool.op, ops.ResampleFwd) and pool.inputs["x"].dim == dim and _is_cast(index):
        op = pool.op
        return at.g.max_unpool(
            x, narrow, op.window, op.stride, pre_padding=op.pre_padding, post_padding=op.post_padding
        )
    return at.g.max_unpool(x, _batched(at, index, rank), 1, output_dim=dim)


def _is_cast(x: Tensor) -> bool:
    op = x.producer and x.producer.op
    return isinstance(op, ops.Pointwise) and op.operation is ops.PointwiseMode.IDENTITY


for _rank in (2, 3):
    converts(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    converts(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_backward, _rank))
    converts(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    converts(f"avg_pool{_rank}d_backward")(partial(_average_pool_backward, _rank))
    converts(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_pool_backward, _rank))
    converts(f"max_unpool{_rank}d")(partial(_unpool, _rank))
