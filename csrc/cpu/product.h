// The product of two cache-sized tiles. The left one is read where it lies, in either orientation,
// so the item table is never repacked.
#pragma once

#include <algorithm>
#include <type_traits>

#include "pairs.h"
#include "runtime.h"

namespace fastrec {
namespace {

// The block of results that stays in registers: kBlockRows x kBlockVecs vectors.
constexpr int kBlockRows = 6, kBlockVecs = kRegisters / 8;
constexpr Index kPanel = kBlockVecs * kLanes;

// Element (i, k) is data[i * row + k * step].
struct Left {
  const float* data;
  Index row, step;
};

// Element (k, j) is data[j / kPanel * panel + k * step + j % kPanel].
struct Right {
  const float* data;
  Index step, panel = kPanel;
  bool pairs = false;  // both operands hold pairs of bfloat16, which the depth counts
};

// Element (i, j) is data[i * row + j]. The product is added to it, or replaces it with bias[i]
// added.
struct Result {
  float* data;
  Index row;
  bool add = false;
  const float* bias = nullptr;
  float* peaks = nullptr;  // if set, its row i gets the `peak` of block i of the results
};

// Memory that the next step needs. A product fetches it piecemeal, in the shadow of its arithmetic.
struct Ahead {
  const void* data = nullptr;
  Index bytes = 0;
  const Index* rows = nullptr;  // if set, the bytes lie in these rows of `data`
  Index row_bytes = 0;

  void fetch(Index most) {
    const char* p = static_cast<const char*>(data);
    most = std::min(most, bytes);
    if (rows) {
      for (; most > 0; most -= row_bytes, bytes -= row_bytes)
        lines(p + *rows++ * row_bytes, row_bytes + 60);
    } else {
      lines(p, most);
      data = p + most;
      bytes -= most;
    }
  }

  static void lines(const char* p, Index bytes) {
    for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(p + i, 0, 2);
    asm volatile("");  // or GCC drops a call that does nothing but fetch
  }
};

// Copies up to kPanel columns of a right operand into a panel, zero-padded to whole vectors.
// line(k) is where its row k starts, or if `Transposed`, line(j) is where its column j starts.
template <bool Transposed, class Line>
void pack_panel(Index depth, Index count, Line line, float* panel) {
  if constexpr (Transposed) {
    for (Index j = 0; j < count; j += kLanes)
      for (Index k = 0; k < depth; k += kLanes)
        transpose([&](Index l) { return j + l < count ? load(line(j + l) + k, depth - k) : Vec{}; },
                  depth - k, [&](Index l, Vec x) { vec(panel + (k + l) * kPanel + j) = x; });
  } else {
    for (Index k = 0; k < depth; ++k)
      for (Index j = 0; j < count; j += kLanes)
        vec(panel + k * kPanel + j) = load(line(k) + j, count - j);
  }
}

// A whole [depth, columns] right operand, in panels.
class Packed {
 public:
  template <class Line>
  static Packed of_rows(Index depth, Index columns, Line row, bool pairs = false) {
    if (!pairs) return packed_rows(depth, columns, row);
    const Buffer both(halved(depth) * columns);
    pair_rows(depth, columns, row, both, columns);
    return packed_rows(halved(depth), columns, [&](Index k) { return both + k * columns; }, true);
  }

  template <class Line>
  static Packed of_columns(Index depth, Index columns, Line column, bool pairs = false) {
    if (!pairs) return packed_columns(depth, columns, column);
    const Index half = halved(depth);
    const Buffer both(columns * half);
    pair_columns(columns, depth, column, both);
    return packed_columns(half, columns, [&](Index j) { return both + j * half; }, true);
  }

  Index depth() const { return depth_; }

  Right from(Index column) const {
    return {data_ + column / kPanel * kPanel * depth_ + column % kPanel, kPanel, kPanel * depth_,
            pairs_};
  }

 private:
  Packed(Index depth, Index columns, bool pairs)
      : depth_(depth), pairs_(pairs), data_(depth * round_up(columns, kPanel)) {}

