#include "batches.h"

#include <algorithm>
#include <random>

namespace fastrec {

BatchPlan::BatchPlan(const Index* offsets, const Index* first_target, Index sessions,
                     Index batch_size, Index window, bool split, std::optional<std::uint64_t> seed)
    : window_(window) {
  pieces_.reserve(sessions);
  for (Index s = 0; s < sessions; ++s) {
    const Index begin = offsets[s], length = offsets[s + 1] - begin;
    const Index skipped = std::max<Index>(first_target[s], 1);
    if (skipped >= length) continue;
    const Index targets = length - skipped, count = split ? (targets - 1) / batch_size + 1 : 1;
    for (Index i = 0; i < count; ++i) {
      const Index first = begin + skipped + targets * i / count;
      pieces_.push_back({i == 0 ? begin : std::max(begin, first - window), first,
                         begin + skipped + targets * (i + 1) / count});
    }
    targets_ += targets;
  }
  if (seed) shuffle(*seed);
  cut(batch_size);
}

// Not std::shuffle, whose order differs between standard libraries.
void BatchPlan::shuffle(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  for (std::size_t n = pieces_.size(); n > 1; --n) std::swap(pieces_[n - 1], pieces_[random() % n]);
}

// Each batch ends at the piece boundary nearest to an even share of the targets that are left,
// or sooner if its targets come with very long histories.
void BatchPlan::cut(Index batch_size) {
  const Index count = pieces_.size(),
              most_events = 32 * std::clamp<Index>(batch_size, 1024, 1 << 30);
  for (Index left = targets_, i = 0; i < count; cuts_.push_back(i)) {
    const Index share = left / ((left - 1) / batch_size + 1);
    for (Index taken = 0, events = 0; i < count; ++i) {
      const Index targets = pieces_[i].end - pieces_[i].first_target;
      events += pieces_[i].end - pieces_[i].begin;
      if (taken > 0 && (2 * taken + targets > 2 * share || events > most_events)) break;
      taken += targets;
      left -= targets;
    }
  }
}

BatchShape BatchPlan::shape(Index batch) const {
  BatchShape shape;
  for (Index i = cuts_[batch]; i < cuts_[batch + 1]; ++i) {
    const Piece& piece = pieces_[i];
    const Index events = piece.end - 1 - piece.begin;  // the last event is only a target
    shape.sessions += 1;
    shape.events += events;
    shape.targets += piece.end - piece.first_target;
    shape.window = std::max(shape.window, std::min(events, window_));
  }
  return shape;
}

void BatchPlan::fill(Index batch, const std::int32_t* items, Index window,
                     const BatchArrays& out) const {
  constexpr Index kLookAhead = 8;  // shuffled sessions lie anywhere in memory
  Index events = 0, row = 0;
  Index* offsets = out.offsets;
  for (Index i = cuts_[batch], end = cuts_[batch + 1]; i < end; ++i) {
    if (i + kLookAhead < end) __builtin_prefetch(items + pieces_[i + kLookAhead].begin);
    const Piece& piece = pieces_[i];
    out.sources[offsets - out.offsets] = piece.begin;
    *offsets++ = events;
    std::copy(items + piece.begin, items + piece.end - 1, out.items + events);
    for (Index t = piece.first_target; t < piece.end; ++t, ++row) {
      const Index count = std::min(t - piece.begin, window);
      const std::int32_t* seen = items + t - count;
      Index* history = out.history + row * window;
      bool repeat = false;
      for (Index l = 0; l < count; ++l) {
        history[l] = seen[l];
        repeat |= seen[l] == items[t];
      }
      std::fill(history + count, history + window, -1);
      out.stop[row] = events + t - piece.begin;
      out.start[row] = out.stop[row] - count;
      out.target[row] = items[t];
      out.repeat[row] = repeat;
    }
    events += piece.end - 1 - piece.begin;
  }
  *offsets = events;
}

}  // namespace fastrec
