// Causal attention over sequences laid end to end. A tile is [key, query], so that a softmax is
// plain vector operations, and the backward pass scores it again.
#pragma once

#include <atomic>
#include <cmath>

#include "product.h"

namespace fastrec {
namespace {

constexpr Index kKeys = 16 * kBlockRows;  // in a tile, which has up to kPanel queries

// A sequence, or several that fit one vector together, from its event `first` on.
struct Part {
  const Index* offsets;
  Index first, end;
};

// One thread's scratch, and the queries that it is at.
class CausalTile {
 public:
  explicit CausalTile(const Causal& c)
      : c_(c),
        width_(c.width),
        step_(c.heads * c.width),
        padded_(round_up(width_, kPanel)),
        scale_(1 / std::sqrt(static_cast<float>(width_))),
        scores_(kKeys * kPanel),
        slopes_(kKeys * kPanel),
        queries_(width_ * kPanel),
        upstream_(width_ * kPanel),
        sums_(width_ * kPanel),
        rows_(2 * padded_ * kPanel) {}

  void forward(Index head, const Part& part) {
    const Index begin = *part.offsets, first = part.first;
    move_to(head, part, first);
    Vec highs[kBlockVecs], totals[kBlockVecs] = {};
    std::fill_n(highs, kBlockVecs, splat(std::numeric_limits<float>::lowest()));
    for (Index key = begin; key < first + count_; key += kKeys) {
      const Index keys = score(key);
      for (Index j = 0; j < vecs_; ++j) {
        Vec high = highs[j], total{};
        for (Index i = 0; i < keys; ++i) high = larger(at(scores_, i, j), high);
        for (Index i = 0; i < keys; ++i) total += at(scores_, i, j) = exp(at(scores_, i, j) - high);
        const Vec shrink = exp(highs[j] - high);
        highs[j] = high, totals[j] = totals[j] * shrink + total;
        for (Index d = 0; key > begin && d < width_; ++d) at(sums_, d, j) *= shrink;
      }
      product(width_, vecs_, keys, {key_of(key) + step_, 1, 2 * step_}, {scores_, kPanel},
              {sums_, kPanel, key > begin});
    }
    for (Index j = 0; j < vecs_; ++j) {
      store(lse() + j * kLanes, count_ - j * kLanes, highs[j] + log(totals[j]));
      write(j, 1.f / totals[j], c_.out);
    }
  }

  void backward(Index head, const Part& part, const float* upstream, float* by_query,
                float* by_key_value) {
    const Index begin = *part.offsets, end = part.end;
    const Index length = end - begin, stride = 2 * round_up(width_, kLanes);
    const Buffer sums(length * stride, 0);  // each key's gradient, then its value's
    for (Index first = begin; first < end; first += kPanel) {
      move_to(head, part, first);
      const float* slopes = upstream + offset_;
      pack_columns(slopes, upstream_);
      float *query_rows = rows_, *slope_rows = rows_ + padded_ * kPanel;
      pack_rows(c_.query + offset_, query_rows);
      pack_rows(slopes, slope_rows);
      float means[kPanel] = {};  // of the slopes by each query's weights
      for (Index q = 0; q < count_; ++q) {
        Vec total{};
        for (Index d = 0; d < width_; d += kLanes)
          total += load(slopes + q * step_ + d, width_ - d) *
                   load(c_.out + offset_ + q * step_ + d, width_ - d);
        means[q] = sum(total);
      }
      for (Index key = begin; key < first + count_; key += kKeys) {
        const Index keys = score(key), vecs = ceil_div(width_, kLanes);
        product(keys, vecs_, width_, {key_of(key) + step_, 2 * step_, 1}, {upstream_, kPanel},
                {slopes_, kPanel});
        for (Index j = 0; j < vecs_; ++j) {
          const Vec total = load(lse() + j * kLanes, count_ - j * kLanes, kInfinity);
          for (Index i = 0; i < keys; ++i) {
            const Vec weight = at(scores_, i, j) = exp(at(scores_, i, j) - total);
            at(slopes_, i, j) = weight * (at(slopes_, i, j) - at(means, 0, j)) * scale_;
          }
        }
        float* own = sums + (key - begin) * stride;
        product(width_, vecs_, keys, {key_of(key), 1, 2 * step_}, {slopes_, kPanel},
                {sums_, kPanel, key > begin});
        product(keys, vecs, count_, {slopes_, kPanel, 1}, {query_rows, kPanel, kPanel * kPanel},
                {own, stride, true});
        product(keys, vecs, count_, {scores_, kPanel, 1}, {slope_rows, kPanel, kPanel * kPanel},
                {own + stride / 2, stride, true});
      }
      for (Index j = 0; j < vecs_; ++j) write(j, splat(1), by_query);
    }
    for (Index i = 0; i < 2 * length; ++i)
      for (Index d = 0; d < width_; d += kLanes)
        store(by_key_value + (2 * begin + i) * step_ + head * width_ + d, width_ - d,
              vec(sums + i * stride / 2 + d));
  }

