"""The most that a graph file may hold. Writers obey the same limits, so that what is saved can be loaded."""

from hipgraph.errors import FormatError

FILE_BYTES = 256 * 2**20
NODES = 1_000_000
TENSORS = 4_000_000
RANK = 32
LIST_ENTRIES = 2**20  # in any other list of numbers

# Offsets can share their target, so a small buffer can stand for a huge graph.
DECODED_BYTES = 512 * 2**20
DECODED_BYTES_PER_BYTE = 32


def check_file_size(size: int) -> None:
    if size > FILE_BYTES:
        raise FormatError(f"the graph takes {size} bytes, and the limit is {FILE_BYTES}")
