"""Helpers that are faster than a runtime's own functions, or that it lacks. `Dialect.helpers` explains {n}."""

from pathlib import Path

# Where the compiler is known to have a faster way it takes that, and any other gets plain OpenCL.
BYTE_DOT = """int{n} byte_dot{n}(int{n} a, int{n} b, int{n} c) {
#if {n} + 0 >= 4 && defined(HAS_VNNI) && defined(__AVX512VL__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#elif {n} + 0 == 8 && defined(__AVX2__) || {n} + 0 == 16 && defined(__AVX512BW__)
  typedef short pairs __attribute__((vector_size(sizeof(a))));
  pairs x = __builtin_astype(a, pairs), w = __builtin_astype(b, pairs);
  uint{n} even = __builtin_astype(PAIR_DOT{n}(x & 255, w << 8 >> 8), uint{n});
  c = as_int{n}(as_uint{n}(c) + even + __builtin_astype(PAIR_DOT{n}(x >> 8 & 255, w >> 8), uint{n}));
#else
  int{n} sum = (a & 255) * (b << 24 >> 24) + (a >> 8 & 255) * (b << 16 >> 24);
  sum += (a >> 16 & 255) * (b << 8 >> 24) + (a >> 24 & 255) * (b >> 24);
  c = as_int{n}(as_uint{n}(c) + as_uint{n}(sum));
#endif
  return c;
}"""
_PAIR_DOTS = "#define PAIR_DOT8 __builtin_ia32_pmaddwd256\n#define PAIR_DOT16 __builtin_ia32_pmaddwd512\n"


def has_vnni() -> bool:
    """PoCL's packages compile for an older CPU than the one they run on, so the compiler cannot tell."""
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return False
    with info.open() as lines:
        return "avx512_vnni" in next((line for line in lines if line.startswith("flags")), "")


def _polynomial(x: str, *coefficients: float) -> str:
    """From the highest power down."""
    text = f"{coefficients[0]}f"
    for coefficient in coefficients[1:]:
        text = f"({text} * {x} + {coefficient}f)"
    return text


# The coefficients are minimax fits: of erf(x) / x - 1 in x² up to 0.9, of log2(erfc(x)) from there to 4, and of
# (tanh(x) / x - 1) / x² in x² up to 0.6. Both functions stay within 2 units in the last place.
_ERF_NEAR = -0.000609033043, 0.00501195854, -0.0267789066, 0.112821408, -0.376125246, 0.128379151
_ERF_FAR = (
    -2.8489796e-05,
    6.03220018e-4,
    -0.00589916483,
    0.0359197482,
    -0.155711904,
    -0.914188147,
    -1.62931645,
    2.04482945e-4,
)
_TANH_NEAR = -0.00590584194, 0.0208053682, -0.0537866801, 0.133319587, -0.333332986

_ERF = f"""float{{n}} erf_float{{n}}(float{{n}} x) {{
  float{{n}} size = fabs(x), square = x * x, t = select(size, (float{{n}})(4), size > 4);
  float{{n}} near = size * {_polynomial("square", *_ERF_NEAR)} + size;
  return copysign(select(near, 1 - exp2({_polynomial("t", *_ERF_FAR)}), size > 0.9f), x);
}}"""
_TANH = f"""float{{n}} tanh_float{{n}}(float{{n}} x) {{
  float{{n}} size = fabs(x), square = x * x, near = size * square * {_polynomial("square", *_TANH_NEAR)} + size;
  return copysign(select(near, 1 - 2 / (exp(size + size) + 1), size > 0.6f), x);
}}"""

# In PoCL 3.1, one huge argument of a vector cos, sin or tan corrupts the small ones in the other lanes.
_BY_SIZE = """TYPE{n} NAME_TYPE{n}(TYPE{n} x) {
#if {n} + 0
  if (any(fabs(x) > 100)) {
    TYPE{n} small = NAME(select(x, (TYPE{n})(0), fabs(x) > 100));
    return select(small, NAME(select((TYPE{n})(101), x, fabs(x) > 100)), fabs(x) > 100);
  }
#endif
  return NAME(x);
}"""

# Its vector pow and fmod of doubles are wrong altogether.
_BY_LANE = """double{n} NAME_double{n}(double{n} x, double{n} y) {
  union { double{n} all; double lanes[{n} + 0 ? {n} + 0 : 1]; } a = {x}, b = {y};
  _Pragma("nounroll") for (int l = 0; l < sizeof(x) / 8; ++l) a.lanes[l] = NAME(a.lanes[l], b.lanes[l]);
  return a.all;
}"""

ON_CPUS = {
    **{f"{name}_double": _BY_LANE.replace("NAME", name) for name in ("fmod", "pow")},
    "byte_dot": "#define HAS_VNNI\n" * has_vnni() + _PAIR_DOTS + BYTE_DOT,
    "erf_float": _ERF,
    "tanh_float": _TANH,
    **{
        f"{name}_{type}": _BY_SIZE.replace("NAME", name).replace("TYPE", type)
        for name in ("cos", "sin", "tan")
        for type in ("float", "double")
    },
}


def _ptx(name: str, instruction: str, result: str, *operands: str) -> str:
    kinds, names = {"float": "f", "int": "r", "ushort": "h"}, "abc"[: len(operands)]
    params = ", ".join(map(" ".join, zip(operands, names, strict=True)))
    inputs = ", ".join(f'"{kinds[type]}"({name})' for type, name in zip(operands, names, strict=True))
    places = ", ".join(f"%{number}" for number in range(len(operands) + 1))
    statement = f'asm("{instruction} {places};" : "={kinds[result]}"(r) : {inputs});'
    return f"{result} {name}({params}) {{ {result} r; {statement} return r; }}"


# One instruction each, from compute capability 8.0.
ON_NVIDIA = {
    name: _ptx(name, *signature.split())
    for name, signature in {
        "byte_dot": "dp4a.u32.s32 int int int int",
        "from_half": "cvt.f32.f16 float ushort",
        "to_half": "cvt.rn.f16.f32 ushort float",
        "to_bfloat16": "cvt.rn.bf16.f32 ushort float",
        "max_float": "max.NaN.f32 float float float",
        "min_float": "min.NaN.f32 float float float",
    }.items()
}
NVIDIA_SHUFFLE = """#define SHUFFLED(T) __attribute__((overloadable)) T shuffled(T v, int distance)
SHUFFLED(int) { asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(v) : "r"(distance)); return v; }
SHUFFLED(float) { return as_float(shuffled(as_int(v), distance)); }
SHUFFLED(long) { return as_long((int2)(shuffled(as_int2(v).x, distance), shuffled(as_int2(v).y, distance))); }
#ifdef cl_khr_fp64
SHUFFLED(double) { return as_double(shuffled(as_long(v), distance)); }
#endif"""
