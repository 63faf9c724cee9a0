// Sums of products of bytes: in 32 bits where one instruction does that, else in pairs of 16.
#pragma once

#include "simd.h"

namespace fastrec {
namespace {

#if defined(__AVX512VNNI__)

constexpr bool kWideSums = true;
constexpr float kLargestSignedByte = 127;
using Sums = Ints;

// `sums` plus the unsigned bytes of `a` times the signed bytes of `b`. In assembly, because the
// compiler regroups integer sums until they spill.
inline Sums plus_products(Sums sums, Bits a, Bits b) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// A lane of sums that holds `low` for bytes 0 and 1, and `high` for bytes 2 and 3.
inline std::uint32_t starting_sum(std::int32_t low, std::int32_t high) { return low + high; }

// In each lane, the sum over all four bytes.
inline Ints totals(Sums x) { return x; }

#else

constexpr bool kWideSums = false;
constexpr float kLargestSignedByte = 64;  // two products with 255 must not saturate 16 bits
using Sums = std::uint16_t __attribute__((vector_size(4 * kLanes), aligned(4)));

inline Sums plus_products(Sums sums, Bits a, Bits b) {
#if defined(__AVX2__)
  Sums products;
  asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
               : "+v"(sums), "=&v"(products)
               : "v"(a), "v"(b));
#else
  using Shorts = std::int16_t __attribute__((vector_size(4 * kLanes), aligned(4)));
  const Shorts low = (Shorts)((Sums)b << 8) >> 8, high = (Shorts)b >> 8;
  sums += ((Sums)a & 0xff) * (Sums)low + ((Sums)a >> 8) * (Sums)high;
#endif
  return sums;
}

inline std::uint32_t starting_sum(std::uint32_t low, std::uint32_t high) {
  return (low & 0xffff) | high << 16;
}

inline Ints totals(Sums x) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
#else
  return ((Ints)((Bits)x << 16) >> 16) + ((Ints)x >> 16);
#endif
}

#endif

}  // namespace
}  // namespace fastrec
