// Moves values between the children's grid and the vectors of one window's children.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "cpu_lanes.h"

namespace capsjax {

// Vectors whose first values are unset.
class Vectors {
 public:
  Vectors() = default;
  explicit Vectors(Index count) : count_(count), data_(new Lanes[count]) {}
  Lanes *get(Index at = 0) const { return data_.get() + at; }
  float *floats() const { return reinterpret_cast<float *>(get()); }
  Index size() const { return count_; }
  void fill(float x) const { std::fill_n(get(), count_, splat(x)); }

 private:
  Index count_ = 0;
  std::unique_ptr<Lanes[]> data_;
};

// Several arrays of one value per child. A vector's worth of room on both sides of each lets a
// window read and write whole vectors.
class Planes {
 public:
  Planes(Index planes, Index children)
      : stride_((divide_up(children, kWidth) + 2) | 1), data_(planes * stride_) {
    fill(0);
  }
  float *operator[](Index plane) const { return data_.floats() + (plane * stride_ + 1) * kWidth; }
  void fill(float x) const { data_.fill(x); }

 private:
  Index stride_;  // Odd, so that the planes fall in different sets of the cache.
  Vectors data_;
};

class Windows {
 public:
  Windows(const Layer &layer, const int32_t *cells) : layer_(layer), cells_(cells) {
    for (Index child = 0; child < layer.children();) {
      const Index type = child % layer.types;
      const auto lane = static_cast<int>(child % kWidth);
      const auto end = static_cast<int>(std::min<Index>(kWidth, lane + layer.types - type));
      const Mask lanes = (lane_numbers() >= lane) & (lane_numbers() < end);
      runs_.push_back({lanes, child / kWidth, child / layer.types, type - lane});
      child += end - lane;
    }
  }

  // Call `visit(k, at, lanes)` wherever some lanes of a row's vector k lie at `at` in a plane.
  template <class Visit>
  INLINE void each_run(Index row, Visit visit) const {
    const int32_t *cells = cells_ + row % layer_.positions * layer_.slots;
    const Index example = row / layer_.positions * layer_.capsules();
    for (const Run &run : runs_) {
      const Index cell = cells[run.slot];
      if (cell >= 0 && cell < layer_.cells) {
        visit(run.vector, example + cell * layer_.types + run.offset, run.lanes);
      }
    }
  }

  // Copy `count` planes to `out[vector][plane]`, leaving the lanes that are padding as they are.
  void gather(Index row, const Planes &planes, int count, Lanes *out) const {
    each_run(row, [&](Index k, Index at, Mask lanes) {
      Lanes *to = out + k * count;
      for (int n = 0; n < count; ++n) to[n] = lanes ? load(planes[n] + at) : to[n];
    });
  }

  // Combine `in[vector][plane]` with `count` planes, from the plane `first` on.
  template <class Combine>
  void scatter(Index row, const Lanes *in, const Planes &planes, int first, int count,
               Combine combine) const {
    each_run(row, [&](Index k, Index at, Mask lanes) {
      for (int n = 0; n < count; ++n) {
        float *to = planes[first + n] + at;
        const Lanes old = load(to);
        store(to, lanes ? combine(old, in[k * count + n]) : old);
      }
    });
  }

 private:
  struct Run {  // The lanes of one vector that hold children of one cell.
    Mask lanes;
    Index vector, slot, offset;
  };
  const Layer &layer_;
  const int32_t *cells_;
  std::vector<Run> runs_;
};

}  // namespace capsjax
