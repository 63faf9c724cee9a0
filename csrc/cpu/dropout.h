// Dropout's factors, from a hash of the seed and each entry's place: the same for any number of
// threads and any instruction set.
#pragma once

#include "runtime.h"

namespace fastrec {
namespace {

inline Bits mixed(Bits x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;  // the multipliers are MurmurHash3's
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// Writes 0 with probability `share`, else 1 / (1 - share).
void dropout(float* out, Index count, double share, std::uint64_t seed, int threads) {
  const auto below = static_cast<std::uint32_t>(share * 0x1p32);
  const Vec kept = splat(1 / (1 - share));
  const Bits lanes = __builtin_convertvector(lane_numbers(), Bits);
  threads = useful_threads(threads, 8.0 * count);
  parallel(threads, [&](int part) {
    const Index size = round_up(ceil_div(count, threads), 16);
    const Index end = std::min(count, size * (part + 1));
    for (Index i = size * part; i < end; i += kLanes) {
      const std::uint32_t low = seed + i, high = (seed >> 32) + (i >> 32);
      store(out + i, end - i, mixed(mixed(lanes + low) + high) < below ? Vec{} : kept);
    }
  });
}

}  // namespace
}  // namespace fastrec
