// Graph convolutions of rows that have features on a few nodes. Only the nodes that they reach are
// touched, and one row's fit in the first cache.
#pragma once

#include <numeric>
#include <vector>

#include "runtime.h"

namespace fastrec {
namespace {

// Eight features, the usual number, on every instruction set.
constexpr Index kOct = 8;
using Oct = float __attribute__((vector_size(4 * kOct), aligned(4)));

// Features of the nodes that are listed. Those of the others are zero.
class Field {
 public:
  Field(Index nodes, Index octs)
      : octs_(octs), values_(nodes * octs * kOct, 0.f), marks_(nodes), list_(nodes + 1) {}

  float* at(Index node) const { return values_ + node * octs_ * kOct; }
  bool has(Index node) const { return marks_[node]; }
  const int* begin() const { return list_.data(); }
  const int* end() const { return list_.data() + size_; }

  [[gnu::always_inline]] void add(Index node, const float* features, Index depth) {
    if (!marks_[node]) list_[size_++] = node;
    marks_[node] = 1;
    for (Index e = 0; e < depth; ++e) at(node)[e] += features[e];
  }

  // Spreading to most nodes is quicker with all of them listed beforehand.
  void expect(const Transition& t, const Field& from) {
    Index edges = 0;
    for (int node : from) edges += t.offsets[node + 1] - t.offsets[node];
    if (edges < t.nodes) return;
    std::fill(marks_.begin(), marks_.end(), 1);
    std::iota(list_.begin(), list_.end(), 0);
    size_ = t.nodes;
  }

  // Adds `features`, times each edge's weight, to the neighbours of `node`.
  [[gnu::always_inline]] void spread(const Transition& t, Index node, Index oct, Oct features,
                                     Index octs) {
    const Index *neighbours = t.neighbours, first = t.offsets[node], end = t.offsets[node + 1];
    const float* strengths = t.strengths;
    Oct* values = reinterpret_cast<Oct*>(at(0)) + oct;
    for (Index i = first; i < end; ++i) values[neighbours[i] * octs] += strengths[i] * features;
    if (size_ == t.nodes) return;
    int *marks = marks_.data(), *list = list_.data(), size = size_;
    for (Index i = first; i < end; ++i) {
      list[size] = neighbours[i];
      size += !marks[neighbours[i]];
      marks[neighbours[i]] = 1;
    }
    size_ = size;
  }

  // What spreading every node would give `node`.
  Oct gathered(const Transition& t, Index node, Index oct, Index octs) const {
    const Oct* values = reinterpret_cast<Oct*>(at(0)) + oct;
    Oct total{};
    for (Index i = t.offsets[node]; i < t.offsets[node + 1]; ++i)
      total += t.strengths[i] * values[t.neighbours[i] * octs];
    return total;
  }

  void clear() {
    if (size_ == static_cast<Index>(marks_.size())) {
      std::fill(marks_.begin(), marks_.end(), 0);
      std::fill(at(0), at(size_), 0.f);
    } else {
      for (int node : *this) {
        marks_[node] = 0;
        *reinterpret_cast<Oct*>(at(node)) = Oct{};
        if (octs_ > 1) std::fill(at(node), at(node + 1), 0.f);
      }
    }
    size_ = 0;
  }

 private:
  Index octs_, size_ = 0;
  Buffer values_;
  std::vector<int> marks_, list_;
};

inline Oct& oct(float* p, Index o) { return reinterpret_cast<Oct*>(p)[o]; }
inline Oct relu(Oct x) { return x < 0.f ? Oct{} : x; }

// One thread's state. Octs is the padded depth in octs, or 0 if it is known only at run time.
template <Index Octs>
struct Walk {
  const Transition& t;
  const Index any_octs = ceil_div(t.depth, kOct);
  Buffer weights{t.layers * 2 * padded() * padded(), 0.f};  // each, then its transpose
  std::vector<Field> levels;

  explicit Walk(const Transition& transition) : t(transition) {
    for (Index l = 0; l <= t.layers; ++l) levels.emplace_back(t.nodes, octs());
    for (Index l = 0; l < t.layers; ++l)
      for (Index i = 0; i < t.depth; ++i)
        for (Index j = 0; j < t.depth; ++j)
          matrix(2 * l)[i * padded() + j] = matrix(2 * l + 1)[j * padded() + i] =
              t.weights[(l * t.depth + i) * t.depth + j];
  }

  Index octs() const { return Octs ? Octs : any_octs; }
  Index padded() const { return octs() * kOct; }
  float* matrix(Index i) const { return weights + i * padded() * padded(); }

  // Oct `o` of features @ m.
  Oct times(const float* features, float* m, Index o) const {
    Oct total{};
    for (Index e = 0; e < padded(); ++e) total += features[e] * oct(m + e * padded(), o);
    return total;
  }

  // Fills levels 0 to `last` for row b.
  void forward(Index b, Index last) {
    for (Index l = 0; l <= last; ++l) levels[l].clear();
    for (Index a = b * t.count; a < (b + 1) * t.count; ++a)
      if (t.active[a] >= 0 && t.active[a] < t.nodes)
        levels[0].add(t.active[a], t.features + a * t.depth, t.depth);
    for (Index l = 0; l < last; ++l) {
      Field &from = levels[l], &to = levels[l + 1];
      to.expect(t, from);
      for (int node : from)
        for (Index o = 0; o < octs(); ++o)
          to.spread(t, node, o, times(from.at(node), matrix(2 * l), o), octs());
      if (l + 1 == t.layers) break;  // `strongest` applies the last ReLU
      for (int node : to)
        for (Index o = 0; o < octs(); ++o) oct(to.at(node), o) = relu(oct(to.at(node), o));
    }
  }

