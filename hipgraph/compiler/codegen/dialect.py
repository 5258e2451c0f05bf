"""What sets one C-like kernel language apart from another."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hipgraph.compiler.ir import Type


@dataclass(frozen=True)
class Dialect:
    """Strings with braces are templates. The defaults of `operations` are in codegen/writer.py."""

    kernel: str  # what precedes the name, given {threads}
    group_id: str
    thread_id: str
    barrier: str
    shared: str  # the qualifier of a group's memory
    pointer: str  # a pointer to {type} in device memory
    restrict: str
    int8: str
    int64: str
    infinity: str  # as a float
    nan: str
    atomic_max: str  # on the int at address {0}, with {1}
    # Definitions of from_half, to_half, from_bfloat16 and to_bfloat16, which convert between float and unsigned
    # short, and of from_bits and to_bits, between float and int. With native vectors, {n} is the vector width or
    # nothing, and ends each name. A target with a byte dot adds byte_dot(a, b, c), on ints: see `ir.Expr`.
    # A helper named like erf_float replaces that operation on that type.
    helpers: Mapping[str, str]
    operations: Mapping[tuple[str, Type], str] = field(default_factory=dict)
    prelude: str = ""
    double_prelude: str = ""  # added when a kernel uses doubles
    entry: str = ""  # the first statements of every kernel
    long_loop: str = ""  # a pragma before the loop along a long row
    shuffle: str | None = None  # value {0} of the thread whose id differs by xor {1}
    shuffle_width: int = 1
    takes_offsets: bool = False  # each pointer is followed by a 64-bit byte offset, since handles have none
    native_vectors: bool = False  # OpenCL's vector types, for CPUs
