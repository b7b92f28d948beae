// A CPU's vector of floats, as wide as the instruction set that this file is compiled for.
//
// The compiler may not fuse products and sums by itself: the backward pass must repeat the forward
// pass's rounding exactly.
#pragma once

#include <cstring>
#include <utility>

#include "layer.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace capsjax {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif
constexpr int kBlock = kWidth;
constexpr int kPart = kWidth == 16 ? 8 : 4;  // A quarter of the registers.

using Lanes = float __attribute__((vector_size(4 * kWidth)));
using Mask = int32_t __attribute__((vector_size(4 * kWidth)));
using Bits = uint32_t __attribute__((vector_size(4 * kWidth)));
using EachLane = std::make_integer_sequence<int, kWidth>;

INLINE Lanes splat(float x) { return x - Lanes{}; }
INLINE Lanes splat(Lanes x) { return x; }
INLINE Lanes load(const float *from) {
  using Unaligned = float __attribute__((vector_size(4 * kWidth), aligned(4)));
  return *reinterpret_cast<const Unaligned *>(from);
}
INLINE void store(float *to, Lanes x) {
  using Unaligned = float __attribute__((vector_size(4 * kWidth), aligned(4)));
  *reinterpret_cast<Unaligned *>(to) = x;
}

template <int... lane>
INLINE Mask lane_numbers(std::integer_sequence<int, lane...> /*lanes*/) {
  return Mask{lane...};
}
INLINE Mask lane_numbers() { return lane_numbers(EachLane{}); }

// The same for an array with only `count` floats left; the other lanes read as 0.
INLINE Lanes load(const float *from, Index count) {
  if (count >= kWidth) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1U << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < static_cast<int>(count)));
#else
  return Lanes{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
#endif
}
INLINE void store(float *to, Lanes x, Index count) {
  if (count >= kWidth) return store(to, x);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1U << count) - 1, x);
#else
  // AVX2's masked store is slower than this on AMD's processors.
  alignas(Lanes) float floats[kWidth];
  store(floats, x);
  int done = 0;
  UNROLL for (int part = kWidth / 2; part > 0; part /= 2) {
    if (!(count & part)) continue;
    std::memcpy(to + done, floats + done, sizeof(float) * part);
    done += part;
  }
#endif
}

// Both keep a NaN in their first argument.
INLINE Lanes max(Lanes x, Lanes y) { return y > x ? y : x; }
INLINE Lanes min(Lanes x, Lanes y) { return y < x ? y : x; }

INLINE Lanes fma(Lanes x, Lanes y, Lanes z) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(x, y, z);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(x, y, z);
#elif defined(__aarch64__)
  return vfmaq_f32(z, x, y);
#else
  return x * y + z;
#endif
}

// Load a vector once, where the compiler would load it again for each of its products.
INLINE Lanes in_register(Lanes x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#endif
  return x;
}

INLINE Lanes root(Lanes x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  UNROLL for (int n = 0; n < kWidth; ++n) x[n] = __builtin_sqrtf(x[n]);
  return x;
#endif
}

template <class... Floats>
INLINE Lanes polynomial(Lanes x, float lowest, Floats... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(lowest);
  } else {
    return fma(polynomial(x, higher...), x, splat(lowest));
  }
}

// For x below 88. It is 0 below -87.7, and good to about one unit in the last place.
INLINE Lanes exp(Lanes x) {
  constexpr float kRounder = 0x1.8p23F + 127;  // Leaves n plus the exponent's bias in the low bits.
  x = max(x, splat(-88));
  const Lanes biased = fma(x, splat(1.44269504F), splat(kRounder));
  const Lanes n = biased - kRounder;
  const Lanes r = fma(n, splat(2.12194440e-4F), fma(n, splat(-0.693359375F), x));
  // A Chebyshev fit of exp between -ln 2 / 2 and ln 2 / 2.
  const Lanes series =
      polynomial(r, 1.0F, 1.0F, 0.49999992F, 0.16666420F, 4.166823e-2F, 8.37482e-3F, 1.38368e-3F);
  return series * (Lanes)((Bits)biased << 23);
}

