// Additive attention over spans of a ragged batch. The tanh of a (row, event) pair lives in
// registers only; the backward pass computes it again.
#pragma once

#include <cmath>
#include <vector>

#include "runtime.h"

namespace fastrec {
namespace {

// Consecutive rows of a matrix, each padded with zeros to whole vectors.
class Padded {
 public:
  Padded(Index first, Index end, Index width, const float* source = nullptr)
      : first_(first), end_(end), width_(width), data_((end - first) * round_up(width, kLanes), 0) {
    for (Index i = first; source && i < end; ++i)
      std::copy_n(source + i * width, width, (*this)[i]);
  }

  float* operator[](Index row) const { return data_ + (row - first_) * round_up(width_, kLanes); }

  void add_to(float* matrix) const {
    for (Index i = first_; i < end_; ++i) {
      const float* row = (*this)[i];
      for (Index d = 0; d < width_; ++d) matrix[i * width_ + d] += row[d];
    }
  }

 private:
  Index first_, end_, width_;
  Buffer data_;
};

// One thread's rows, with the keys and values that they reach.
struct AttentionShare {
  Index begin, end, first, last;
  Padded key, values, vector;

  AttentionShare(const Attention& a, Index begin, Index end)
      : begin(begin),
        end(end),
        first(a.start[begin]),
        last(a.stop[end - 1]),
        key(first * a.heads, last * a.heads, a.width, a.key),
        values(first, last, a.value_width, a.values),
        vector(0, a.heads, a.width, a.vector) {}
};

// Cuts the rows into non-empty runs with about equal numbers of (row, event) pairs.
std::vector<Index> attention_cuts(const Attention& a, int threads) {
  Index pairs = 0;
  for (Index b = 0; b < a.rows; ++b) pairs += a.stop[b] - a.start[b] + 1;
  threads = useful_threads(threads, 16.0 * pairs * a.heads * a.width);
  std::vector<Index> cuts{0};
  for (Index b = 0, seen = 0; b < a.rows; ++b) {
    seen += a.stop[b] - a.start[b] + 1;
    if (seen * threads >= pairs * Index(cuts.size())) cuts.push_back(b + 1);
  }
  return cuts;
}

void softmax(const float* scores, Index count, float* weights) {
  if (count == 0) return;
  const float high = *std::max_element(scores, scores + count);
  for (Index l = 0; l < count; l += kLanes)
    vec(weights + l) = exp(load(scores + l, count - l) - high);
  float total = 0;
  for (Index l = 0; l < count; ++l) total += weights[l];
  for (Index l = 0; l < count; l += kLanes) vec(weights + l) /= total;
}

void attention(const Attention& a, float* scores, float* context, int threads) {
  if (a.rows == 0) return;
  const std::vector<Index> cuts = attention_cuts(a, threads);
  parallel(cuts.size() - 1, [&](int i) {
    const AttentionShare share(a, cuts[i], cuts[i + 1]);
    const Index width = a.width;
    Buffer query(round_up(width, kLanes), 0), weights(round_up(a.window, kLanes));
    for (Index b = share.begin; b < share.end; ++b) {
      const Index start = a.start[b], count = a.stop[b] - start;
      for (Index h = 0; h < a.heads; ++h) {
        std::copy_n(a.query + (b * a.heads + h) * width, width, &query[0]);
        const float *q = query, *v = share.vector[h];
        float* row = scores + (b * a.heads + h) * a.window;
        for (Index l = 0; l < count; ++l) {
          const float* k = share.key[(start + l) * a.heads + h];
          Vec total{};
          for (Index d = 0; d < width; d += kLanes)
            total += vec(v + d) * tanh(vec(q + d) + vec(k + d));
          row[l] = sum(total);
        }
        std::fill(row + count, row + a.window, -kInfinity);
        if (h >= a.pooled) continue;
        softmax(row, count, weights);
        for (Index d = 0; d < a.value_width; d += kLanes) {
          Vec total{};
          for (Index l = 0; l < count; ++l) total += weights[l] * vec(share.values[start + l] + d);
          store(context + (b * a.pooled + h) * a.value_width + d, a.value_width - d, total);
        }
      }
    }
  });
}

// One thread's sums for the inputs that rows share.
struct SharedGrads {
  Padded key, values, vector;
};

void attention_backward(const Attention& a, const float* scores, const AttentionGrads& grads,
                        int threads) {
  if (a.rows == 0) return;
  const std::vector<Index> cuts = attention_cuts(a, threads);
  std::vector<std::unique_ptr<SharedGrads>> sums(cuts.size() - 1);
  parallel(sums.size(), [&](int i) {
    const AttentionShare share(a, cuts[i], cuts[i + 1]);
    const Index width = a.width, value_width = a.value_width;
    sums[i].reset(new SharedGrads{{share.first * a.heads, share.last * a.heads, width},
                                  {share.first, share.last, value_width},
                                  {0, a.heads, width}});
    const SharedGrads& out = *sums[i];
    Buffer grad_context(round_up(value_width, kLanes), 0), weights(round_up(a.window, kLanes));
    Buffer grad_scores(a.window), alignment(a.window);
    for (Index b = share.begin; b < share.end; ++b) {
      const Index start = a.start[b], count = a.stop[b] - start;
      for (Index h = 0; h < a.heads; ++h) {
        const Index row = b * a.heads + h;
        std::copy_n(grads.scores + row * a.window, count, &grad_scores[0]);
        if (h < a.pooled) {
          softmax(scores + row * a.window, count, weights);
          std::copy_n(grads.context + (b * a.pooled + h) * value_width, value_width,
                      &grad_context[0]);
          const float* upstream = grad_context;
          float mean = 0;
          for (Index l = 0; l < count; ++l) {
            const float *value = share.values[start + l], weight = weights[l];
            float* grad_value = out.values[start + l];
            Vec total{};
            for (Index d = 0; d < value_width; d += kLanes) {
              total += vec(upstream + d) * vec(value + d);
              vec(grad_value + d) += weight * vec(upstream + d);
            }
            alignment[l] = sum(total);
            mean += weight * alignment[l];
          }
          for (Index l = 0; l < count; ++l) grad_scores[l] += weights[l] * (alignment[l] - mean);
        }
        const Index step = a.heads * round_up(width, kLanes);
        const float *keys = share.key[start * a.heads + h], *slopes = grad_scores;
        float* grad_keys = out.key[start * a.heads + h];
        for (Index d = 0; d < width; d += kLanes) {
          const Vec q = load(a.query + row * width + d, width - d), v = vec(share.vector[h] + d);
          Vec grad_q{}, grad_v{};
          for (Index l = 0; l < count; ++l) {
            const Vec t = tanh(q + vec(keys + l * step + d));
            const Vec inner = slopes[l] * v * (1.f - t * t);
            grad_v += slopes[l] * t;
            grad_q += inner;
            vec(grad_keys + l * step + d) += inner;
          }
          vec(out.vector[h] + d) += grad_v;
          store(grads.query + row * width + d, width - d, grad_q);
        }
      }
    }
  });
  for (const auto& share : sums) {
    share->key.add_to(grads.key);
    share->values.add_to(grads.values);
    share->vector.add_to(grads.vector);
  }
}

}  // namespace
}  // namespace fastrec
