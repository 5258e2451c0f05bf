"""The device functions that the pipelined kernels call.

An operand lies in panels of 64 terms. A row of a panel is 8 cells of 16 bytes, swizzled as `wgmma` expects.
"""

from hipgraph.plugin import DataType
from hipgraph_cupy import ptx

# Each slot has a barrier that says it is full, and one that says it is empty. Their phase flips on every lap.
_RING = r"""template <int SLOTS, int CELLS> struct Ring {
  uint4* cells;
  unsigned barriers, taken = 0, given = 0;

  __device__ void start(int readers) {
    for (int n = 0; n < 2 * SLOTS; ++n)
      asm volatile("mbarrier.init.shared.b64 [%0], %1;"
                   :: "r"(barriers + 8 * n), "r"(n % 2 ? readers : 128) : "memory");
  }
  __device__ uint4* take(int side) {
    unsigned slot = taken % SLOTS, phase = (taken++ / SLOTS + side) % 2;
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                 :: "r"(barriers + 16 * slot + 8 * side), "r"(phase) : "memory");
    return cells + slot * CELLS;
  }
  __device__ uint4* to_fill() { return take(1); }
  __device__ void filled() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(barriers + given++ % SLOTS * 16) : "memory");
  }
  __device__ unsigned long long to_read() {
    unsigned long long start = (shared_address(take(0)) & 0x3ffff) >> 4;
    return start | 64ull << 32 | 1ull << 62;
  }
  __device__ void read() {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }"
                 :: "r"(barriers + given++ % SLOTS * 16 + 8), "r"(threadIdx.x % 32) : "memory");
  }
  __device__ void skip(unsigned slots) { taken += slots, given += slots; }
};"""

_ORDER = r"""// The two sides use the tensor cores in turn.
__device__ inline void take_turn(int side) { asm volatile("bar.sync %0, 256;" :: "r"(1 + side) : "memory"); }
__device__ inline void pass_turn(int side) { asm volatile("bar.arrive %0, 256;" :: "r"(2 - side) : "memory"); }
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LEFT> __device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(LEFT) : "memory");
}
// The compiler does not know that products outlast their statement. It cannot move a use past this.
__device__ inline void pin(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
__device__ inline void pin(unsigned& x) { asm volatile("" : "+r"(x) :: "memory"); }
template <class T, int N> __device__ __forceinline__ void pin(T (&array)[N]) { LANES(N) pin(array[l]); }"""

COMMON = (ptx.SHARED_ADDRESS, ptx.COPIES, _RING, _ORDER)


GATHER_COLUMNS = r"""// Four neighbouring threads trade pairs of columns, until each has eight in a row.
template <int N> __device__ __forceinline__ void gather_columns(float (&sums)[N][2]) {
  #pragma unroll
  for (int bit = 1; bit <= 2; ++bit) LANES(2 * N) if (!(l / 4 & bit)) {
    float &low = sums[l / 2][l % 2], &high = sums[l / 2 + 2 * bit][l % 2];
    bool is_high = threadIdx.x & bit;
    float other = __shfl_xor_sync(0xffffffff, is_high ? low : high, bit);
    low = is_high ? other : low, high = is_high ? high : other;
  }
}"""


def operand(line: int, term: int, rows: int, is_turned: bool) -> int:
    """What to add to a slot's descriptor, for a row or column of the result and a term. Its panels have `rows`."""
    row, across = (term, line) if is_turned else (line, term)
    return ((across // 64 * rows + row) * 8 + across % 64 // 8) | rows * 8 << 16


def product(name: str, columns: int, data_type: DataType, turns_a: bool | None, turns_b: bool) -> str:
    """name(sums, a, b, adds) starts a warpgroup's product of 64 rows and 16 terms.

    A thread 4g + t of a warp has sums[2j + h][e] at row g + 8h of the warp's 16, and column 8j + 2t + e.
    The rows of a turned operand are terms. If `turns_a` is None, `a` is in registers, laid out as sums are.
    """
    kind, held, is_chained = ptx.OPERAND_TYPES[data_type], columns // 2, turns_a is None
    sums = [f'"+f"(sums[{number // 2}][{number % 2}])' for number in range(held)]
    a = [f'"r"(a[{number}])' for number in range(4)] if is_chained else ['"l"(a)']
    left = ptx.places(held + 2, 4) if is_chained else f"%{held + 2}"
    turned = ", ".join(str(int(turns)) for turns in (turns_a, turns_b) if turns is not None)
    form = "const unsigned*" if is_chained else "unsigned long long"
    params = f"float (&sums)[{held // 2}][2], {form} a, unsigned long long b, bool adds"
    return f"""__device__ __forceinline__ void {name}({params}) {{
  asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{held}, 0;"
    "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind}"
    " {ptx.places(0, held)}, {left}, %{held + 1}, adds, 1, 1, {turned}; }}"
    : {", ".join(sums)}
    : "r"((int)adds), "l"(b), {", ".join(a)});
}}"""


def softmax(scale: float, unit: float) -> str:
    """Turns a block of scores into weights, 2 ** ((score * scale - peak) * unit). Totals stay apart in each thread."""
    return f"""__device__ inline float power(float x) {{
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * {unit!r}f));
  return x;
}}
template <int N>
__device__ __forceinline__ void soften(float (&scores)[N][2], float (&peak)[2], float (&total)[2], float (&decay)[2]) {{
  #pragma unroll
  for (int h = 0; h < 2; ++h) {{
    float even = scores[h][0], odd = scores[h][1];
    LANES(N / 2) even = max_nan(even, scores[2 * l + h][0]), odd = max_nan(odd, scores[2 * l + h][1]);
    float top = max_nan(even, odd);
    LANES(2) top = max_nan(top, __shfl_xor_sync(0xffffffff, top, 1 << l));
    top = max_nan(peak[h], top * {scale!r}f);
    float base = top == __int_as_float(0xff800000) ? 0.0f : top;
    decay[h] = power(peak[h] - base), peak[h] = top;
    even = total[h] * decay[h], odd = 0.0f;
    LANES(N / 2) {{
      even += scores[2 * l + h][0] = power(fmaf(scores[2 * l + h][0], {scale!r}f, -base));
      odd += scores[2 * l + h][1] = power(fmaf(scores[2 * l + h][1], {scale!r}f, -base));
    }}
    total[h] = even + odd;
  }}
}}"""


def packing(data_type: DataType) -> str:
    return f"""__device__ inline unsigned pack(float low, float high) {{
  unsigned word;
  asm("cvt.rn.{ptx.OPERAND_TYPES[data_type]}x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}}"""
