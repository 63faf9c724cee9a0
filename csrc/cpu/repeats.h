// RepeatNet's gate and repeat decoder, one row at a time.
#pragma once

#include "shortlists.h"
#include "sweep.h"

namespace fastrec {
namespace {

class Repeats {
 public:
  bool valid = true;  // the history held nothing but items and padding
  Index count = 0;    // of its distinct items, for which the next two have an entry each
  std::vector<int> items;
  Buffer log_probs;
  std::vector<int> owners;  // of each place in the history: its item's entry, or one past them all
  double modes[2] = {};     // log P(repeat) and log P(explore)

  explicit Repeats(const Mixture& m)
      : items(m.history.width + 1),
        log_probs(m.history.width + kLanes),
        owners(m.history.width),
        m_(m),
        length_(m.history.width),
        direct_(m.items <= std::max<Index>(16 * length_, 512)),
        scores_(length_ + kLanes),
        weights_(length_ + kLanes),
        highs_(length_ + kLanes),
        totals_(length_ + kLanes) {
    Index size = 4;  // a hash table is at most a quarter full
    while (size < 4 * length_) size *= 2;
    slots_.resize(direct_ ? m.items + 1 : size);
  }

  void take(Index row) {
    const Index* history = m_.history.data + row * length_;
    const float* scores = m_.repeat_scores + row * length_;
    count = 0;
    if ((valid = is_valid(m_.history, row, m_.items))) {
      group(history);
    } else {
      std::fill(owners.begin(), owners.end(), length_);
    }
    choose_mode(row, count == 0, count == m_.items);
    std::fill_n(scores_ + length_, kLanes, -kInfinity);
    for (Index l = 0; l < length_; ++l) {
      const float score = scores[l];
      scores_[l] = owners[l] == length_ ? -kInfinity : score;
    }
    weigh();
  }

  // A mode with no item to offer is closed.
  void choose_mode(Index row, bool empty, bool covered) {
    modes[0] = empty ? -kInfinity : m_.gate[2 * row];
    modes[1] = covered ? -kInfinity : m_.gate[2 * row + 1];
    const double both = std::max(modes[0], modes[1]) +
                        std::log(1 + std::exp(-std::abs(static_cast<float>(modes[0] - modes[1]))));
    for (double& mode : modes) mode -= both;
  }

  // From `by_items`, the slopes by `log_probs` with a spare entry, and their `total`.
  void score_slopes(float* by_items, float total, float* out) const {
    for (Index i = 0; i < count; ++i) by_items[i] = totals_[i] != 0 ? by_items[i] / totals_[i] : 0;
    by_items[length_] = 0;
    for (Index l = 0; l < length_; ++l) out[l] = by_items[owners[l]] * weights_[l];
    for (Index l = 0; l < length_; l += kLanes) {
      const Vec x = vec(scores_ + l), shares = exp((x - high_) - log_total_);
      store(out + l, length_ - l,
            x == -kInfinity ? Vec{} : load(out + l, length_ - l) - total * shares);
    }
  }

  // From the slopes by `modes`.
  void gate_slopes(double by_repeat, double by_explore, float* out) const {
    out[0] = by_repeat - (by_repeat + by_explore) * std::exp(static_cast<float>(modes[0]));
    out[1] = by_explore - (by_repeat + by_explore) * std::exp(static_cast<float>(modes[1]));
  }

 private:
  void group(const Index* history) {
    std::fill(slots_.begin(), slots_.end(), -1);
    int *slots = slots_.data(), *found = items.data(), *owner = owners.data(), next = 0;
    const Index length = length_, mask = slots_.size() - 1;
    if (direct_) {
      slots[0] = length;
      for (Index l = 0; l < length; ++l) {
        const int item = history[l], known = slots[item + 1], fresh = known >> 31;
        owner[l] = slots[item + 1] = known & (next | ~fresh);  // no branch to mispredict
        found[next] = item;
        next -= fresh;
      }
    }
    for (Index l = 0; !direct_ && l < length; ++l) {
      owner[l] = length;
      if (history[l] < 0) continue;
      Index at = (history[l] * 0x9e3779b97f4a7c15ull >> 32) & mask;
      while (slots[at] >= 0 && found[slots[at]] != history[l]) at = (at + 1) & mask;
      if (slots[at] < 0) found[slots[at] = next++] = history[l];
      owner[l] = slots[at];
    }
    count = next;
  }

