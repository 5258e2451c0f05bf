"""Matrix products and convolutions."""

from collections.abc import Sequence
from typing import Any

from hipgraph.graph.tensor import Scalar, Tensor
from hipgraph.torch.converters.site import Site, converts, per_axis, require
from hipgraph.torch.segment import unshaped


@converts("mm", "bmm")
def matmul(at: Site, a: Tensor, b: Tensor) -> Tensor:
    """PyTorch flattens a linear layer's rows. With that undone, no reshape parts it from its activation."""
    rows = unshaped(a)
    return at.g.matmul(rows if len(b.dim) == 2 < len(rows.dim) and rows.dim[-1] == a.dim[-1] else a, b)


@converts("addmm", "baddbmm")
def addmm(at: Site, bias: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    y = matmul(at, a, b) if len(bias.dim) == 1 else at.g.matmul(a, b)
    y = y if alpha == 1 else at.widened(y) * alpha
    if beta == 0:  # then not even a NaN in the bias counts
        return y
    return y + (bias if beta == 1 else at.widened(bias) * beta)


def _geometry(weight: Tensor, *settings: Sequence[int]) -> list[Any]:
    return [per_axis(setting, len(weight.dim) - 2) for setting in settings]


@converts("convolution")
def convolution(
    at: Site,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    *geometry, extra = _geometry(weight, padding, stride, dilation, output_padding)
    if transposed:
        return at.g.conv_transpose(x, weight, *geometry, bias=bias, output_padding=extra, groups=groups)
    return at.g.conv_fprop(x, weight, *geometry, bias=bias)


@converts("convolution_backward")
def convolution_backward(
    at: Site,
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_size: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    g, geometry = at.g, _geometry(weight, padding, stride, dilation)
    if transposed:  # the image and its gradient change roles
        dx = g.conv_fprop(dy, weight, *geometry)
        require(dx.dim == x.dim, "its output padding is as large as its stride")
    else:
        dx = g.conv_dgrad(dy, weight, *geometry, output_dim=x.dim)
    small, large = (x, dy) if transposed else (dy, x)
    dw = g.conv_wgrad(small, large, *geometry, output_dim=weight.dim)
    gradients = dx, dw, g.reduction(dy, "add", [0, *range(2, len(dy.dim))])
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)]
