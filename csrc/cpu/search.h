// One thread's search of its share of the catalog. A score is looked at only if it beats its row's
// k-th best so far.
#pragma once

#include <optional>

#include "screen.h"
#include "shortlists.h"
#include "sweep.h"

namespace fastrec {
namespace {

// Shares and stretches start at multiples of this: whole tiles, and whole panels of codes.
constexpr Index kStretch = 2 * kTile;
static_assert(kStretch % kCodePadding == 0 && kCodePadding % kPanel == 0);

// Rough cycles, to judge whether screening pays.
struct Costs {
  double sweep, survivor;  // of an item for all rows, and of one pair

  Costs(const Catalog& catalog, Index rows)
      : sweep(std::max(row_bytes(catalog) / 8.0, 0.5 * rows * catalog.width / kLanes)),
        survivor(150.0 + catalog.width) {}

  // Until this many items are swept, a floor lets too many through.
  Index warm_up(Index rows, Index k) const {
    return round_up(std::min(4.0 * rows * k * survivor / sweep, 1e15), kStretch);
  }
};

class Search {
 public:
  Shortlists lists;

  Search(const Catalog& catalog, const TopK& args, const Chunk& chunk,
         const std::vector<RowFilter>& filters, int share, int shares)
      : lists(filters, args.k),
        catalog_(catalog),
        args_(args),
        chunk_(chunk),
        filters_(filters),
        hidden_(catalog.hidden + chunk.rows[0] * catalog.width),
        few_(is_few(catalog.rows, catalog.width)),
        share_(share),
        shares_(shares),
        sweep_(catalog, chunk, share, shares, kStretch),
        few_sums_(chunk.size) {}

  // `queries` is null unless the share is to be screened.
  void run(const Queries* queries) {
    if (args_.filters.candidates) score_candidates();
    if (queries) return screen_where_it_pays(*queries);
    if (args_.gate || !args_.filters.candidates) exact(sweep_.begin, sweep_.end);
  }

  double lse(Index row) const {
    return few_ ? few_sums_[row].high + std::log(few_sums_[row].total) : sweep_.lse(row);
  }

 private:
  struct Sum {
    float high = std::numeric_limits<float>::lowest();
    double total = 0;  // of exp(score - high)
  };

  bool any_available(Index first, Index count) const {
    return !args_.filters.available || std::memchr(args_.filters.available + first, 1, count);
  }

  void exact(Index first, Index last) {
    for (Index item = first, step = few_ ? kStretch : kTile; item < last; item += step) {
      const Index count = std::min(step, last - item);
      const bool wanted = !args_.filters.candidates && any_available(item, count);
      if (!wanted && !args_.gate) continue;
      if (few_) {
        few_rows(item, count, wanted);
        continue;
      }
      sweep_.move_to(item);
      sweep_.score();
      if (wanted) collect();
      if (args_.gate) sweep_.accumulate(nullptr);
    }
  }

  // Offers the scores of the sweep's tile, skipping the blocks whose peak is below the floor.
  void collect() {
    static_assert(kTile / kBlockRows <= 32);
    const Index blocks = ceil_div(sweep_.count, kBlockRows), stride = chunk_.stride;
    const float *floor = lists.floor, *scores = sweep_.scores;
    std::uint32_t open = args_.filters.available ? 0 : ~0u;
    for (Index i = 0; args_.filters.available && i < sweep_.count; ++i)
      open |= std::uint32_t{args_.filters.available[sweep_.first + i]} << i / kBlockRows;
    for (Index c = 0; c < chunk_.columns; c += kLanes) {
      Bits reached{};  // bit b: block b's peak reaches the floor
      for (Index b = blocks - 1; b >= 0; --b)
        reached = reached + reached - (Bits)(vec(sweep_.peaks + b * stride + c) >= vec(floor + c));
      reached &= open;
      for (std::uint32_t rows = lanes_of(reached != 0); rows; rows &= rows - 1) {
        const Index r = c + __builtin_ctz(rows);
        if (r >= chunk_.size) break;
        for (std::uint32_t left = reached[r - c]; left; left &= left - 1) {
          const Index begin = __builtin_ctz(left) * kBlockRows;
          for (Index i = begin; i < std::min(begin + kBlockRows, sweep_.count); ++i)
            lists.offer(r, scores[i * stride + r], sweep_.first + i);
        }
      }
    }
  }

