// A product of whole matrices, on several threads.
#pragma once

#include "product.h"

namespace fastrec {
namespace {

constexpr Index kDepth = 128;             // of a packed panel, which stays in the first cache
constexpr Index kBand = 32 * kBlockRows;  // rows that use it before the next is packed

// out [rows, columns] = a [rows, depth] @ b [depth, columns] + bias [columns]. One of b's
// strides is 1. Nothing is done if `out` is null.
void matmul(Index rows, Index columns, Index depth, Left a, Left b, float* out, int threads,
            const float* bias = nullptr) {
  if (!out) return;
  if (depth == 0) std::fill_n(out, rows * columns, 0.f);
  threads = useful_threads(threads, 0.5 * (rows + 16) * columns * depth);
  const Index panels = ceil_div(columns, kPanel);
  const Index band =
      std::min(kBand, round_up(ceil_div(rows, panels < 2 * threads ? threads : 1), kBlockRows));
  const Index tasks = depth && rows ? ceil_div(rows, band) * panels : 0;
  parallel(threads, [&](int share) {
    alignas(64) float panel[kDepth * kPanel], block[kBand * kPanel];
    for (Index task = tasks * share / threads; task < tasks * (share + 1) / threads; ++task) {
      const Index row = task / panels * band, first = task % panels * kPanel;
      const Index height = std::min(band, rows - row), count = std::min(kPanel, columns - first);
      for (Index k = 0; k < depth; k += kDepth) {
        const Index part = std::min(kDepth, depth - k);
        const float* corner = b.data + k * b.row + first * b.step;
        if (b.step == 1) {
          pack_panel<false>(part, count, [&](Index i) { return corner + i * b.row; }, panel);
        } else {
          pack_panel<true>(part, count, [&](Index j) { return corner + j * b.step; }, panel);
        }
        product(height, ceil_div(count, kLanes), part,
                {a.data + row * a.row + k * a.step, a.row, a.step}, {panel, kPanel},
                {block, kPanel, k > 0});
      }
      for (Index i = 0; i < height; ++i)
        for (Index j = 0; j < count; j += kLanes)
          store(out + (row + i) * columns + first + j, count - j,
                vec(block + i * kPanel + j) + (bias ? load(bias + first + j, count - j) : Vec{}));
    }
  });
}

void linear(const Linear& l, const float* bias, float* out, int threads) {
  matmul(l.rows, l.columns, l.depth, {l.x, l.depth, 1}, {l.weight, 1, l.depth}, out, threads, bias);
}

void linear_backward(const Linear& l, const float* upstream, Gradients out, int threads) {
  const Index B = l.rows, N = l.columns, D = l.depth;
  matmul(B, D, N, {upstream, N, 1}, {l.weight, D, 1}, out.hidden, threads);
  matmul(N, D, B, {upstream, 1, N}, {l.x, D, 1}, out.weight, threads);
  const float one = 1;
  matmul(1, N, B, {&one, 0, 0}, {upstream, N, 1}, out.bias, threads);
}

}  // namespace
}  // namespace fastrec
