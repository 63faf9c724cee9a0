// From the slopes of a loss with respect to scores, to the gradients of hidden, weight and bias.
#pragma once

#include "sweep.h"

namespace fastrec {
namespace {

constexpr Index kCachedChunk = 128;  // the fewest rows that keep the three products at full speed

// Up to kTile items: their rows of the table, and their slopes laid out as a sweep's scores.
struct SlopeTile {
  Index first, count;
  const float *weight, *slopes;
};

class ChunkGradients {
 public:
  // `add`: an earlier chunk has already written the gradients of the table and the bias.
  ChunkGradients(const Catalog& catalog, const Chunk& chunk, Gradients out, int shares, bool add)
      : chunk_(chunk),
        out_(out),
        width_(catalog.width),
        shares_(shares),
        add_(add),
        pairs_(in_pairs(catalog)),
        room_(pairs_ ? kTile / 2 * (width_ + chunk.stride) : 0),
        paired_(shares * room_),
        hidden_(Packed::of_rows(
            chunk.size, width_, [&](Index r) { return catalog.hidden + chunk.rows[r] * width_; },
            in_pairs(catalog))),
        taken_(shares, false) {
    for (int i = 0; i < shares; ++i) grad_hidden_.emplace_back(width_ * chunk.stride);
  }

  void take(int share, const SlopeTile& tile, Ahead first = {}, Ahead second = {}) {
    if (out_.hidden) hidden_gradient(share, tile);
    if (out_.weight) weight_gradient(share, tile, first, second);
    if (out_.bias) bias_gradient(tile);
  }

  // Writes the gradient of the chunk's rows of hidden.
  void finish() {
    if (!out_.hidden) return;
    for (Index d = 0; d < width_; d += kLanes) {
      for (Index c = 0; c < chunk_.size; c += kLanes) {
        const auto total = [&](Index l) {
          Vec x{};
          for (Index i = 0; i < shares_ && d + l < width_; ++i)
            if (taken_[i]) x += vec(grad_hidden_[i] + (d + l) * chunk_.stride + c);
          return x;
        };
        transpose(total, chunk_.size - c, [&](Index l, Vec x) {
          store(out_.hidden + chunk_.rows[c + l] * width_ + d, width_ - d, x);
        });
      }
    }
  }

 private:
  void hidden_gradient(int share, const SlopeTile& tile) {
    const Index stride = chunk_.stride;
    const float *weight = tile.weight, *slopes = tile.slopes;
    if (pairs_) {
      float *left = paired_ + share * room_, *right = left + kTile / 2 * width_;
      pair_rows(
          tile.count, width_, [&](Index i) { return tile.weight + i * width_; }, left, width_);
      pair_rows(
          tile.count, chunk_.columns, [&](Index i) { return tile.slopes + i * stride; }, right,
          stride);
      weight = left, slopes = right;
    }
    Ahead written;
    if (out_.weight) written = {out_.weight + tile.first * width_, 4 * tile.count * width_};
    product(width_, chunk_.columns / kLanes, pairs_ ? halved(tile.count) : tile.count,
            {weight, 1, width_}, {slopes, stride, kPanel, pairs_},
            {grad_hidden_[share], stride, bool(taken_[share])}, written);
    if (!taken_[share]) taken_[share] = true;
  }

  void weight_gradient(int share, const SlopeTile& tile, Ahead first, Ahead second) const {
    const Index width = width_, whole = width / kLanes * kLanes;
    const Index depth = hidden_.depth();
    Left slopes{tile.slopes, chunk_.stride, 1};
    if (pairs_) {
      float* both = paired_ + share * room_;
      pair_columns(
          tile.count, chunk_.size, [&](Index i) { return tile.slopes + i * chunk_.stride; }, both);
      slopes = {both, depth, 1};
    }
    float* out = out_.weight + tile.first * width;
    product(tile.count, whole / kLanes, depth, slopes, hidden_.from(0), {out, width, add_}, first,
            second);
    if (whole == width) return;
    float rest[kTile * kLanes];
    product(tile.count, 1, depth, slopes, hidden_.from(whole), {rest, kLanes});
    for (Index i = 0; i < tile.count; ++i) {
      float* end = out + i * width + whole;
      store(end, width - whole, vec(rest + i * kLanes) + (add_ ? load(end, width - whole) : Vec{}));
    }
  }

  void bias_gradient(const SlopeTile& tile) const {
    for (Index i = 0; i < tile.count; ++i) {
      Vec total{};
      for (Index c = 0; c < chunk_.size; c += kLanes)
        total += load(tile.slopes + i * chunk_.stride + c, chunk_.size - c);
      float& out = out_.bias[tile.first + i];
      out = sum(total) + (add_ ? out : 0);
    }
  }

  const Chunk& chunk_;
  const Gradients out_;
  const Index width_, shares_;
  const bool add_, pairs_;
  const Index room_;  // of each share in `paired_`
  const Buffer paired_;
  const Packed hidden_;
  std::vector<char> taken_;          // whether a share has written its sum
  std::vector<Buffer> grad_hidden_;  // [share][width, row]
};

// Zeros the gradients of the table's first `count` items.
inline void clear_items(const Gradients& out, Index count, Index width) {
  if (out.weight) std::fill_n(out.weight, count * width, 0.f);
  if (out.bias) std::fill_n(out.bias, count, 0.f);
}

}  // namespace
}  // namespace fastrec
