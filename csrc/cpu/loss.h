// The masked softmax loss and its gradients. For each chunk of rows, a first sweep finds the
// log-sum-exp and a second the gradients. Tiles that fit in `keep_bytes` are not scored again.
#pragma once

#include "gradients.h"
#include "repeats.h"

namespace fastrec {
namespace {

// With fewer rows in a chunk, streaming the table and its gradient costs more than scoring twice.
constexpr Index kSmallestChunk = 48;
// A chunk shrinks to as few as kCachedChunk rows if that keeps its probabilities in the last cache.
constexpr Index kCacheBytes = 24 << 20;

class ChunkLoss {
 public:
  ChunkLoss(const Catalog& catalog, const Loss& loss, const Chunk& chunk, float* kept,
            Index kept_tiles, int threads)
      : catalog_(catalog),
        loss_(loss),
        chunk_(chunk),
        kept_(kept),
        kept_tiles_(kept_tiles),
        sweeps_(Sweep::split(catalog, chunk, threads)) {
    for (Index r = 0; r < chunk.size; ++r) {
      const Index target = loss.target[chunk.rows[r]];
      if (!chunk.excluded.hold(target, r)) targets_.emplace_back(target, r);
    }
    std::sort(targets_.begin(), targets_.end());
  }

  void forward() {
    Buffer picked(chunk_.size, -kInfinity);
    parallel(sweeps_.size(), [&](int share) {
      Sweep& sweep = sweeps_[share];
      for (Index item = sweep.begin; item < sweep.end; item += kTile) {
        sweep.move_to(item);
        sweep.score(kept_ahead(share, item));
        for_targets(sweep, [&](float score, Index r) { picked[r] = score; });
        sweep.accumulate(kept(share, item));
      }
    });
    for (Index r = 0; r < chunk_.size; ++r) {
      const double lse = log_sum_exp(sweeps_.size(), [&](Index i) { return sweeps_[i].lse(r); });
      loss_.lse[chunk_.rows[r]] = lse;
      loss_.nll[chunk_.rows[r]] += lse == -kInfinity ? kInfinity : lse - picked[r];
    }
  }

  void backward(bool add) {
    const Index columns = chunk_.columns;
    Buffer lse(columns, 0), scale(columns, 0);
    for (Index r = 0; r < chunk_.size; ++r) {
      if (loss_.lse[chunk_.rows[r]] == -kInfinity) continue;
      lse[r] = loss_.lse[chunk_.rows[r]];
      scale[r] = loss_.scale[chunk_.rows[r]];
    }
    ChunkGradients gradients(catalog_, chunk_, loss_.grads, sweeps_.size(), add);
    parallel(sweeps_.size(), [&](int share) {
      Sweep& sweep = sweeps_[share];
      for (Index item = sweep.begin; item < sweep.end; item += kTile) {
        sweep.move_to(item);
        score_gradients(sweep, kept(share, item), lse, scale);
        gradients.take(share, {item, sweep.count, sweep.weight, sweep.scores}, sweep.next_weights(),
                       kept_ahead(share, item + kTile));
      }
    });
    gradients.finish();
  }

 private:
  float* kept(int share, Index item) const {
    const Index tile = (item - sweeps_[share].begin) / kTile;
    if (tile >= kept_tiles_) return nullptr;
    return kept_ + (share * kept_tiles_ + tile) * (1 + kTile) * chunk_.columns;
  }

  Ahead kept_ahead(int share, Index item) const {
    const float* tile = kept(share, item);
    return {tile, tile ? 4 * (1 + kTile) * chunk_.columns : 0};
  }

  // Calls f(entry of the tile, column) for each target in the sweep's tile.
  template <class F>
  void for_targets(Sweep& sweep, F f) const {
    for (auto at =
             std::lower_bound(targets_.begin(), targets_.end(), std::pair(sweep.first, Index{0}));
         at != targets_.end() && at->first < sweep.first + sweep.count; ++at)
      f(sweep.scores[(at->first - sweep.first) * chunk_.stride + at->second], at->second);
  }

  // Leaves scale * (softmax - one-hot) in the sweep's tile.
  void score_gradients(Sweep& sweep, const float* kept, const float* lse,
                       const float* scale) const {
    const Index columns = chunk_.columns, stride = chunk_.stride, count = sweep.count;
    float* tile = sweep.scores;
    if (kept) {
      Vec factor[kChunk / kLanes];
      for (Index c = 0; c < columns; c += kLanes)
        factor[c / kLanes] = exp(vec(kept + c) - vec(lse + c)) * vec(scale + c);
      for (Index i = 0; i < count; ++i)
        for (Index c = 0; c < columns; c += kLanes)
          vec(tile + i * stride + c) = vec(kept + (1 + i) * columns + c) * factor[c / kLanes];
    } else {
      sweep.score();
      for (Index i = 0; i < count; ++i) {
        for (Index c = 0; c < columns; c += kLanes) {
          Vec& x = vec(tile + i * stride + c);
          x = exp(x - vec(lse + c)) * vec(scale + c);
        }
      }
    }
    for_targets(sweep, [&](float& entry, Index r) { entry -= scale[r]; });
  }

