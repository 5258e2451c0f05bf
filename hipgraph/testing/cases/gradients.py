"""The gradients of convolution and pooling."""

import math
from typing import Any

import numpy as np

from hipgraph.api import Graph
from hipgraph.graph.layout import Dims
from hipgraph.testing.cases.case import Case, Options, case, cases
from hipgraph.testing.cases.contraction import CONVOLUTIONS, LAST, PACKED
from hipgraph.testing.cases.resample import POOLS


def _result_dim(method: str, *dims: Any, **attributes: Any) -> Dims:
    g = Graph()
    return tuple(getattr(g, method)(*(g.tensor(dim=dim, data_type="float32") for dim in dims), **attributes).dim)


def _convolutions(labels: str) -> Options:
    return {label: CONVOLUTIONS[label] for label in labels.split()}


@cases(
    _convolutions("3x3-ragged 3x3-stride 3x3-float32 1x1-stride uneven flipped-half groups depthwise-nchw")
    | _convolutions("1d-float32 3d int8")
    | {"gaps": ("float64", "gaps", (2, 6, 9, 10), (9, 2, 3, 2), {"stride": 2, "dilation": (2, 3), "padding": 3})}
    | {"vast-stride": ("float32", PACKED, (2, 4, 5, 6), (8, 4, 3, 3), {"stride": 10**6, "padding": 1})}
)
def dgrad(g: Case, dtype: str, form: str, image: Dims, weight: Dims, attributes: Options) -> None:
    dy, spread = g.draw(_result_dim("conv_fprop", image, weight, **attributes), dtype, form), weight[0] ** -0.5
    w = g.draw(weight, dtype, form, spread=spread, constant=dtype == "float16" and g.pick([False, True]))
    g.out(g.conv_dgrad(dy, w, output_dim=image, **attributes))


@cases(
    _convolutions("3x3-ragged 3x3-stride 3x3-float64 stem uneven flipped groups depthwise 3d-float32 reversed uint8")
    | {"long-sum": ("float32", PACKED, (5, 4, 61, 67), (6, 4, 3, 3), {"padding": 1})}
)
def wgrad(g: Case, dtype: str, form: str, image: Dims, weight: Dims, attributes: Options) -> None:
    dim = _result_dim("conv_fprop", image, weight, **attributes)
    dy = g.draw(dim, dtype, form, spread=(math.prod(dim) / dim[1]) ** -0.5)
    g.out(g.conv_wgrad(dy, g.draw(image, dtype, form), output_dim=weight, **attributes))


@case
def dgrad_keeps_nan_local(g: Case) -> None:
    """Strides leave taps that miss a pixel, and pixels that no tap reaches. The dims are inferred."""
    dy = g.sprinkled((2, 19, 6, 7), [np.nan], "float16", LAST, share=0.002)
    g.out(g.conv_dgrad(dy, g.draw((19, 24, 2, 3), "float16", spread=0.2), stride=(3, 2)), "float32", PACKED)


@cases({label: POOLS[label] for label in ("2x2", "3x3-nhwc", "uneven", "1d", "3d", "global")})
def pool_backward(g: Case, dtype: str, form: str, dim: Dims, geometry: Options) -> None:
    x, dy = g.whole(dim, -5, 1, dtype, form), g.whole(_result_dim("max_pool", dim, **geometry), -9, 9, dtype, form)
    for options in {}, {"padding_mode": "zero_pad", "index_mode": "window"}:
        index = g.indexed_pool(x, **geometry, **options)[1]
        g.out(g.resample_bwd(dy, "maxpool", index=index, **geometry), exact=True)
    mode = "avgpool_exclude_padding" if form == LAST else "avgpool_include_padding"
    g.out(g.resample_bwd(dy, mode, output_dim=dim, **geometry))


@case
def pool_backward_stray_indices(g: Case) -> None:
    """Most indices name another window's cell, padding, or nothing. A dropped NaN leaves no trace."""
    dy = g.sprinkled((2, 9, 4, 5), [np.nan, np.inf])
    geometry: Options = {"window": 3, "stride": 2, "padding": 1}
    for index_mode, high, dtype in ("flat", 70, "int32"), ("flat", 127, "int8"), ("window", 12, "int32"):
        index = g.whole(dy.dim, -3, high, dtype, LAST)
        g.out(g.resample_bwd(dy, "maxpool", index=index, index_mode=index_mode, output_dim=(7, 9), **geometry))


@case
def pool_backward_to_chosen_dims(g: Case) -> None:
    """Windows of only padding, and a dx that is smaller or larger than the windows cover."""
    dy = g.draw((2, 3, 6, 7), "float16", "gaps")
    for plane in None, (4, 15):
        g.out(g.resample_bwd(dy, "avgpool_exclude_padding", 2, padding=3, output_dim=plane))
