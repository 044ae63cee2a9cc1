// Vectors as wide as the build's target has, through the vector extensions of GCC and Clang.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Bfloat {
  uint16_t bits;
};

INLINE Vec splat(float value) { return value - Vec{}; }

INLINE Ints lanes() {
  constexpr int32_t kCount[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints out;
  memcpy(&out, kCount, sizeof out);
  return out;
}

// Lanes from `n` on read as zero. No alignment is needed.
INLINE Vec load(const float* from, int n) {
  Vec out = {};
  memcpy(&out, from, 4 * n);
  return out;
}

INLINE Vec load(const Bfloat* from, int n) {
  HalfWords bits = {};
  memcpy(&bits, from, 2 * n);
  return Vec(__builtin_convertvector(bits, Words) << 16);
}

INLINE void store(float* to, int n, Vec value) { memcpy(to, &value, 4 * n); }

// Rounded to nearest, ties to even.
INLINE Words bfloat_bits(Vec value) {
  const Words bits = Words(value);
  return value != value ? Words{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void store(Bfloat* to, int n, Vec value) {
  const HalfWords bits = __builtin_convertvector(bfloat_bits(value), HalfWords);
  memcpy(to, &bits, 2 * n);
}

// Calls body(i, n) for each vector of [begin, end). Only the last can have n < kLanes, and for the
// others n is a compile-time constant.
template <class Body>
INLINE void each_vector(int64_t begin, int64_t end, Body body) {
  int64_t i = begin;
  for (; i + kLanes <= end; i += kLanes) body(i, std::integral_constant<int, kLanes>{});
  if (i < end) body(i, int(end - i));
}

INLINE Vec first_lanes(Vec value, int n, float others) {
  return n == kLanes ? value : lanes() < n ? value : splat(others);
}

INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

template <class Join>
INLINE float fold(Vec value, Join join) {
  float part[kLanes];
  memcpy(part, &value, sizeof value);
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int j = 0; j < half; ++j) part[j] = join(part[j], part[j + half]);
  }
  return part[0];
}

INLINE float sum_of(Vec value) {
  return fold(value, [](float a, float b) { return a + b; });
}

INLINE float max_of(Vec value) {
  return fold(value, [](float a, float b) { return a > b ? a : b; });
}

// exp(x) as 2^n * exp(r) with |r| <= ln(2) / 2, to a relative 3e-7. It is exactly 0 below -87,
// stops growing at 88, and keeps NaN.
INLINE Vec exponential(Vec x) {
  constexpr float kRound = 12582912.f;  // adding 1.5 * 2^23 leaves an integer in the low bits
  const Ints tiny = x < -87.f;
  x = splat(88.f) < x ? splat(88.f) : x;
  const Vec shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = r * (1 / 720.f) + 1 / 120.f;
  series = series * r + 1 / 24.f;
  series = series * r + 1 / 6.f;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  return Vec(Ints(series * Vec((Words(shifted) + 127) << 23)) & ~tiny);
}

// Calls run(T*), whose argument only carries the type. There is no fp16 on the CPU.
template <class Run>
int dispatch(int64_t dtype, Run run) {
  if (dtype == 0) return run(static_cast<float*>(nullptr)), 0;
  if (dtype == 1) return run(static_cast<Bfloat*>(nullptr)), 0;
  return 1;
}
#define ELEMENT(type) std::remove_pointer_t<decltype(type)>
