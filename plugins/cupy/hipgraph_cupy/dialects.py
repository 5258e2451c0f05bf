"""CUDA C++ and HIP. Neither includes a header, which keeps compiling quick and the install small."""

from dataclasses import replace

from hipgraph.compiler import Dialect
from hipgraph.compiler.ir import Type


def _function(result: str, head: str, body: str) -> str:
    return f"__device__ inline {result} {head} {{ {body} }}"


_PORTABLE = {
    "to_bits": _function("int", "to_bits(float f)", "return __float_as_int(f);"),
    "from_bits": _function("float", "from_bits(int i)", "return __int_as_float(i);"),
    "from_bfloat16": _function(
        "float", "from_bfloat16(unsigned short h)", "return __uint_as_float((unsigned)h << 16);"
    ),
    "to_bfloat16": _function(
        "unsigned short",
        "to_bfloat16(float f)",
        "unsigned u = __float_as_uint(f); return f != f ? 0x7fff : (u + 0x7fff + (u >> 16 & 1)) >> 16;",
    ),
}

HIP = Dialect(
    kernel='extern "C" __global__ __launch_bounds__({threads}) void',
    group_id="blockIdx.x",
    thread_id="threadIdx.x",
    barrier="__syncthreads();",
    shared="__shared__",
    pointer="{type}*",
    restrict="__restrict__",
    int8="signed char",
    int64="long long",
    infinity="__int_as_float(0x7f800000)",
    nan="__int_as_float(0x7fc00000)",
    atomic_max="atomicMax({0}, {1})",
    helpers={
        **_PORTABLE,
        "from_half": _function("float", "from_half(unsigned short h)", "return __builtin_bit_cast(_Float16, h);"),
        "to_half": _function(
            "unsigned short", "to_half(float f)", "return __builtin_bit_cast(unsigned short, (_Float16)f);"
        ),
    },
    operations={("rsqrt", Type.F32): "rsqrtf({0})", ("reciprocal", Type.F32): "__fdividef(1, {0})"},
    long_loop="#pragma unroll 4",
    shuffle="__shfl_xor({0}, {1})",
    shuffle_width=32,  # the narrower of AMD's two wavefront sizes
)


def _ptx(name: str, result: str, instruction: str, *operands: str) -> str:
    """A device function that is one PTX instruction."""
    constraint = {"float": "f", "unsigned short": "h"}
    params = ", ".join(f"{type} a{n}" for n, type in enumerate(operands))
    places = ", ".join(f"%{n}" for n in range(len(operands) + 1))
    inputs = ", ".join(f'"{constraint[type]}"(a{n})' for n, type in enumerate(operands))
    body = f'{result} r; asm("{instruction} {places};" : "={constraint[result]}"(r) : {inputs}); return r;'
    return _function(result, f"{name}({params})", body)


def cuda(capability: int, overlaps: bool) -> Dialect:
    dialect = replace(
        HIP,
        helpers={
            **_PORTABLE,
            "from_half": _ptx("from_half", "float", "cvt.f32.f16", "unsigned short"),
            "to_half": _ptx("to_half", "unsigned short", "cvt.rn.f16.f32", "float"),
        },
        shuffle="__shfl_xor_sync(0xffffffff, {0}, {1})",
    )
    if capability >= 80:
        dialect = replace(
            dialect,
            helpers={
                **dialect.helpers,
                "to_bfloat16": _ptx("to_bfloat16", "unsigned short", "cvt.rn.bf16.f32", "float"),
            },
            prelude="\n".join(_ptx(f"{op}_nan", "float", f"{op}.NaN.f32", "float", "float") for op in ("min", "max")),
            operations={**dialect.operations, **{(op, Type.F32): f"{op}_nan({{0}}, {{1}})" for op in ("min", "max")}},
        )
    if overlaps:
        # A kernel starts early and waits here for the one before. Restricted pointers would let loads pass the wait.
        entry = 'asm volatile("griddepcontrol.wait;" ::: "memory");'
        dialect = replace(dialect, entry=entry, restrict="")
    return dialect
