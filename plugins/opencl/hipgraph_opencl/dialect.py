"""OpenCL C 1.2, with no half extension."""

from dataclasses import replace
from pathlib import Path

from hipgraph.compiler import Dialect

# Where the compiler is known to have a faster way it takes that, and any other gets plain OpenCL.
_BYTE_DOT = """int{n} byte_dot{n}(int{n} a, int{n} b, int{n} c) {
#if {n} + 0 >= 4 && defined(HAS_VNNI) && defined(__AVX512VL__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#elif {n} + 0 == 8 && defined(__AVX2__) || {n} + 0 == 16 && defined(__AVX512BW__)
  typedef short pairs __attribute__((vector_size(sizeof(a))));
  typedef int sums __attribute__((vector_size(sizeof(a))));
  pairs x = __builtin_astype(a, pairs), w = __builtin_astype(b, pairs);
  sums even = PAIR_DOT{n}(x & 255, w << 8 >> 8), odd = PAIR_DOT{n}(x >> 8 & 255, w >> 8);
  c += __builtin_astype(even + odd, int{n});
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 610
  __asm__("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
#else
  int{n} sum = (a & 255) * (b << 24 >> 24) + (a >> 8 & 255) * (b << 16 >> 24);
  sum += (a >> 16 & 255) * (b << 8 >> 24) + (a >> 24 & 255) * (b >> 24);
  c = as_int{n}(as_uint{n}(c) + as_uint{n}(sum));
#endif
  return c;
}"""
_PAIR_DOTS = "#define PAIR_DOT8 __builtin_ia32_pmaddwd256\n#define PAIR_DOT16 __builtin_ia32_pmaddwd512\n"


def _has_vnni() -> bool:
    """PoCL's packages compile for an older CPU than the one they run on, so the compiler cannot tell."""
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return False
    with info.open() as lines:
        return "avx512_vnni" in next((line for line in lines if line.startswith("flags")), "")


GPU = Dialect(
    kernel="kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void",
    group_id="get_group_id(0)",
    thread_id="get_local_id(0)",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    shared="local",
    pointer="global {type}*",
    restrict="restrict",
    int8="char",
    int64="long",
    infinity="INFINITY",
    nan="NAN",
    atomic_max="atomic_max({0}, {1})",
    helpers={
        "byte_dot": _BYTE_DOT,
        "to_bits": "int{n} to_bits{n}(float{n} f) { return as_int{n}(f); }",
        "from_bits": "float{n} from_bits{n}(int{n} i) { return as_float{n}(i); }",
        "from_half": "float{n} from_half{n}(ushort{n} h) { return vload_half{n}(0, (const half*)&h); }",
        "to_half": "ushort{n} to_half{n}(float{n} f) { ushort{n} h; vstore_half{n}_rte(f, 0, (half*)&h); return h; }",
        "from_bfloat16": "float{n} from_bfloat16{n}(ushort{n} h) { return as_float{n}(convert_uint{n}(h) << 16); }",
        "to_bfloat16": """ushort{n} to_bfloat16{n}(float{n} f) {
  uint{n} u = as_uint{n}(f);
  return convert_ushort{n}(select((u + 0x7fff + (u >> 16 & 1)) >> 16, (uint{n})(0x7fff), isnan(f)));
}""",
    },
    double_prelude="#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n",
    takes_offsets=True,
)
# In PoCL 3.1, one huge argument of a vector sin or tan corrupts the small ones in the other lanes.
CPU = replace(
    GPU,
    helpers={**GPU.helpers, "byte_dot": "#define HAS_VNNI\n" * _has_vnni() + _PAIR_DOTS + _BYTE_DOT},
    native_vectors=True,
    scalar_only=frozenset({"sin", "tan"}),
)
