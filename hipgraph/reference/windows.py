"""The sliding windows of convolution and pooling."""

from collections.abc import Iterable, Sequence

import numpy as np

from hipgraph.reference.numbers import Array


def windows(
    x: Array,
    counts: Sequence[int],
    window: Sequence[int],
    stride: Sequence[int],
    pre_padding: Sequence[int],
    dilation: Sequence[int] | None = None,
    fill: int = 0,
) -> Array:
    """A view [N, C, *counts, *window] of x [N, C, ...]. Whatever a window reaches outside x holds `fill`."""
    dilation = dilation or [1] * len(window)
    geometry = zip(counts, stride, window, dilation, strict=True)
    reach = [(count - 1) * step + (size - 1) * gap + 1 for count, step, size, gap in geometry]
    margins = [(pre, max(end - pre - d, 0)) for pre, end, d in zip(pre_padding, reach, x.shape[2:], strict=True)]
    if any(map(any, margins)):
        x = np.pad(x, [(0, 0), (0, 0), *margins], constant_values=fill)
    steps = [step * unit for steps in (stride, dilation) for step, unit in zip(steps, x.strides[2:], strict=True)]
    # Viewed as plain bytes, since as_strided does not know bfloat16.
    view = np.lib.stride_tricks.as_strided(
        x.view(f"u{x.itemsize}"), (*x.shape[:2], *counts, *window), (*x.strides[:2], *steps), writeable=False
    )
    return view.view(x.dtype)


def overlaid(
    cells: Iterable[Array],
    dim: Sequence[int],
    window: Sequence[int],
    stride: Sequence[int],
    pre_padding: Sequence[int],
    dilation: Sequence[int] | None = None,
) -> Array:
    """The adjoint of `windows`. Sums [N, C, *counts] for each cell of the window, in row-major order, into `dim`."""
    gaps, padded = dilation or [1] * len(window), None
    for cell, values in zip(np.ndindex(*window), cells, strict=True):
        spans = [(count - 1) * step + 1 for count, step in zip(values.shape[2:], stride, strict=True)]
        if padded is None:
            reach = np.add(spans, np.subtract(window, 1) * gaps)
            padded = np.zeros((*dim[:2], *np.maximum(reach, np.add(pre_padding, dim[2:]))), values.dtype)
        starts = np.multiply(cell, gaps)
        padded[:, :, *map(slice, starts, starts + spans, stride)] += values
    assert padded is not None
    return padded[:, :, *map(slice, pre_padding, np.add(pre_padding, dim[2:]))]
