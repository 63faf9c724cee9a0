// What the CPU kernels take. Arrays are C-contiguous, and module.cpp has checked their shapes.
#pragma once

#include <cstdint>
#include <optional>

namespace fastrec {

using Index = std::int64_t;

enum class Format { float32, bfloat16, float16 };

struct Table {
  Index items, width;
  const void* weight;
  Format format;
};

// Items for each row, [rows, width]. Values outside the catalog name no item.
struct Lists {
  const Index* data;
  Index width;
};

// scores = hidden @ weight.T + bias, without the items that `exclude` lists.
struct Catalog : Table {
  Index rows;
  const float* hidden;
  const float* bias;  // may be null
  Lists exclude;
  bool bfloat16_products = false;  // whether operands may be rounded to that; for the loss only
};

// Each may be null.
struct Gradients {
  float *hidden, *weight, *bias;

  bool any() const { return hidden || weight || bias; }
};

// With a `gate`, the loss is that of RepeatNet's mixture, and the catalog's `exclude` is the
// history. A row that is not ignored and holds an invalid index gets NaN, and no gradient.
struct Loss {
  const Index* target;
  const float* scale;  // d(result) / d(nll) of each row; read only for gradients
  float* nll;          // null when `lse` is known from an earlier call
  float* lse;
  Gradients grads;
  Index keep_bytes;  // room for probabilities between the two sweeps
  Index ignored;     // the target of a row without a loss
  const float *repeat_scores, *gate;
  float *by_repeat_scores, *by_gate;  // each may be null
};

enum class RankingLoss { cross_entropy, bpr, top1, bpr_max, top1_max };
constexpr int kRankingLosses = 5;

struct Ranking {
  RankingLoss loss;
  float elu;  // 0 for none
  bool tanh;
  float regularization;
};

// `count` sampled rows of a float32 catalog, starting with each row's target. The catalog's
// `exclude` names `items`, and the gradients of its weight and bias are those of the sampled rows.
// Rows whose target is no item get no loss and no gradient.
struct Sampled {
  Index count;
  const Index* items;   // of each sampled row; negative for none
  const Index* places;  // of each in the catalog
  const float* log_q;   // taken from the score of each; may be null
  Index first;          // sampled rows from here on are negatives
  Ranking ranking;
  const float* scale;
  float* losses;
  Gradients grads;
};

// Adagrad with momentum, or Adam with its bias corrections folded into `lr` and `eps`.
struct Update {
  Index count, width;
  const float* grad;  // [count, width]
  const Index* rows;  // the row of `weight` for each of `grad`; null if they line up
  float *weight, *squares;
  float* moment;  // null for Adagrad without momentum
  bool adam;
  float lr, momentum, eps;
  float decay, fresh;  // Adam's shares of the old and the new square
  float weight_decay;
};

// These keep items off a list, and leave the scores of the others as they are.
struct Filters {
  Lists exclude;
  const bool* available;  // may be null
  std::optional<Lists> candidates;
};

constexpr Index kCodePanel = 16, kCodePadding = 64;

// The table less its `centre`, in 8 bits. `data` and `scales` have room for a multiple of
// kCodePadding items.
struct Codes {
  std::uint32_t* data;  // [panel, width / 4, kCodePanel], four entries each; null if there are none
  float* scales;
  const float* centre;
  float* limits;  // the largest norm of a row's codes, and of their rounding errors
};

// With a `gate`, this ranks RepeatNet's mixture, and the catalog's `exclude` is the history.
struct TopK {
  Index k;
  float* scores;
  Index* items;
  Filters filters;
  const float *repeat_scores, *gate;
  Codes codes;
};

// What RepeatNet's decoder takes beside the explore scores [rows, items].
struct Mixture {
  Index rows, items;
  Lists history;
  const float *repeat_scores, *gate;
};

// Row b attends to events [start[b], stop[b]). Both rise with b. The first `pooled` heads also
// average `values`.
struct Attention {
  Index rows, heads, pooled, width, value_width, window;
  const float *query, *key, *vector, *values;
  const Index *start, *stop;
};

struct AttentionGrads {
  const float *scores, *context;
  float *query, *key, *vector, *values;  // the last three start at zero
};

// A GRU over ragged sessions, with torch's weights and order of gates: reset, update, new.
struct Recurrence {
  Index sessions, events, width, input_width;
  const Index* offsets;  // null if each event is a session, and has an `initial` state
  const float* inputs;
  const float* weight_ih;  // null if `inputs` are already its products
  const float *weight_hh, *bias_ih, *bias_hh;
  const float* initial;  // [sessions, width]; null for zeros
  float* states;         // [events, width]
  float* gates;          // [events, 4 * width], for the backward pass; may be null going forward
};

// Each may be null. That of `initial` needs `offsets`.
struct RecurrenceGrads {
  float *inputs, *weight_ih, *weight_hh, *bias_ih, *bias_hh, *initial;
};

// Row b uses `count` of the weight's `blocks`, each [depth, width]. Other choices name none.
struct Selected {
  Index rows, count, blocks, depth, width;
  const float *x, *values, *weight;
  const Index* chosen;
};

// Each row has `depth` features on `count` of the nodes of a symmetric graph.
struct Transition {
  Index rows, count, nodes, depth, layers;
  const float *features, *weights, *strengths;
  const Index *active, *offsets, *neighbours;
};

// Each event attends to itself and its sequence's earlier ones, by scaled inner products.
struct Causal {
  Index sequences, events, heads, width;  // the width of one head
  const Index* offsets;
  const float* query;      // [events, heads, width]
  const float* key_value;  // [events, 2, heads, width]
  float* out;              // like `query`
  float* lse;              // [heads, events]
};

// out [rows, columns] = x [rows, depth] @ weight [columns, depth].T + bias.
struct Linear {
  Index rows, columns, depth;
  const float *x, *weight;
};

struct Kernels {
  void (*loss)(const Catalog&, const Loss&, int threads);
  void (*sampled)(const Catalog&, const Sampled&, int threads);
  void (*update)(const Update&, int threads);
  void (*dropout)(float* out, Index count, double share, std::uint64_t seed, int threads);
  void (*topk)(const Catalog&, const TopK&, int threads);
  void (*encode)(const Table&, const Index* items, Index count, const Codes&, int threads);
  void (*attention)(const Attention&, float* scores, float* context, int threads);
  void (*attention_backward)(const Attention&, const float* scores, const AttentionGrads&,
                             int threads);
  void (*gru)(const Recurrence&, int threads);
  void (*gru_backward)(const Recurrence&, const float* upstream, const RecurrenceGrads&,
                       int threads);
  void (*mixture)(const Mixture&, const float* scores, float* out, int threads);
  void (*mixture_backward)(const Mixture&, const float* out, const float* upstream,
                           float* by_scores, float* by_repeat_scores, float* by_gate, int threads);
  void (*selected)(const Selected&, float* by_x, float* by_values, float* by_weight, int threads);
  void (*transition)(const Transition&, float* moved, Index* reached, int threads);
  // `upstream` has passed back through the last ReLU.
  void (*transition_backward)(const Transition&, const Index* reached, const float* upstream,
                              float* grad_features, float* grad_weights, int threads);
  void (*causal)(const Causal&, int threads);
  void (*causal_backward)(const Causal&, const float* upstream, float* by_query,
                          float* by_key_value, int threads);
  void (*linear)(const Linear&, const float* bias, float* out, int threads);
  void (*linear_backward)(const Linear&, const float* upstream, Gradients, int threads);
};

extern const Kernels baseline, avx2, avx512, avx512_vnni, avx512_bf16;

}  // namespace fastrec
