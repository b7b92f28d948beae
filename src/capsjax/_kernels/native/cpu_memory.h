// The kernel's working memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "cpu_lanes.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace capsjax {

// Ask for huge pages under a large array that is about to be written, as NumPy does. Taking fresh
// memory 4 KB at a time costs more than routing it.
inline void advise_huge_pages([[maybe_unused]] void *start, [[maybe_unused]] Index floats) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kPage = size_t{2} << 20;
  size_t bytes = floats * sizeof(float);
  if (bytes >= 2 * kPage && std::align(kPage, kPage, start, bytes)) {
    madvise(start, bytes / kPage * kPage, MADV_HUGEPAGE);
  }
#endif
}

// XLA's plan of memory cannot see these bytes, so the benchmark asks for them.
inline std::atomic<Index> bytes_held{0};
inline std::atomic<Index> most_bytes_held{0};

// Vectors whose first values are unset.
class Vectors {
 public:
  explicit Vectors(Index count) : count_(count), data_(count ? new Lanes[count] : nullptr) {
    advise_huge_pages(data_.get(), count * kWidth);
    const Index held = bytes_held += bytes();
    Index most = most_bytes_held;
    while (held > most && !most_bytes_held.compare_exchange_weak(most, held)) continue;
  }
  Vectors(const Vectors &) = delete;
  Vectors &operator=(const Vectors &) = delete;
  ~Vectors() { bytes_held -= bytes(); }

  static Vectors of_floats(Index count) { return Vectors(divide_up(count, kWidth)); }

  Lanes *get(Index at = 0) const { return data_.get() + at; }
  float *floats(Index at = 0) const { return reinterpret_cast<float *>(get()) + at; }
  Index size() const { return count_; }

 private:
  Index bytes() const { return count_ * Index{sizeof(Lanes)}; }

  Index count_;
  std::unique_ptr<Lanes[]> data_;
};

// The same number of vectors for each thread, with no page in common: a core fetches
// ahead within a page, and would take the lines that its neighbour is writing.
class PerThread {
 public:
  PerThread(int threads, Index count)
      : stride_(count ? count + kGap : 0), all_(threads * stride_) {}
  Lanes *operator[](int thread) const { return all_.get(thread * stride_); }

 private:
  static constexpr Index kGap = 4096 / sizeof(Lanes);

  Index stride_;
  Vectors all_;
};

inline float *floats(Lanes *x) { return reinterpret_cast<float *>(x); }

inline void clear(Lanes *x, Index count) { std::fill_n(x, count, Lanes{}); }

// Add `count` floats to as many others.
inline void add(float *to, const float *from, Index count) {
  for (Index n = 0; n < count; n += kWidth) {
    store(to + n, load(to + n, count - n) + load(from + n, count - n), count - n);
  }
}

}  // namespace capsjax
