// An optimiser's step on a whole tensor, or on the rows that a sparse gradient names.
#pragma once

#include <cmath>
#include <vector>

#include "product.h"

namespace fastrec {
namespace {

inline Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(-1, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (Index l = 0; l < kLanes; ++l) x[l] = std::sqrt(x[l]);
  return x;
#endif
}

// Updates `count` entries from `at` on, with gradients `grad`.
inline void step(const Update& update, Index at, Index count, const float* grad) {
  const Update u = update;  // or every store might change it
  for (Index left = count; left > 0; left -= kLanes, at += kLanes, grad += kLanes) {
    const Vec weight = load(u.weight + at, left);
    Vec g = load(grad, left);
    if (u.weight_decay != 0) g += u.weight_decay * weight;
    const Vec before = u.moment ? load(u.moment + at, left) : Vec{};
    Vec squares = load(u.squares + at, left), moment, change;
    if (u.adam) {
      squares = u.decay * squares + u.fresh * g * g;
      moment = before + (1 - u.momentum) * (g - before);
      change = -u.lr * moment / (sqrt(squares) + u.eps);
    } else {
      squares += g * g;
      change = moment = u.momentum * before - u.lr * g / sqrt(squares + u.eps);
    }
    store(u.squares + at, left, squares);
    if (u.moment) store(u.moment + at, left, moment);
    store(u.weight + at, left, weight + change);
  }
}

// The places of a list that name each row, as chains in rising order. A share has the same rows at
// every step, so that their state stays in one core's cache.
struct Duplicates {
  std::vector<Index> heads, next;  // -1 ends a chain

  Duplicates(const Index* rows, Index count, int share, int shares) : next(count, -1) {
    constexpr std::uint64_t kGolden = 0x9e3779b97f4a7c15u;
    std::vector<Index> own(count);
    Index size = 0;
    for (Index i = 0; i < count; ++i) {
      own[size] = i;
      size += int((rows[i] / 16 * kGolden >> 32) * shares >> 32) == share;
    }
    const int bits = 66 - __builtin_clzll(size | 1);
    std::vector<Index> tails(Index{1} << bits, -1);
    heads.reserve(size);
    for (Index n = 0; n < size; ++n) {
      const Index i = own[n];
      std::size_t slot = rows[i] * kGolden >> (64 - bits);
      while (tails[slot] >= 0 && rows[tails[slot]] != rows[i])
        slot = (slot + 1) & (tails.size() - 1);
      if (tails[slot] < 0) {
        heads.push_back(i);
      } else {
        next[tails[slot]] = i;
      }
      tails[slot] = i;
    }
  }
};

// Rows of one entry, a vector of them at a time.
inline void step_entries(const Update& u, const Duplicates& groups) {
  const Index distinct = groups.heads.size();
  const Buffer grad(distinct, 0), weight(distinct), squares(distinct), moment(distinct);
  Update packed = u;
  packed.weight = weight, packed.squares = squares, packed.moment = u.moment ? +moment : nullptr;
  const auto for_entries = [&](auto f) {
    for (auto state : {&Update::weight, &Update::squares, &Update::moment})
      for (Index n = 0; u.*state && n < distinct; ++n)
        f((u.*state)[u.rows[groups.heads[n]]], (packed.*state)[n]);
  };
  for (Index n = 0; n < distinct; ++n)
    for (Index i = groups.heads[n]; i >= 0; i = groups.next[i]) grad[n] += u.grad[i];
  for_entries([](float& entry, float& copy) {
    __builtin_prefetch(&entry, 1);
    copy = entry;
  });
  step(packed, 0, distinct, grad);
  for_entries([](float& entry, float copy) { entry = copy; });
}

void update_rows(const Update& u, int threads) {
  const Index width = u.width, bytes = 4 * width + 60, ahead = 2 + 1024 / bytes;
  threads = useful_threads(threads, 32.0 * u.count * (width + 32));
  parallel(threads, [&](int share) {
    const Duplicates groups(u.rows, u.count, share, threads);
    if (width == 1) return step_entries(u, groups);
    const Index distinct = groups.heads.size();
    Buffer total(width);
    for (Index n = 0; n < distinct; ++n) {
      if (n + ahead < distinct) {
        const Index later = groups.heads[n + ahead];
        Ahead{u.grad + later * width, bytes}.fetch(512);
        // For writing: another core may hold a copy of the row.
        for (const float* state : {u.weight, u.squares, u.moment})
          for (Index d = 0; state && d < std::min<Index>(width + 15, 128); d += 16)
            __builtin_prefetch(state + u.rows[later] * width + d, 1);
      }
      const Index head = groups.heads[n];
      const float* grad = u.grad + head * width;
      for (Index i = groups.next[head]; i >= 0; i = groups.next[i], grad = total)
        for (Index d = 0; d < width; ++d) total[d] = grad[d] + u.grad[i * width + d];
      step(u, u.rows[head] * width, width, grad);
    }
  });
}

void update(const Update& u, int threads) {
  if (u.rows) return update_rows(u, threads);
  const Index size = u.count * u.width;
  threads = useful_threads(threads, 32.0 * size);
  parallel(threads, [&](int share) {
    const Index part = round_up(ceil_div(size, threads), 16), at = std::min(share * part, size);
    step(u, at, std::min(part, size - at), u.grad + at);
  });
}

}  // namespace
}  // namespace fastrec
