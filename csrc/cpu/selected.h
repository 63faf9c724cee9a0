// The three partial derivatives of the sum of values[b, a, e] weight[chosen[b, a], e, d] x[b, d].
#pragma once

#include "runtime.h"

namespace fastrec {
namespace {

constexpr Index kStrip = 4;  // vectors of a row that stay in registers

// Calls visit(place among `values`, offset in `weight`) for row b's blocks with first <= k < last.
template <class Visit>
[[gnu::always_inline]] inline void each_row(const Selected& s, Index b, Index first, Index last,
                                            Visit visit) {
  for (Index a = b * s.count; a < (b + 1) * s.count; ++a)
    if (const Index k = s.chosen[a]; k >= first && k < last)
      for (Index e = 0; e < s.depth; ++e) visit(a * s.depth + e, (k * s.depth + e) * s.width);
}

// Calls strip(first column, floats left, whole) with a compile-time `whole` for full strips.
template <class Strip>
[[gnu::always_inline]] inline void each_strip(Index width, Strip strip) {
  Index d = 0;
  for (; d + kStrip * kLanes <= width; d += kStrip * kLanes)
    strip(d, kStrip * kLanes, std::integral_constant<Index, kStrip>());
  for (; d < width; d += kLanes) strip(d, width - d, std::integral_constant<Index, 1>());
}

void selected_dots(const Selected s, Index b, float* out) {
  std::fill_n(out + b * s.count * s.depth, s.count * s.depth, 0.f);
  each_strip(s.width, [&](Index d, Index left, auto n) {
    Vec x[n];
    for (Index i = 0; i < n; ++i) x[i] = load(s.x + b * s.width + d + i * kLanes, left);
    each_row(s, b, 0, s.blocks, [&](Index place, Index row) {
      Vec total{};
      for (Index i = 0; i < n; ++i) total += x[i] * load(s.weight + row + d + i * kLanes, left);
      out[place] += sum(total);
    });
  });
}

void selected_sums(const Selected s, Index b, float* out) {
  each_strip(s.width, [&](Index d, Index left, auto n) {
    Vec total[n] = {};
    each_row(s, b, 0, s.blocks, [&](Index place, Index row) {
      for (Index i = 0; i < n; ++i)
        total[i] += s.values[place] * load(s.weight + row + d + i * kLanes, left);
    });
    for (Index i = 0; i < n; ++i) store(out + b * s.width + d + i * kLanes, left, total[i]);
  });
}

void selected_outer(const Selected s, Index first, Index last, float* out) {
  std::fill(out + first * s.depth * s.width, out + last * s.depth * s.width, 0.f);
  for (Index b = 0; b < s.rows; ++b)
    each_strip(s.width, [&](Index d, Index left, auto n) {
      Vec x[n];
      for (Index i = 0; i < n; ++i) x[i] = load(s.x + b * s.width + d + i * kLanes, left);
      each_row(s, b, first, last, [&](Index place, Index row) {
        const float value = s.values[place];
        for (Index i = 0; i < n; ++i) {
          float* at = out + row + d + i * kLanes;
          store(at, left, load(at, left) + value * x[i]);
        }
      });
    });
}

// Each thread takes some rows, and some blocks of the weight's gradient: any count gives equal
// bits.
void selected(const Selected& s, float* by_x, float* by_values, float* by_weight, int threads) {
  threads = useful_threads(threads, 4.0 * s.rows * s.count * s.depth * s.width);
  parallel(threads, [&](int part) {
    for (Index b = s.rows * part / threads; b < s.rows * (part + 1) / threads; ++b) {
      if (by_x) selected_sums(s, b, by_x);
      if (by_values) selected_dots(s, b, by_values);
    }
    if (by_weight)
      selected_outer(s, s.blocks * part / threads, s.blocks * (part + 1) / threads, by_weight);
  });
}

}  // namespace
}  // namespace fastrec
