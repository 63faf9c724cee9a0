// RepeatNet's mixture of its repeat decoder with a dense row of explore scores.
#pragma once

#include "repeats.h"

namespace fastrec {
namespace {

// Turns a row's `V` explore scores into its log-probabilities.
inline void mix_row(const Repeats& repeats, float* x, Index V) {
  if (!repeats.valid) return std::fill(x, x + V, std::nanf(""));
  for (Index i = 0; i < repeats.count; ++i) x[repeats.items[i]] = -kInfinity;
  const auto read = [&](Index i) { return load(x + i, V - i, -kInfinity); };
  Vec highs = splat(std::numeric_limits<float>::lowest());
  for (Index i = 0; i < V; i += kLanes) highs = larger(read(i), highs);
  const float high = largest(highs);
  double total = 0;
  for (Index first = 0; first < V; first += 64 * kLanes) {
    Vec part{};
    for (Index i = first; i < std::min(V, first + 64 * kLanes); i += kLanes)
      part += exp(read(i) - high);
    total += sum(part);
  }
  const float shift = total == 0 ? 0 : repeats.modes[1] - std::log(total);
  for (Index i = 0; i < V; i += kLanes) store(x + i, V - i, (read(i) - high) + shift);
  for (Index i = 0; i < repeats.count; ++i) x[repeats.items[i]] = repeats.log_probs[i];
}

inline double row_work(const Mixture& m) { return 32.0 * (m.items + 4 * m.history.width); }

// `out` may be `scores`. A row whose history holds an invalid index becomes NaN.
void mixture(const Mixture& m, const float* scores, float* out, int threads) {
  share_rows(m, row_work(m), threads, [&](Index row, Index end, Repeats& repeats) {
    for (const Index V = m.items; row < end; ++row) {
      if (scores != out) std::copy_n(scores + row * V, V, out + row * V);
      repeats.take(row);
      mix_row(repeats, out + row * V, V);
    }
  });
}

// The gradients of the explore scores, the repeat scores and the gate.
void mixture_backward(const Mixture& m, const float* out, const float* upstream, float* by_scores,
                      float* by_repeat_scores, float* by_gate, int threads) {
  const Index V = m.items, L = m.history.width;
  share_rows(m, row_work(m), threads, [&](Index row, Index end, Repeats& repeats) {
    std::vector<float> by_items(L + 1);
    for (; row < end; ++row) {
      repeats.take(row);
      const float *x = out + row * V, *slopes = upstream + row * V;
      float* grad = by_scores + row * V;
      for (Index i = 0; i < V; i += kLanes)
        store(grad + i, V - i, load(x + i, V - i) == -kInfinity ? Vec{} : load(slopes + i, V - i));
      double totals[2] = {};
      for (Index i = 0; i < repeats.count; ++i)
        totals[0] += by_items[i] = std::exchange(grad[repeats.items[i]], 0);
      for (Index i = 0; i < V; i += kLanes) totals[1] += sum(load(grad + i, V - i));
      const float explore = repeats.modes[1] == -kInfinity ? 0 : repeats.modes[1],
                  total = totals[1];
      for (Index i = 0; i < V; i += kLanes)
        store(grad + i, V - i, load(grad + i, V - i) - total * exp(load(x + i, V - i) - explore));
      for (Index i = 0; i < repeats.count; ++i) grad[repeats.items[i]] = 0;
      repeats.score_slopes(by_items.data(), totals[0], by_repeat_scores + row * L);
      repeats.gate_slopes(totals[0], totals[1], by_gate + 2 * row);
    }
  });
}

}  // namespace
}  // namespace fastrec