  const Catalog& catalog_;
  const Loss& loss_;
  const Chunk& chunk_;
  float* const kept_;
  const Index kept_tiles_;  // for each share
  std::vector<Sweep> sweeps_;
  std::vector<std::pair<Index, Index>> targets_;  // (item, column), sorted; none that is excluded
};

void loss_of_rows(const Catalog& catalog, const Loss& loss, const Index* rows, Index count,
                  int threads) {
  const bool gradients = loss.grads.any();
  const Index room = gradients && loss.nll ? loss.keep_bytes / 4 : 0;
  threads = sweep_threads(catalog, count, threads);
  const Index tiles = ceil_div(ceil_div(catalog.items, kTile), threads);
  const Index per_row = threads * tiles * (1 + kTile);
  const Index cached = std::max(kCachedChunk, kCacheBytes / 4 / per_row);
  const Index fitting = std::min(cached, room / per_row) / kPanel * kPanel;
  const Index most = room ? std::clamp(fitting, round_up(kSmallestChunk, kPanel), kChunk) : kChunk;
  const Index size =
      round_up(ceil_div(count, ceil_div(count, most)), count > most ? kPanel : kLanes);
  const Index kept_tiles = std::min(tiles, room / (threads * (1 + kTile) * size));
  const Buffer kept(threads * kept_tiles * (1 + kTile) * size);

  for (Index done = 0; done < count; done += size) {
    const Chunk chunk(catalog, rows + done, std::min(size, count - done));
    ChunkLoss step(catalog, loss, chunk, kept, kept_tiles, threads);
    if (loss.nll) step.forward();
    if (gradients) step.backward(done > 0);
  }
}

// For a catalog too short to share. Each thread sums a gradient of the table for itself.
void loss_by_rows(const Catalog& catalog, const Loss& loss, const std::vector<Index>& rows,
                  int threads) {
  const Index V = catalog.items, size = V * catalog.width, room = round_up(size + V, 16),
              count = rows.size();
  const Buffer sums((threads - 1) * room);
  parallel(threads, [&](int share) {
    Loss own = loss;
    if (share && own.grads.weight) own.grads.weight = sums + (share - 1) * room;
    if (share && own.grads.bias) own.grads.bias = sums + (share - 1) * room + size;
    const Index first = count * share / threads;
    loss_of_rows(catalog, own, rows.data() + first, count * (share + 1) / threads - first, 1);
  });
  for (const float* other = sums; other < sums + (threads - 1) * room; other += room) {
    for (Index i = 0; loss.grads.weight && i < size; ++i) loss.grads.weight[i] += other[i];
    for (Index i = 0; loss.grads.bias && i < V; ++i) loss.grads.bias[i] += other[size + i];
  }
}

void loss(const Catalog& catalog, const Loss& loss, int threads) {
  std::vector<char> wanted(catalog.rows);
  for (Index r = 0; r < catalog.rows; ++r) {
    const Index target = loss.target[r];
    const bool valid =
        target >= 0 && target < catalog.items && is_valid(catalog.exclude, r, catalog.items);
    wanted[r] = valid && target != loss.ignored;
    if (loss.nll) loss.nll[r] = valid || target == loss.ignored ? 0 : std::nanf("");
    if (loss.nll) loss.lse[r] = 0;
  }
  if (loss.grads.hidden) std::fill_n(loss.grads.hidden, catalog.rows * catalog.width, 0.f);
  if (loss.gate)
    repeat_loss({catalog.rows, catalog.items, catalog.exclude, loss.repeat_scores, loss.gate}, loss,
                wanted, threads);
  std::vector<Index> rows;
  for (Index r = 0; r < catalog.rows; ++r)
    if (wanted[r]) rows.push_back(r);
  const Index count = rows.size();
  if (loss.grads.weight) prefer_huge_pages(loss.grads.weight, catalog.items * catalog.width);
  if (count == 0) return clear_items(loss.grads, catalog.items, catalog.width);

  const int shares = std::min<Index>(
      useful_threads(threads, 3.0 * count * catalog.items * catalog.width), count / kPanel);
  if (shares > 1 && catalog.items < 4 * kTile * shares &&
      shares * catalog.items * catalog.width <= 1 << 20)
    return loss_by_rows(catalog, loss, rows, shares);
  loss_of_rows(catalog, loss, rows.data(), count, threads);
}

}  // namespace
}  // namespace fastrec
