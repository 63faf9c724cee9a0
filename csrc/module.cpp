// fastrec._C. Takes NumPy arrays and does not link libtorch, so one build serves every torch.
// Every shape and every value that addresses memory is checked here, before the GIL is released.
#include <cmath>

#include "arrays.h"
#include "cpu/runtime.h"

namespace fastrec {
namespace {

std::vector<std::pair<std::string, const Kernels*>> supported_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> sets{{"baseline", &baseline}};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.emplace_back("avx2", &avx2);
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.emplace_back("avx512", &avx512);
    if (__builtin_cpu_supports("avx512vnni")) {
      sets.emplace_back("avx512_vnni", &avx512_vnni);
      if (__builtin_cpu_supports("avx512bf16")) sets.emplace_back("avx512_bf16", &avx512_bf16);
    }
  }
#endif
  return sets;
}

// NumPy has no bfloat16, so such a table comes as its bits, in int16.
Table table(const Array& weight) {
  const char code = weight.dtype().char_();
  require(code == 'f' || code == 'e' || code == 'h', "weight must be float32, float16 or int16");
  require(weight.ndim() == 2 && weight.flags() & py::array::c_style,
          "weight must be a contiguous [V, D] array");
  require(weight.size() > 0 && weight.shape(0) <= INT32_MAX,
          "weight must have between 1 and 2^31 - 1 rows, and a column");
  return {weight.shape(0), weight.shape(1), weight.data(),
          code == 'f'   ? Format::float32
          : code == 'e' ? Format::float16
                        : Format::bfloat16};
}

Lists lists(const Optional& array, const char* name, Index rows) {
  const Index width = array ? array->shape(1) : 0;
  return {optional_input<Index>(array, name, {rows, width}), width};
}

Catalog catalog(const Array& hidden, const Array& weight, const Optional& bias,
                const Optional& exclude) {
  const Table t = table(weight);
  const Index B = hidden.shape(0);
  return {t, B, input<float>(hidden, "hidden", {B, t.width}),
          optional_input<float>(bias, "bias", {t.items}), lists(exclude, "exclude", B)};
}

// `arrays` holds the members of `Codes` in order, or nothing.
Codes codes(const Table& t, const std::vector<Array>& arrays) {
  if (arrays.empty()) return {};
  require(arrays.size() == 4, "codes must be four arrays");
  const Index room = arrays[1].size();
  require(room >= t.items && room % kCodePadding == 0, "codes have no room for the table");
  auto* data = output<std::int32_t>(arrays[0], "codes", {room, (t.width + 3) / 4});
  return {reinterpret_cast<std::uint32_t*>(data), output<float>(arrays[1], "scales", {room}),
          input<float>(arrays[2], "centre", {t.width}), output<float>(arrays[3], "limits", {2})};
}

Gradients gradients(const Catalog& c, Index items, const Optional& hidden, const Optional& weight,
                    const Optional& bias) {
  return {optional_output(hidden, "grad_hidden", {c.rows, c.width}),
          optional_output(weight, "grad_weight", {items, c.width}),
          optional_output(bias, "grad_bias", {items})};
}

void loss(const Kernels& kernels, const Array& hidden, const Array& weight, const Optional& bias,
          const Optional& exclude, const Optional& repeat_scores, const Optional& gate,
          const Array& target, const Array& scale, const Optional& nll, const Array& lse,
          const Optional& grad_hidden, const Optional& grad_weight, const Optional& grad_bias,
          const Optional& grad_repeat_scores, const Optional& grad_gate, Index ignored,
          Index keep_bytes, bool bfloat16_products, int threads) {
  Catalog c = catalog(hidden, weight, bias, exclude);
  c.bfloat16_products = bfloat16_products;
  const Loss args{
      input<Index>(target, "target", {c.rows}),
      input<float>(scale, "scale", {c.rows}),
      optional_output(nll, "nll", {c.rows}),
      output<float>(lse, "lse", {c.rows}),
      gradients(c, c.items, grad_hidden, grad_weight, grad_bias),
      std::max<Index>(keep_bytes, 0),
      ignored,
      optional_input<float>(repeat_scores, "repeat_scores", {c.rows, c.exclude.width}),
      optional_input<float>(gate, "gate", {c.rows, 2}),
      optional_output(grad_repeat_scores, "grad_repeat_scores", {c.rows, c.exclude.width}),
      optional_output(grad_gate, "grad_gate", {c.rows, 2})};
  require(!repeat_scores == !gate && (exclude || !gate),
          "history, repeat_scores and gate go together");
  py::gil_scoped_release release;
  kernels.loss(c, args, std::max(threads, 1));
}

