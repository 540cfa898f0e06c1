// The math that a physics step needs, on one env's scalars: in a CUDA thread, or on the host.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define INLINE static __device__ __forceinline__
#else
#define INLINE static inline
#endif

#include "threefry.h"

typedef unsigned int uint;

template <class T> INLINE T op_select(bool which, T a, T b) { return which ? a : b; }
template <class T> INLINE T op_neg(T x) { return -x; }
template <class T> INLINE T op_not(T x) { return ~x; }
INLINE bool op_not(bool x) { return !x; }

INLINE float op_int_to_float(int x) { return x; }
INLINE float op_bool_to_float(bool x) { return x; }
INLINE int op_float_to_int(float x) { return x; }
INLINE int op_bool_to_int(bool x) { return x; }
INLINE bool op_float_to_bool(float x) { return x != 0; }
INLINE bool op_int_to_bool(int x) { return x != 0; }
INLINE uint op_int_to_uint(int x) { return x; }
INLINE int op_uint_to_int(uint x) { return x; }
INLINE float op_uint_to_float(uint x) { return x; }
INLINE float op_bits_as_float(uint x) { float y; memcpy(&y, &x, 4); return y; }

INLINE float op_abs(float x) { return fabsf(x); }
INLINE int op_abs(int x) { return x < 0 ? -x : x; }
INLINE bool op_is_finite(float x) { return fabsf(x) < INFINITY; }
template <class T> INLINE T op_sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x; }
INLINE int op_rem(int a, int b) { return a % b; }
INLINE uint op_rem(uint a, uint b) { return a % b; }
INLINE float op_rem(float a, float b) { return fmodf(a, b); }

// As in XLA, a NaN on either side comes through.
template <class T> INLINE T op_min(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> INLINE T op_max(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> INLINE T op_min_constant(T x, T c) { return c < x ? c : x; }
template <class T> INLINE T op_max_constant(T x, T c) { return c > x ? c : x; }

INLINE float op_sqrt(float x) { return sqrtf(x); }
INLINE float op_sin(float x) { return sinf(x); }
INLINE float op_cos(float x) { return cosf(x); }
INLINE float op_asin(float x) { return asinf(x); }
INLINE float op_acos(float x) { return acosf(x); }
INLINE float op_atan2(float y, float x) { return atan2f(y, x); }
INLINE float op_pow(float a, float b) { return powf(a, b); }
INLINE float op_exp(float x) { return expf(x); }
INLINE float op_log(float x) { return logf(x); }
INLINE float op_log1p(float x) { return log1pf(x); }
INLINE float op_tanh(float x) { return tanhf(x); }
INLINE float op_floor(float x) { return floorf(x); }
INLINE float op_rint(float x) { return rintf(x); }

INLINE void threefry(const uint* from, uint* to) {
  to[0] = from[2], to[1] = from[3];
  encrypt(from[0], from[1], to[0], to[1]);
}

// Each row of one matrix times each column of another. `factors` holds the rows, then the columns.
template <int kRows, int kColumns, int kDepth> INLINE void product(const float* factors, float* out) {
  for (int i = 0; i < kRows; ++i)
    for (int j = 0; j < kColumns; ++j) {
      float sum = 0;
      for (int k = 0; k < kDepth; ++k)
        sum += factors[i * kDepth + k] * factors[(kRows + j) * kDepth + k];
      out[i * kColumns + j] = sum;
    }
}
