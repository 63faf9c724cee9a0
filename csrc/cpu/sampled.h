// Ranking losses over sampled items, with their gradients. Each thread keeps the scores of its
// share of the items, [item, row], through three passes: maxima, sums and slopes.
#pragma once

#include "gradients.h"
#include "ranking.h"

namespace fastrec {
namespace {

// The sampled rows, copied side by side a tile at a time, just before they are first scored.
class SampledRows {
 public:
  const Buffer weight, offsets;

  SampledRows(const Catalog& catalog, const Sampled& args)
      : weight(args.count * catalog.width), offsets(args.count), catalog_(catalog), args_(args) {}

  const float* source(Index i) const {
    return static_cast<const float*>(catalog_.weight) + args_.places[i] * catalog_.width;
  }

  float offset(Index i) const {
    return (catalog_.bias ? catalog_.bias[args_.places[i]] : 0) -
           (args_.log_q ? args_.log_q[i] : 0);
  }

  void gather(Index first, Index count) const {
    for (Index i = first; i < first + count; ++i) offsets[i] = offset(i);
    for (Index i = first; i < first + count; ++i)
      std::copy_n(source(i), catalog_.width, weight + i * catalog_.width);
  }

  Ahead sources(Index first) const {
    const Index bytes = row_bytes(catalog_);
    return {catalog_.weight, std::min(kTile, args_.count - first) * bytes, args_.places + first,
            bytes};
  }

  Ahead copies(Index first) const {
    return {weight + first * catalog_.width,
            std::min(kTile, args_.count - first) * row_bytes(catalog_)};
  }

 private:
  const Catalog& catalog_;
  const Sampled& args_;
};

template <RankingLoss Kind>
class ChunkRanking {
 public:
  ChunkRanking(const Catalog& catalog, const Sampled& args, const SampledRows& table,
               const Chunk& chunk, int shares, bool is_first)
      : catalog_(catalog),
        args_(args),
        chunk_(chunk),
        table_(table),
        shares_(shares),
        is_first_(is_first),
        scores_((args.count - args.first) * chunk.stride),
        positives_(chunk.columns, 0),
        highs_(shares * chunk.columns, std::numeric_limits<float>::lowest()),
        sums_(shares * chunk.columns),
        rows_(chunk.size) {}

  void forward() {
    parallel(shares_, [&](int share) {
      score_positives(share);
      for_tiles(share, [&](Index first, Index count) { score(share, first, count); });
    });
    const Index columns = chunk_.columns;
    for (Index i = columns; i < shares_ * columns; ++i)
      highs_[i % columns] = std::max(highs_[i % columns], highs_[i]);
    for (Index c = 0; c < columns; c += kLanes)
      vec(positives_ + c) = activated(args_.ranking, vec(positives_ + c));
    parallel(shares_, [&](int share) {
      for_tiles(share, [&](Index first, Index count) { accumulate(share, first, count); });
    });
    for (Index r = 0; r < chunk_.size; ++r) {
      Terms<double> total{};
      for (Index i = r; i < shares_ * columns; i += columns) total.add(sums_[i]);
      rows_[r] = row_loss(Kind, positives_[r], highs_[r], total);
      args_.losses[chunk_.rows[r]] = rows_[r].loss;
    }
  }

  void backward() {
    const Index columns = chunk_.columns;
    Buffer factors(4 * columns, 0);
    for (Index r = 0; r < chunk_.size; ++r) {
      const Terms<double>& f = rows_[r].factors;
      const double four[] = {f.weight, f.value, f.pull, f.rest};
      for (int i = 0; i < 4; ++i) factors[i * columns + r] = four[i] * args_.scale[chunk_.rows[r]];
    }
    ChunkGradients gradients(catalog_, chunk_, args_.grads, shares_, !is_first_);
    parallel(shares_, [&](int share) {
      for_tiles(share, [&](Index first, Index count) {
        to_slopes(first, count, factors);
        gradients.take(share, {first, count, table_.weight + first * catalog_.width, tile(first)},
                       table_.copies(first + count));
      });
    });
    gradients.finish();
    for (Index r = 0; r < chunk_.size; ++r) add_positive(r);
  }

 private:
  template <class F>
  void for_tiles(int share, F f) const {
    const Index count = args_.count - args_.first;
    const Index end = args_.first + count * (share + 1) / shares_;
    for (Index first = args_.first + count * share / shares_; first < end; first += kTile)
      f(first, std::min(kTile, end - first));
  }

  float* tile(Index first) const { return scores_ + (first - args_.first) * chunk_.stride; }

  Pairs<Kind> pairs(Index column) const {
    return {vec(positives_ + column), vec(highs_ + column), args_.ranking.regularization};
  }

  void score_positives(int share) {
    const Index width = catalog_.width;
    for (Index r = chunk_.size * share / shares_; r < chunk_.size * (share + 1) / shares_; ++r) {
      const Index row = chunk_.rows[r];
      Vec total{};
      for (Index d = 0; d < width; d += kLanes)
        total += load(catalog_.hidden + row * width + d, width - d) *
                 load(table_.source(row) + d, width - d);
      positives_[r] = sum(total) + table_.offset(row);
    }
  }

