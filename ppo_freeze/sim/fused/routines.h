// The steps that are too large to spell out. Tables say which slots of `m` they read and write.
#pragma once
#include <array>
#include <vector>

#include "simd.h"
#include "threefry.h"

template <size_t kSize> using Table = std::array<int, kSize>;

static bool any(I lanes) {
  int found = 0;
  for (int lane = 0; lane < kLanes; ++lane) found |= lanes[lane];
  return found;
}

template <size_t kSize> static void copy(F* m, const Table<kSize>& from, const Table<kSize>& to) {
  for (size_t i = 0; i < kSize; ++i) m[to[i]] = m[from[i]];
}

// Only in the lanes that are `going`. In two stages, since one value may be another's old one.
template <size_t kSize>
static void carry(F* m, const Table<kSize>& from, const Table<kSize>& to, I going) {
  thread_local std::vector<F> memory(kSize);
  F* const carried = memory.data();
  for (size_t i = 0; i < kSize; ++i) carried[i] = op_select(going, m[from[i]], m[to[i]]);
  for (size_t i = 0; i < kSize; ++i) m[to[i]] = carried[i];
}

static __attribute__((noinline)) void threefry(F* m, const Table<4>& from, const Table<2>& to) {
  U first = (U)m[from[2]], second = (U)m[from[3]];
  encrypt((U)m[from[0]], (U)m[from[1]], first, second);
  m[to[0]] = (F)first, m[to[1]] = (F)second;
}

// Some rows times some columns, with all the sums in registers.
template <int kRows, int kColumns, int kDepth>
INLINE void tile(F* m, const int* rows, const int* columns, const int* to, int stride) {
  F sums[kRows][kColumns] = {};
  for (int k = 0; k < kDepth; ++k)
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 8
      for (int j = 0; j < kColumns; ++j)
        sums[i][j] += m[rows[i * kDepth + k]] * m[columns[j * kDepth + k]];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j) m[to[i * stride + j]] = sums[i][j];
}

// Each row of one matrix times each column of another. `from` has the rows, then the columns.
// A last tile that would stick out is moved back, and repeats some of its neighbour's work.
template <int kRows, int kColumns, int kDepth>
static __attribute__((noinline)) void product(
    F* m, const Table<(kRows + kColumns) * kDepth>& from, const Table<kRows * kColumns>& to) {
  constexpr int kSide = kLanes == 16 ? 5 : 3;  // with 32 registers, or with 16
  constexpr auto even = [](int n, int most) { return (n - 1) / ((n - 1) / most + 1) + 1; };
  constexpr int kHigh = even(kRows, kColumns == 1 ? 8 : kSide), kWide = even(kColumns, kSide);
  for (int top = 0; top < kRows; top += kHigh)
    for (int left = 0; left < kColumns; left += kWide) {
      const int i = top + kHigh > kRows ? kRows - kHigh : top;
      const int j = left + kWide > kColumns ? kColumns - kWide : left;
      tile<kHigh, kWide, kDepth>(
          m, &from[i * kDepth], &from[(kRows + j) * kDepth], &to[i * kColumns + j], kColumns);
    }
}
