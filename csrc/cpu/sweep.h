// Scoring a chunk of rows against the catalog, one tile of items at a time. A tile is laid out
// [item, row], so that maxima and sums over items are plain vector operations.
#pragma once

#include <cmath>
#include <vector>

#include "exclusions.h"
#include "product.h"
#include "table.h"

namespace fastrec {
namespace {

constexpr Index kTile = 16 * kBlockRows;

// Of value(0) ... value(count - 1).
template <class Value>
double log_sum_exp(Index count, Value value) {
  double high = std::numeric_limits<double>::lowest(), total = 0;
  for (Index i = 0; i < count; ++i) high = std::max<double>(high, value(i));
  for (Index i = 0; i < count; ++i) total += std::exp(value(i) - high);
  return high + std::log(total);
}

// Some rows of the batch, ready to be scored.
struct Chunk {
  const Index* rows;
  const Index size, columns;
  const Index stride;  // between a tile's items: an odd number of cache lines, to use every set
  const Packed hidden;
  const Exclusions excluded;

  Chunk(const Catalog& catalog, const Index* rows, Index size)
      : rows(rows),
        size(size),
        columns(round_up(size, kLanes)),
        stride(round_up(columns, 16) | 16),
        hidden(Packed::of_columns(
            catalog.width, size, [&](Index r) { return catalog.hidden + rows[r] * catalog.width; },
            in_pairs(catalog))),
        excluded(catalog.exclude, rows, size) {}
};

inline int sweep_threads(const Table& table, Index rows, int threads) {
  const double work = 1.0 * round_up(std::min(rows, kChunk), kLanes) * table.items * table.width;
  return std::min<Index>(useful_threads(threads, work), ceil_div(table.items, kTile));
}

// One thread's share of the catalog, and its current tile.
class Sweep {
 public:
  const Index begin, end;
  Index first = 0, count = 0;
  const float* weight = nullptr;  // the tile's rows of the table, in float32
  Buffer scores;
  Buffer peaks;  // like `scores`, with a row for each block of kBlockRows items

  // Shares start at multiples of `unit`.
  Sweep(const Catalog& catalog, const Chunk& chunk, int share, int shares, Index unit = kTile)
      : begin(ceil_div(catalog.items, unit) * share / shares * unit),
        end(std::min(catalog.items, ceil_div(catalog.items, unit) * (share + 1) / shares * unit)),
        scores(kTile * chunk.stride),
        peaks(kTile / kBlockRows * chunk.stride),
        catalog_(catalog),
        chunk_(chunk),
        widened_(catalog.format == Format::float32 ? 0 : kTile * catalog.width),
        paired_(in_pairs(catalog) ? kTile * halved(catalog.width) : 0),
        max_(chunk.columns, std::numeric_limits<float>::lowest()),
        total_(chunk.columns) {}

  void move_to(Index item) {
    first = item;
    count = std::min(kTile, end - item);
    if (catalog_.format == Format::float32) {
      weight = static_cast<const float*>(catalog_.weight) + first * catalog_.width;
    } else {
      copy_rows(catalog_, first, count, widened_);
      weight = widened_;
    }
  }

  Ahead next_weights() const {
    return {row_of(catalog_, first + count),
            std::min(kTile, end - first - count) * row_bytes(catalog_)};
  }

  void score(Ahead also = {}) {
    const float* bias = catalog_.bias ? catalog_.bias + first : nullptr;
    const Index depth = chunk_.hidden.depth();
    if (in_pairs(catalog_))
      pair_columns(
          count, catalog_.width, [&](Index i) { return weight + i * catalog_.width; }, paired_);
    product(count, chunk_.columns / kLanes, depth,
            {in_pairs(catalog_) ? paired_ : weight, depth, 1}, chunk_.hidden.from(0),
            {scores, chunk_.stride, false, bias, peaks}, next_weights(), also);
    if (chunk_.excluded.are_bits()) return mask_blocks();
    chunk_.excluded.among(first, count, [&](Index item, Index r) {
      const Index block = item / kBlockRows, stride = chunk_.stride;
      float* column = scores + r;
      column[item * stride] = -kInfinity;
      peaks[block * stride + r] =
          peak<float>(std::min<Index>(kBlockRows, count - block * kBlockRows),
                      [&](Index i) { return column[(block * kBlockRows + i) * stride]; });
    });
  }

  // Adds the tile to each row's running log-sum-exp. Unless `keep` is null, it gets the shift of
  // each row and then exp(score - shift) of each item, as [1 + count, columns].
  void accumulate(float* keep) {
    const Index columns = chunk_.columns, stride = chunk_.stride, items = count;
    for (Index c = 0; c < columns; c += kPanel) {
      with_constant<kBlockVecs>((columns - c) / kLanes, [&](auto vecs) {
        constexpr int kVecs = decltype(vecs)::value;
        const float* tile = scores + c;
        Vec high[kVecs], sums[kVecs] = {};
        for (int j = 0; j < kVecs; ++j) high[j] = vec(max_ + c + j * kLanes);
        for (Index i = 0; i < ceil_div(items, kBlockRows); ++i) {
          for (int j = 0; j < kVecs; ++j)
            high[j] = larger(vec(peaks + c + i * stride + j * kLanes), high[j]);
        }
        for (Index i = 0; i < items; ++i) {
          for (int j = 0; j < kVecs; ++j) {
            const Vec e = exp(vec(tile + i * stride + j * kLanes) - high[j]);
            sums[j] += e;
            if (keep) vec(keep + (1 + i) * columns + c + j * kLanes) = e;
          }
        }
        for (int j = 0; j < kVecs; ++j) {
          const Index at = c + j * kLanes;
          const Vec shrink = exp(vec(max_ + at) - high[j]);
          for (Index l = 0; l < kLanes; ++l)
            total_[at + l] = total_[at + l] * shrink[l] + sums[j][l];
          vec(max_ + at) = high[j];
          if (keep) vec(keep + at) = high[j];
        }
      });
    }
  }

  // One row's log-sum-exp over this share.
  double lse(Index column) const { return max_[column] + std::log(total_[column]); }

  static std::vector<Sweep> split(const Catalog& catalog, const Chunk& chunk, int shares) {
    std::vector<Sweep> sweeps;
    sweeps.reserve(shares);
    for (int i = 0; i < shares; ++i) sweeps.emplace_back(catalog, chunk, i, shares);
    return sweeps;
  }

 private:
  void mask_blocks() {
    for (Index begin = 0, stride = chunk_.stride; begin < count; begin += kBlockRows) {
      const Index items = std::min<Index>(kBlockRows, count - begin);
      for (Index c = 0; c < chunk_.columns; c += kLanes) {
        const auto x = [&](Index i) -> Vec& { return vec(scores + (begin + i) * stride + c); };
        for (Index i = 0; i < items; ++i)
          x(i) = chunk_.excluded.lanes(first + begin + i, c) ? splat(-kInfinity) : x(i);
        vec(peaks + begin / kBlockRows * stride + c) = peak<Vec>(items, x);
      }
    }
  }

  const Catalog& catalog_;
  const Chunk& chunk_;
  Buffer widened_, paired_, max_;
  std::vector<double> total_;
};

}  // namespace
}  // namespace fastrec
