// A GRU over ragged sessions. Sessions are independent, so each thread walks its own, in groups
// that share one product a step. Sessions of one event need no walk, and share one product.
#pragma once

#include <numeric>
#include <optional>
#include <vector>

#include "dots.h"
#include "matmul.h"

namespace fastrec {
namespace {

constexpr Index kGruGroup = 8 * kBlockRows;

// Sessions of one thread, longest first, so that those still running at a step come first.
struct GruGroup {
  std::vector<Index> session, begin, length;

  Index running(Index step) const {
    return std::count_if(length.begin(), length.end(), [&](Index n) { return n > step; });
  }
};

template <class Walk>
void for_groups(const Recurrence& r, int threads, Walk walk) {
  const auto length = [&](Index s) { return r.offsets[s + 1] - r.offsets[s]; };
  std::vector<Index> order(r.sessions);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](Index a, Index b) { return length(a) > length(b); });
  threads =
      useful_threads(std::clamp<Index>(r.sessions, 1, threads), 3.0 * r.events * r.width * r.width);
  parallel(threads, [&](int share) {
    for (Index i = share; i < r.sessions;) {
      GruGroup group;
      for (; i < r.sessions && Index(group.begin.size()) < kGruGroup; i += threads) {
        group.session.push_back(order[i]);
        group.begin.push_back(r.offsets[order[i]]);
        group.length.push_back(length(order[i]));
      }
      walk(group);
    }
  });
}

// Calls f(event) for each, for sessions of one event.
template <class F>
void for_events(const Recurrence& r, int threads, F f) {
  threads = useful_threads(threads, 64.0 * r.events * r.width);
  parallel(threads, [&](int share) {
    for (Index i = r.events * share / threads; i < r.events * (share + 1) / threads; ++i) f(i);
  });
}

// out [rows, 3 * width] = x @ weight.T. For a click or two, packing would outlast the product.
inline void project(const Recurrence& r, const float* x, Index rows, Index depth,
                    const float* weight, float* out, int threads) {
  const Index size = 3 * r.width;
  if (is_few(rows, depth))
    return score_few({size, depth, weight, Format::float32}, x, rows, 0, size, out, size);
  matmul(rows, size, depth, {x, depth, 1}, {weight, 1, depth}, out, threads);
}

// An event's state and gates, from the products of its input and of the state `before` it.
inline void cell(const Recurrence& r, Index event, const float* terms, const float* products,
                 const float* before) {
  const Index width = r.width;
  for (Index d = 0; d < width; d += kLanes) {
    const Index left = width - d;
    const auto gate = [&](const float* row, const float* bias, Index g) {
      return load(row + g * width + d, left) + load(bias + g * width + d, left);
    };
    const auto input = [&](Index g) { return gate(terms + event * 3 * width, r.bias_ih, g); };
    const Vec reset = sigmoid(input(0) + gate(products, r.bias_hh, 0));
    const Vec update = sigmoid(input(1) + gate(products, r.bias_hh, 1));
    const Vec carried = gate(products, r.bias_hh, 2), fresh = tanh(input(2) + reset * carried);
    store(r.states + event * width + d, left, fresh + update * (load(before + d, left) - fresh));
    if (!r.gates) continue;
    const Vec saved[] = {reset, update, fresh, carried};
    for (Index g = 0; g < 4; ++g) store(r.gates + (event * 4 + g) * width + d, left, saved[g]);
  }
}

void walk_forward(const Recurrence& r, const float* terms, int threads) {
  const Index width = r.width, stride = round_up(3 * width, kLanes);
  std::optional<Packed> weight;
  if (!is_few(r.events, width))
    weight = Packed::of_columns(width, 3 * width, [&](Index j) { return r.weight_hh + j * width; });
  for_groups(r, threads, [&](const GruGroup& group) {
    const Index size = group.begin.size();
    Buffer state(size * width, 0), products(size * stride, 0);
    for (Index s = 0; r.initial && s < size; ++s)
      std::copy_n(r.initial + group.session[s] * width, width, state + s * width);
    for (Index step = 0; step < group.length[0]; ++step) {
      const Index running = group.running(step);
      if (weight && (step > 0 || r.initial))
        product(running, stride / kLanes, width, {state, width, 1}, weight->from(0),
                {products, stride});
      for (Index s = 0; s < running; ++s) {
        if (!weight && (step > 0 || r.initial))
          project(r, state + s * width, 1, width, r.weight_hh, products + s * stride, 1);
        const Index event = group.begin[s] + step;
        cell(r, event, terms, products + s * stride, state + s * width);
        std::copy_n(r.states + event * width, width, state + s * width);
      }
    }
  });
}

