// Steps one block of envs, a lane each. The generated file defines the tables and `compute`.
#pragma once
#include <vector>

// Denormal numbers appear as a body comes to rest, and would slow each operation many times over.
class FlushDenormals {
 public:
#if defined(__SSE2__)
  FlushDenormals() : saved_(__builtin_ia32_stmxcsr()) { __builtin_ia32_ldmxcsr(saved_ | 0x8040); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved_); }
#elif defined(__aarch64__)
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | (1 << 24)));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#endif
 private:
  uint64_t saved_;
};

// Each array is [env, element], of 32-bit words that are only copied here, whatever they mean.
struct Batch {
  std::array<const int32_t*, kArgSizes.size()> args;
  std::array<int32_t*, kResultSizes.size()> results;
  int64_t size = 0;
};

static void step_block(const Batch& batch, int64_t first) {
  thread_local std::vector<F> memory(kSlots);
  F* const m = memory.data();
  const int used = batch.size - first < kLanes ? batch.size - first : kLanes;
  FlushDenormals flush;
  typedef int32_t Slot[kLanes] __attribute__((may_alias));

  Slot* slot = (Slot*)m;
  for (size_t a = 0; a < kArgSizes.size(); ++a) {
    const int size = kArgSizes[a];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int32_t* row = batch.args[a] + (first + (lane < used ? lane : used - 1)) * size;
      for (int e = 0; e < size; ++e) slot[e][lane] = row[e];
    }
    slot += size;
  }

  compute(m);

  const int* source = kResultSlots.data();
  for (size_t r = 0; r < kResultSizes.size(); ++r) {
    const int size = kResultSizes[r];
    for (int lane = 0; lane < used; ++lane) {
      int32_t* row = batch.results[r] + (first + lane) * size;
      for (int e = 0; e < size; ++e) row[e] = ((Slot*)m)[source[e]][lane];
    }
    source += size;
  }
}
