// The best items so far for each row of a chunk, and the filters that guard them.
#pragma once

#include <functional>
#include <vector>

#include "sorting.h"

namespace fastrec {
namespace {

// A (score, item) pair as an integer that is larger for the better pair: NaN first, then by score,
// then by lower item.
using Rank = std::uint64_t;

inline Rank rank_of(float score, Index item) {
  const auto bits = bit_cast<std::uint32_t>(score + 0.f);  // -0 ties with 0
  const std::uint32_t ordered = score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return Rank{ordered} << 32 | static_cast<std::uint32_t>(~item);
}

inline float score_of(Rank rank) {
  const std::uint32_t ordered = rank >> 32;
  return bit_cast<float>(ordered >> 31 ? ordered ^ 1u << 31 : ~ordered);
}

inline Index item_of(Rank rank) { return static_cast<std::uint32_t>(~rank); }

// The worst of those that are kept comes last.
inline void keep_best(std::vector<Rank>& ranks, Index k) {
  if (Index(ranks.size()) < k) return;
  if (Index(ranks.size()) <= kFewValues) {
    sort_few(ranks.data(), ranks.size());
  } else {
    std::nth_element(ranks.begin(), ranks.begin() + k - 1, ranks.end(), std::greater<>());
  }
  ranks.resize(k);
}

// A score that k of `x` reach, and few more: the k-th largest of the maxima of some 3k groups.
inline float floor_of(const float* x, Index count, Index k, std::vector<float>& peaks) {
  if (count <= k) return -kInfinity;
  const Index groups = round_up(std::min(3 * k, count), kLanes);
  peaks.resize(groups);
  for (Index g = 0; g < groups; g += kLanes) {
    Vec high = splat(-kInfinity);
    for (Index i = g; i < count; i += groups)
      high = larger(load(x + i, count - i, -kInfinity), high);
    vec(&peaks[g]) = high;
  }
  if (groups > 2 * kFewValues) {
    std::nth_element(peaks.begin(), peaks.begin() + k - 1, peaks.end(), std::greater<>());
    return peaks[k - 1];
  }
  Vec floors = splat(-kInfinity);
  for (Index g = 0; g < groups; g += kLanes) {
    const Vec own = vec(&peaks[g]);
    Ints reached{};
    for (const float peak : peaks) reached -= own <= peak;
    floors = larger(reached >= static_cast<int>(k) ? own : floors, floors);
  }
  return largest(floors);
}

// Adds to `ranks` the k best of `x` and a few more. Entry i is item(i).
template <class Item>
void add_best(const float* x, Index count, Index k, Item item, std::vector<float>& peaks,
              std::vector<Rank>& ranks) {
  const float floor = std::max(floor_of(x, count, k, peaks), std::numeric_limits<float>::lowest());
  for (Index first = 0; first < count; first += 64) {
    std::uint64_t left = 0;
    for (Index i = first; i < std::min(count, first + 64); i += kLanes)
      left |= std::uint64_t{lanes_of(~(load(x + i, count - i, -kInfinity) < floor))} << (i - first);
    for (; left; left &= left - 1) {
      const Index i = first + __builtin_ctzll(left);
      ranks.push_back(rank_of(x[i], item(i)));
    }
  }
}

inline bool is_valid(Lists lists, Index row, Index catalog) {
  std::uint64_t signs = 0;
  for (Index at = row * lists.width; at < (row + 1) * lists.width; ++at) {
    const std::uint64_t shifted = static_cast<std::uint64_t>(lists.data[at]) + 1;
    signs |= shifted | (catalog - shifted);
  }
  return !(signs >> 63);
}

// The distinct items of a padded list, rising.
struct ItemSet {
  std::vector<Index> items;
  bool valid = true;  // the list held nothing but items and padding

  ItemSet() = default;
  ItemSet(Lists lists, Index row, Index catalog) {
    valid = is_valid(lists, row, catalog);
    items.reserve(lists.width);
    for (Index at = row * lists.width; at < (row + 1) * lists.width; ++at)
      if (lists.data[at] >= 0 && lists.data[at] < catalog) items.push_back(lists.data[at]);
    sort_by(items, catalog, [](Index item) { return item; });
    items.erase(std::unique(items.begin(), items.end()), items.end());
  }

  bool holds(Index item) const { return std::binary_search(items.begin(), items.end(), item); }
};

struct RowFilter {
  const bool* available;
  ItemSet excluded, candidates;

  bool allows(Index item) const { return (!available || available[item]) && !excluded.holds(item); }
};

class Shortlists {
 public:
  Buffer floor;  // for each row, a score that k of its items reach; padded to whole vectors
  std::vector<std::vector<Rank>> ranks;
  Index capacity;  // the length at which a list is cut back to k

  Shortlists(const std::vector<RowFilter>& filters, Index k)
      : floor(round_up(filters.size(), kLanes), -kInfinity),
        ranks(filters.size()),
        capacity(2 * k),
        filters_(filters),
        k_(k) {
    for (auto& list : ranks) list.reserve(std::min(capacity, kFewValues));
  }

  // For a row's items in rising order, so that a tie with the floor has lost.
  void offer(Index row, float score, Index item) {
    if (!(score <= floor[row])) add(row, score, item);
  }

  void offer_out_of_order(Index row, float score, Index item) {
    if (!(score < floor[row] || score == -kInfinity)) add(row, score, item);
  }

  void add(Index row, float score, Index item) {
    if (!filters_[row].allows(item)) return;
    ranks[row].push_back(rank_of(score, item));
    if (Index(ranks[row].size()) >= capacity) raise_floor(row);
  }

  void raise_floor(Index row) {
    if (Index(ranks[row].size()) < k_) return;
    keep_best(ranks[row], k_);
    const float worst = score_of(ranks[row].back());
    floor[row] = worst == worst ? worst : kInfinity;
  }

 private:
  const std::vector<RowFilter>& filters_;
  Index k_;
};

}  // namespace
}  // namespace fastrec
