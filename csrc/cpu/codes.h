// Rounding rows to 8 bits, so that their products can be summed in 16.
//
// A row is cut into slabs of at most 128 entries, and each slab into two parts: entries 0 and 1 of
// every four, and entries 2 and 3. No part of a rounded row is longer than 181, so by
// Cauchy-Schwarz the product of two parts lies within +-32,761. Sums may wrap on the way there.
#pragma once

#include <cmath>
#include <vector>

#include "runtime.h"
#include "table.h"

namespace fastrec {
namespace {

constexpr float kLongestPart = 176.9f;  // rounding 64 entries adds at most 4

// A step is four entries.
inline Index steps_of(Index width) { return ceil_div(width, 4); }

inline Index slab_steps(Index width) {
  const Index steps = steps_of(width);
  return round_up(ceil_div(steps, ceil_div(steps, 32)), 4);
}

// row = scale * (codes + error). The scale is NaN for a row that no bound can be trusted on.
struct Rounded {
  float scale, length, error;  // the norms of the codes and of the error
};

// `row` and `codes` are padded to a multiple of 16 entries, `row` with zeros.
inline Rounded round_row(const float* row, Index width, float largest_code, float longest_part,
                         std::int8_t* codes) {
  const Index size = round_up(width, 16), slab = 4 * slab_steps(width);
  Vec high{};
  float part = 0, total = 0;
  for (Index begin = 0; begin < size; begin += slab) {
    Vec squares{};
    for (Index d = begin; d < std::min(begin + slab, size); d += kLanes) {
      const Vec square = vec(row + d) * vec(row + d);
      squares += square;
      high = square > high ? square : high;
    }
    float parts[2] = {};
    for (Index l = 0; l < kLanes; ++l) parts[l / 2 % 2] += squares[l];
    part = std::max({part, parts[0], parts[1]});
    total += parts[0] + parts[1];
  }
  // Within these limits no product of two rows overflows, and none that matters underflows.
  if (!(total < 0x1p80f)) {
    std::fill_n(codes, size, 0);
    return {std::nanf(""), 0, 0};
  }
  const float scale =
      std::max({std::sqrt(part) / longest_part, std::sqrt(largest(high)) / largest_code, 0x1p-40f});
  Vec length{}, error{};
  for (Index d = 0; d < size; d += kLanes) {
    const Vec exact = vec(row + d) * (1 / scale), shifted = exact + 0x1.8p23f;
    const Vec code = shifted - 0x1.8p23f;
    length += code * code;
    error += (exact - code) * (exact - code);
    for (Index l = 0; l < kLanes; ++l) codes[d + l] = ((Bits)shifted)[l];
  }
  return {scale, std::sqrt(sum(length)), std::sqrt(sum(error)) + 0x1p-50f};  // squares underflow
}

// Writes the codes of `items`, or if that is null of the last `count` rows.
void encode(const Table& table, const Index* items, Index count, const Codes& out, int threads) {
  const Index width = table.width, steps = steps_of(width);
  prefer_huge_pages(reinterpret_cast<float*>(out.data), table.items * steps);
  threads = useful_threads(threads, 16.0 * count * width);
  std::vector<Rounded> worst(threads);
  parallel(threads, [&](int share) {
    Buffer row(round_up(width, 16), 0);
    std::vector<std::int8_t> codes(round_up(width, 16));
    Rounded most{0, out.limits[0], out.limits[1]};
    for (Index i = count * share / threads; i < count * (share + 1) / threads; ++i) {
      const Index item = items ? items[i] : table.items - count + i;
      copy_rows(table, item, 1, row);
      for (Index d = 0; d < width; ++d) row[d] -= out.centre[d];
      const Rounded rounded = round_row(row, width, 127, kLongestPart, codes.data());
      out.scales[item] = rounded.scale;
      most = {0, std::max(most.length, rounded.length), std::max(most.error, rounded.error)};
      std::uint32_t* panel = out.data + item / kCodePanel * kCodePanel * steps + item % kCodePanel;
      for (Index s = 0; s < steps; ++s) {
        std::uint32_t four;
        std::memcpy(&four, &codes[4 * s], 4);
        panel[s * kCodePanel] = four ^ 0x80808080;  // adds 128 to each
      }
    }
    worst[share] = most;
  });
  for (const Rounded& most : worst) {
    out.limits[0] = std::max(out.limits[0], most.length);
    out.limits[1] = std::max(out.limits[1], most.error);
  }
}

}  // namespace
}  // namespace fastrec
