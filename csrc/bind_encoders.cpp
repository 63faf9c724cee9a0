// The bindings of the kernels that encode sessions.
#include "arrays.h"

namespace fastrec {
namespace {

Attention spans(const Array& query, const Array& key, const Array& vector, const Array& values,
                const Array& start, const Array& stop, Index window, Index pooled) {
  const Index B = query.shape(0), A = query.shape(1), H = query.shape(2);
  const Index T = key.shape(0), C = values.shape(1);
  const Attention a{B,
                    A,
                    pooled,
                    H,
                    C,
                    window,
                    input<float>(query, "query", {B, A, H}),
                    input<float>(key, "key", {T, A, H}),
                    input<float>(vector, "vector", {A, H}),
                    input<float>(values, "values", {T, C}),
                    input<Index>(start, "start", {B}),
                    input<Index>(stop, "stop", {B})};
  require(pooled <= A, "pooled must not exceed the number of heads");
  require(std::is_sorted(a.start, a.start + B) && std::is_sorted(a.stop, a.stop + B),
          "start and stop must not fall from one row to the next");
  for (Index b = 0; b < B; ++b)
    require(0 <= a.start[b] && a.start[b] <= a.stop[b] && a.stop[b] <= T &&
                a.stop[b] - a.start[b] <= window,
            "start and stop must mark spans of at most `window` events inside key");
  return a;
}

void attention(const Kernels& kernels, const Array& query, const Array& key, const Array& vector,
               const Array& values, const Array& start, const Array& stop, const Array& scores,
               const Array& context, int threads) {
  const Attention a =
      spans(query, key, vector, values, start, stop, scores.shape(2), context.shape(1));
  float* out = output<float>(scores, "scores", {a.rows, a.heads, a.window});
  float* pooled = output<float>(context, "context", {a.rows, a.pooled, a.value_width});
  py::gil_scoped_release release;
  kernels.attention(a, out, pooled, std::max(threads, 1));
}

void attention_backward(const Kernels& kernels, const Array& query, const Array& key,
                        const Array& vector, const Array& values, const Array& start,
                        const Array& stop, const Array& scores, const Array& grad_scores,
                        const Array& grad_context, const Array& grad_query, const Array& grad_key,
                        const Array& grad_vector, const Array& grad_values, int threads) {
  const Attention a =
      spans(query, key, vector, values, start, stop, scores.shape(2), grad_context.shape(1));
  const float* saved = input<float>(scores, "scores", {a.rows, a.heads, a.window});
  const AttentionGrads grads{
      input<float>(grad_scores, "grad_scores", {a.rows, a.heads, a.window}),
      input<float>(grad_context, "grad_context", {a.rows, a.pooled, a.value_width}),
      output<float>(grad_query, "grad_query", {a.rows, a.heads, a.width}),
      output<float>(grad_key, "grad_key", {key.shape(0), a.heads, a.width}),
      output<float>(grad_vector, "grad_vector", {a.heads, a.width}),
      output<float>(grad_values, "grad_values", {key.shape(0), a.value_width})};
  py::gil_scoped_release release;
  kernels.attention_backward(a, saved, grads, std::max(threads, 1));
}

// Without the biases.
Recurrence recurrence(const Array& inputs, const Optional& weight_ih, const Array& weight_hh,
                      const Optional& initial, const Optional& offsets, const Array& states,
                      const Optional& gates) {
  const Index T = states.shape(0), H = states.shape(1), D = weight_ih ? inputs.shape(1) : 3 * H;
  const Index S = offsets ? offsets->size() - 1 : T;
  require(offsets || initial, "a single step needs initial states");
  return {S,
          T,
          H,
          D,
          offsets ? checked_offsets(*offsets, T) : nullptr,
          input<float>(inputs, "inputs", {T, D}),
          optional_input<float>(weight_ih, "weight_ih", {3 * H, D}),
          input<float>(weight_hh, "weight_hh", {3 * H, H}),
          nullptr,
          nullptr,
          optional_input<float>(initial, "initial", {S, H}),
          output<float>(states, "states", {T, H}),
          optional_output(gates, "gates", {T, 4 * H})};
}

void gru(const Kernels& kernels, const Array& inputs, const Optional& weight_ih,
         const Array& weight_hh, const Array& bias_ih, const Array& bias_hh,
         const Optional& initial, const Optional& offsets, const Array& states,
         const Optional& gates, int threads) {
  Recurrence r = recurrence(inputs, weight_ih, weight_hh, initial, offsets, states, gates);
  r.bias_ih = input<float>(bias_ih, "bias_ih", {3 * r.width});
  r.bias_hh = input<float>(bias_hh, "bias_hh", {3 * r.width});
  py::gil_scoped_release release;
  kernels.gru(r, std::max(threads, 1));
}

void gru_backward(const Kernels& kernels, const Array& inputs, const Optional& weight_ih,
                  const Array& weight_hh, const Optional& initial, const Optional& offsets,
                  const Array& states, const Array& gates, const Array& upstream,
                  const Optional& grad_inputs, const Optional& grad_weight_ih,
                  const Optional& grad_weight_hh, const Optional& grad_bias_ih,
                  const Optional& grad_bias_hh, const Optional& grad_initial, int threads) {
  const Recurrence r = recurrence(inputs, weight_ih, weight_hh, initial, offsets, states, gates);
  const Index H = r.width, D = r.input_width;
  require(!grad_initial || offsets, "the gradient of initial needs offsets");
  const float* slopes = input<float>(upstream, "upstream", {r.events, H});
  const RecurrenceGrads grads{optional_output(grad_inputs, "grad_inputs", {r.events, D}),
                              optional_output(grad_weight_ih, "grad_weight_ih", {3 * H, D}),
                              optional_output(grad_weight_hh, "grad_weight_hh", {3 * H, H}),
                              optional_output(grad_bias_ih, "grad_bias_ih", {3 * H}),
                              optional_output(grad_bias_hh, "grad_bias_hh", {3 * H}),
                              optional_output(grad_initial, "grad_initial", {r.sessions, H})};
  py::gil_scoped_release release;
  kernels.gru_backward(r, slopes, grads, std::max(threads, 1));
}

Causal checked_causal(const Array& query, const Array& key_value, const Array& offsets,
                      const Array& out, const Array& lse) {
  const Index T = query.shape(0), D = query.shape(1), heads = lse.shape(0);
  require(heads > 0 && D > 0 && D % heads == 0, "the heads must divide the width");
  return {offsets.size() - 1,
          T,
          heads,
          D / heads,
          checked_offsets(offsets, T),
          input<float>(query, "query", {T, D}),
          input<float>(key_value, "key_value", {T, 2 * D}),
          output<float>(out, "out", {T, D}),
          output<float>(lse, "lse", {heads, T})};
}

void causal(const Kernels& kernels, const Array& query, const Array& key_value,
            const Array& offsets, const Array& out, const Array& lse, int threads) {
  const Causal c = checked_causal(query, key_value, offsets, out, lse);
  py::gil_scoped_release release;
  kernels.causal(c, std::max(threads, 1));
}

void causal_backward(const Kernels& kernels, const Array& query, const Array& key_value,
                     const Array& offsets, const Array& out, const Array& lse,
                     const Array& upstream, const Array& by_query, const Array& by_key_value,
                     int threads) {
  const Causal c = checked_causal(query, key_value, offsets, out, lse);
  const Index T = c.events, D = c.heads * c.width;
  const float* slopes = input<float>(upstream, "upstream", {T, D});
  float* grads[] = {output<float>(by_query, "by_query", {T, D}),
                    output<float>(by_key_value, "by_key_value", {T, 2 * D})};
  py::gil_scoped_release release;
  kernels.causal_backward(c, slopes, grads[0], grads[1], std::max(threads, 1));
}

Linear checked_linear(const Array& x, const Array& weight) {
  const Index B = x.shape(0), N = weight.shape(0), D = weight.shape(1);
  require(B > 0 && N > 0 && D > 0, "x and weight must not be empty");
  return {B, N, D, input<float>(x, "x", {B, D}), input<float>(weight, "weight", {N, D})};
}

void linear(const Kernels& kernels, const Array& x, const Array& weight, const Optional& bias,
            const Array& out, int threads) {
  const Linear l = checked_linear(x, weight);
  const float* offsets = optional_input<float>(bias, "bias", {l.columns});
  float* result = output<float>(out, "out", {l.rows, l.columns});
  py::gil_scoped_release release;
  kernels.linear(l, offsets, result, std::max(threads, 1));
}

void linear_backward(const Kernels& kernels, const Array& x, const Array& weight,
                     const Array& upstream, const Optional& by_x, const Optional& by_weight,
                     const Optional& by_bias, int threads) {
  const Linear l = checked_linear(x, weight);
  const float* slopes = input<float>(upstream, "upstream", {l.rows, l.columns});
  const Gradients grads{optional_output(by_x, "by_x", {l.rows, l.depth}),
                        optional_output(by_weight, "by_weight", {l.columns, l.depth}),
                        optional_output(by_bias, "by_bias", {l.columns})};
  py::gil_scoped_release release;
  kernels.linear_backward(l, slopes, grads, std::max(threads, 1));
}

}  // namespace

void bind_encoders(py::class_<Kernels>& kernels) {
  kernels.def("attention", attention)
      .def("attention_backward", attention_backward)
      .def("gru", gru)
      .def("gru_backward", gru_backward)
      .def("causal", causal)
      .def("causal_backward", causal_backward)
      .def("linear", linear)
      .def("linear_backward", linear_backward);
}

}  // namespace fastrec
