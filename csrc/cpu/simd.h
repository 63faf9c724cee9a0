// Vectors of floats in the compiler's vector extensions, as wide as the instruction set allows.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "../kernels.h"

namespace fastrec {
namespace {

#if defined(__AVX512F__)
constexpr Index kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr Index kLanes = 4, kRegisters = 32;
#else
constexpr Index kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes), aligned(4)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes), aligned(4)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes), aligned(4)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr Index ceil_div(Index n, Index step) { return (n + step - 1) / step; }
constexpr Index round_up(Index n, Index step) { return ceil_div(n, step) * step; }

template <class To, class From>
inline To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline Vec splat(float x) { return x - Vec{}; }
inline Vec& vec(float* p) { return *reinterpret_cast<Vec*>(p); }
inline const Vec& vec(const float* p) { return *reinterpret_cast<const Vec*>(p); }

inline Vec lane_numbers() {
  Vec x;
  for (Index l = 0; l < kLanes; ++l) x[l] = l;
  return x;
}

// For the end of an unpadded row, where only `left` floats exist.
inline Vec load(const float* p, Index left) {
  if (left >= kLanes) return vec(p);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1 << left) - 1, p);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(p, (__m256i)(lane_numbers() < static_cast<float>(left)));
#else
  Vec x{};
  std::memcpy(&x, p, left * sizeof(float));
  return x;
#endif
}

inline Vec load(const float* p, Index left, float fill) {
  if (left >= kLanes) return vec(p);
  return lane_numbers() < static_cast<float>(left) ? load(p, left) : splat(fill);
}

inline void store(float* p, Index left, Vec x) {
  if (left >= kLanes) {
    vec(p) = x;
  } else {
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(p, (1 << left) - 1, x);
#else
    for (Index l = 0; l < kLanes; ++l)
      if (l < left) p[l] = x[l];
#endif
  }
}

// The lanes of one half of `a` and `b`, taken in turns.
template <int Half, int... L>
inline Vec interleaved(Vec a, Vec b, std::integer_sequence<int, L...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (L % 2 * kLanes + (Half * kLanes + L) / 2)...);
#else
  return __builtin_shuffle(a, b, Ints{(L % 2 * kLanes + (Half * kLanes + L) / 2)...});
#endif
}

// Calls write(j, column j) for the first `count` columns of the square whose row i is read(i).
template <class Read, class Write>
[[gnu::always_inline]] inline void transpose(Read read, Index count, Write write) {
  Vec x[kLanes], y[kLanes];
  for (Index i = 0; i < kLanes; ++i) x[i] = read(i);
#pragma GCC unroll 4
  for (Index round = 1; round < kLanes; round *= 2) {
    for (Index i = 0; i < kLanes / 2; ++i) {
      y[2 * i] = interleaved<0>(x[i], x[i + kLanes / 2], std::make_integer_sequence<int, kLanes>());
      y[2 * i + 1] =
          interleaved<1>(x[i], x[i + kLanes / 2], std::make_integer_sequence<int, kLanes>());
    }
    for (Index i = 0; i < kLanes; ++i) x[i] = y[i];
  }
  for (Index j = 0; j < kLanes; ++j)
    if (j < count) write(j, x[j]);
}

template <class Vector>
inline float sum(Vector x) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[sizeof x / 16];
  std::memcpy(quads, &x, sizeof x);
  for (unsigned i = 1; i < sizeof x / 16; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

inline float largest(Vec x) {
  using Quad = float __attribute__((vector_size(16)));
  Quad q[kLanes / 4];
  std::memcpy(q, &x, sizeof x);
  for (Index i = 1; i < kLanes / 4; ++i) q[0] = q[i] > q[0] ? q[i] : q[0];
  return std::max(std::max(q[0][0], q[0][1]), std::max(q[0][2], q[0][3]));
}

// Bit l is set if lane l of a comparison's result is.
inline std::uint32_t lanes_of(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#elif defined(__x86_64__)
  return _mm_movemask_ps((__m128)mask);
#else
  mask &= Ints{1, 2, 4, 8};
  return (mask[0] | mask[2]) | (mask[1] | mask[3]);
#endif
}

// e^x for x <= 88, to about 2 ulp. Zero below -87; NaN stays NaN.
inline Vec exp(Vec x) {
  // Adding this rounds to an integer n and leaves n + 127, the exponent of 2^n, in the low bits.
  constexpr float kRound = 0x1.8p23f + 127;
  const Vec rounded = x * 1.44269504f + kRound, n = rounded - kRound;
  const Vec r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;  // ln 2 in two parts
  Vec series = r * (1.f / 720) + 1.f / 120;
  for (float term : {1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
  return x < -87.f ? Vec{} : series * (Vec)((Bits)rounded << 23);
}

// log(1 + x) for 0 <= x <= 1, as 2 atanh(x / (2 + x)).
inline Vec log1p(Vec x) {
  const Vec z = x / (2.f + x);
  Vec series = splat(2.f / 13);
  for (float term : {2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f})
    series = series * (z * z) + term;
  return z * series;
}

// For x = 0, a normal positive x, or NaN.
inline Vec log(Vec x) {
  const Vec exponent = __builtin_convertvector(((Ints)x >> 23) - 127, Vec);
  const Vec fraction = (Vec)(((Bits)x & 0x7fffff) | 0x3f800000) - 1.f;
  return x > 0.f ? exponent * 0.693147181f + log1p(fraction) : x - kInfinity;
}

inline Vec larger(Vec x, Vec high) { return x > high ? x : high; }  // `high` if x is NaN

inline Vec sigmoid(Vec x) { return 1.f / (1.f + exp(x < -80.f ? splat(80.f) : -x)); }
inline Vec tanh(Vec x) { return 2.f * sigmoid(x + x) - 1.f; }

}  // namespace
}  // namespace fastrec
