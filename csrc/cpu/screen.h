// Finding the (row, item) pairs that may reach their row's floor, from the table's 8-bit codes.
//
// With item = centre + s (c + r) and query h = t (q + e), by Cauchy-Schwarz
//   h @ item <= h @ centre + s (t q @ c + t |e| |c| + |h| |r|).
// The table's largest |c| and |r| stand in for each item's own.
#pragma once

#include "bytes.h"
#include "codes.h"
#include "dots.h"

namespace fastrec {
namespace {

// A chunk's rows, rounded.
struct Queries {
  struct Row {
    float scale, slack;    // t, and what the bound adds to t q @ c
    double shift, margin;  // h @ centre, and the float32 error that comes with it
  };

  const Index size, steps, slab, depth;
  std::vector<Row> rows;
  // [block, depth, row of the block]: for each slab a start that cancels the table's offset of 128,
  // then its steps.
  std::vector<std::uint32_t> words;

  Queries(const Codes& codes, const float* hidden, Index size, Index width)
      : size(size),
        steps(steps_of(width)),
        slab(kWideSums ? std::min<Index>(steps, 4096) : slab_steps(width)),
        depth(steps + ceil_div(steps, slab)),
        words(round_up(size, kBlockRows) * depth) {
    // Covers the rounding of the exact score, of the codes' arithmetic and of the norms.
    const float rounding = (width + 16) * 0x1p-23f, length = codes.limits[0];
    const float error = codes.limits[1] + rounding * (length + codes.limits[1]);
    Buffer row(round_up(width, 16), 0);
    std::vector<std::int8_t> bytes(round_up(width, 16));
    for (Index r = 0; r < size; ++r) {
      std::copy_n(hidden + r * width, width, &row[0]);
      const Rounded q = round_row(row, width, kLargestSignedByte,
                                  kWideSums ? kInfinity : kLongestPart, bytes.data());
      double shift = 0, magnitude = 0, squares = 0;
      for (Index d = 0; d < width; ++d) {
        shift += double{row[d]} * codes.centre[d];
        magnitude += std::abs(double{row[d]} * codes.centre[d]);
        squares += double{row[d]} * row[d];
      }
      const float slack = (q.scale * q.error * length + std::sqrt(squares) * error);
      rows.push_back({q.scale, slack * (1 + rounding), shift, rounding * magnitude + 0x1p-100});
      pack(bytes.data(), &words[r / kBlockRows * kBlockRows * depth + r % kBlockRows]);
    }
  }

  // A pair whose bound, less the shift, is below this does not reach `floor`.
  float threshold(Index r, float floor) const {
    const double exact = double{floor} - rows[r].shift - rows[r].margin;
    if (floor == -kInfinity) return std::numeric_limits<float>::lowest();
    return exact - 0x1p-22 * (std::abs(floor) + std::abs(exact));
  }

 private:
  void pack(const std::int8_t* bytes, std::uint32_t* out) const {
    for (Index begin = 0; begin < steps; begin += slab) {
      std::uint32_t* start = out;
      std::int32_t offsets[2] = {};
      for (Index s = begin; s < std::min(begin + slab, steps); ++s) {
        std::memcpy(out += kBlockRows, bytes + 4 * s, 4);
        for (int i = 0; i < 4; ++i) offsets[i / 2] -= 128 * bytes[4 * s + i];
      }
      *start = starting_sum(offsets[0], offsets[1]);
      out += kBlockRows;
    }
  }
};

struct Survivor {
  Pair pair;
  float bound;
};

// kPanel items.
struct Panel {
  Index first;
  const std::uint32_t* codes;
  const float *scales, *offsets;
};

template <int Rows, class F>
[[gnu::always_inline]] inline void each_vector(F f) {
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kBlockVecs; ++j) f(i, j);
  }
}

