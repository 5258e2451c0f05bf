"""An engine that runs the window kernel's CUDA source on the CPU. Each thread is a coroutine."""

import ctypes
import subprocess
import tempfile
from functools import reduce
from pathlib import Path

import numpy as np
from compiler.willing import WillingEngine
from hipgraph_cupy import dialects
from hipgraph_cupy.gpu import Gpu
from hipgraph_opencl.queues import queue_of
from hipgraph_opencl.relay import relayed_steps

from hipgraph import compiler
from hipgraph.plugin import Launcher, raw_bytes

# The fragments are as the PTX manual gives them for ldmatrix, mma.m16n8k16 and wgmma.
HEADER = r"""
#include <math.h>
#include <string.h>
#include <ucontext.h>
#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __float_as_int(x) __builtin_bit_cast(int, x)
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __int_as_float(x) __builtin_bit_cast(float, x)
#define __uint_as_float __int_as_float
#define rsqrtf(x) (1 / sqrtf(x))
#define __syncwarp __syncthreads
#define __align__(n)
#define finish_copies()
#define shared_address(cell) (unsigned)((cell - cells) * 16)
struct uint2 { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };
struct { unsigned x; } threadIdx, blockIdx;
extern "C" { uint4 cells[2 * CELLS]; }
ucontext_t scheduler, threads[THREADS];
struct { const uint4* cell; unsigned short a[8], b[4]; } posts[2][THREADS];
int turn;

void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }
void start_copy(uint4* cell, const void* source, bool is_real) { *cell = is_real ? *(const uint4*)source : uint4{}; }
uint2 load_pixels(const uint4* cell) {
  auto warp = posts[turn % 2] + threadIdx.x / 32 * 32;
  int lane = threadIdx.x % 32;
  warp[lane].cell = cell;
  __syncthreads();
  return {((const unsigned*)warp[lane / 4].cell)[lane % 4], ((const unsigned*)warp[8 + lane / 4].cell)[lane % 4]};
}
float real(unsigned short h) { return IS_HALF ? (float)__builtin_bit_cast(_Float16, h) : __int_as_float(h << 16); }
void warp_product(float (&even)[2], float (&odd)[2], uint4 a, uint2 b) {
  auto warp = posts[turn % 2] + threadIdx.x / 32 * 32;
  int lane = threadIdx.x % 32;
  memcpy(warp[lane].a, &a, 16);
  memcpy(warp[lane].b, &b, 8);
  __syncthreads();
  for (int n = 0; n < 4; ++n)
    for (int k = 0, lower = n / 2, column = lane % 4 * 2 + n % 2; k < 16; ++k)
      (n % 2 ? odd : even)[lower] += real(warp[lane / 4 * 4 + k % 8 / 2].a[k / 8 * 4 + lower * 2 + k % 2]) *
                                     real(warp[column * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2]);
}
template <int SLOTS, int TAPS>
void warpgroup_products(float (&sums)[SLOTS][2], const uint4 (&a)[TAPS], unsigned long long matrix, int pitch) {
  int run = (int[]){1, 8, 4, 2}[matrix >> 62], halves = run > 1 ? 1 : matrix >> 16 & 0x3fff;
  for (int tap = 0; tap < TAPS; ++tap, matrix += pitch)
    for (int row = 0; row < SLOTS / 2; ++row) {
      int cell = (matrix & 0x3fff) + row * (matrix >> 32 & 0x3fff);
      cell += threadIdx.x % 8 * run + threadIdx.x / 8 % 2 * halves;
      warp_product(sums[2 * row], sums[2 * row + 1], a[tap], load_pixels(cells + (cell ^ cell / 8 % run)));
    }
}
"""
LAUNCHER = r"""
void** arguments;
bool is_done[THREADS];
char stacks[THREADS][1 << 16];
void thread() { CALL; is_done[threadIdx.x] = true; }
extern "C" bool launch(int groups, void** given) {
  arguments = given;
  for (blockIdx.x = 0; blockIdx.x < groups; ++blockIdx.x) {
    memset(cells, 0xff, sizeof cells);
    for (int n = 0; n < THREADS; ++n) {
      getcontext(&threads[n]);
      threads[n].uc_stack = {stacks[n], 0, sizeof stacks[n]};
      threads[n].uc_link = &scheduler;
      makecontext(&threads[n], thread, 0);
      is_done[n] = false;
    }
    for (; !is_done[0]; ++turn)
      for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) swapcontext(&scheduler, &threads[threadIdx.x]);
    for (int n = CELLS; n < 2 * CELLS; ++n) if (cells[n].x + 1) return false;
  }
  return true;
}
"""


class Hopper(Gpu):
    dialect = dialects.HIP  # whose conversions are plain C++

    def has_matrix_kernel(self, data_type):
        return False


def compiled(kernel):
    names = [*kernel.tensors, *kernel.params]
    call = f"{kernel.name}({', '.join(f'Any{{arguments[{n}]}}' for n in range(len(names)))})"
    settings = {"CELLS": kernel.local_bytes // 16, "THREADS": kernel.threads, "CALL": call}
    settings["IS_HALF"] = int(kernel.stage.window.data_type.name == "HALF")
    portable = reduce(
        lambda text, part: text.replace(part, "") if "asm" in part or "__cvta" in part else text,
        kernel.definitions,
        kernel.source,
    )
    any_type = "struct Any { void* p; template <class T> operator T&() { return *(T*)p; } };"
    defines = "".join(f"#define {name} {value}\n" for name, value in settings.items())
    source = defines + HEADER + portable + any_type + LAUNCHER
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-O1", "-march=native", "-shared", "-fPIC", "-fno-strict-aliasing", "-w", "-x", "c++", "-"]
        subprocess.run([*command, "-o", (path := Path(folder, "kernel.so"))], input=source.encode(), check=True)
        return ctypes.CDLL(str(path))


class Caller(Launcher):
    def record(self, steps, owned, borrowed):
        def run(memories, arguments, stream):
            memory = {**owned, **{tensor: memories[slot] for tensor, slot in borrowed.items()}}
            for kernel, library in (step.work for step in steps):
                values = [raw_bytes(memory[tensor]).ctypes.data for tensor in kernel.tensors]
                values += [int.from_bytes(packed, "little") for packed in kernel.packed_params(arguments)]
                block = np.array(values, np.uint64)
                pointers = block.ctypes.data + 8 * np.arange(len(block), dtype=np.uint64)
                is_inside = library.launch(kernel.group_count(arguments), ctypes.c_void_p(pointers.ctypes.data))
                assert is_inside & 0xFF, "a write past the patch"

        return run


class Emulator(WillingEngine):
    name = "emulator"
    gpu = Hopper(
        cores=1,
        architecture="sm_90",
        shared_bytes=232448,
        warp_size=32,
        max_threads=256,
        window_use="always",
        cache_bytes=2**12,
    )

    def build(self, part, device):
        steps = []
        for stage in compiler.fused_stages(part, self.gpu):
            kernel = self.gpu.generate(stage) if stage.window else None
            steps += (
                [kernel.step((kernel, compiled(kernel)), Caller())]
                if kernel
                else relayed_steps([stage], queue_of(device))
            )
        return steps
