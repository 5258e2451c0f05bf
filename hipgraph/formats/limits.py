"""The most that a graph file may hold. Writers obey the same limits, so that what is saved can be loaded."""

from hipgraph.errors import FormatError

FILE_BYTES = 256 * 2**20
NODES = 1_000_000
TENSORS = 4_000_000
RANK = 32
LIST_ENTRIES = 2**20  # in any other list of numbers
NESTING = 100  # of JSON's lists and objects
CONSTANTS_HEADER_BYTES = 1024  # for each input of the graph

# Offsets can share their target, so a small buffer can stand for a huge graph.
DECODED_BYTES = 512 * 2**20
DECODED_BYTES_PER_BYTE = 32
OBJECT_COST = 64  # the decoded size of a table, of a port in a list of uids, and of a list or an object of JSON


def check_file_size(size: int) -> None:
    if size > FILE_BYTES:
        raise FormatError(f"the graph takes {size} bytes, and the limit is {FILE_BYTES}")


def check_decoded_size(decoded: int, size: int) -> None:
    if decoded > (limit := min(DECODED_BYTES, DECODED_BYTES_PER_BYTE * size)):
        raise FormatError(f"its {size} bytes decode to more than the limit of {limit}")