  template <class Line>
  static Packed packed_rows(Index depth, Index columns, Line row, bool pairs = false) {
    Packed packed(depth, columns, pairs);
    for (Index j = 0; j < columns; j += kPanel)
      pack_panel<false>(
          depth, std::min(kPanel, columns - j), [&](Index k) { return row(k) + j; },
          packed.data_ + j * depth);
    return packed;
  }

  template <class Line>
  static Packed packed_columns(Index depth, Index columns, Line column, bool pairs = false) {
    Packed packed(depth, columns, pairs);
    for (Index j = 0; j < columns; j += kPanel)
      pack_panel<true>(
          depth, std::min(kPanel, columns - j), [&](Index l) { return column(j + l); },
          packed.data_ + j * depth);
    return packed;
  }

  Index depth_;
  bool pairs_;
  Buffer data_;
};

// The largest of `count` values, where NaN counts as +inf.
template <class T, class Value>
[[gnu::always_inline]] inline T peak(Index count, Value value) {
  T high = value(0), total = high;
  for (Index i = 1; i < count; ++i) {
    high = value(i) > high ? value(i) : high;
    total += value(i);
  }
  return total == total ? high : T{} + kInfinity;
}

template <int Rows, int Vecs, bool Pairs>
[[gnu::always_inline]] inline void block(Index depth, Left a, Right b, Result c) {
  Vec total[Rows][Vecs] = {};
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k, a.data += a.step, b.data += b.step) {
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const Vec left = splat(a.data[i * a.row]);
#pragma GCC unroll 4
      for (int j = 0; j < Vecs; ++j) {
        const Vec right = vec(b.data + j * kLanes);
        total[i][j] = Pairs ? add_pairs(total[i][j], left, right) : total[i][j] + left * right;
      }
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Vecs; ++j) {
      Vec& out = vec(c.data + i * c.row + j * kLanes);
      out = total[i][j] = c.add    ? out + total[i][j]
                          : c.bias ? total[i][j] + c.bias[i]
                                   : total[i][j];
    }
  }
  if (!c.peaks) return;
#pragma GCC unroll 4
  for (int j = 0; j < Vecs; ++j)
    vec(c.peaks + j * kLanes) = peak<Vec>(Rows, [&](Index i) { return total[i][j]; });
}

// Calls f with min(n, Most) as a compile-time constant.
template <int Most, class F>
[[gnu::always_inline]] inline void with_constant(Index n, F f) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, f);
  }
  f(std::integral_constant<int, Most>());
}

// c = a @ b for `rows` rows and `vecs` vectors of columns. Each result sums its terms in order,
// so it has the same bits wherever it lies in a tile.
[[gnu::noinline]] void product(Index rows, Index vecs, Index depth, Left a, Right b, Result c,
                               Ahead first = {}, Ahead second = {}) {
  const Index blocks = std::max<Index>(1, ceil_div(rows, kBlockRows) * ceil_div(vecs, kBlockVecs));
  const Index first_share = round_up(ceil_div(first.bytes, blocks), 64);
  const Index second_share = round_up(ceil_div(second.bytes, blocks), 64);
  for (Index j = 0; j < vecs; j += kBlockVecs, b.data += b.panel, c.data += kPanel) {
    for (Index i = 0; i < rows; i += kBlockRows) {
      first.fetch(first_share);
      second.fetch(second_share);
      const Left left{a.data + i * a.row, a.row, a.step};
      const Result out{c.data + i * c.row, c.row, c.add, c.bias ? c.bias + i : nullptr,
                       c.peaks ? c.peaks + i / kBlockRows * c.row + j * kLanes : nullptr};
      with_constant<kBlockVecs>(vecs - j, [&](auto v) {
        with_constant<kBlockRows>(rows - i, [&](auto r) {
          constexpr int kRows = decltype(r)::value, kVecs = decltype(v)::value;
          if (kHasPairs && b.pairs) return block<kRows, kVecs, kHasPairs>(depth, left, b, out);
          block<kRows, kVecs, false>(depth, left, b, out);
        });
      });
    }
  }
}

}  // namespace
}  // namespace fastrec