void gru(const Recurrence& r, int threads) {
  const Index width = r.width, size = r.events * 3 * width;
  const Buffer projected(r.weight_ih ? size : 0);
  if (r.weight_ih) project(r, r.inputs, r.events, r.input_width, r.weight_ih, projected, threads);
  const float* terms = r.weight_ih ? projected : r.inputs;
  if (r.offsets) return walk_forward(r, terms, threads);
  const Buffer products(size);
  project(r, r.initial, r.events, width, r.weight_hh, products, threads);
  for_events(r, threads, [&](Index event) {
    cell(r, event, terms, products + event * 3 * width, r.initial + event * width);
  });
}

// The gradients of each event's two products.
struct GateSlopes {
  float *terms, *products;
};

// `grad` holds what later events owe this one's state, and is left with what this one owes the
// state `before` it directly. It may be null.
inline void cell_backward(const Recurrence& r, Index event, const float* upstream,
                          const float* before, float* grad, GateSlopes out) {
  const Index width = r.width;
  for (Index d = 0; d < width; d += kLanes) {
    const Index left = width - d;
    const auto gate = [&](Index g) { return load(r.gates + (event * 4 + g) * width + d, left); };
    const Vec reset = gate(0), update = gate(1), fresh = gate(2), carried = gate(3);
    const Vec total =
        (grad ? load(grad + d, left) : Vec{}) + load(upstream + event * width + d, left);
    const Vec grad_fresh = total * (1.f - update) * (1.f - fresh * fresh);
    const Vec grad_gates[] = {grad_fresh * carried * reset * (1.f - reset),
                              total * (load(before + d, left) - fresh) * update * (1.f - update),
                              grad_fresh};
    for (Index g = 0; g < 3; ++g) {
      const Index at = (event * 3 + g) * width + d;
      store(out.terms + at, left, grad_gates[g]);
      store(out.products + at, left, g < 2 ? grad_gates[g] : grad_fresh * reset);
    }
    if (grad) store(grad + d, left, total * update);
  }
}

// Also writes the state `before` each event.
void walk_backward(const Recurrence& r, const float* upstream, GateSlopes slopes, float* before,
                   float* grad_initial, int threads) {
  const Index width = r.width, padded = round_up(width, kLanes);
  const auto weight =
      Packed::of_rows(3 * width, width, [&](Index k) { return r.weight_hh + k * width; });
  for_groups(r, threads, [&](const GruGroup& group) {
    const Index size = group.begin.size();
    Buffer grad_state(size * padded, 0), products(size * 3 * width), zeros(width, 0);
    for (Index step = group.length[0] - 1; step >= 0; --step) {
      const Index running = group.running(step);
      for (Index s = 0; s < running; ++s) {
        const Index event = group.begin[s] + step;
        const float* state = step > 0    ? r.states + (event - 1) * width
                             : r.initial ? r.initial + group.session[s] * width
                                         : zeros;
        std::copy_n(state, width, before + event * width);
        cell_backward(r, event, upstream, state, grad_state + s * padded, slopes);
        std::copy_n(slopes.products + event * 3 * width, 3 * width, products + s * 3 * width);
      }
      if (step > 0 || grad_initial)
        product(running, padded / kLanes, 3 * width, {products, 3 * width, 1}, weight.from(0),
                {grad_state, padded, true});
    }
    for (Index s = 0; grad_initial && s < size; ++s)
      std::copy_n(grad_state + s * padded, width, grad_initial + group.session[s] * width);
  });
}

void gru_backward(const Recurrence& r, const float* upstream, const RecurrenceGrads& out,
                  int threads) {
  const Index T = r.events, H = r.width, G = 3 * H, D = r.input_width;
  const Buffer terms(T * G), products(T * G), walked(r.offsets ? T * H : 0);
  const GateSlopes slopes{!r.weight_ih && out.inputs ? out.inputs : terms, products};
  if (r.offsets) {
    walk_backward(r, upstream, slopes, walked, out.initial, threads);
  } else {
    for_events(r, threads, [&](Index event) {
      cell_backward(r, event, upstream, r.initial + event * H, nullptr, slopes);
    });
  }
  if (r.weight_ih) matmul(T, D, G, {slopes.terms, G, 1}, {r.weight_ih, D, 1}, out.inputs, threads);
  matmul(G, D, T, {slopes.terms, 1, G}, {r.inputs, D, 1}, out.weight_ih, threads);
  matmul(G, H, T, {products, 1, G}, {r.offsets ? walked : r.initial, H, 1}, out.weight_hh, threads);
  const float one = 1;
  matmul(1, G, T, {&one, 0, 0}, {slopes.terms, G, 1}, out.bias_ih, threads);
  matmul(1, G, T, {&one, 0, 0}, {products, G, 1}, out.bias_hh, threads);
}

}  // namespace
}  // namespace fastrec