  void few_rows(Index first, Index count, bool wanted) {
    float tile[2 * kLanes][kStretch];  // `is_few` allows no more rows
    score_few(catalog_, hidden_, chunk_.size, first, count, tile[0], kStretch);
    for (Index r = 0; r < chunk_.size; ++r) {
      for (Index i = 0; catalog_.bias && i < count; ++i) tile[r][i] += catalog_.bias[first + i];
      std::fill(tile[r] + count, tile[r] + kStretch, -kInfinity);
    }
    chunk_.excluded.among(first, count, [&](Index i, Index r) { tile[r][i] = -kInfinity; });
    for (Index r = 0; r < chunk_.size; ++r) {
      const float* scores = tile[r];
      for (Index i = 0; wanted && i < kStretch; i += kLanes) {
        for (auto left = lanes_of(~(vec(scores + i) <= lists.floor[r])); left; left &= left - 1)
          lists.offer(r, scores[i + __builtin_ctz(left)], first + i + __builtin_ctz(left));
      }
      if (!args_.gate) continue;
      Sum& s = few_sums_[r];
      Vec highs = vec(scores);
      for (Index i = kLanes; i < kStretch; i += kLanes) highs = larger(vec(scores + i), highs);
      const float high = largest(highs);
      if (high > s.high) s = {high, s.total * std::exp(double{s.high} - high)};
      Vec total{};
      for (Index i = 0; i < kStretch; i += kLanes) total += exp(vec(scores + i) - s.high);
      s.total += sum(total);
    }
  }

  void score_candidates() {
    std::vector<Pair> pairs;
    for (Index r = 0; r < chunk_.size; ++r) {
      const std::vector<Index>& items = filters_[r].candidates.items;
      pairs.clear();
      for (auto i = items.size() * share_ / shares_; i < items.size() * (share_ + 1) / shares_; ++i)
        if (!chunk_.excluded.hold(items[i], r))
          pairs.push_back({std::int32_t(r), std::int32_t(items[i])});
      score_pairs(catalog_, hidden_, is_few(1, catalog_.width), pairs,
                  [&](Pair pair, float score) { lists.offer(r, score, pair.item); });
    }
  }

  // Sweeps at first and wherever the screen gives up, each time for as long as the share so far.
  void screen_where_it_pays(const Queries& queries) {
    const Costs costs(catalog_, chunk_.size);
    const Index warm_up = costs.warm_up(chunk_.size, args_.k);
    Screen screen(catalog_, args_, queries);
    for (Index item = sweep_.begin; item < sweep_.end;) {
      const Index last = std::min(sweep_.end, item + std::max(warm_up, item - sweep_.begin));
      lists.capacity = 2 * args_.k;
      exact(item, last);
      lists.capacity = args_.k + args_.k / 2 + 1;
      item = screen_from(last, screen, costs);
    }
  }

  // Screens until survivors have cost more than screening has saved. Returns where it stopped.
  Index screen_from(Index item, Screen& screen, const Costs& costs) {
    raise_floors(screen);
    // Likely survivors wait for one stretch, while their rows of the table are fetched. The others
    // wait much longer, and by then the floor has passed most of them.
    std::vector<Survivor> found, unlikely;
    std::vector<Pair> waiting, likely;
    const auto rescore = [&] {
      score_pairs(catalog_, hidden_, few_, waiting, [&](Pair pair, float score) {
        const float before = lists.floor[pair.row];
        lists.offer_out_of_order(pair.row, score, pair.item);
        if (lists.floor[pair.row] != before) screen.set_floor(pair.row, lists.floor[pair.row]);
      });
      waiting.clear();
    };
    const auto settle = [&](std::size_t room) {
      const auto beaten = [&](Survivor x) { return screen.is_beaten(x); };
      unlikely.erase(std::remove_if(unlikely.begin(), unlikely.end(), beaten), unlikely.end());
      if (unlikely.size() <= room) return;
      for (const Survivor x : unlikely) waiting.push_back(x.pair);
      unlikely.clear();
    };
    const std::size_t room = std::min<Index>(8 * args_.k * chunk_.size, 1 << 18);
    const double saving = 0.7 * kStretch * costs.sweep / costs.survivor;
    for (double credit = saving; item < sweep_.end; item += kStretch) {
      credit = std::min(credit + saving, 16 * saving);
      found.clear();
      if (!screen.run(item, std::min(item + kStretch, sweep_.end), credit, found)) break;
      credit -= found.size();
      for (const Survivor x : found) {
        if (screen.is_unlikely(x)) {
          unlikely.push_back(x);
        } else {
          likely.push_back(x.pair);
          fetch_item(catalog_, x.pair.item);
        }
      }
      if (unlikely.size() > 2 * room) settle(room);
      rescore();
      waiting.swap(likely);
    }
    rescore();
    raise_floors(screen);
    settle(0);
    rescore();
    return item;
  }

  void raise_floors(Screen& screen) {
    for (Index r = 0; r < chunk_.size; ++r) {
      lists.raise_floor(r);
      screen.set_floor(r, lists.floor[r]);
    }
  }

  const Catalog& catalog_;
  const TopK& args_;
  const Chunk& chunk_;
  const std::vector<RowFilter>& filters_;
  const float* hidden_;  // the chunk's first row
  const bool few_;
  const int share_, shares_;
  Sweep sweep_;
  std::vector<Sum> few_sums_;
};

}  // namespace
}  // namespace fastrec