INLINE Lanes log(Lanes x) {
  // x = m 2^n with m near 1, and ln m = 2 atanh(s) for s = (m - 1) / (m + 1).
  const Mask n = (Mask)((Bits)x - 0x3f3504f3) >> 23;
  const auto m = (Lanes)((Bits)x - ((Bits)n << 23));
  const Lanes s = (m - 1) / (m + 1);
  const Lanes series = polynomial(s * s, 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
  const Lanes y = fma(__builtin_convertvector(n, Lanes), splat(0.693147181F), series * s);
  const Lanes special = x == 0 ? splat(-kInfinity) : x < 0 ? splat(__builtin_nanf("")) : x;
  return ((x > 0) & (x < kInfinity)) ? y : special;
}

// Round to the nearest bfloat16, ties to even.
INLINE Lanes to_bfloat16(Lanes x) {
  const auto bits = (Bits)x;
  return x == x ? (Lanes)((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000) : x;
}

template <int... from>
INLINE Lanes shuffle(Lanes x, Lanes y) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, from...);
#else
  return __builtin_shuffle(x, y, Mask{from...});
#endif
}

// Combine all the lanes, and give the result in each.
template <int gap = kWidth / 2, class Combine, int... lane>
INLINE Lanes across_lanes(Lanes x, Combine combine, std::integer_sequence<int, lane...> lanes) {
  x = combine(x, shuffle<(lane ^ gap)...>(x, x));
  if constexpr (gap > 1) return across_lanes<gap / 2>(x, combine, lanes);
  return x;
}

INLINE Lanes sum_of_lanes(Lanes x) {
  return across_lanes(x, [](Lanes a, Lanes b) { return a + b; }, EachLane{});
}

// Lane h of the result is the sum of the lanes of x[h].
template <int gap = kWidth / 2, int... lane>
INLINE Lanes sum_each(Lanes *x, std::integer_sequence<int, lane...> lanes) {
  UNROLL for (int h = 0; h < gap; ++h) {
    x[h] = shuffle<(lane & gap ? kWidth + (lane ^ gap) : lane)...>(x[h], x[h + gap]) +
           shuffle<(lane & gap ? kWidth + lane : lane ^ gap)...>(x[h], x[h + gap]);
  }
  if constexpr (gap > 1) return sum_each<gap / 2>(x, lanes);
  return x[0];
}

// Lane h of x[n] becomes lane n of x[h].
template <int gap = kWidth / 2, int... lane>
INLINE void transpose(Lanes *x, std::integer_sequence<int, lane...> lanes) {
  UNROLL for (int n = 0; n < kWidth; ++n) {
    if (n & gap) continue;
    const Lanes low = x[n];
    const Lanes high = x[n + gap];
    x[n] = shuffle<(lane & gap ? kWidth + (lane ^ gap) : lane)...>(low, high);
    x[n + gap] = shuffle<(lane & gap ? kWidth + lane : lane ^ gap)...>(low, high);
  }
  if constexpr (gap > 1) transpose<gap / 2>(x, lanes);
}

class Spread {
 public:
  INLINE explicit Spread(Lanes block) {
    store(entries_, block);
    asm("" : "+m"(entries_));  // Repeating an entry is free from memory, and a shuffle otherwise.
  }
  INLINE Lanes operator[](int h) const { return splat(entries_[h]); }

 private:
  alignas(Lanes) float entries_[kWidth];
};

// Treats numbers below 1e-38 as 0 while it lives, as XLA does. They are a hundred times slower.
class FlushDenormals {
 public:
#if defined(__x86_64__)
  FlushDenormals() : before_(_mm_getcsr()) { _mm_setcsr(before_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before_); }
#elif defined(__aarch64__)
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(before_));
    asm volatile("msr fpcr, %0" : : "r"(before_ | 1 << 24));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(before_)); }
#endif

 private:
  uint64_t before_ = 0;
};

}  // namespace capsjax
