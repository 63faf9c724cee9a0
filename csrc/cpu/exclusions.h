// The items that each row of a chunk leaves out, by item: few as a sorted list, many as bits.
#pragma once

#include "sorting.h"

namespace fastrec {
namespace {

constexpr Index kChunk = 256;  // the most rows in one sweep

class Exclusions {
 public:
  Exclusions(Lists lists, const Index* rows, Index size) {
    const auto for_each = [&](auto f) {
      for (Index r = 0, width = lists.width; r < size; ++r) {
        const Index* items = lists.data + rows[r] * width;
        for (Index l = 0; l < width; ++l) f(items[l], r);
      }
    };
    Index highest = 0;  // a sampled loss may name items past its gathered table
    for_each([&](Index item, Index) { highest = std::max(highest, item); });
    limit_ = std::min<Index>(highest, INT32_MAX - 1) + 1;
    if (size * lists.width >= 4 * limit_) {
      bits_.resize((limit_ + 1) * kWords);
      for_each([bits = bits_.data(), spare = std::uint64_t(limit_)](Index item, Index r) {
        bits[std::min<std::uint64_t>(item, spare) * kWords + (r >> 5)] |= 1u << (r & 31);
      });
      return;
    }
    entries_.reserve(size * lists.width);
    for_each([&](Index item, Index r) {
      if (item >= 0 && item < limit_) entries_.emplace_back(item, r);
    });
    sort_by(entries_, limit_, [](Entry entry) { return entry.first; });
  }

  bool are_bits() const { return !bits_.empty(); }

  bool hold(Index item, Index column) const {
    if (are_bits()) return word(item, column) & 1;
    return std::binary_search(entries_.begin(), entries_.end(), Entry(item, column));
  }

  // If they `are_bits`: those of the vector of columns that starts at `column`.
  Ints lanes(Index item, Index column) const {
    return ((Bits{} + word(item, column)) &
            (1u << __builtin_convertvector(lane_numbers(), Bits))) != 0;
  }

  // Calls f(item - first, column) for each among `count` items.
  template <class F>
  void among(Index first, Index count, F f) const {
    for (Index i = 0; are_bits() && i < count; ++i)
      for (Index c = 0; c < kChunk; c += 32)
        for (auto left = word(first + i, c); left; left &= left - 1) f(i, c + __builtin_ctz(left));
    for (auto at = std::lower_bound(entries_.begin(), entries_.end(), Entry(first, 0));
         at != entries_.end() && at->first < first + count; ++at)
      f(at->first - first, at->second);
  }

 private:
  static constexpr Index kWords = kChunk / 32;
  using Entry = std::pair<int, int>;  // (item, column)

  std::uint32_t word(Index item, Index column) const {
    return item >= 0 && item < limit_ ? bits_[item * kWords + (column >> 5)] >> (column & 31) : 0;
  }

  Index limit_;
  std::vector<Entry> entries_;
  std::vector<std::uint32_t> bits_;  // [item, word]
};

}  // namespace
}  // namespace fastrec
