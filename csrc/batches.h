// Ragged batches of whole sessions with about equal numbers of targets. No OpenMP here: DataLoader
// workers fork.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels.h"

namespace fastrec {

struct BatchShape {
  Index sessions = 0, events = 0, targets = 0, window = 0;
};

struct BatchArrays {
  Index *items, *offsets;                  // [events], [sessions + 1]
  Index *start, *stop, *history, *target;  // a row for each target; history is `window` wide
  bool* repeat;
  Index* sources;  // [sessions], where each starts in the log
};

class BatchPlan {
 public:
  // Session s is events [offsets[s], offsets[s + 1]), and those from position first_target[s] on
  // are targets. With `split`, a session with more than `batch_size` targets is cut into pieces,
  // each led in by the `window` events before it. Without a seed, sessions keep their order.
  BatchPlan(const Index* offsets, const Index* first_target, Index sessions, Index batch_size,
            Index window, bool split, std::optional<std::uint64_t> seed);

  Index size() const { return cuts_.size() - 1; }
  Index targets() const { return targets_; }
  BatchShape shape(Index batch) const;
  void fill(Index batch, const std::int32_t* items, Index window, const BatchArrays& out) const;

 private:
  struct Piece {
    Index begin, first_target, end;
  };

  void shuffle(std::uint64_t seed);
  void cut(Index batch_size);

  std::vector<Piece> pieces_;
  std::vector<Index> cuts_{0};  // batch i is pieces [cuts_[i], cuts_[i + 1])
  Index window_, targets_ = 0;
};

}  // namespace fastrec