// Screens a panel for `blocks` blocks of `Rows` rows, from `row` on. `Slabs`: there are several.
template <int Rows, bool Slabs>
[[gnu::noinline]] void screen_panel(const Queries& queries, const float* thresholds, Index row,
                                    Index blocks, const Panel& panel, Ahead& next,
                                    std::vector<Survivor>& survivors) {
  const Index steps = queries.steps, slab = queries.slab;
  const Index share = round_up(ceil_div(next.bytes, blocks), 64);
  const std::uint32_t* query = &queries.words[row * queries.depth];
  for (; blocks > 0; --blocks, row += Rows) {
    next.fetch(share);
    const std::uint32_t* codes = panel.codes;
    Sums sums[Rows][kBlockVecs];
    Ints earlier[Rows][kBlockVecs] = {};
    for (Index left = steps;; left -= slab) {
      each_vector<Rows>([&](int i, int j) { sums[i][j] = (Sums)(query[i] + Bits{}); });
      query += kBlockRows;
      const std::uint32_t* end = codes + std::min(slab, left) * kCodePanel;
      do {
        each_vector<Rows>([&](int i, int j) {
          const Index at = j * kLanes / kCodePanel * kCodePanel * steps + j * kLanes % kCodePanel;
          sums[i][j] = plus_products(sums[i][j], *reinterpret_cast<const Bits*>(codes + at),
                                     query[i] + Bits{});
        });
        query += kBlockRows;
      } while ((codes += kCodePanel) != end);
      if (!Slabs || left <= slab) break;
      each_vector<Rows>([&](int i, int j) { earlier[i][j] += totals(sums[i][j]); });
    }

    const Queries::Row* rows = &queries.rows[row];
    Vec bounds[Rows][kBlockVecs];
    Ints below = ~Ints{};
    each_vector<Rows>([&](int i, int j) {
      const Vec total = __builtin_convertvector(totals(sums[i][j]) + earlier[i][j], Vec);
      bounds[i][j] = (total * rows[i].scale + rows[i].slack) * vec(panel.scales + j * kLanes) +
                     vec(panel.offsets + j * kLanes);
      below &= bounds[i][j] < thresholds[row + i];
    });
    for (std::uint32_t lanes = lanes_of(~below); lanes; lanes &= lanes - 1) {
      const int l = __builtin_ctz(lanes);
      std::uint32_t reached = 0;
      each_vector<Rows>([&](int i, int j) {
        reached |= std::uint32_t{!(bounds[i][j][l] < thresholds[row + i])} << (i * kBlockVecs + j);
      });
      for (; reached; reached &= reached - 1) {
        const int i = __builtin_ctz(reached) / kBlockVecs, j = __builtin_ctz(reached) % kBlockVecs;
        const Index item = panel.first + j * kLanes + l;
        survivors.push_back({{std::int32_t(row + i), std::int32_t(item)}, bounds[i][j][l]});
      }
    }
  }
}

class Screen {
 public:
  Screen(const Catalog& catalog, const TopK& args, const Queries& queries)
      : catalog_(catalog), args_(args), queries_(queries), thresholds_(queries.size) {}

  void set_floor(Index row, float floor) { thresholds_[row] = queries_.threshold(row, floor); }

  bool is_beaten(Survivor x) const { return x.bound < thresholds_[x.pair.row]; }

  // Whether it is beaten if the codes have no error.
  bool is_unlikely(Survivor x) const {
    return is_beaten(
        {x.pair, x.bound - queries_.rows[x.pair.row].slack * args_.codes.scales[x.pair.item]});
  }

  // Appends the survivors among items first..last, or gives up once there are more than `most`.
  bool run(Index first, Index last, Index most, std::vector<Survivor>& survivors) {
    const Index steps = queries_.steps, bytes = 4 * steps * kPanel;
    const Index whole = queries_.size / kBlockRows, rest = queries_.size % kBlockRows;
    for (Index item = first; item < last; item += kPanel) {
      if (!load_offsets(item)) continue;
      const Panel panel{
          item, args_.codes.data + item / kCodePanel * kCodePanel * steps + item % kCodePanel,
          args_.codes.scales + item, offsets_};
      Ahead next{reinterpret_cast<const char*>(panel.codes) + std::max<Index>(bytes, 4096),
                 whole ? bytes : 0};
      const auto screen = [&](auto rows, Index row, Index blocks) {
        constexpr int kRows = decltype(rows)::value;
        (steps > queries_.slab ? screen_panel<kRows, true>
                               : screen_panel<kRows, false>)(queries_, thresholds_, row, blocks,
                                                             panel, next, survivors);
      };
      if (whole) screen(std::integral_constant<int, kBlockRows>(), 0, whole);
      if (rest)
        with_constant<kBlockRows - 1>(rest,
                                      [&](auto rows) { screen(rows, whole * kBlockRows, 1); });
      if (Index(survivors.size()) > most) return false;
    }
    const auto padding = [&](Survivor x) { return x.pair.item >= catalog_.items; };
    survivors.erase(std::remove_if(survivors.begin(), survivors.end(), padding), survivors.end());
    return true;
  }

 private:
  // Each item's bias, or -inf if it is not on offer. Returns whether any is.
  bool load_offsets(Index first) {
    const Index count = std::min(kPanel, catalog_.items - first);
    const bool* available = args_.filters.available;
    if (!catalog_.bias && !available && count == kPanel) return true;
    std::fill_n(offsets_, kPanel, -kInfinity);
    bool any = false;
    for (Index i = 0; i < count; ++i) {
      const bool on = !available || available[first + i];
      const float choices[] = {-kInfinity, catalog_.bias ? catalog_.bias[first + i] : 0};
      offsets_[i] = choices[on];
      any |= on;
    }
    return any;
  }

  const Catalog& catalog_;
  const TopK& args_;
  const Queries& queries_;
  Buffer thresholds_;
  float offsets_[kPanel] = {};
};

}  // namespace
}  // namespace fastrec
