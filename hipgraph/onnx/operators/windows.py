"""Convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.layout import Dims
from hipgraph.onnx import limits, views
from hipgraph.onnx.operators.reductions import reduced
from hipgraph.onnx.operators.registry import Context, converts, one_of, require
from hipgraph.onnx.types import Array
from hipgraph.onnx.values import Value, call, cast, filled, known, numbered, pointwise, results, widened

Ints = Sequence[int] | None
_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """Each field has an entry for each spatial axis."""

    size: Array
    stride: Array
    dilation: Array
    pre: Array
    post: Array

    @classmethod
    def of(cls, x: Value, size: Sequence[int], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str) -> "Window":
        ones = [1] * (x.rank - 2)
        settings = [size, strides or ones, dilations or ones, *np.reshape(pads or [0] * 2 * len(ones), (2, -1))]
        if not ones or any(len(s) != len(ones) for s in settings) or np.min(settings[:3]) < 1:
            raise InvalidGraphError(f"the window needs positive settings for each spatial axis of {list(x.shape)}")
        require(np.min(settings[3:]) >= 0, "negative padding")
        window = cls(*map(np.array, settings))
        if one_of("auto_pad", auto_pad, *_AUTO_PADS) != "NOTSET" and any(pads or ()):
            raise InvalidGraphError(f"pads cannot be given with auto_pad={auto_pad!r}")
        if not auto_pad.startswith("SAME"):
            return window
        plane = np.array(x.shape[2:])
        return window.sharing(((plane - 1) // window.stride * window.stride + window.span - plane).clip(0), auto_pad)

    @property
    def span(self) -> Array:
        span: Array = (self.size - 1) * self.dilation + 1
        return span

    @property
    def padding(self) -> dict[str, Any]:
        return {"pre_padding": self.pre, "post_padding": self.post}

    def sharing(self, total: Array, auto_pad: str) -> "Window":
        pre = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return replace(self, pre=pre, post=total - pre)

    def rounded_up(self, x: Value, ceil_mode: int) -> "Window":
        """With the padding that a last, partial window needs, unless it would start past x."""
        reach = np.array(x.shape[2:]) + self.pre
        last = -((self.span - reach - self.post) // self.stride) * self.stride
        last -= self.stride * (last >= reach)
        return replace(self, post=(last + self.span - reach).clip(0)) if ceil_mode else self

    def padded(self, x: Value, fill: float = 0) -> Value:
        return call("pad", x, (0, 0, *self.pre), (0, 0, *self.post), value=fill)

    def reduce(self, mode: str, x: Value, fill: float = 0) -> Value:
        """For the windows that hipgraph's pools lack: one axis at a time, as a gather and a reduction."""
        x = self.padded(x, fill)
        for axis, (span, stride, dilation) in enumerate(zip(self.span, self.stride, self.dilation, strict=True), 2):
            count, size = limits.computed(((x.shape[axis] - span) // stride + 1, self.size[axis - 2]))
            cells = numbered(count, 1) * stride + numbered(size) * dilation
            y = reduced(mode, views.take(x, known(cells, np.int32), axis), (axis + 1,))
            x = views.reshape(y, (*x.shape[:axis], len(cells), *x.shape[axis + 1 :]))
        return x


def _check_filter(x: Value, w: Value, channels: int, kernel_shape: Ints) -> None:
    if x.shape[1] != channels or tuple(kernel_shape or w.shape[2:]) != w.shape[2:]:
        raise InvalidGraphError(f"weight {list(w.shape)} does not fit input {list(x.shape)}, group and kernel_shape")


@converts("Conv")
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> Value:
    window = Window.of(x, w.shape[2:], strides, dilations, pads, auto_pad)
    _check_filter(x, w, w.shape[1] * group, kernel_shape)
    return call("conv_fprop", x, w, 0, window.stride, window.dilation, bias=bias, **window.padding)


@converts("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Value:
    window, plane = Window.of(x, w.shape[2:], strides, dilations, pads, auto_pad), np.array(x.shape[2:])
    _check_filter(x, w, w.shape[0], kernel_shape)
    extra = np.array(output_padding or 0 * plane)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = np.array(output_shape[-len(plane) :]) if output_shape else plane * window.stride
        total = (plane - 1) * window.stride + extra + window.span - wanted
        window, extra = window.sharing(total.clip(0), auto_pad), extra - total.clip(max=0)
    settings = {"bias": bias, "output_padding": extra, "groups": group, **window.padding}
    return call("conv_transpose", x, w, 0, window.stride, window.dilation, **settings)


@converts("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
    node: Context,
) -> list[Value]:
    window = Window.of(x, kernel_shape, strides, dilations, pads, auto_pad).rounded_up(x, ceil_mode)
    if (window.span != window.size).any():
        require(not node.wants(1), "an index with dilations")
        return [window.reduce("max", x, -math.inf if x.data_type.is_float else np.iinfo(x.dtype).min)]
    y, *index = results(
        "resample", x, "maxpool", window.size, window.stride, generate_index=node.wants(1), **window.padding
    )
    if not index:
        return [y]
    place, plane = cast(index[0], np.int64), x.shape[2:]
    if one_of("storage_order", storage_order, 0, 1):
        place = views.take(known(numbered(*plane[::-1]).T.ravel()), place, 0)
    starts = numbered(*x.shape[:2], *[1] * len(plane)) * math.prod(plane)
    counted = place + known(starts)
    if not storage_order:
        counted.derived |= {"in_plane": index[0], "pooled": x}
    return [y, counted]


@converts("MaxUnpool")
def max_unpool(
    x: Value,
    index: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Ints = None,
    pads: Ints = None,
) -> Value:
    window = Window.of(x, kernel_shape, strides, None, pads, "NOTSET")
    plane = (np.array(x.shape[2:]) - 1) * window.stride + window.size - window.pre - window.post
    shape: Dims = (*x.shape[:2], *plane.tolist())
    # ONNX's text and its reference disagree on whether an index counts in such a shape.
    require(not output_shape or views.ints(output_shape) == shape, "an output_shape other than the inferred one")
    if "pooled" in index.derived and index.derived["pooled"].shape == shape and index.shape == x.shape:
        # With its pool's own index, it can run as a gather.
        own = index.derived["in_plane"]
        return call(
            "max_unpool", x, own, window.size, window.stride, output_dim=shape, index_mode="flat", **window.padding
        )
    flat = (views.reshape(operand, (1, 1, -1)) for operand in (x, index))
    return call("max_unpool", *flat, 1, output_dim=(1, 1, math.prod(shape)), index_mode="flat", shape=shape)


@converts("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Value:
    given = Window.of(x, kernel_shape, strides, dilations, pads, auto_pad)
    window, is_dilated = given.rounded_up(x, ceil_mode), (given.span != given.size).any()
    overhangs = (window.post > given.post).any()
    if count_include_pad and (is_dilated or overhangs):
        # There ONNX's tests count the cells beyond the padding, and its text and ONNX Runtime do not.
        require(not (is_dilated and overhangs), "count_include_pad with a dilated window that ceil_mode cuts short")
        # The padding that was given counts, and what rounding up adds does not.
        x, count_include_pad = given.padded(x), 0
        window = replace(given, pre=0 * given.pre, post=(window.post - given.post).clip(0))
    if is_dilated:
        counts = window.reduce("add", filled((1, 1, *x.shape[2:]), 1, np.float32))
        return cast(window.reduce("add", widened(x)) / counts, x.dtype)
    return call("avg_pool", x, window.size, window.stride, count_include_pad=bool(count_include_pad), **window.padding)


@converts("LpPool")
def lp_pool(
    x: Value,
    *,
    p: int,
    kernel_shape: Sequence[int],
    auto_pad: str,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    ceil_mode: int = 0,
) -> Value:
    window = Window.of(x, kernel_shape, strides, dilations, pads, auto_pad).rounded_up(x, ceil_mode)
    powers = pointwise("pow", pointwise("abs", widened(x)), p)
    return cast(pointwise("pow", window.reduce("add", powers), 1 / p), x.dtype)


@converts("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return reduced("avg", x, tuple(range(2, x.rank)))


@converts("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return reduced("max", x, tuple(range(2, x.rank)))


@converts("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int) -> Value:
    return lp_pool(x, p=p, kernel_shape=x.shape[2:], auto_pad="NOTSET")
