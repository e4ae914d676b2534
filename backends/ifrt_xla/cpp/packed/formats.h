// How a tile multiplies with each format of weight: by widening it, or with a dot product.
//
// The depth goes in units. A unit has `kDepth` terms, in `kLines` lines of a panel and `kLeft`
// words of a row of the other factor. Each line takes `kSteps` of those words.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "vector.h"
#include "work.h"

namespace ifrt::packed {
namespace {

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class To, class From>
inline To Bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// The elements of arrays that are not packed, beside `float`.
enum class Half : uint16_t {};
enum class Brain : uint16_t {};

inline Floats Widen(const float* from) { return Load(from); }

inline Floats Widen(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#else
  __fp16 halves[kLanes];
  __builtin_memcpy(halves, from, sizeof halves);
  return Floats{halves[0], halves[1], halves[2], halves[3]};
#endif
}

// A bfloat16 is the upper half of a float32.
inline Floats Widen(const Brain* from) {
  uint16_t __attribute__((vector_size(2 * kLanes))) halves;
  __builtin_memcpy(&halves, from, sizeof halves);
  return Floats(__builtin_convertvector(halves, Words) << 16);
}

struct Float32 {
  static constexpr int64_t kDepth = 1, kLines = 1, kLeft = 1, kSteps = 1;
  static constexpr bool kIsScaled = false, kRoundsLeft = false;

  // Makes whole units of a row of the other factor. What lies past its end is zero.
  static void Prepare(const float* from, int64_t depth, float* to, int64_t words) {
    Copy(from, to, depth);
    for (int64_t i = depth; i < words; ++i) to[i] = 0;
  }
  static Floats First(const float*) { return Floats{}; }
  static Floats Right(const float* line, int vector, int) { return Load(line + vector * kLanes); }
  static Floats Add(Floats sums, const float* left, Floats right) { return sums + *left * right; }
};

// A matrix of such elements, read where it lies.
template <class T>
struct Unpacked : Float32 {
  static Floats Right(const float* line, int vector, int) {
    return Widen(reinterpret_cast<const T*>(line) + vector * kLanes);
  }
};

// A word has two terms of one column.
struct Bfloat16 : Float32 {
  static constexpr int64_t kDepth = 2, kLeft = 2, kSteps = 2;

  static Floats Right(const float* line, int vector, int step) {
    const Words pair = Words(Load(line + vector * kLanes));
    return Floats(step ? pair & 0xffff0000 : pair << 16);
  }
};

// Each half of a line has one term of all its columns, as the instruction that widens them wants.
struct Float16 : Bfloat16 {
  static Floats Right(const float* line, int vector, int step) {
    return Unpacked<Half>::Right(line + step * kPanel / 2, vector, 0);
  }
};

// The nearest bfloat16, in the upper half. A tie goes to the even one.
inline uint32_t Rounded(float x) {
  const uint32_t bits = Bits<uint32_t>(x);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000;
}

struct BothBfloat16 : Bfloat16 {
  static constexpr bool kRoundsLeft = true;

  static void Prepare(const float* from, int64_t depth, float* to, int64_t words) {
    to[words - 1] = 0;
    for (int64_t i = 0; i < depth; ++i) to[i] = Bits<float>(Rounded(from[i]));
  }
};

// A word has four terms of one column, each plus 128. A unit of a row begins with its scale, and
// with what takes those 128s out of the sum again. All sums are below 2^24, so floats are exact.
struct BothInt8 : Float32 {
  static constexpr int64_t kDepth = kGroup, kLines = kGroup / 4 + 1, kLeft = 2 + kGroup, kSteps = 4;
  static constexpr bool kIsScaled = true, kRoundsLeft = true;

  static void Prepare(const float* from, int64_t depth, float* to, int64_t) {
    Quantize<BothInt8>(from, depth, to);
  }
  static void Put(float* terms, int vector, Floats whole) { Store(terms + vector * kLanes, whole); }
  static float Offset(float sum) { return sum; }
  static Floats Right(const float* line, int vector, int step) {
    return __builtin_convertvector(Ints(Load(line + vector * kLanes)) >> 8 * step & 255, Floats);
  }
  static Floats First(const float* unit) { return Splat(unit[1]); }
  static Floats Total(Floats sums) { return sums; }

