"""OpenCL C 1.2, with no half extension."""

from dataclasses import replace

from hipgraph.compiler import Dialect
from hipgraph_opencl.functions import BYTE_DOT, NVIDIA_SHUFFLE, ON_CPUS, ON_NVIDIA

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
        "byte_dot": BYTE_DOT,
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
NVIDIA = replace(
    GPU,
    helpers={**GPU.helpers, **ON_NVIDIA},
    prelude=NVIDIA_SHUFFLE,
    long_loop="#pragma unroll 4",
    shuffle="shuffled({0}, {1})",
    shuffle_width=32,
)
CPU = replace(GPU, helpers={**GPU.helpers, **ON_CPUS}, native_vectors=True)
