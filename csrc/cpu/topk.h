// Filtered top-k, plain or of RepeatNet's mixture.
#pragma once

#include <numeric>

#include "mixture.h"
#include "search.h"

namespace fastrec {
namespace {

inline Mixture mixture_of(const Catalog& catalog, const TopK& args) {
  return {catalog.rows, catalog.items, catalog.exclude, args.repeat_scores, args.gate};
}

inline void write_list(const TopK& args, Index row, bool valid, std::vector<Rank>& ranks) {
  keep_best(ranks, args.k);
  if (!std::is_sorted(ranks.begin(), ranks.end(), std::greater<>()))
    std::sort(ranks.begin(), ranks.end(), std::greater<>());
  for (Index j = 0, at = row * args.k; j < args.k; ++j) {
    const bool filled = valid && j < Index(ranks.size());
    args.scores[at + j] = filled ? score_of(ranks[j]) : valid ? -kInfinity : std::nanf("");
    args.items[at + j] = filled ? item_of(ranks[j]) : -1;
  }
}

// Turns a row's explore scores into log-probabilities, and adds the repeat decoder's items.
void mix(Repeats& repeats, const TopK& args, const RowFilter& filter, double lse,
         std::vector<Rank>& ranks) {
  std::vector<Rank> mixed;
  mixed.reserve(kFewValues);
  for (const Rank rank : ranks)
    if (const float x = score_of(rank) - lse + repeats.modes[1]; x != -kInfinity)
      mixed.push_back(rank_of(x, item_of(rank)));
  const auto item = [&](Index i) { return repeats.items[i]; };
  for (Index i = 0; i < repeats.count; ++i)
    if (!filter.allows(item(i)) || (args.filters.candidates && !filter.candidates.holds(item(i))))
      repeats.log_probs[i] = -kInfinity;
  std::vector<float> peaks;
  add_best(repeats.log_probs, repeats.count, args.k, item, peaks, mixed);
  ranks.swap(mixed);
}

// Merges the threads' lists of the chunk's row r, which is `row` of the batch.
void finish(const Catalog& catalog, const TopK& args, std::vector<Search>& searches,
            const RowFilter& filter, std::optional<Repeats>& repeats, Index r, Index row) {
  std::vector<Rank> ranks;
  ranks.reserve(kFewValues);
  for (const Search& search : searches)
    ranks.insert(ranks.end(), search.lists.ranks[r].begin(), search.lists.ranks[r].end());
  const bool valid = is_valid(catalog.exclude, row, catalog.items) && filter.excluded.valid &&
                     filter.candidates.valid;
  if (valid && args.gate) {
    if (!repeats) repeats.emplace(mixture_of(catalog, args));
    repeats->take(row);
    keep_best(ranks, args.k);
    const double lse = log_sum_exp(searches.size(), [&](Index i) { return searches[i].lse(r); });
    mix(*repeats, args, filter, lse, ranks);
  }
  write_list(args, row, valid, ranks);
}

// A sweep of a short catalog spends most of its time raising floors. With enough rows to pay for
// packing the table, it is quicker to keep all the scores of a few rows in the cache.
inline bool fits_whole_rows(const Catalog& catalog, const TopK& args) {
  return !args.filters.candidates && catalog.rows >= 32 && catalog.items <= 16384 &&
         catalog.items * catalog.width <= 1 << 20;
}

void topk_of_whole_rows(const Catalog& catalog, const TopK& args, int threads) {
  constexpr Index kRows = 4 * kBlockRows;
  const Index V = catalog.items, D = catalog.width, stride = round_up(V + 1, 16) | 16;
  const bool narrow = catalog.format != Format::float32;
  const Buffer widened(narrow ? V * D : 0);
  if (narrow) copy_rows(catalog, 0, V, widened);
  const float* weight = narrow ? widened : static_cast<const float*>(catalog.weight);
  const Packed table = Packed::of_columns(D, V, [&](Index i) { return weight + i * D; });
  const Lists exclude = args.filters.exclude;
  const double work = V * D + 1e4;
  share_rows(
      mixture_of(catalog, args), work, threads, [&](Index begin, Index end, Repeats& repeats) {
        const Buffer scores(kRows * stride);
        std::vector<float> peaks;
        std::vector<Rank> ranks;
        for (Index row = begin; row < end; ++row) {
          const Index r = (row - begin) % kRows;
          if (r == 0)
            product(std::min(kRows, end - row), ceil_div(V, kLanes), D,
                    {catalog.hidden + row * D, D, 1}, table.from(0), {scores, stride});
          float* x = scores + r * stride;
          if (const float* bias = catalog.bias)
            for (Index i = 0; i < V; ++i) x[i] += bias[i];
          if (args.gate) {
            repeats.take(row);
            mix_row(repeats, x, V);
          }
          if (const auto* open = reinterpret_cast<const unsigned char*>(args.filters.available))
            for (Index i = 0; i < V; ++i) x[i] = open[i] ? x[i] : -kInfinity;
          const bool valid = repeats.valid && is_valid(exclude, row, V);
          for (Index at = row * exclude.width; valid && at < (row + 1) * exclude.width; ++at)
            x[exclude.data[at] < 0 ? stride - 1 : exclude.data[at]] = -kInfinity;
          ranks.clear();
          add_best(x, V, args.k, [](Index i) { return i; }, peaks, ranks);
          write_list(args, row, valid, ranks);
        }
      });
}

void topk(const Catalog& catalog, const TopK& args, int threads) {
  if (fits_whole_rows(catalog, args)) return topk_of_whole_rows(catalog, args, threads);
  const std::optional<Lists>& candidates = args.filters.candidates;
  threads = candidates && !args.gate
                ? useful_threads(threads, 8.0 * catalog.rows * candidates->width * catalog.width)
                : sweep_threads(catalog, catalog.rows, threads);
  std::vector<Index> rows(catalog.rows);
  std::iota(rows.begin(), rows.end(), 0);
  for (Index done = 0; done < catalog.rows; done += kChunk) {
    const Chunk chunk(catalog, rows.data() + done, std::min(kChunk, catalog.rows - done));
    std::vector<RowFilter> filters(chunk.size);
    const auto for_rows = [&](auto task) {
      const int shares = std::min<Index>(threads, chunk.size);
      parallel(shares, [&](int share) {
        std::optional<Repeats> repeats;
        for (Index r = share; r < chunk.size; r += shares) task(r, repeats);
      });
    };
    for_rows([&](Index r, auto&) {
      filters[r] = {args.filters.available, ItemSet(args.filters.exclude, done + r, catalog.items),
                    ItemSet(candidates.value_or(Lists{}), done + r, catalog.items)};
    });

    std::optional<Queries> queries;
    if (args.codes.data && !args.gate && !candidates &&
        catalog.items / threads > 2 * Costs(catalog, chunk.size).warm_up(chunk.size, args.k))
      queries.emplace(args.codes, catalog.hidden + done * catalog.width, chunk.size, catalog.width);
    std::vector<Search> searches;
    searches.reserve(threads);
    for (int i = 0; i < threads; ++i)
      searches.emplace_back(catalog, args, chunk, filters, i, threads);
    parallel(threads, [&](int share) { searches[share].run(queries ? &*queries : nullptr); });
    for_rows([&](Index r, auto& repeats) {
      finish(catalog, args, searches, filters[r], repeats, r, done + r);
    });
  }
}

}  // namespace
}  // namespace fastrec
