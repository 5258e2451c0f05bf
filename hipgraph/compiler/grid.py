"""Kernels with more groups than one axis of a device's grid holds. Their groups are folded into rows."""

from dataclasses import dataclass, replace

import numpy as np

from hipgraph.compiler import Dialect, Kernel, Target, c_kernel
from hipgraph.plugin import Arguments

ROW = 2**20  # groups; with the 65,535 rows that CUDA allows, that is more than any memory needs


@dataclass(frozen=True, eq=False)
class FoldedKernel(Kernel):
    """Its last parameter is the number of groups, since the last row may have too many."""

    def packed_params(self, arguments: Arguments) -> list[bytes]:
        return [*super().packed_params(arguments), np.int64(self.group_count(arguments)).tobytes()]


def folded(kernel: Kernel, target: Target, dialect: Dialect, row_id: str) -> FoldedKernel:
    """`kernel` written anew. `row_id` is the dialect's name for a group's place along the second axis."""
    group = f"({dialect.group_id} + ({dialect.int64}){row_id} * {ROW})"
    entry = f"{dialect.entry} if ({group} >= groups) return;"
    kernel = c_kernel(kernel.stage, target, replace(dialect, group_id=group, entry=entry))
    head, name, rest = kernel.source.partition(f" {kernel.name}(")
    source = head + name + rest.replace(")", f", {dialect.int64} groups)", 1)
    return FoldedKernel(**vars(replace(kernel, source=source)))


def grid_of(kernel: Kernel, groups: int) -> tuple[int, int]:
    """The groups along each of two axes."""
    return (min(groups, ROW), -(-groups // ROW)) if isinstance(kernel, FoldedKernel) else (groups, 1)