  // Leaves the activated scores, and -inf for what is no negative.
  void score(int share, Index first, Index count) {
    const Index stride = chunk_.stride, columns = chunk_.columns;
    float* scores = tile(first);
    if (is_first_) table_.gather(first, count);
    product(count, columns / kLanes, catalog_.width,
            {table_.weight + first * catalog_.width, catalog_.width, 1}, chunk_.hidden.from(0),
            {scores, stride, false, table_.offsets + first},
            is_first_ ? table_.sources(first + count) : Ahead{}, table_.copies(first + count));
    for (Index i = 0; i < count; ++i) {
      const Index item = args_.items[first + i];
      if (item < 0) std::fill_n(scores + i * stride, columns, -kInfinity);
      chunk_.excluded.among(item, 1, [&](Index, Index r) { scores[i * stride + r] = -kInfinity; });
    }
    for (Index r = 0; r < chunk_.size; ++r)
      if (const Index own = chunk_.rows[r] - first; own >= 0 && own < count)
        scores[own * stride + r] = -kInfinity;
    const Ranking ranking = args_.ranking;
    for (Index c = 0; c < columns; c += kLanes) {
      Vec high = vec(highs_ + share * columns + c);
      for (Index i = 0; i < count; ++i) {
        Vec& x = vec(scores + i * stride + c);
        x = x == -kInfinity ? x : activated(ranking, x);
        high = x > high ? x : high;
      }
      vec(highs_ + share * columns + c) = high;
    }
  }

  void accumulate(int share, Index first, Index count) {
    for (Index c = 0; c < chunk_.columns; c += kLanes) {
      const Pairs<Kind> rows = pairs(c);
      const float* scores = tile(first) + c;
      VecTerms t{};
      for (Index i = 0; i < count; ++i) t.add(rows.terms(vec(scores + i * chunk_.stride)));
      for (Index l = 0; l < kLanes; ++l)
        sums_[share * chunk_.columns + c + l].add(
            {t.weight[l], t.value[l], t.pull[l], t.penalty[l], 0});
    }
  }

  void to_slopes(Index first, Index count, const float* factors) {
    const Index columns = chunk_.columns, stride = chunk_.stride;
    const Ranking ranking = args_.ranking;
    for (Index c = 0; c < columns; c += kLanes) {
      const Pairs<Kind> rows = pairs(c);
      const float* f = factors + c;
      const Vec weight = vec(f), value = vec(f + columns), pull = vec(f + 2 * columns),
                rest = vec(f + 3 * columns);
      float* scores = tile(first) + c;
      for (Index i = 0; i < count; ++i) {
        Vec& x = vec(scores + i * stride);
        const VecTerms t = rows.terms(x);
        const Vec slope = t.weight * weight + t.value * value + t.pull * pull + t.rest * rest;
        x = x == -kInfinity ? Vec{} : slope * activation_slope(ranking, x);
      }
    }
  }

  void add_positive(Index r) const {
    const Index row = chunk_.rows[r], width = catalog_.width, at = row * width;
    const float slope = rows_[r].positive_slope * args_.scale[row] *
                        activation_slope(args_.ranking, splat(positives_[r]))[0];
    const Gradients& out = args_.grads;
    const float* own = table_.source(row);
    for (Index d = 0; out.hidden && d < width; ++d) out.hidden[at + d] += slope * own[d];
    for (Index d = at; out.weight && d < at + width; ++d)
      out.weight[d] += slope * catalog_.hidden[d];
    if (out.bias) out.bias[row] += slope;
  }

  const Catalog& catalog_;
  const Sampled& args_;
  const Chunk& chunk_;
  const SampledRows& table_;
  const int shares_;
  const bool is_first_;  // of the batch's chunks
  Buffer scores_, positives_;
  Buffer highs_;  // [share, row]; after the first pass, share 0 has the maxima of all
  std::vector<Terms<double>> sums_;  // [share, row]
  std::vector<RowLoss> rows_;
};

void sampled(const Catalog& catalog, const Sampled& args, int threads) {
  std::vector<Index> rows;
  for (Index r = 0; r < catalog.rows; ++r) {
    if (args.items[r] >= 0) {
      rows.push_back(r);
    } else if (args.grads.hidden) {
      std::fill_n(args.grads.hidden + r * catalog.width, catalog.width, 0.f);
    }
  }
  const Index count = rows.size();
  clear_items(args.grads, count ? args.first : args.count, catalog.width);
  threads = sweep_threads({args.count, catalog.width, nullptr, catalog.format}, count, threads);
  const SampledRows table(catalog, args);
  for (Index done = 0; done < count; done += kCachedChunk) {
    const Chunk chunk(catalog, rows.data() + done, std::min(kCachedChunk, count - done));
    with_constant<kRankingLosses>(static_cast<int>(args.ranking.loss) + 1, [&](auto n) {
      ChunkRanking<static_cast<RankingLoss>(decltype(n)::value - 1)> step(
          catalog, args, table, chunk, threads, done == 0);
      step.forward();
      if (args.grads.any()) step.backward();
    });
  }
}

}  // namespace
}  // namespace fastrec
