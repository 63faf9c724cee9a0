// Session-parallel batches: each lane walks through one session, then takes the next.
#pragma once

#include <vector>

#include "kernels.h"

namespace fastrec {

constexpr Index kNoTarget = -100;

// Each is [steps, width].
struct LaneArrays {
  Index *items, *target, *lane;
  bool* reset;
};

class LaneWalk {
 public:
  // The log is as for `BatchPlan`. `order` lists each session once.
  LaneWalk(const std::int32_t* items, const Index* offsets, const Index* first_target,
           std::vector<Index> order, Index lanes);

  // The lanes that are still running.
  Index width() const { return lanes_.size(); }

  // Walks `most` steps, or until a lane runs out of sessions. Returns how many it walked.
  Index fill(Index most, const LaneArrays& out);

 private:
  struct Lane {
    Index number, begin, first_target, end, at;
  };

  bool refill(Lane& lane);

  const std::int32_t* items_;
  const Index *offsets_, *first_target_;
  std::vector<Index> order_;
  std::size_t taken_ = 0;
  std::vector<Lane> lanes_;
};

// Draws indices in proportion to their weights, each in constant time (Walker's alias method).
class AliasTable {
 public:
  // The weights are finite, none is negative, and their sum is positive.
  AliasTable(const double* weights, Index count);

  void draw(std::uint64_t seed, Index count, Index* out) const;

 private:
  struct Cell {
    std::uint32_t own_share, alias;  // the share is out of 2^32
  };

  std::vector<Cell> cells_;
};

}  // namespace fastrec
