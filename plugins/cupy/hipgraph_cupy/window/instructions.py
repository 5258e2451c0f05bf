"""The device functions that the window kernel calls."""

from hipgraph.compiler import ir
from hipgraph_cupy import ptx
from hipgraph_cupy.operand_writer import CELL
from hipgraph_cupy.window.patch import Patch
from hipgraph_cupy.window.shape import PIXELS

_SWIZZLE_MODES = {1: 0, 2: 3, 4: 2, 8: 1}  # by the cells in a run

_FOR_WARPS = r"""__device__ inline uint2 load_pixels(const uint4* cell) {
  uint2 b;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(b.x), "=r"(b.y) : "r"(shared_address(cell)) : "memory");
  return b;
}
__device__ inline void warp_product(float (&even)[2], float (&odd)[2], uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(even[0]), "+f"(odd[0]), "+f"(even[1]), "+f"(odd[1])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}"""


def definitions(patch: Patch) -> list[str]:
    """The last is multiply(sums, weights, start), which adds one step of every row of taps, for the whole tile."""
    kind = ptx.OPERAND_TYPES[patch.shape.window.data_type]
    operands = f"float (&sums)[{2 * patch.tile_rows}][2], const uint4 (&weights)[{patch.shape.tap_rows}]"
    halves = patch.cell_of(ir.const(CELL)).hi  # from a product's first 8 terms to its last
    found, body = [ptx.SHARED_ADDRESS, _FOR_WARPS.replace("TYPE", kind)], _by_warps(patch, halves)
    if patch.uses_warpgroups:
        found, body = [*found, ptx.COPIES, _warpgroup_products(patch, operands, kind)], _by_groups(patch, halves)
    return [*found, f"__device__ __forceinline__ void multiply({operands}, const uint4* start) {{\n{body}\n}}"]


def _by_warps(patch: Patch, halves: int) -> str:
    """A row of the patch is loaded once for all the taps that reach it."""
    stride = patch.shape.window.stride[0]
    return f"""  start += threadIdx.x % 8 + threadIdx.x / 8 % 2 * {halves};
  #pragma unroll
  for (int row = 0; row < {patch.rows}; ++row) {{
    uint2 pixels = load_pixels(start + row * {patch.pitch});
    #pragma unroll
    for (int tap = 0; tap < {patch.shape.tap_rows}; ++tap) {{
      int y = (row - tap) / {stride};
      if (row >= tap && (row - tap) % {stride} == 0 && y < {patch.tile_rows})
        warp_product(sums[2 * y], sums[2 * y + 1], weights[tap], pixels);
    }}
  }}"""


def _by_groups(patch: Patch, halves: int) -> str:
    """A matrix's descriptor counts in cells: its start, and the steps to the next 8 terms and the next 8 pixels."""
    form = halves << 16 | patch.pitch * patch.shape.window.stride[0] << 32 | _SWIZZLE_MODES[patch.run] << 62
    return f"  warpgroup_products(sums, weights, {form}ull | (shared_address(start) & 0x3ffff) >> 4, {patch.pitch});"


def _warpgroup_products(patch: Patch, params: str, kind: str) -> str:
    """One statement starts the products and awaits them, so the compiler cannot touch a sum in between."""
    rows = patch.tile_rows
    sums = [f'"+f"(sums[{2 * row + pixel}][{filter}])' for row in range(rows) for filter in (0, 1) for pixel in (0, 1)]
    operands: list[str] = []
    lines = ["{ .reg .pred adds; setp.eq.u32 adds, 0, 0; wgmma.fence.sync.aligned;"]
    for tap in range(patch.shape.tap_rows):
        first = len(sums) + len(operands)
        operands += [*(f'"r"(weights[{tap}].{word})' for word in "xyzw"), f'"l"(matrix + {tap} * pitch)']
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{rows * PIXELS}k16.f32.{kind}.{kind}"
            f" {ptx.places(0, len(sums))}, {ptx.places(first, 4)}, %{first + 4}, adds, 1, 1, 0;"
        )
    lines.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }")
    text = "\n".join(f'    "{line}"' for line in lines)
    return f"""__device__ __forceinline__ void warpgroup_products({params}, unsigned long long matrix, int pitch) {{
  asm volatile(
{text}
    : {", ".join(sums)}
    : {", ".join(operands)} : "memory");
}}"""