  void weigh() {
    constexpr float kLowest = std::numeric_limits<float>::lowest();
    Vec highs = splat(kLowest), lows = highs;  // the latter negated
    for (Index l = 0; l < length_; l += kLanes) {
      const Vec x = vec(scores_ + l);
      highs = larger(x, highs);
      lows = larger(x == -kInfinity ? lows : -x, lows);
    }
    high_ = largest(highs);
    double total = 0;
    for (Index l = 0; l < length_; l += kLanes)
      total += sum(vec(weights_ + l) = exp(vec(scores_ + l) - high_));
    log_total_ = total == 0 ? 0 : std::log(static_cast<float>(total));
    // If a weight may have underflowed, each item sums its own from their largest.
    const bool apart = high_ + largest(lows) > 60;
    std::fill_n(+highs_, length_ + kLanes, apart ? kLowest : high_);
    std::fill_n(+totals_, length_ + kLanes, 0.f);
    if (apart) {
      for (Index l = 0; l < length_; ++l)
        highs_[owners[l]] = std::max(highs_[owners[l]], scores_[l]);
      for (Index l = 0; l < length_; ++l) weights_[l] = scores_[l] - highs_[owners[l]];
      for (Index l = 0; l < length_; l += kLanes) vec(weights_ + l) = exp(vec(weights_ + l));
    }
    for (Index l = 0; l < length_; ++l) totals_[owners[l]] += weights_[l];
    const float shift = modes[0] - log_total_;
    for (Index i = 0; i < count; i += kLanes)
      vec(log_probs + i) = (vec(highs_ + i) - high_) + log(vec(totals_ + i)) + shift;
  }

  const Mixture m_;
  const Index length_;
  const bool direct_;  // a slot for each item, instead of a hash table
  std::vector<int> slots_;
  Buffer scores_, weights_;  // of each place; a weight is against its item's entry of `highs_`
  Buffer highs_, totals_;    // of each item
  float high_ = 0, log_total_ = 0;
};

// Calls task(first row, end row, a Repeats) on each thread. `work` is a row's, in multiply-adds.
template <class Task>
void share_rows(const Mixture& m, double work, int threads, Task task) {
  threads = std::min<Index>(useful_threads(threads, work * m.rows), m.rows);
  parallel(threads, [&](int part) {
    Repeats repeats(m);
    task(m.rows * part / threads, m.rows * (part + 1) / threads, repeats);
  });
}

// The loss of the gate and of the repeat decoder, for the `wanted` rows. Those whose target is in
// the history are then wanted no more.
void repeat_loss(const Mixture& m, const Loss& loss, std::vector<char>& wanted, int threads) {
  const Index L = m.history.width;
  share_rows(m, 64.0 * (L + 32), threads, [&](Index row, Index end, Repeats& repeats) {
    std::vector<float> by_items(L + 1);
    for (; row < end; ++row) {
      float* by_scores = loss.by_repeat_scores ? loss.by_repeat_scores + row * L : nullptr;
      if (by_scores) std::fill_n(by_scores, L, 0.f);
      if (loss.by_gate) std::fill_n(loss.by_gate + 2 * row, 2, 0.f);
      if (!wanted[row]) continue;
      const Index *history = m.history.data + row * L, target = loss.target[row];
      const Index place = std::find(history, history + L, target) - history;
      const bool hit = place < L;
      if (hit) {
        repeats.take(row);
      } else {
        const bool empty = std::all_of(history, history + L, [](Index x) { return x < 0; });
        repeats.choose_mode(row, empty, false);
      }
      wanted[row] = !hit;
      const float log_prob = hit ? repeats.log_probs[repeats.owners[place]] : repeats.modes[1];
      if (loss.nll) loss.nll[row] = -log_prob;
      const float slope = -loss.scale[row];
      if (loss.by_gate)
        repeats.gate_slopes(hit ? slope : 0, hit ? 0 : slope, loss.by_gate + 2 * row);
      if (!by_scores || !hit || log_prob == -kInfinity) continue;
      std::fill(by_items.begin(), by_items.end(), 0.f);
      by_items[repeats.owners[place]] = slope;
      repeats.score_slopes(by_items.data(), slope, by_scores);
    }
  });
}

}  // namespace
}  // namespace fastrec
