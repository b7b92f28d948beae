// A parent's votes in the registers of one block of threads. `step.h` says what a tile offers.
#pragma once

#include "cuda_lanes.h"
#include "step.h"

namespace capsjax {

constexpr int kMostThreads = 256;

// Each thread holds `kCount` children. Votes of fewer than `kBlock` entries are filled with zeros.
template <int kCount>
struct CudaTile {
  static constexpr bool kIsKept = false;

  int children, dim;
  bool starts_d_activations;
  float *d_activations;
  const float *fields[kFields];  // Of this row's example.
  int capsule[kCount];           // Each child's place in them; -1 for padding.
  Lanes all_votes[kCount][kBlock], rows[kRows][kCount], pose[1];

  static DEVICE constexpr int count() { return kCount; }
  static DEVICE constexpr int blocks() { return 1; }
  DEVICE bool is_entry(int /*b*/) const { return static_cast<int>(threadIdx.x % kBlock) < dim; }
  static DEVICE int child_index(int k) { return k * blockDim.x + threadIdx.x; }
  DEVICE Lanes *votes(int k, int /*b*/) { return all_votes[k]; }
  DEVICE Lanes *row(int n) { return rows[n]; }
  DEVICE Lanes *entries() { return pose; }
  DEVICE Lanes child(Field field, int k) const {
    return capsule[k] < 0 ? padding_of(field) : __ldg(fields[field] + capsule[k]);
  }
  DEVICE void add_d_activation(int k, Lanes d) const {
    store(d_activations, k, starts_d_activations ? d : load(d_activations, k) + d);
  }

  DEVICE Lanes load(const float *from, int k) const {
    return child_index(k) < children ? from[child_index(k)] : 0;
  }
  DEVICE void store(float *to, int k, Lanes x) const {
    if (child_index(k) < children) to[child_index(k)] = x;
  }
  DEVICE Lanes read_pairs(const float *from, int k) const { return load(from, k); }
  DEVICE void write_pairs(float *to, int k, Lanes x) const { store(to, k, x); }
  DEVICE Lanes read(const float *from, int b) const {
    return is_entry(b) ? from[threadIdx.x % kBlock] : 0;
  }
  DEVICE void write(float *to, int b, Lanes x) const {
    if (is_entry(b)) put(to, b, x);
  }
  static DEVICE void put(float *to, int /*b*/, Lanes x) {
    if (threadIdx.x < kBlock) to[threadIdx.x] = x;
  }
  static DEVICE void put_one(float *to, Lanes x) {
    if (threadIdx.x == 0) *to = x;
  }

  static DEVICE Lanes max(Lanes x) { return across_warps(across_lanes<kWarp>(x, Max{}), Max{}); }
  static DEVICE Lanes sum(Lanes x) { return across_warps(across_lanes<kWarp>(x, Add{}), Add{}); }
  static DEVICE Lanes sum_entries(Lanes x) { return across_lanes<kBlock>(x, Add{}); }
  static DEVICE Lanes sum_each(Lanes *x) { return across_warps(capsjax::sum_each(x), Add{}); }

  template <class Combine>
  static DEVICE Lanes across_warps(Lanes x, Combine combine) {
    __shared__ float parts[kMostThreads];
    if (blockDim.x == kWarp) return x;
    __syncthreads();
    parts[threadIdx.x] = x;
    __syncthreads();
    x = parts[threadIdx.x % kWarp];
    for (unsigned n = threadIdx.x % kWarp + kWarp; n < blockDim.x; n += kWarp) {
      x = combine(x, parts[n]);
    }
    return x;
  }
};

}  // namespace capsjax