 private:
  static Vec& at(float* tile, Index i, Index j) { return vec(tile + i * kPanel + j * kLanes); }
  const float* key_of(Index key) const { return c_.key_value + 2 * key * step_ + head_ * width_; }
  float* lse() const { return c_.lse + head_ * c_.events + first_; }

  void move_to(Index head, const Part& part, Index first) {
    head_ = head, first_ = first, offset_ = first * step_ + head * width_;
    count_ = std::min(kPanel, part.end - first), vecs_ = ceil_div(count_, kLanes);
    starts_ = splat(-kInfinity);
    for (const Index* at = part.offsets + 1; *at < part.end; ++at)
      starts_ = lane_numbers() >= static_cast<float>(*at - first) ? splat(*at - first) : starts_;
    pack_columns(c_.query + offset_, queries_);
    for (Index d = 0; d < width_; ++d)
      for (Index j = 0; j < vecs_; ++j) at(queries_, d, j) *= scale_;
  }

  void pack_columns(const float* rows, float* panel) const {
    pack_panel<true>(width_, count_, [&](Index q) { return rows + q * step_; }, panel);
  }

  void pack_rows(const float* rows, float* panels) const {
    for (Index d = 0; d < width_; d += kPanel)
      pack_panel<false>(
          count_, std::min(kPanel, width_ - d), [&](Index q) { return rows + q * step_ + d; },
          panels + d * kPanel);
  }

  // Returns how many keys it has scored.
  Index score(Index key) {
    const Index keys = std::min(kKeys, first_ + count_ - key);
    product(keys, vecs_, width_, {key_of(key), 2 * step_, 1}, {queries_, kPanel},
            {scores_, kPanel});
    for (Index i = std::max<Index>(first_ - key, 0); i < keys; ++i) {
      for (Index j = 0; j < vecs_; ++j) {
        const float place = key + i - first_;
        const Ints hidden = (lane_numbers() < place - j * kLanes) | (starts_ > place);
        at(scores_, i, j) = hidden ? splat(-kInfinity) : at(scores_, i, j);
      }
    }
    return keys;
  }

  // Vector j of the queries' `sums_`, times `factor`.
  void write(Index j, Vec factor, float* out) const {
    for (Index d = 0; d < width_; d += kLanes)
      transpose([&](Index l) { return d + l < width_ ? at(sums_, d + l, j) * factor : Vec{}; },
                count_ - j * kLanes,
                [&](Index l, Vec x) {
                  store(out + offset_ + (j * kLanes + l) * step_ + d, width_ - d, x);
                });
  }

  const Causal& c_;
  const Index width_, step_, padded_;
  const float scale_;
  const Buffer scores_, slopes_;            // [key, query]
  const Buffer queries_, upstream_, sums_;  // [width, query]
  const Buffer rows_;                       // the queries and their slopes as [query, width]
  Index head_ = 0, first_ = 0, offset_ = 0, count_ = 0, vecs_ = 0;
  Vec starts_{};  // of each query's sequence, from `first_`
};

inline bool is_finite(const float* x, Index count) {
  Vec zeros{};
  for (Index i = 0; i < count; i += kLanes) zeros += 0.f * load(x + i, count - i);
  return sum(zeros) == 0;
}

// Calls task(tile, head, part) for every `unit` queries. No two write the same entry, so the
// threads take them as they come free.
template <class Task>
void causal_tasks(const Causal& c, Index unit, int threads, Task task) {
  std::vector<Part> parts;
  double work = 0;
  const Index row = 2 * c.heads * c.width;
  for (const Index *at = c.offsets, *last = at + c.sequences, *next; at < last; at = next) {
    for (next = at + 1; next < last && next[1] - *at <= kLanes;) ++next;
    // A weight of 0 would not keep one sequence's NaN from the others.
    if (next > at + 1 && !is_finite(c.key_value + *at * row, (*next - *at) * row)) next = at + 1;
    for (Index first = *at; first < *next; first += unit) parts.push_back({at, first, *next});
    work += std::pow(*next - *at + kLanes, 2) * row / 2;
  }
  const Index tasks = parts.size() * c.heads;
  threads = std::clamp<Index>(tasks, 1, useful_threads(threads, work));
  const Index run = 1 + tasks / (16 * threads);
  std::atomic<Index> next{0};
  parallel(threads, [&](int) {
    CausalTile tile(c);
    for (Index taken; (taken = next.fetch_add(run)) < tasks;) {
      for (Index i = taken; i < std::min(tasks, taken + run); ++i)
        task(tile, i % c.heads, parts[i / c.heads]);
    }
  });
}

void causal(const Causal& c, int threads) {
  causal_tasks(c, kPanel, threads, [](CausalTile& tile, auto... where) { tile.forward(where...); });
}

void causal_backward(const Causal& c, const float* upstream, float* by_query, float* by_key_value,
                     int threads) {
  causal_tasks(c, c.events, threads, [&](CausalTile& tile, Index head, const Part& part) {
    tile.backward(head, part, upstream, by_query, by_key_value);
  });
}

}  // namespace
}  // namespace fastrec
