// Reading an item table of any format as float32.
#pragma once

#include "simd.h"

namespace fastrec {
namespace {

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

// From 16 bits in the low half of an integer, or of each lane of a vector.
template <class Float, class Int>
inline Float from_bits(BFloat16, Int half) {
  return bit_cast<Float>(half << 16);
}

template <class Float, class Int>
inline Float from_bits(Float16, Int half) {
  const Int magnitude = (half & 0x7fff) << 13, sign = (half & 0x8000) << 16;
  const auto finite = bit_cast<Int>(bit_cast<Float>(magnitude) * 0x1p112f);
  return bit_cast<Float>(sign | ((half & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : finite));
}

inline float to_float(float x) { return x; }

template <class Half>
inline float to_float(Half x) {
  return from_bits<float>(x, static_cast<std::uint32_t>(x));
}

inline Vec to_vec(const float* p) { return vec(p); }

template <class Half>
inline Vec to_vec(const Half* p) {
  Bits bits;
  for (Index l = 0; l < kLanes; ++l) bits[l] = static_cast<std::uint16_t>(p[l]);
  return from_bits<Vec>(*p, bits);
}

// Calls f with a pointer of the table's own type.
template <class F>
inline void with_entries(const Table& table, F f) {
  if (table.format == Format::float32) return f(static_cast<const float*>(table.weight));
  if (table.format == Format::bfloat16) return f(static_cast<const BFloat16*>(table.weight));
  f(static_cast<const Float16*>(table.weight));
}

inline Index row_bytes(const Table& table) {
  return table.width * (table.format == Format::float32 ? 4 : 2);
}

inline const char* row_of(const Table& table, Index item) {
  return static_cast<const char*>(table.weight) + item * row_bytes(table);
}

inline void copy_rows(const Table& table, Index first, Index count, float* out) {
  const Index size = count * table.width;
  with_entries(table, [&](auto* entries) {
    entries += first * table.width;
    for (Index i = 0; i < size; ++i) out[i] = to_float(entries[i]);
  });
}

}  // namespace
}  // namespace fastrec
