"""What the compiler needs to know about a device."""

from dataclasses import dataclass

from hipgraph.plugin import DataType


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
