// The ranking losses of one positive score p against negative scores r.
//
// Each is a function of a few sums over the negatives, and each slope is a weighted sum of the
// terms of those sums. Every exponent is shifted to be at most 0, so nothing needs an epsilon.
#pragma once

#include <cmath>

#include "simd.h"

namespace fastrec {
namespace {

template <class T>
struct Terms {
  T weight;   // exp(r - the highest r), or 1 where negatives count equally
  T value;    // of the pair, times the weight
  T pull;     // what the pair's slope for r has in common with its slope for p, negated
  T penalty;  // BPR-max's regulariser
  T rest;     // of the slope for r; its sum is not needed

  void add(const Terms& x) {
    weight += x.weight;
    value += x.value;
    pull += x.pull;
    penalty += x.penalty;
  }
};

using VecTerms = Terms<float __attribute__((vector_size(4 * kLanes)))>;

struct Logistic {
  Vec value, slope, tail;  // tail: exp(-|x|)

  explicit Logistic(Vec x) : tail(exp(x < 0.f ? x : -x)) {
    const Vec share = 1.f / (1.f + tail);
    value = x < 0.f ? tail * share : share;
    slope = tail * share * share;
  }
};

inline Vec activated(const Ranking& ranking, Vec x) {
  if (ranking.tanh) return tanh(x);
  return ranking.elu ? (x > 0.f ? x : ranking.elu * (exp(x) - 1.f)) : x;
}

// From the activation's result.
inline Vec activation_slope(const Ranking& ranking, Vec y) {
  if (ranking.tanh) return 1.f - y * y;
  return ranking.elu ? (y > 0.f ? splat(1) : y + ranking.elu) : splat(1);
}

// A vector of rows: their positives and their highest negatives.
template <RankingLoss Kind>
struct Pairs {
  Vec p, high, low, tail, lead;
  float regularization;
  bool close;  // no positive is so far behind that `lead` loses a term that counts

  Pairs(Vec p, Vec high, float regularization)
      : p(p),
        high(high),
        low(p < high ? p : high),
        tail(exp(low - p)),
        lead(exp(low - high)),
        regularization(regularization),
        close(!lanes_of(high - low > 40.f)) {}

  // All zero for r = -inf.
  [[gnu::always_inline]] VecTerms terms(Vec r) const {
    constexpr bool kEqual = Kind == RankingLoss::bpr || Kind == RankingLoss::top1;
    VecTerms t{kEqual ? splat(1) : exp(r - high), {}, {}, {}, {}};
    if constexpr (Kind == RankingLoss::bpr) {
      const Logistic gap(r - p);
      t.value = (r > p ? r - p : Vec{}) + log1p(gap.tail);
      t.pull = gap.value;
    } else if constexpr (Kind == RankingLoss::bpr_max) {
      // exp(r - low) sigmoid(p - r), which is at least 1/2 for the highest r.
      t.value = close ? t.weight / (lead + tail * t.weight)
                      : 1.f / (exp(low - r > 80.f ? splat(80) : low - r) + tail);
      t.pull = t.value * tail * t.value;
      const Vec scaled = regularization * t.weight * r;
      t.penalty = scaled * r;
      t.rest = 2.f * scaled + t.penalty;
    } else if constexpr (Kind != RankingLoss::cross_entropy) {
      const Logistic gap(r - p), size(r * r);
      t.value = t.weight * (gap.value + size.value);
      t.pull = t.weight * gap.slope;
      t.rest = t.weight * size.slope * r * 2.f;
    }
    const auto live = [&](Vec x) { return r == -kInfinity ? Vec{} : x; };
    return {live(t.weight), live(t.value), live(t.pull), live(t.penalty), live(t.rest)};
  }
};

struct RowLoss {
  double loss, positive_slope;
  Terms<double> factors;  // a negative's slope is the sum of its terms times these
};

inline RowLoss row_loss(RankingLoss kind, double p, double high, const Terms<double>& sums) {
  if (sums.weight == 0) return {};
  const double share = 1 / sums.weight, mean = sums.value * share;
  if (kind == RankingLoss::cross_entropy) {
    const double gap = high - p + std::log(sums.weight), missed = 1 / (1 + std::exp(-gap));
    return {std::max(gap, 0.0) + std::log1p(std::exp(-std::abs(gap))),
            -missed,
            {missed * share, 0, 0, 0, 0}};
  }
  if (kind == RankingLoss::bpr_max) {
    const double penalty = sums.penalty * share;
    return {std::max(high - p, 0.0) - std::log(mean) + penalty,
            -sums.pull / sums.value,
            {(1 - penalty) * share, -1 / sums.value, 1 / sums.value, 0, share}};
  }
  const double softmax = kind == RankingLoss::top1_max ? share : 0;
  return {mean, -sums.pull * share, {-mean * softmax, softmax, share, 0, share}};
}

}  // namespace
}  // namespace fastrec
