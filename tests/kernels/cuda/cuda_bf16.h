// The two conversions of CUDA's header of this name.
#pragma once

#include <cstdint>
#include <cstring>

inline uint16_t __float2bfloat16(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, 4);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float __bfloat162float(uint16_t x) {
  const uint32_t bits = uint32_t{x} << 16;
  float result;
  std::memcpy(&result, &bits, 4);
  return result;
}
