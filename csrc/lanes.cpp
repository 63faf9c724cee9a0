#include "lanes.h"

#include <algorithm>
#include <numeric>

namespace fastrec {

LaneWalk::LaneWalk(const std::int32_t* items, const Index* offsets, const Index* first_target,
                   std::vector<Index> order, Index lanes)
    : items_(items), offsets_(offsets), first_target_(first_target), order_(std::move(order)) {
  for (Lane lane{}; lane.number < lanes && refill(lane); ++lane.number) lanes_.push_back(lane);
}

bool LaneWalk::refill(Lane& lane) {
  while (taken_ < order_.size()) {
    const Index s = order_[taken_++], begin = offsets_[s], end = offsets_[s + 1];
    const Index skipped = std::max<Index>(first_target_[s], 1);
    if (skipped >= end - begin) continue;
    lane = {lane.number, begin, begin + skipped, end, begin};
    return true;
  }
  return false;
}

Index LaneWalk::fill(Index most, const LaneArrays& out) {
  const Index full = width();
  Index step = 0;
  for (Index row = 0; step < most && full > 0 && width() == full; ++step) {
    Index running = 0;
    for (Index i = 0; i < full; ++i, ++row) {
      Lane lane = lanes_[i];
      out.lane[row] = lane.number;
      out.reset[row] = lane.at == lane.begin;
      out.items[row] = items_[lane.at++];
      out.target[row] = lane.at < lane.first_target ? kNoTarget : items_[lane.at];
      if (lane.at + 1 < lane.end || refill(lane)) lanes_[running++] = lane;
    }
    lanes_.resize(running);
  }
  return step;
}

AliasTable::AliasTable(const double* weights, Index count) : cells_(count) {
  const double total = std::accumulate(weights, weights + count, 0.0);
  std::vector<double> mass(count);  // in cells
  std::vector<std::uint32_t> light, heavy;
  for (std::uint32_t i = 0; i < count; ++i) {
    mass[i] = weights[i] / total * count;
    (mass[i] < 1 ? light : heavy).push_back(i);
    cells_[i] = {0, i};
  }
  while (!light.empty() && !heavy.empty()) {
    const std::uint32_t own = light.back(), donor = heavy.back();
    light.pop_back();
    cells_[own] = {static_cast<std::uint32_t>(mass[own] * 0x1p32), donor};
    if ((mass[donor] -= 1 - mass[own]) >= 1) continue;
    heavy.pop_back();
    light.push_back(donor);
  }
}

namespace {

// SplitMix64's mixing function.
std::uint64_t scrambled(std::uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

}  // namespace

void AliasTable::draw(std::uint64_t seed, Index count, Index* out) const {
  std::uint64_t state = scrambled(seed);
  for (Index i = 0; i < count; ++i) {
    // The whole part picks a cell, and the fraction a side of it.
    const auto point = __uint128_t{scrambled(state += 0x9e3779b97f4a7c15u)} * cells_.size();
    const std::uint32_t own = point >> 64;
    const Cell cell = cells_[own];
    const std::uint32_t sides[] = {cell.alias, own};
    out[i] = sides[static_cast<std::uint32_t>(point >> 32) < cell.own_share];
  }
}

}  // namespace fastrec
