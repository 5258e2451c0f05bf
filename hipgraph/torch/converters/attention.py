"""The kernels that PyTorch picks for attention. All are one node here, and differ in the order of their arguments.

Their results after the statistics are random state and bookkeeping, which mean nothing without dropout.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hipgraph.graph.tensor import Tensor
from hipgraph.torch.converters.site import Site, converts, require

Results = Sequence[Tensor | None]


def _options(
    at: Site, q: Tensor, bias: Tensor | None, dropout: float, is_causal: bool, scale: float | None
) -> dict[str, Any]:
    require(not dropout, "it draws random numbers")
    scale = 1 / math.sqrt(q.dim[-1]) if scale is None else scale
    is_double = at.arguments[0].dtype is torch.float64  # a setting would be rounded to float32
    return {"attn_scale": at.g.scalar(scale) if is_double else scale, "use_causal_mask": is_causal, "bias": bias}


def _flash_options(at: Site, q: Tensor, k: Tensor, dropout: float, is_causal: bool, scale: float | None) -> Any:
    """Alone among these kernels, CUDA's flash attention anchors its causal mask at the last key."""
    alignment = "bottom_right" if is_causal and q.dim[2] != k.dim[2] else "top_left"
    return _options(at, q, None, dropout, is_causal, scale) | {"diagonal_alignment": alignment}


def _forward(at: Site, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Results:
    form = at.results[1]
    o, stats = at.g.sdpa(q, k, v, generate_stats=1 not in at.unused and bool(form) and not form.is_empty, **options)
    if stats and (spare := form.dim[2] - q.dim[2]):  # the efficient kernel's rows are padded
        stats = at.g.pad(stats, [0] * 4, [0, 0, spare, 0], value=math.inf)
    return o, stats


def _backward(
    at: Site, do: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, stats: Tensor, options: dict[str, Any]
) -> Results:
    stats = at.reshape(at.slice(stats, 2, 0, q.dim[2]), (*q.dim[:3], 1))
    return at.g.sdpa_backward(q, k, v, o, do, stats, **options)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def cpu(at: Site, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Results:
    dropout, is_causal, bias, scale = rest
    return _forward(at, q, k, v, _options(at, q, bias, dropout, is_causal, scale))


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def cpu_backward(at: Site, do: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Results:
    o, stats, dropout, is_causal, bias, scale = rest
    return _backward(at, do, q, k, v, o, stats, _options(at, q, bias, dropout, is_causal, scale))


@converts("_scaled_dot_product_flash_attention")
def flash(at: Site, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Results:
    dropout, is_causal, wants_debug_mask, scale = rest
    require(not wants_debug_mask, "it returns a debug mask")
    return _forward(at, q, k, v, _flash_options(at, q, k, dropout, is_causal, scale))


@converts("_scaled_dot_product_flash_attention_backward")
def flash_backward(at: Site, do: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Results:
    o, stats, _starts_q, _starts_k, _max_q, _max_k, dropout, is_causal, _seed, _offset, scale = rest
    return _backward(at, do, q, k, v, o, stats, _flash_options(at, q, k, dropout, is_causal, scale))


@converts("_scaled_dot_product_efficient_attention")
def efficient(at: Site, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Results:
    bias, _wants_stats, dropout, is_causal, scale = rest
    return _forward(at, q, k, v, _options(at, q, bias, dropout, is_causal, scale))


@converts("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(at: Site, do: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Results:
    bias, o, stats, _seed, _offset, dropout, wanted, is_causal, scale = rest
    options = _options(at, q, bias, dropout, is_causal, scale) | {"compute_dbias": bool(bias and wanted[3])}
    return _backward(at, do, q, k, v, o, stats, options)


@converts("_scaled_dot_product_cudnn_attention")
def cudnn(at: Site, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Results:
    bias, _wants_stats, dropout, is_causal, wants_debug_mask, scale = rest
    require(not wants_debug_mask, "it returns a debug mask")
    return _forward(at, q, k, v, _options(at, q, bias, dropout, is_causal, scale))


@converts("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(at: Site, do: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Results:
    o, stats, _seed, _offset, bias, _starts_q, _starts_k, _max_q, _max_k, dropout, is_causal, scale = rest
    return _backward(at, do, q, k, v, o, stats, _options(at, q, bias, dropout, is_causal, scale))
