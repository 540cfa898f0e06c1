// Steps one block of envs, a lane each. The generated file defines the tables and the stages.
#pragma once
#include <algorithm>
#include <vector>

// Denormal numbers appear as a body comes to rest, and would slow each operation many times over.
class FlushDenormals {
 public:
#if defined(__SSE2__)
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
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

struct Batch {
  std::array<const float*, kArgSizes.size()> args;  // each [env, element]; the state comes first
  std::array<float*, kResultSizes.size()> results;
  int64_t size;
};

static void step_block(const Batch& batch, int64_t first) {
  thread_local std::vector<F> memory(kSlots);
  F* const m = memory.data();
  const int used = std::min<int64_t>(kLanes, batch.size - first);
  FlushDenormals flush;

  // The graph folds x * 0 to 0, so a NaN could vanish in it. An env that arrives with one
  // leaves with nothing else. Only the state must be finite: a model's limits may be infinite.
  I broken = {};
  F* slot = m;
  for (size_t a = 0; a < kArgSizes.size(); ++a) {
    const int size = kArgSizes[a];
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* row = batch.args[a] + (first + std::min(lane, used - 1)) * size;
      for (int e = 0; e < size; ++e) slot[e][lane] = row[e];
    }
    for (int e = 0; e < size; ++e, ++slot)
      broken |= a < kResultSizes.size() ? ~op_is_finite(*slot) : *slot != *slot;
  }

  before(m);
  for (int repeat = 1; repeat <= kRepeats; ++repeat) {
    body(m);
    if (repeat < kRepeats) carry(m, kCarryFrom, kCarryTo, integers(-1));
  }
  after(m);

  const int* source = kResultSlots.data();
  for (size_t r = 0; r < kResultSizes.size(); ++r) {
    const int size = kResultSizes[r];
    for (int lane = 0; lane < used; ++lane) {
      float* row = batch.results[r] + (first + lane) * size;
      for (int e = 0; e < size; ++e) row[e] = broken[lane] ? NAN : m[source[e]][lane];
    }
    source += size;
  }
}
