// A parent's votes in a core's cache. `step.h` says what a tile offers.
#pragma once

#include "cpu_lanes.h"
#include "step.h"

namespace capsjax {

// With `kDim` 0, poses have any size. Otherwise their loops over blocks are unrolled.
template <int kDim>
struct CpuTile {
  static constexpr bool kIsKept = true;

  int vectors, any_dim;
  Index children;
  Lanes *all_votes, *rows, *pose;
  const Lanes *fields;  // A row of `Fields`.
  Lanes *d_activations;

  INLINE int dim() const { return kDim ? kDim : any_dim; }
  INLINE int count() const { return vectors; }
  INLINE int blocks() const { return (dim() + kBlock - 1) / kBlock; }
  INLINE Lanes *votes(int k, int b) const { return all_votes + (Index{k} * blocks() + b) * kBlock; }
  INLINE Lanes *row(int n) const { return rows + Index{n} * vectors; }
  INLINE Lanes *entries() const { return pose; }
  INLINE Lanes child(Field field, int k) const { return fields[Index{field} * (vectors + 1) + k]; }
  INLINE void add_d_activation(int k, Lanes d) const { d_activations[k] += d; }
  INLINE Mask is_entry(int b) const { return lane_numbers() < dim() - b * kBlock; }

  static INLINE Lanes load(const float *from, Index k) { return capsjax::load(from + k * kWidth); }
  static INLINE void store(float *to, Index k, Lanes x) { capsjax::store(to + k * kWidth, x); }
  static INLINE void put(float *to, int b, Lanes x) { store(to, b, x); }
  static INLINE void put_one(float *to, Lanes x) { *to = x[0]; }
  INLINE Lanes read(const float *from, Index b) const {
    return capsjax::load(from + b * kBlock, kDim ? kBlock : dim() - b * kBlock);
  }
  INLINE void write(float *to, Index b, Lanes x) const {
    capsjax::store(to + b * kBlock, x, kDim ? kBlock : dim() - b * kBlock);
  }
  INLINE Lanes read_pairs(const float *from, Index k) const {
    return capsjax::load(from + k * kWidth, children - k * kWidth);
  }
  INLINE void write_pairs(float *to, Index k, Lanes x) const {
    capsjax::store(to + k * kWidth, x, children - k * kWidth);
  }

  static INLINE Lanes max(Lanes x) {
    return across_lanes(x, [](Lanes a, Lanes b) { return capsjax::max(a, b); }, EachLane{});
  }
  static INLINE Lanes sum(Lanes x) { return sum_of_lanes(x); }
  static INLINE Lanes sum_entries(Lanes x) { return sum(x); }
  static INLINE Lanes sum_each(Lanes *x) { return capsjax::sum_each(x, EachLane{}); }
};

}  // namespace capsjax