  // A NaN or an infinity makes the scale NaN, and so all the sums of its row.
  // It takes up to a vector's worth of units at once, with one lane for the figures of each.
  template <class F>
  static void Quantize(const float* from, int64_t depth, float* to) {
    constexpr float kRounder = 0x1.8p23f;  // a sum with this has no bits for a fraction
    constexpr int kVectors = kGroup / kLanes;
    float last[kGroup];
    const int64_t whole_units = depth / kGroup, units = CeilDiv(depth, kGroup);
    if (whole_units < units)
      Float32::Prepare(from + whole_units * kGroup, depth % kGroup, last, kGroup);
    auto terms = [&](int64_t unit, int vector) {
      return Load((unit < whole_units ? from + unit * kGroup : last) + vector * kLanes);
    };
    // By their bits, which puts NaN above all.
    auto larger = [](Floats a, Floats b) { return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); };
    auto add = [](Floats a, Floats b) { return a + b; };

    for (int64_t first = 0; first < units; first += kLanes, to += kLanes * F::kLeft) {
      const int count = Least(kLanes, units - first);
      Floats each[kLanes] = {};
      for (int u = 0; u < count; ++u) {
        Floats most = {};
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) most = larger(most, Abs(terms(first + u, v)));
        each[u] = most;
      }
      Floats scales = AcrossEach([&](int u) { return each[u]; }, larger) / 127;
      for (int u = 0; u < count; ++u) {
        const bool is_usable = scales[u] >= 0x1p-126f && scales[u] < kInfinity;
        Floats sum = {};
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) {
          const Floats whole = terms(first + u, v) / scales[u] + kRounder - kRounder;
          F::Put(to + u * F::kLeft + 2, v, is_usable ? whole : Floats{});
          sum += is_usable ? whole : Floats{};
        }
        each[u] = sum;
      }
      const Floats offsets = -128 * AcrossEach([&](int u) { return each[u]; }, add);
      scales = scales < kInfinity ? scales : Splat(__builtin_nanf(""));
      for (int u = 0; u < count; ++u)
        to[u * F::kLeft] = scales[u], to[u * F::kLeft + 1] = F::Offset(offsets[u]);
    }
  }
};

#if defined(__AVX512F__)
// These are in assembly, so that the compiler uses the two extensions nowhere else.

inline Floats EveryLane(const float* word) { return Floats(Words{} + Bits<uint32_t>(*word)); }

struct Bfloat16Dot : Float32 {
  static constexpr int64_t kDepth = 2;
  static constexpr bool kRoundsLeft = true;

  static void Prepare(const float* from, int64_t depth, float* to, int64_t) {
    for (int64_t i = 0; i < depth / 2; ++i)
      to[i] = Bits<float>(Rounded(from[2 * i]) >> 16 | Rounded(from[2 * i + 1]));
    if (depth % 2) to[depth / 2] = Bits<float>(Rounded(from[depth - 1]) >> 16);
  }
  static Floats Add(Floats sums, const float* left, Floats right) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(right), "v"(EveryLane(left)));
    return sums;
  }
};

// Its sums are the bits of integers, and the same as those of `BothInt8`.
struct Int8Dot : BothInt8 {
  static constexpr int64_t kLeft = 2 + kGroup / 4, kSteps = 1;

  static void Prepare(const float* from, int64_t depth, float* to, int64_t) {
    Quantize<Int8Dot>(from, depth, to);
  }
  static void Put(float* terms, int vector, Floats whole) {
    const __m128i bytes = _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(whole));
    __builtin_memcpy(terms + vector * kLanes / 4, &bytes, sizeof bytes);
  }
  static float Offset(float sum) { return Bits<float>(int32_t(sum)); }
  static Floats Right(const float* line, int vector, int) { return Load(line + vector * kLanes); }
  static Floats Add(Floats sums, const float* left, Floats right) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(EveryLane(left)));
    return sums;
  }
  // With a cast from or to integers in these two, g++ keeps the sums in memory throughout.
  static Floats First(const float* unit) {
    Floats sums;
    asm("vpbroadcastd %1, %0" : "=v"(sums) : "m"(unit[1]));
    return sums;
  }
  static Floats Total(Floats sums) {
    asm("vcvtdq2ps %0, %0" : "+v"(sums));
    return sums;
  }
};
#endif

// Calls `use` with a value of the type that multiplies with `format`.
template <bool kUsesDots, class Use>
auto WithFormat(Format format, Use use) {
#if defined(__AVX512F__)
  if constexpr (kUsesDots) {
    if (format == Format::kBothBfloat16 && dot_products.bfloat16) return use(Bfloat16Dot{});
    if (format == Format::kBothInt8 && dot_products.int8) return use(Int8Dot{});
  }
#endif
  switch (format) {
    case Format::kBfloat16: return use(Bfloat16{});
    case Format::kFloat16: return use(Float16{});
    case Format::kBothBfloat16: return use(BothBfloat16{});
    case Format::kBothInt8: return use(BothInt8{});
    default: return use(Float32{});
  }
}

}  // namespace
}  // namespace ifrt::packed