void sampled(const Kernels& kernels, const Array& hidden, const Array& weight, const Optional& bias,
             const Optional& exclude, const Array& items, const Array& places,
             const Optional& log_q, const Array& scale, const Array& losses,
             const Optional& grad_hidden, const Optional& grad_weight, const Optional& grad_bias,
             bool in_batch, int loss, float elu, bool tanh, float regularization, int threads) {
  const Catalog c = catalog(hidden, weight, bias, exclude);
  const Index count = items.size();
  require(c.format == Format::float32, "weight must be float32");
  require(count >= c.rows, "items must start with the targets");
  require(loss >= 0 && loss < kRankingLosses, "there is no such loss");
  const Sampled args{count,
                     input<Index>(items, "items", {count}),
                     input<Index>(places, "places", {count}),
                     optional_input<float>(log_q, "log_q", {count}),
                     in_batch ? 0 : c.rows,
                     {static_cast<RankingLoss>(loss), elu, tanh, regularization},
                     input<float>(scale, "scale", {c.rows}),
                     output<float>(losses, "losses", {c.rows}),
                     gradients(c, count, grad_hidden, grad_weight, grad_bias)};
  require(inside(args.places, count, c.items), "places must lie in the table");
  py::gil_scoped_release release;
  kernels.sampled(c, args, std::max(threads, 1));
}

// The tensors may have any shape, and count as rows of `width` entries.
void update(const Kernels& kernels, const Array& weight, const Array& squares,
            const Optional& moment, const Array& grad, const Optional& rows, Index width, bool adam,
            float lr, float momentum, double decay, float eps, float weight_decay, int threads) {
  require(width > 0, "width must be at least 1");
  const Index items = weight.size() / width, count = rows ? rows->size() : items;
  const auto written = [&](Array array, const char* name) {
    checked<float>(array, name, array.size() == items * width);
    return static_cast<float*>(array.mutable_data());
  };
  const Update u{count,
                 width,
                 checked<float>(grad, "grad", grad.size() == count * width),
                 optional_input<Index>(rows, "rows", {count}),
                 written(weight, "weight"),
                 written(squares, "squares"),
                 moment ? written(*moment, "moment") : nullptr,
                 adam,
                 lr,
                 momentum,
                 eps,
                 static_cast<float>(decay),
                 static_cast<float>(1 - decay),
                 weight_decay};
  require(!rows || inside(u.rows, count, items),
          "a sparse gradient names a row outside its tensor");
  py::gil_scoped_release release;
  kernels.update(u, std::max(threads, 1));
}

void dropout(const Kernels& kernels, const Array& factors, double share, std::uint64_t seed,
             int threads) {
  require(share >= 0 && share < 1, "share must be at least 0 and below 1");
  const Index count = factors.size();
  float* out = output<float>(factors, "factors", {count});
  py::gil_scoped_release release;
  kernels.dropout(out, count, share, seed, std::max(threads, 1));
}

