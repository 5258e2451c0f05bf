// The PTX instructions that the kernels use, under the names that ptx.py gives them. Fragments and descriptors are as
// in the PTX manual. Asynchronous work happens only once it is awaited, so that a missing wait spoils the result.
#include <initializer_list>

#include "cuda.h"

constexpr int _ = 0;  // PTX's discarded result

namespace ptx {
using namespace emulation;

template <class T> T& shared(unsigned address) { return *(T*)((char*)cells + address); }

// A thread's unfinished work, oldest first.
template <class T, int MOST> struct Queue {
  T items[MOST];
  unsigned started, finished;

  void start(const T& item) {
    if (started - finished == MOST) fault = "more unfinished work than the emulator holds";
    items[started++ % MOST] = item;
  }
  void finish_until(unsigned end) { while (finished < end) items[finished++ % MOST].finish(); }
};

// Arithmetic

struct f16 {
  static float widened(unsigned short h) { return __builtin_bit_cast(_Float16, h); }
  static unsigned short rounded(float f) { return __builtin_bit_cast(unsigned short, (_Float16)f); }
};
struct bf16 {
  static float widened(unsigned short h) { return __int_as_float(h << 16); }
  static unsigned short rounded(float f) {
    unsigned bits = __float_as_uint(f);
    return f != f ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <class T> void cvt_f32(float* result, unsigned short h) { *result = T::widened(h); }
template <class T> void cvt_rn_f32(unsigned short* result, float f) { *result = T::rounded(f); }
template <class T> void cvt_rn_f32(unsigned* result, float high, float low) {
  *result = T::rounded(high) << 16 | T::rounded(low);
}
void min_NaN_f32(float* result, float a, float b) { *result = a != a || a < b ? a : b; }
void max_NaN_f32(float* result, float a, float b) { *result = a != a || a > b ? a : b; }
void ex2_approx_ftz_f32(float* result, float x) { *result = exp2f(x); }
void setp_eq_u32(bool& result, unsigned a, unsigned b) { result = a == b; }
void setp_ne_b32(bool& result, unsigned a, unsigned b) { result = a != b; }

// What has no meaning on the CPU

void setmaxnreg_inc_u32(int) {}
void setmaxnreg_dec_u32(int) {}
void fence_proxy_async_shared_cta() {}
void wgmma_fence() {}

// Barriers

void bar_sync(int number, int count) { meet(group_barriers[number], count); }
void bar_arrive(int number, int count) { arrive(group_barriers[number], count); }
void mbarrier_init_shared_b64(unsigned address, unsigned short count) { shared<Barrier>(address) = {count}; }
void mbarrier_arrive_shared_b64(int, unsigned address) { shared<Barrier>(address).arrive(); }
void mbarrier_try_wait_parity_shared_b64(bool& has_ended, unsigned address, unsigned parity) {
  Barrier& barrier = shared<Barrier>(address);
  has_ended = barrier.phase % 2 != parity;
  if (!has_ended) await_phase_end(barrier, barrier.phase);
}

// Copies

struct Copy {
  uint4 *cell, value;

  void finish() { *cell = value; }
};
Queue<Copy, 256> copies[GROUP_THREADS];

// The cell is poisoned meanwhile, for whoever still reads it.
void cp_async_cg_shared_global(unsigned address, unsigned long long source, int size, int real_bytes) {
  if (address % size || (real_bytes && source % size)) fault = "a misaligned copy";
  Copy copy{&shared<uint4>(address)};
  memcpy(&copy.value, (const void*)source, real_bytes);
  memset(copy.cell, POISON, size);
  copies[threadIdx.x].start(copy);
}
void cp_async_wait_all() { copies[threadIdx.x].finish_until(copies[threadIdx.x].started); }
void cp_async_mbarrier_arrive_noinc_shared_b64(unsigned address) {
  cp_async_wait_all();
  shared<Barrier>(address).arrive();
}

// Products. Thread 4g + t of a warp has sum 4j + 2h + e at row g + 8h of the warp's 16, and column 8j + 2t + e.

constexpr int TERMS = 16;
using Sums = std::initializer_list<float*>;
struct Line { unsigned short terms[TERMS]; };  // a row of the left operand, or a column of the right
struct Rows { Line halves[2]; };               // a thread's two

int column_of(int sum) { return sum / 4 * 8 + threadIdx.x % 4 * 2 + sum % 2; }

template <class T> float dot(const Line& row, const Line& column) {
  float sum = 0;
  for (int k = 0; k < TERMS; ++k) sum += T::widened(row.terms[k]) * T::widened(column.terms[k]);
  return sum;
}

// Four neighbouring lanes hold a line: its first 8 terms in their word `low`, and the rest in `high`.
template <class Words> Line line_in_registers(const Words* lanes, unsigned Words::*low, unsigned Words::*high) {
  unsigned words[TERMS / 2];
  for (int t = 0; t < 4; ++t) words[t] = lanes[t].*low, words[4 + t] = lanes[t].*high;
  return __builtin_bit_cast(Line, words);
}

Rows rows_in_registers(uint4 a) {
  const uint4* lanes = from_warp(a) + threadIdx.x % 32 / 4 * 4;
  return {line_in_registers(lanes, &uint4::x, &uint4::z), line_in_registers(lanes, &uint4::y, &uint4::w)};
}

// A descriptor counts in cells. A turned matrix must have the swizzle of 128 bytes.
Line line_in_shared(unsigned long long matrix, int number, bool is_turned) {
  static constexpr int RUNS[] = {1, 8, 4, 2};  // the cells that are swizzled together, by mode
  int start = matrix & 0x3fff, leading = matrix >> 16 & 0x3fff, stride = matrix >> 32 & 0x3fff;
  int run = RUNS[matrix >> 62];
  if (is_turned && run != 8) fault = "a turned matrix that the emulator cannot read";
  Line line;
  for (int k = 0; k < TERMS; ++k) {
    int cell = is_turned ? start + number / 64 * leading + number % 64 / 8 + k / 8 * stride + k % 8 * run
                         : start + number / 8 * stride + number % 8 * run + k / 8 * (run > 1 ? 1 : leading);
    line.terms[k] = ((unsigned short*)&cells[cell ^ (cell / 8 & run - 1)])[(is_turned ? number : k) % 8];
  }
  return line;
}

void ldmatrix_x2_shared_b16(std::initializer_list<unsigned*> words, unsigned address) {
  const unsigned* row = from_warp(address) + threadIdx.x % 32 / 4;
  for (unsigned* word : words) *word = shared<unsigned>(*row + threadIdx.x % 4 * 4), row += 8;
}

template <class T> void mma_row_col_f32_f32(Sums results, uint4 a, uint2 b, Sums addends) {
  Rows rows = rows_in_registers(a);
  const uint2* lanes = from_warp(b);
  for (int n = 0; n < 4; ++n) {
    Line column = line_in_registers(lanes + 4 * column_of(n), &uint2::x, &uint2::y);
    *results.begin()[n] = *addends.begin()[n] + dot<T>(rows.halves[n / 2], column);
  }
}

// A thread's share of a warpgroup's product.
struct Product {
  float (*dot)(const Line&, const Line&);
  unsigned long long a, b;
  bool adds, turns_a, turns_b, is_a_in_registers;
  Rows rows;
  int count;
  float* sums[128];

  void finish() {
    int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    if (!is_a_in_registers) rows = {line_in_shared(a, row, turns_a), line_in_shared(a, row + 8, turns_a)};
    for (int n = 0; n < count; ++n)
      *sums[n] = (adds ? *sums[n] : 0) + dot(rows.halves[n / 2 % 2], line_in_shared(b, column_of(n), turns_b));
  }
};
struct : Queue<Product, 64> {
  unsigned ends[8], commits;  // where the last few committed groups end
} products[GROUP_THREADS];

void start_product(Sums sums, int scale_a, int scale_b, Product product) {
  if (scale_a != 1 || scale_b != 1) fault = "a negated operand, which the emulator lacks";
  for (float* sum : sums) product.sums[product.count++] = sum;
  products[threadIdx.x].start(product);
}
template <class T> void wgmma_mma_async_f32(Sums sums, unsigned long long a, unsigned long long b, bool adds,
                                            int scale_a, int scale_b, bool turns_a, bool turns_b) {
  start_product(sums, scale_a, scale_b, {dot<T>, a, b, adds, turns_a, turns_b});
}
template <class T> void wgmma_mma_async_f32(Sums sums, uint4 a, unsigned long long b, bool adds,
                                            int scale_a, int scale_b, bool turns_b) {
  start_product(sums, scale_a, scale_b, {dot<T>, 0, b, adds, false, turns_b, true, rows_in_registers(a)});
}
void wgmma_commit_group() {
  auto& own = products[threadIdx.x];
  own.ends[own.commits++ % 8] = own.started;
}
void wgmma_wait_group(int left) {
  auto& own = products[threadIdx.x];
  __syncwarp();  // gives the loader time to refill a slot that was freed too early
  if (own.commits > left) own.finish_until(own.ends[(own.commits - 1 - left) % 8]);
  __syncwarp();  // one lane frees a slot for all
}

}  // namespace ptx
