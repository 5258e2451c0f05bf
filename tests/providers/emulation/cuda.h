// CUDA's built-ins and launch. Groups run one after another, and each thread is a coroutine that runs until it waits.
// The including file defines SHARED_CELLS, GROUP_THREADS and call_kernel.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n)
#define __float_as_int(x) __builtin_bit_cast(int, x)
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __int_as_float(x) __builtin_bit_cast(float, x)
#define __uint_as_float __int_as_float
#define __fdividef(a, b) ((float)(a) / (b))
#define __cvta_generic_to_shared(cell) ((const char*)(cell) - (const char*)cells)
#define rsqrtf(x) (1 / sqrtf(x))

struct uint2 { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };
struct { unsigned x; } threadIdx, blockIdx;
extern "C" { uint4 cells[2 * SHARED_CELLS]; }  // the second half shows stray writes

// Any parameter of a kernel, in the low bytes.
struct Argument {
  unsigned long long bits;
  template <class T> operator T&() { return *(T*)&bits; }
};
void call_kernel(Argument* arguments);

namespace emulation {

constexpr int POISON = 0xff;  // bytes that make a NaN in every float type

struct Barrier {
  unsigned short expected, arrived;
  unsigned phase;

  void arrive() { if (++arrived == expected) arrived = 0, ++phase; }
};

struct Thread {
  ucontext_t context;
  const Barrier* barrier;  // it sleeps while this is in `phase`
  unsigned phase;
  bool is_done;
};

Thread threads[GROUP_THREADS];
char stacks[GROUP_THREADS][1 << 16];
Barrier group_barriers[16], warp_barriers[GROUP_THREADS / 32];
ucontext_t scheduler;
Argument* arguments;
const char* fault;

void await_phase_end(const Barrier& barrier, unsigned phase) {
  Thread& self = threads[threadIdx.x];
  self.barrier = &barrier, self.phase = phase;
  swapcontext(&self.context, &scheduler);
}

void arrive(Barrier& barrier, int count) { barrier.expected = count, barrier.arrive(); }

void meet(Barrier& barrier, int count) {
  unsigned phase = barrier.phase;
  arrive(barrier, count);
  await_phase_end(barrier, phase);
}

// Every lane's value. Two buffers take turns, as a lane may post again before the others have read.
template <class T> const T* from_warp(T own) {
  static T posts[2][GROUP_THREADS];
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  T* lanes = posts[barrier.phase % 2] + threadIdx.x / 32 * 32;
  lanes[threadIdx.x % 32] = own;
  meet(barrier, 32);
  return lanes;
}

void run_thread() {
  call_kernel(arguments);
  threads[threadIdx.x].is_done = true;
}

void start_group() {
  memset(cells, POISON, sizeof cells);
  memset(group_barriers, 0, sizeof group_barriers);
  for (int n = 0; n < GROUP_THREADS; ++n) {
    ucontext_t& context = (threads[n] = {}).context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[n], context.uc_stack.ss_size = sizeof stacks[n], context.uc_link = &scheduler;
    makecontext(&context, run_thread, 0);
  }
}

// Whether any thread could run.
bool run_round() {
  bool has_run = false;
  for (threadIdx.x = 0; threadIdx.x < GROUP_THREADS; ++threadIdx.x) {
    Thread& thread = threads[threadIdx.x];
    if (thread.is_done || (thread.barrier && thread.barrier->phase == thread.phase)) continue;
    swapcontext(&scheduler, &thread.context);
    has_run = true;
  }
  return has_run;
}

// What went wrong, or null.
extern "C" __attribute__((visibility("default"))) const char* launch(int groups, Argument* given) {
  arguments = given;
  for (blockIdx.x = 0; blockIdx.x < groups && !fault; ++blockIdx.x) {
    start_group();
    while (!fault && run_round()) {}
    if (fault) break;
    for (Thread& thread : threads)
      if (!thread.is_done) fault = "a deadlock";
    for (int n = sizeof cells / 2; n < sizeof cells; ++n)
      if (((unsigned char*)cells)[n] != POISON) fault = "a write past shared memory";
  }
  return fault;
}

}  // namespace emulation

void __syncthreads() { emulation::meet(emulation::group_barriers[0], GROUP_THREADS); }
void __syncwarp() { emulation::meet(emulation::warp_barriers[threadIdx.x / 32], 32); }
template <class T> T __shfl_sync(unsigned, T value, int lane) { return emulation::from_warp(value)[lane]; }
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}
