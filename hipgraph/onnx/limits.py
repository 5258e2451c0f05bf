"""The most that a model may hold or ask for, where graph files have no such limit."""

import math
from collections.abc import Sequence

from hipgraph.errors import FormatError
from hipgraph.formats.limits import RANK
from hipgraph.graph.layout import Dims

FILE_BYTES = 2**31  # protobuf's own
ENTRIES = 1_000_000  # the fields of the model, of its graph and of its other large messages
NESTING = 50  # of functions and subgraphs
COMPUTED_ELEMENTS = 2**30


def check_file_size(size: int) -> None:
    if size > FILE_BYTES:
        raise FormatError(f"it takes {size} bytes, and the limit without external data is {FILE_BYTES}")


def ranked(dims: Sequence[int]) -> Dims:
    if len(dims) > RANK:
        raise FormatError(f"a tensor has rank {len(dims)}, and the limit is {RANK}")
    return tuple(dims)


def computed(shape: Sequence[int], *source_sizes: int) -> Dims:
    """The shape of a constant that is about to be made. A few bytes of a model can ask for one of any size."""
    if math.prod(sizes := list(map(int, shape))) > max((COMPUTED_ELEMENTS, *source_sizes)):
        raise FormatError(f"a constant of shape {sizes} is past the limit of {COMPUTED_ELEMENTS} elements")
    return tuple(shape)
