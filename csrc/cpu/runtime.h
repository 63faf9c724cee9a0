// Scratch memory and threads for the kernels.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>

#include "simd.h"

namespace fastrec {
namespace {

// Touching a large fresh array in 4 KiB pages can cost more than the arithmetic that fills it.
inline void prefer_huge_pages([[maybe_unused]] float* data, [[maybe_unused]] Index count) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kPage = 2 << 20;
  const Index begin = round_up(reinterpret_cast<Index>(data), kPage);
  const Index end = reinterpret_cast<Index>(data + count) / kPage * kPage;
  if (end > begin) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Floats aligned to a cache line.
class Buffer {
 public:
  explicit Buffer(Index count)
      : data_(static_cast<float*>(std::aligned_alloc(64, round_up(4 * count + 1, 64))), std::free) {
    if (!data_) throw std::bad_alloc();
    prefer_huge_pages(data_.get(), count);
  }
  Buffer(Index count, float value) : Buffer(count) { std::fill_n(data_.get(), count, value); }
  operator float*() const { return data_.get(); }

 private:
  std::unique_ptr<float, void (*)(void*)> data_;
};

// Tiny probabilities underflow all the time, and x86 takes a slow path for each denormal result.
struct FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

// How many threads this many multiply-adds can keep busy for longer than it takes to wake them.
inline int useful_threads(int threads, double work) {
  return static_cast<int>(std::clamp(work / 4e5, 1.0, static_cast<double>(threads)));
}

// Calls task(0) ... task(count - 1), each on a thread of its own.
template <class Task>
void parallel(int count, Task task) {
  std::exception_ptr error;
#pragma omp parallel for num_threads(count) schedule(static, 1) if (count > 1)
  for (int i = 0; i < count; ++i) {
    try {
      [[maybe_unused]] FlushDenormals flush;
      task(i);
    } catch (...) {
#pragma omp critical
      error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace
}  // namespace fastrec
