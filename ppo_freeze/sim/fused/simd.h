// Vectors as wide as the host's, and the math that a physics step needs on them.
// Everything is built on the vector extensions and builtins that GCC and Clang share. Each of a
// kernel's files reads this one, and <immintrin.h> and <math.h> would add a second to each.
#pragma once
#include <stddef.h>
#include <stdint.h>

#ifndef NAN
#define NAN __builtin_nanf("")
#define INFINITY __builtin_inff()
#endif

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;  // SSE and NEON
#endif

typedef float F __attribute__((vector_size(4 * kLanes)));
typedef int32_t I __attribute__((vector_size(4 * kLanes)));  // as a truth value: -1 or 0
typedef uint32_t U __attribute__((vector_size(4 * kLanes)));

#define INLINE static inline __attribute__((always_inline))
#define SHARED static __attribute__((noinline, unused))  // long enough to keep one copy of
#define BY_LANE(expression) \
  { F r; for (int i = 0; i < kLanes; ++i) r[i] = expression; return r; }

INLINE F floats(float x) { return x - F{}; }
INLINE I integers(int32_t x) { return x - I{}; }
INLINE U words(uint32_t x) { return x - U{}; }

INLINE I op_select(I which, I a, I b) { return (which & a) | (~which & b); }
INLINE F op_select(I which, F a, F b) { return (F)op_select(which, (I)a, (I)b); }
INLINE U op_select(I which, U a, U b) { return (U)op_select(which, (I)a, (I)b); }

template <class V> INLINE V op_neg(V x) { return -x; }
template <class V> INLINE V op_not(V x) { return ~x; }

INLINE F op_int_to_float(I x) { return __builtin_convertvector(x, F); }
INLINE I op_float_to_int(F x) {  // as in XLA, it saturates, and a NaN gives 0
  const I within = __builtin_convertvector(x, I) & (x == x);
  return op_select(x >= 0x1p31f, integers(INT32_MAX), within);
}
INLINE F op_bool_to_float(I x) { return (F)(x & (I)floats(1)); }
INLINE I op_bool_to_int(I x) { return -x; }
INLINE I op_float_to_bool(F x) { return x != 0; }
INLINE I op_int_to_bool(I x) { return x != 0; }
INLINE U op_int_to_uint(I x) { return (U)x; }
INLINE I op_uint_to_int(U x) { return (I)x; }
INLINE F op_uint_to_float(U x) { return __builtin_convertvector(x, F); }
template <class V> INLINE F op_bits_as_float(V x) { return (F)x; }

INLINE I sign_bit(F x) { return (I)x & INT32_MIN; }
INLINE F op_abs(F x) { return (F)((I)x & INT32_MAX); }
INLINE I op_abs(I x) { return op_select(x < 0, -x, x); }
INLINE I op_is_finite(F x) { return op_abs(x) < INFINITY; }
INLINE F op_sign(F x) { return op_select(op_abs(x) > 0, (F)(sign_bit(x) | (I)floats(1)), x); }
INLINE I op_sign(I x) { return (x < 0) - (x > 0); }
INLINE I op_rem(I a, I b) { return a % b; }
INLINE U op_rem(U a, U b) { return a % b; }

// As in XLA, a NaN on either side comes through.
template <class V> INLINE V op_min(V a, V b) { return op_select((a < b) | (a != a), a, b); }
template <class V> INLINE V op_max(V a, V b) { return op_select((a > b) | (a != a), a, b); }
template <class V> INLINE V op_min_constant(V x, V c) { return op_select(c < x, c, x); }
template <class V> INLINE V op_max_constant(V x, V c) { return op_select(c > x, c, x); }

INLINE F op_sqrt(F x) {
#if defined(__AVX__)
  asm("vsqrtps %0, %0" : "+v"(x));
#elif defined(__SSE2__)
  asm("sqrtps %0, %0" : "+x"(x));
#elif defined(__aarch64__)
  asm("fsqrt %0.4s, %0.4s" : "+w"(x));
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
#endif
  return x;
}

// sin(x + quarters * pi/2), by Taylor series around the nearest multiple of pi/2.
// The error is under 1e-6 while |x| < 10,000.
SHARED F shifted_sine(F x, int quarters) {
  const F shifted = x * 0.636619772f + 0x1.8p23f;  // rounds, and leaves the integer in the low bits
  const F n = shifted - 0x1.8p23f;
  const F r = x - n * 0x1.92p0f - n * 0x1.fb4p-12f - n * 0x1.4442d2p-24f;  // pi/2, in exact parts
  const F z = r * r;
  const F sine = r + r * z * (-1.f / 6 + z * (1.f / 120 + z * (-1.f / 5040 + z * (1.f / 362880))));
  const F cosine = 1.f + z * (-.5f + z * (1.f / 24 + z * (-1.f / 720 + z * (1.f / 40320))));
  const I quadrant = (I)shifted + quarters;
  const F value = op_select((quadrant & 1) != 0, cosine, sine);
  return op_select((quadrant & 2) != 0, -value, value);
}
INLINE F op_sin(F x) { return shifted_sine(x, 0); }
INLINE F op_cos(F x) { return shifted_sine(x, 1); }

SHARED F op_atan2(F y, F x) {
  const I steep = op_abs(y) > op_abs(x);
  const F small = op_abs(op_select(steep, x, y)), large = op_abs(op_select(steep, y, x));
  const F t = op_select(large == 0, small, small / large), z = t * t;
  // A least-squares fit of (atan(t) / t - 1) / z at Chebyshev points of [0, 1]: error 1e-8.
  F p = 0.01375028f - 0.00244703022f * z;
  p = ((p * z - 0.036270167f) * z + 0.0628436024f) * z - 0.0867317051f;
  p = (((p * z + 0.110379942f) * z - 0.142791109f) * z + 0.19999766f) * z - 0.33333332f;
  F angle = t + t * z * p;
  angle = op_select(steep, 1.57079633f - angle, angle);
  angle = op_select((I)x < 0, 3.14159265f - angle, angle);
  return (F)((I)angle | sign_bit(y));
}
INLINE F op_asin(F x) { return op_atan2(x, op_sqrt((1.f - x) * (1.f + x))); }
INLINE F op_acos(F x) { return op_atan2(op_sqrt((1.f - x) * (1.f + x)), x); }

// A step has few of these, and most act on the model's own fields, so they fold away.
SHARED F op_pow(F a, F b) BY_LANE(__builtin_powf(a[i], b[i]))
SHARED F op_rem(F a, F b) BY_LANE(__builtin_fmodf(a[i], b[i]))
SHARED F op_exp(F x) BY_LANE(__builtin_expf(x[i]))
SHARED F op_log(F x) BY_LANE(__builtin_logf(x[i]))
SHARED F op_log1p(F x) BY_LANE(__builtin_log1pf(x[i]))
SHARED F op_tanh(F x) BY_LANE(__builtin_tanhf(x[i]))
SHARED F op_floor(F x) BY_LANE(__builtin_floorf(x[i]))
SHARED F op_rint(F x) BY_LANE(__builtin_rintf(x[i]))
