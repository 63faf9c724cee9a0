// bfloat16 products. Two entries along a product's depth share the room of one float, and one
// instruction multiplies both. Entry i is paired with entry i + half, in both operands.
#pragma once

#include <algorithm>

#include "simd.h"

namespace fastrec {
namespace {

#if defined(__AVX512BF16__)
constexpr bool kHasPairs = true;

inline Vec paired(Vec a, Vec b) {
  const Bits lanes = __builtin_convertvector(lane_numbers(), Bits);
  const Bits order = lanes | (lanes + kLanes) << 16;
  return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(b, a));
}

inline Vec add_pairs(Vec total, Vec a, Vec b) {
  // Left to order these itself, GCC puts those that depend on each other side by side.
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
}
#else
constexpr bool kHasPairs = false;
inline Vec paired(Vec, Vec) { __builtin_unreachable(); }
inline Vec add_pairs(Vec, Vec, Vec) { __builtin_unreachable(); }
#endif

inline bool in_pairs(const Catalog& catalog) { return kHasPairs && catalog.bfloat16_products; }

constexpr Index halved(Index count) { return ceil_div(count, 2); }

// From rows line(i) of `width` entries, to [rows, halved(width)].
template <class Line>
void pair_columns(Index rows, Index width, Line line, float* out) {
  const Index half = halved(width);
  for (Index i = 0; i < rows; ++i)
    for (Index d = 0; d < half; d += kLanes)
      store(out + i * half + d, half - d,
            paired(load(line(i) + d, half - d), load(line(i) + half + d, width - half - d)));
}

// Likewise to [halved(rows), width], with `stride` between rows.
template <class Line>
void pair_rows(Index rows, Index width, Line line, float* out, Index stride) {
  const Index half = halved(rows);
  for (Index i = 0; i < half; ++i)
    for (Index d = 0; d < width; d += kLanes)
      store(out + i * stride + d, width - d,
            paired(load(line(i) + d, width - d),
                   i + half < rows ? load(line(i + half) + d, width - d) : Vec{}));
}

}  // namespace
}  // namespace fastrec
