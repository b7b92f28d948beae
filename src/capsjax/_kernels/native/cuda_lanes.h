// On a GPU the lanes of a vector are the threads of a block, so each thread sees one float.
#pragma once

#include <cuda_bf16.h>

#include "layer.h"

namespace capsjax {

using Lanes = float;
constexpr int kBlock = 16;  // Each half of a warp holds a copy of the same block of entries.
constexpr int kPart = 8;
constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

DEVICE Lanes splat(float x) { return x; }
// Both keep a NaN in their first argument.
DEVICE Lanes max(Lanes x, Lanes y) { return y > x ? y : x; }
DEVICE Lanes min(Lanes x, Lanes y) { return y < x ? y : x; }
DEVICE Lanes fma(Lanes x, Lanes y, Lanes z) { return fmaf(x, y, z); }
DEVICE Lanes root(Lanes x) { return sqrtf(x); }
DEVICE Lanes exp(Lanes x) { return __expf(x); }
DEVICE Lanes log(Lanes x) { return logf(x); }
DEVICE Lanes to_bfloat16(Lanes x) { return __bfloat162float(__float2bfloat16(x)); }

// Combine each `width` neighbouring threads, and give the result to all of them.
template <int width, class Combine>
DEVICE Lanes across_lanes(Lanes x, Combine combine) {
  UNROLL for (int gap = width / 2; gap > 0; gap /= 2) {
    x = combine(x, __shfl_xor_sync(kWholeWarp, x, gap));
  }
  return x;
}

// Entry h of the result is the sum of x[h] over the warp.
template <int gap = kBlock / 2>
DEVICE Lanes sum_each(Lanes *x) {
  const bool is_upper = threadIdx.x & gap;
  UNROLL for (int h = 0; h < gap; ++h) {
    const Lanes given = __shfl_xor_sync(kWholeWarp, is_upper ? x[h] : x[h + gap], gap);
    x[h] = (is_upper ? x[h + gap] : x[h]) + given;
  }
  if constexpr (gap > 1) {
    return sum_each<gap / 2>(x);
  } else {
    return x[0] + __shfl_xor_sync(kWholeWarp, x[0], kBlock);
  }
}

class Spread {
 public:
  DEVICE explicit Spread(Lanes block) {
    UNROLL for (int h = 0; h < kBlock; ++h) entries_[h] = __shfl_sync(kWholeWarp, block, h);
  }
  DEVICE Lanes operator[](int h) const { return entries_[h]; }

 private:
  float entries_[kBlock];
};

struct Add {
  DEVICE float operator()(float x, float y) const { return x + y; }
};
struct Max {
  DEVICE float operator()(float x, float y) const { return max(x, y); }
};

}  // namespace capsjax
