// The bindings of the kernels behind the intent layers.
#include "arrays.h"

namespace fastrec {
namespace {

// An input that no wanted result depends on may be absent.
void selected(const Kernels& kernels, const Optional& x, const Optional& values,
              const Array& weight, const Array& chosen, const Optional& by_x,
              const Optional& by_values, const Optional& by_weight, int threads) {
  const Index B = chosen.shape(0), A = chosen.shape(1);
  const Index K = weight.shape(0), E = weight.shape(1), D = weight.shape(2);
  require(x || !(by_values || by_weight), "those results need x");
  require(values || !(by_x || by_weight), "those results need values");
  const Selected s{B,
                   A,
                   K,
                   E,
                   D,
                   optional_input<float>(x, "x", {B, D}),
                   optional_input<float>(values, "values", {B, A, E}),
                   input<float>(weight, "weight", {K, E, D}),
                   input<Index>(chosen, "chosen", {B, A})};
  float* out[] = {optional_output(by_x, "by_x", {B, D}),
                  optional_output(by_values, "by_values", {B, A, E}),
                  optional_output(by_weight, "by_weight", {K, E, D})};
  py::gil_scoped_release release;
  kernels.selected(s, out[0], out[1], out[2], std::max(threads, 1));
}

Transition checked_transition(const Array& features, const Array& weights, const Array& strengths,
                              const Array& active, const Array& offsets, const Array& neighbours) {
  const Index B = features.shape(0), A = features.shape(1), E = features.shape(2);
  const Index K = offsets.size() - 1, M = neighbours.size(), layers = weights.shape(0);
  const Transition t{B,
                     A,
                     K,
                     E,
                     layers,
                     input<float>(features, "features", {B, A, E}),
                     input<float>(weights, "weights", {layers, E, E}),
                     input<float>(strengths, "strengths", {M}),
                     input<Index>(active, "active", {B, A}),
                     checked_offsets(offsets, M),
                     input<Index>(neighbours, "neighbours", {M})};
  require(A > 0 && E > 0 && layers > 0 && K < INT32_MAX, "a size is out of range");
  require(inside(t.neighbours, M, K), "neighbours must be nodes of the graph");
  return t;
}

void transition(const Kernels& kernels, const Array& features, const Array& weights,
                const Array& strengths, const Array& active, const Array& offsets,
                const Array& neighbours, const Array& moved, const Array& reached, int threads) {
  const Transition t =
      checked_transition(features, weights, strengths, active, offsets, neighbours);
  float* out = output<float>(moved, "moved", {t.rows, t.count, t.depth});
  Index* nodes = output<Index>(reached, "reached", {t.rows, t.count});
  py::gil_scoped_release release;
  kernels.transition(t, out, nodes, std::max(threads, 1));
}

void transition_backward(const Kernels& kernels, const Array& features, const Array& weights,
                         const Array& strengths, const Array& active, const Array& offsets,
                         const Array& neighbours, const Array& reached, const Array& upstream,
                         const Array& grad_features, const Array& grad_weights, int threads) {
  const Transition t =
      checked_transition(features, weights, strengths, active, offsets, neighbours);
  const Index* nodes = input<Index>(reached, "reached", {t.rows, t.count});
  const float* slopes = input<float>(upstream, "upstream", {t.rows, t.count, t.depth});
  float* by_features = output<float>(grad_features, "grad_features", {t.rows, t.count, t.depth});
  float* by_weights = output<float>(grad_weights, "grad_weights", {t.layers, t.depth, t.depth});
  py::gil_scoped_release release;
  kernels.transition_backward(t, nodes, slopes, by_features, by_weights, std::max(threads, 1));
}

}  // namespace

void bind_intents(py::class_<Kernels>& kernels) {
  kernels.def("selected", selected)
      .def("transition", transition)
      .def("transition_backward", transition_backward);
}

}  // namespace fastrec