// Returns whether every list is free of NaN.
bool topk(const Kernels& kernels, const Array& hidden, const Array& weight, const Optional& bias,
          const Optional& history, const Optional& repeat_scores, const Optional& gate,
          const Optional& exclude, const Optional& available, const Optional& candidates,
          const std::vector<Array>& index, const Array& scores, const Array& items, int threads) {
  const Catalog c = catalog(hidden, weight, bias, history);
  const Index k = scores.shape(1);
  require(k > 0, "k must be at least 1");
  require(!history == !gate && !repeat_scores == !gate,
          "history, repeat_scores and gate go together");
  Filters filters{lists(exclude, "exclude", c.rows),
                  optional_input<bool>(available, "available", {c.items}),
                  {}};
  if (candidates) filters.candidates = lists(candidates, "candidates", c.rows);
  const TopK args{k,
                  output<float>(scores, "scores", {c.rows, k}),
                  output<Index>(items, "items", {c.rows, k}),
                  filters,
                  optional_input<float>(repeat_scores, "repeat_scores", {c.rows, c.exclude.width}),
                  optional_input<float>(gate, "gate", {c.rows, 2}),
                  codes(c, index)};
  py::gil_scoped_release release;
  kernels.topk(c, args, std::max(threads, 1));
  for (Index row = 0; row < c.rows; ++row)
    if (std::isnan(args.scores[row * k])) return false;
  return true;
}

Mixture checked_mixture(const Array& history, const Array& repeat_scores, const Array& gate,
                        const Array& out) {
  const Index B = out.shape(0);
  const Lists seen = lists(history, "history", B);
  return {B, out.shape(1), seen, input<float>(repeat_scores, "repeat_scores", {B, seen.width}),
          input<float>(gate, "gate", {B, 2})};
}

void mixture(const Kernels& kernels, const Array& history, const Array& repeat_scores,
             const Array& gate, const Array& scores, const Array& out, int threads) {
  const Mixture m = checked_mixture(history, repeat_scores, gate, out);
  const float* explore = input<float>(scores, "scores", {m.rows, m.items});
  float* result = output<float>(out, "out", {m.rows, m.items});
  py::gil_scoped_release release;
  kernels.mixture(m, explore, result, std::max(threads, 1));
}

void mixture_backward(const Kernels& kernels, const Array& history, const Array& repeat_scores,
                      const Array& gate, const Array& out, const Array& upstream,
                      const Array& by_repeat_scores, const Array& by_gate, const Array& by_scores,
                      int threads) {
  const Mixture m = checked_mixture(history, repeat_scores, gate, out);
  const float* in[] = {input<float>(out, "out", {m.rows, m.items}),
                       input<float>(upstream, "upstream", {m.rows, m.items})};
  float* grads[] = {output<float>(by_scores, "by_scores", {m.rows, m.items}),
                    output<float>(by_repeat_scores, "by_repeat_scores", {m.rows, m.history.width}),
                    output<float>(by_gate, "by_gate", {m.rows, 2})};
  py::gil_scoped_release release;
  kernels.mixture_backward(m, in[0], in[1], grads[0], grads[1], grads[2], std::max(threads, 1));
}

// Without `items`, it encodes the rows from `first` on.
void encode(const Kernels& kernels, const Array& weight, const Optional& items,
            const std::vector<Array>& index, Index first, int threads) {
  const Table t = table(weight);
  const Codes out = codes(t, index);
  const Index count = items ? items->size() : t.items - first;
  const Index* rows = optional_input<Index>(items, "items", {count});
  require(out.data && first >= 0 && count >= 0, "encode needs codes, and `first` in the table");
  require(!rows || inside(rows, count, t.items), "items must lie in the table");
  py::gil_scoped_release release;
  kernels.encode(t, rows, count, out, std::max(threads, 1));
}

}  // namespace
}  // namespace fastrec

PYBIND11_MODULE(_C, module) {
  using namespace fastrec;
  bind_batches(module);
  py::class_<Kernels> kernels(module, "Kernels");
  bind_intents(kernels);
  bind_encoders(kernels);
  kernels.def("loss", loss)
      .def("sampled", sampled)
      .def("update", update)
      .def("dropout", dropout)
      .def("topk", topk)
      .def("mixture", mixture)
      .def("mixture_backward", mixture_backward)
      .def("encode", encode);
#if defined(__x86_64__)
  module.attr("AMD") = __builtin_cpu_is("amd") != 0;
#else
  module.attr("AMD") = false;
#endif
  module.attr("CODE_PADDING") = kCodePadding;
  module.def("prefer_huge_pages", [](const Array& array) {
    prefer_huge_pages(output<float>(array, "array", {array.size()}), array.size());
  });
  module.def("supported_kernels", supported_kernels, py::return_value_policy::reference);
}
