"""Device functions and spellings that the kernels for NVIDIA's tensor cores share."""

from hipgraph.plugin import DataType

OPERAND_TYPES = {DataType.HALF: "f16", DataType.BFLOAT16: "bf16"}

SHARED_ADDRESS = r"""__device__ inline unsigned shared_address(const uint4* cell) {
  return (unsigned)__cvta_generic_to_shared(cell);
}"""

COPIES = r"""__device__ inline void start_copy(uint4* cell, const void* source, bool is_real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(cell)), "l"(source), "r"(is_real ? 16 : 0) : "memory");
}
__device__ inline void finish_copies() {
  asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
}"""


def places(first: int, count: int) -> str:
    """A vector of consecutive operands."""
    return "{" + ", ".join(f"%{first + number}" for number in range(count)) + "}"
