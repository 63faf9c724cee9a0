// Scores for too few rows to fill a vector, and for single (row, item) pairs.
#pragma once

#include <vector>

#include "product.h"
#include "table.h"

namespace fastrec {
namespace {

// Whether lanes along the width, which must be summed in the end, beat lanes along the rows.
inline bool is_few(Index rows, Index width) {
  return width >= kLanes && 5 * rows * (width / kLanes + 8) < 6 * width;
}

// out(n, query(n) @ item(n)) for n < N, with lanes along the width. The last vector of a row
// overlaps the one before, to stay inside the row.
template <int N, class Query, class Item, class Out>
[[gnu::always_inline]] inline void dots(Index width, Query query, Item item, Out out) {
  Vec total[N] = {};
  Index d = 0;
  for (; d + kLanes <= width; d += kLanes) {
#pragma GCC unroll 12
    for (int n = 0; n < N; ++n) total[n] += vec(query(n) + d) * to_vec(item(n) + d);
  }
  if (d < width) {
    const Index last = width - kLanes;
    const auto fresh = lane_numbers() >= static_cast<float>(d - last);
#pragma GCC unroll 12
    for (int n = 0; n < N; ++n)
      total[n] += (fresh ? vec(query(n) + last) : Vec{}) * (fresh ? to_vec(item(n) + last) : Vec{});
  }
#pragma GCC unroll 12
  for (int n = 0; n < N; ++n) out(n, sum(total[n]));
}

// scores[r * stride + i] = hidden[r] @ item first + i. It walks four runs of items side by side,
// which the hardware's prefetcher serves faster than one run, with or without hints.
[[gnu::noinline]] void score_few(const Table& table, const float* hidden, Index rows, Index first,
                                 Index count, float* scores, Index stride) {
  constexpr int kRuns = 4, kRows = 3;
  const Index width = table.width, run = ceil_div(count, kRuns);
  with_entries(table, [&](auto* entries) {
    for (Index i = 0; i < run; ++i) {
      Index at[kRuns];
      for (int n = 0; n < kRuns; ++n) at[n] = std::min(i + n * run, count - 1);
      for (Index r = 0; r < rows; r += kRows) {
        with_constant<kRows>(rows - r, [&](auto some) {
          dots<kRuns* decltype(some)::value>(
              width, [&](int n) { return hidden + (r + n / kRuns) * width; },
              [&](int n) { return entries + (first + at[n % kRuns]) * width; },
              [&](int n, float x) { scores[(r + n / kRuns) * stride + at[n % kRuns]] = x; });
        });
      }
    }
  });
}

struct Pair {
  std::int32_t row, item;
};

inline void fetch_item(const Table& table, Index item) {
  Ahead{row_of(table, item), row_bytes(table) + 63}.fetch(1024);
}

// Rounded as in `product`: once where the hardware can, else twice.
inline float multiply_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// Calls out(pair, score) in order. A score has the bits that a sweep gives it: `score_few`'s if
// `few`, else `product`'s.
template <class Out>
void score_pairs(const Catalog& catalog, const float* hidden, bool few,
                 const std::vector<Pair>& pairs, Out out) {
  constexpr int kPairs = 6;
  const Index width = catalog.width, count = pairs.size();
  with_entries(catalog, [&](auto* entries) {
    for (Index i = 0; i < count; i += kPairs) {
      const float* queries[kPairs];
      decltype(entries) items[kPairs];
      float scores[kPairs];
      for (int n = 0; n < kPairs; ++n) {
        const Pair pair = pairs[std::min(i + n, count - 1)];
        queries[n] = hidden + pair.row * width;
        items[n] = entries + pair.item * width;
        if (i + 2 * kPairs + n < count) fetch_item(catalog, pairs[i + 2 * kPairs + n].item);
      }
      if (few) {
        dots<kPairs>(
            width, [&](int n) { return queries[n]; }, [&](int n) { return items[n]; },
            [&](int n, float x) { scores[n] = x; });
      } else {
        float total[kPairs] = {};
        for (Index d = 0; d < width; ++d) {
#pragma GCC unroll 6
          for (int n = 0; n < kPairs; ++n)
            total[n] = multiply_add(to_float(items[n][d]), queries[n][d], total[n]);
        }
        std::copy_n(total, kPairs, scores);
      }
      for (Index n = 0; n < std::min<Index>(kPairs, count - i); ++n) {
        const Pair pair = pairs[i + n];
        out(pair, catalog.bias ? scores[n] + catalog.bias[pair.item] : scores[n]);
      }
    }
  });
}

}  // namespace
}  // namespace fastrec
