// Vectors as wide as the instruction set of this compilation, and float32 functions on them.
//
// Everything here has internal linkage, or the linker could give one set's code to another.
#pragma once

#include <cstdint>

namespace ifrt::packed {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 32;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();

constexpr int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t Most(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

inline Floats Splat(float x) { return x - Floats{}; }  // adding would lose the sign of -0.0

// Rows begin anywhere. Compilers make one unaligned move of each of these copies.
inline Floats Load(const float* from) {
  Floats x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}
inline void Store(float* to, Floats x) { __builtin_memcpy(to, &x, sizeof x); }

inline void Copy(const float* from, float* to, int64_t count) {
  if (count < kLanes) return void(__builtin_memcpy(to, from, 4 * count));
  for (int64_t i = 0; i < count - kLanes; i += kLanes) Store(to + i, Load(from + i));
  Store(to + count - kLanes, Load(from + count - kLanes));  // which may overlap the one before
}

// The first `count` lanes of `x`, and `rest` in the others.
inline Floats FirstLanes(Floats x, int count, float rest) {
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes < count ? x : Splat(rest);
}

// All lanes combined by `f`, in every lane.
template <class F>
inline Floats AcrossLanes(Floats x, F f) {
#pragma GCC unroll 4
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Floats swapped;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) swapped[i] = x[i ^ distance];
    x = f(x, swapped);
  }
  return x;
}

// The even and the odd lanes of two vectors, as if those were one.
template <int kOdd>
inline Floats EverySecond(Floats a, Floats b) {
#if defined(__clang__)
  Floats x;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) x[i] = (2 * i < kLanes ? a : b)[(2 * i + kOdd) % kLanes];
  return x;
#else
  Ints lanes;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) lanes[i] = 2 * i + kOdd;
  return __builtin_shuffle(a, b, lanes);
#endif
}

// In lane `i`, the lanes of `vector(first + i)` combined by `f`, for `kCount` vectors at once.
template <int kCount = kLanes, class Vector, class F>
__attribute__((always_inline)) inline Floats AcrossEach(Vector vector, F f, int first = 0) {
  if constexpr (kCount == 1) {
    return vector(first);
  } else {
    const Floats a = AcrossEach<kCount / 2>(vector, f, first);
    const Floats b = AcrossEach<kCount / 2>(vector, f, first + kCount / 2);
    return f(EverySecond<0>(a, b), EverySecond<1>(a, b));
  }
}

__attribute__((always_inline)) inline void Transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = EverySecond<0>(rows[2 * i], rows[2 * i + 1]);
      next[i + kLanes / 2] = EverySecond<1>(rows[2 * i], rows[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

inline Floats Abs(Floats x) { return Floats(Ints(x) & INT32_MAX); }
inline Floats WithSignOf(Floats x, Floats size) {
  return Floats(Ints(size) | (Ints(x) & INT32_MIN));
}

// As StableHLO has them: a NaN wins, and -0.0 is below 0.0.
inline Floats Maximum(Floats a, Floats b) {
  Floats bits = Floats(Ints(a > b ? a : b) & Ints(b > a ? b : a));
  return (a == a) & (b == b) ? bits : a + b;
}
inline Floats Minimum(Floats a, Floats b) { return -Maximum(-a, -b); }

inline Floats Sqrt(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

// The coefficients go from the constant term up.
template <class... Rest>
inline Floats Polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return Splat(first);
  else return first + x * Polynomial(x, rest...);
}

// The functions below are within a few units in the last place, and keep NaNs and infinities.

// x = n ln 2 + r with a whole n and a small r, so that e^x is 2^n times a short series.
inline Floats Exp(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // a sum with this has no bits for a fraction
  x = x < -104.f ? Splat(-104.f) : x;
  x = x > 89.f ? Splat(89.f) : x;
  Floats rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  Floats r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
  Floats series = Polynomial(r, 1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040);
  // 2^n may be too large or small for a float when the result is not, so it comes in two halves.
  Ints whole = (Ints(rounded) & 0x7fffff) - 0x400000, half = whole >> 1;
  auto power = [](Ints exponent) { return Floats(((exponent + 127) & 255) << 23); };
  return series * power(half) * power(whole - half);
}

inline Floats Logistic(Floats x) { return 1.f / (1.f + Exp(-x)); }

inline Floats Tanh(Floats x) {
  Floats size = Abs(x);
  Floats near_zero = Polynomial(x * x, 1, -1. / 3, 2. / 15, -17. / 315, 62. / 2835);
  return size < .25f ? x * near_zero : WithSignOf(x, 1.f - 2.f / (Exp(size + size) + 1.f));
}

// The polynomial is a least-squares fit of erfc(x) e^(x^2) / t for x up to 10.2, where erfc ends.
inline Floats ErfcOfPositive(Floats x) {
  Floats t = 2.f / (2.f + x);
  Floats fit = Polynomial(t, .28208214, .282458007, .24244757, .205491737, -.0337214991, .288999587,
                          -.497266084, .289662659, -.0601541623);
  return t * fit * Exp(-x * x);
}

inline Floats Erfc(Floats x) {
  Floats tail = ErfcOfPositive(Abs(x));
  return x < 0.f ? 2.f - tail : tail;
}

inline Floats Erf(Floats x) {
  Floats size = Abs(x);
  Floats near_zero = Polynomial(x * x, 1, -1. / 3, 1. / 10, -1. / 42, 1. / 216, -1. / 1320);
  return size < .5f ? x * 1.12837917f * near_zero : WithSignOf(x, 1.f - ErfcOfPositive(size));
}

}  // namespace
}  // namespace ifrt::packed
