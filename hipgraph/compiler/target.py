"""What the compiler needs to know about a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hipgraph.compiler.ir import Expr, Window
from hipgraph.compiler.passes.contraction import Contraction
from hipgraph.plugin import DataType


class WeightLayout(NamedTuple):
    """For each point of `variables`, slowest first, which weight lies there. It is 0 where `is_real` fails."""

    variables: Sequence[Expr]
    group: Expr
    filter: Expr
    channel: Expr
    taps: Sequence[Expr]
    is_real: Expr


@dataclass(frozen=True)
class Target:
    is_gpu: bool  # many light threads in groups, as against a few cores with wide vectors
    cores: int  # multiprocessors, or CPU cores
    vector_bytes: int = 16  # the widest access, or the width of a CPU's vector registers
    max_threads: int = 256  # in one group
    local_bytes: int = 32768  # of memory that a group's threads share
    has_byte_dot: bool = False  # the dialect has the helper "byte_dot"
    cache_bytes: int = 0  # of the last level, if known

    def has_matrix_kernel(self, data_type: DataType) -> bool:
        """Whether the provider has its own kernel for dense contractions of this type."""
        return False

    def contraction_parts(self, rows: int, columns: int, depth: int, batches: int) -> int:
        """Into how many partial sums that kernel would like a contraction split, to fill the device."""
        return 1

    def pairs_products(self, products: Sequence[Contraction]) -> bool:
        """Whether that kernel would run these two faster together than apart."""
        return False

    def has_window_kernel(self, window: Window) -> bool:
        """Whether the provider has its own kernel for this convolution, and wants to use it."""
        return False

    def window_weights(self, window: Window) -> WeightLayout:
        """How that kernel wants its weights."""
        raise NotImplementedError
