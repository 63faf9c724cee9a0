// Sorting without the mispredicted branches of comparisons.
#pragma once

#include <vector>

#include "runtime.h"

namespace fastrec {
namespace {

// By key(value), which lies in [0, limit). Values with equal keys must already be in order.
template <class T, class Key>
void sort_by(std::vector<T>& values, Index limit, Key key) {
  if (values.size() < 128) return std::sort(values.begin(), values.end());
  std::vector<T> moved(values.size());
  for (int shift = 0; (limit - 1) >> shift; shift += 8) {
    Index starts[257] = {};
    for (const T& value : values) ++starts[(key(value) >> shift & 255) + 1];
    for (int i = 0; i < 256; ++i) starts[i + 1] += starts[i];
    for (const T& value : values) moved[starts[key(value) >> shift & 255]++] = value;
    values.swap(moved);
  }
}

constexpr Index kFewValues = 6 * kLanes;

// Up to kFewValues distinct values, largest first: each goes to the count of those above it.
inline void sort_few(std::uint64_t* values, Index count) {
  constexpr Index kWords = kLanes / 2;
  using Words = std::int64_t __attribute__((vector_size(4 * kLanes), aligned(8)));
  std::int64_t keys[kFewValues] = {};
  for (Index i = 0; i < count; ++i) keys[i] = values[i] ^ 1ull << 63;
  for (Index first = 0; first < count; first += kWords) {
    Words own, places{};
    std::memcpy(&own, keys + first, sizeof own);
    for (Index i = 0; i < count; ++i) places -= own < keys[i];
    for (Index l = 0; l < std::min(kWords, count - first); ++l)
      values[places[l]] = own[l] ^ 1ull << 63;
  }
}

}  // namespace
}  // namespace fastrec
