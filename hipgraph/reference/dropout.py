"""The random stream of dropout: a hash of the position, so that no order of work changes it."""

import numpy as np

from hipgraph.reference.numbers import Array


def kept(probability: float, seed: int, offset: int, *position: int | Array) -> Array:
    """Whether each element survives. The coordinates of `position` broadcast."""
    key = np.zeros(1, np.uint32)
    for word in (seed, seed >> 32, offset, offset >> 32, *position):
        key = _mixed(key + np.asarray(word, np.int64).astype(np.uint32) + 0x9E3779B9)
    return np.asarray(key >> 8 >= round(probability * 2**24))


def _mixed(x: Array) -> Array:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return np.asarray(x ^ (x >> 16))