  // The last level's longest rows. A key orders them by norm, NaN first, then by lower node.
  void strongest(std::vector<std::uint64_t>& keys, float* features, Index* nodes) {
    const Field& field = levels[t.layers];
    keys.assign(t.count, 0xffffffff);
    for (int node : field) {
      Oct s{};
      for (Index o = 0; o < octs(); ++o) {
        const Oct x = relu(oct(field.at(node), o));
        s += x * x;
      }
      const float square = sum(s);
      std::uint64_t key = std::uint64_t{bit_cast<std::uint32_t>(square)} << 32 | ~unsigned(node);
      if (key <= keys.back()) continue;
      for (auto& kept : keys) {
        const auto lower = std::min(kept, key);
        kept = std::max(kept, key);
        key = lower;
      }
    }
    for (Index a = 0; a < t.count; ++a) {
      nodes[a] = keys[a] >> 32 ? Index{~static_cast<std::uint32_t>(keys[a])} : -1;
      for (Index e = 0; e < t.depth; ++e)
        features[a * t.depth + e] = nodes[a] < 0 ? 0 : std::max(field.at(nodes[a])[e], 0.f);
    }
  }

  // `slopes` are those of the last level before its ReLU. Leaves those of level 0 there.
  void backward(Field& slopes, Field& pulled, float* grad_weights, float* scratch) {
    for (Index l = t.layers - 1; l >= 0; --l) {
      pulled.clear();
      if (l == 0) {  // few nodes want what many have
        for (int node : levels[0]) {
          for (Index o = 0; o < octs(); ++o) oct(scratch, o) = slopes.gathered(t, node, o, octs());
          pulled.add(node, scratch, padded());
        }
      } else {
        for (int node : slopes)
          for (Index o = 0; o < octs(); ++o)
            pulled.spread(t, node, o, oct(slopes.at(node), o), octs());
      }
      slopes.clear();
      for (int node : pulled) {
        if (!levels[l].has(node)) continue;
        float *input = levels[l].at(node), *slope = pulled.at(node);
        for (Index o = 0; o < octs(); ++o) {
          for (Index e = 0; e < padded(); ++e)
            oct(grad_weights + (l * padded() + e) * padded(), o) += input[e] * oct(slope, o);
          const Oct back = times(slope, matrix(2 * l + 1), o);
          oct(scratch, o) = l == 0 ? back : oct(input, o) <= 0.f ? Oct{} : back;
        }
        slopes.add(node, scratch, padded());
      }
    }
  }
};

// Calls task(walk, thread, first row, last row).
template <class Task>
void walk_rows(const Transition& t, int threads, Task task) {
  parallel(threads, [&](int part) {
    const Index first = t.rows * part / threads, last = t.rows * (part + 1) / threads;
    t.depth <= kOct ? task(Walk<1>(t), part, first, last) : task(Walk<0>(t), part, first, last);
  });
}

void transition(const Transition& t, float* moved, Index* reached, int threads) {
  walk_rows(t, useful_threads(threads, 2e4 * t.rows), [&](auto walk, int, Index b, Index last) {
    for (std::vector<std::uint64_t> keys; b < last; ++b) {
      walk.forward(b, t.layers);
      walk.strongest(keys, moved + b * t.count * t.depth, reached + b * t.count);
    }
  });
}

void transition_backward(const Transition& t, const Index* reached, const float* upstream,
                         float* grad_features, float* grad_weights, int threads) {
  threads = useful_threads(threads, 1e4 * t.rows);
  const Index padded = round_up(t.depth, kOct), size = t.layers * padded * padded;
  const Buffer sums(threads * size, 0.f);
  walk_rows(t, threads, [&](auto walk, int part, Index b, Index last) {
    Field slopes(t.nodes, walk.octs()), pulled(t.nodes, walk.octs());
    for (const Buffer scratch(padded); b < last; ++b) {
      walk.forward(b, t.layers - 1);
      slopes.clear();
      for (Index a = b * t.count; a < (b + 1) * t.count; ++a)
        if (reached[a] >= 0 && reached[a] < t.nodes)
          slopes.add(reached[a], upstream + a * t.depth, t.depth);
      walk.backward(slopes, pulled, sums + part * size, scratch);
      for (Index a = b * t.count; a < (b + 1) * t.count; ++a)
        for (Index e = 0, k = t.active[a]; e < t.depth; ++e)
          grad_features[a * t.depth + e] = k >= 0 && k < t.nodes ? slopes.at(k)[e] : 0;
    }
  });
  for (Index l = 0; l < t.layers; ++l)
    for (Index i = 0; i < t.depth; ++i)
      for (Index j = 0; j < t.depth; ++j) {
        float total = 0;
        for (int part = 0; part < threads; ++part)
          total += sums[part * size + (l * padded + i) * padded + j];
        *grad_weights++ = total;
      }
}

}  // namespace
}  // namespace fastrec
