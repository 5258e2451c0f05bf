"""The sliding windows of convolution and pooling."""

from collections.abc import Sequence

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
