// A layer's weights as vectors of children, and the sums of their gradient.
#pragma once

#include "cpu_plan.h"

namespace capsjax {

class Weights {
 public:
  Weights(const Plan &plan, const Arrays &arrays)
      : plan_(plan),
        layer_(plan.layer),
        arrays_(arrays),
        packed_(layer_.source == kRemade ? layer_.parents * plan.parent_weights : 0),
        offsets_(arrays.offsets ? plan.tile_size : 0),
        sums_(plan.has_gradients ? sums_size() : 0) {
    clear(offsets_.get(), offsets_.size());
    for (Index k = 0; arrays.offsets && k < plan.vectors; ++k) {
      const auto places = places_of(arrays.offsets, k, layer_.children(), layer_.dim());
      to_lanes(places, 0, layer_.dim(), offsets_.get(k * vote_size(layer_)));
    }
    if (plan.has_gradients) advise_huge_pages(arrays.d_kernel, kernel_size());
  }

  // Remade votes need every matrix in every pass, so all are packed first.
  void pack_all(const Threads &threads) const {
    if (layer_.source != kRemade) return;
    threads.together([&](Loops &loops) {
      loops.in_ranges(layer_.parents, 4 * plan_.parent_weights, [&](Range types, int /*thread*/) {
        for (Index k = 0; k < plan_.vectors; ++k) {
          const auto places = matrices(arrays_.kernel, k);
          for (Index type = types.first; type < types.end; ++type) {
            to_lanes(places, type * layer_.weight_size(), layer_.weight_size(),
                     packed(type) + k * layer_.weight_size());
          }
        }
      });
    });
  }
  Lanes *packed(Index type) const { return packed_.get(type * plan_.parent_weights); }
  // The gradient of all the packed weights, for one slice of one shard.
  Lanes *packed_sum(Index shard, Index slice) const {
    return sums_.get((shard * plan_.slices + slice) * packed_.size());
  }

  // Where the children of vector k have their first parent's matrix, in an array like the kernel.
  template <class Float>
  Places<Float> matrices(Float *kernel, Index k) const {
    return places_of(kernel, k, layer_.own_weights, layer_.parents * layer_.weight_size());
  }
  // Stored votes: a shard's gradient, in the kernel's own layout.
  float *sum(Index shard) const {
    return shard == 0 ? arrays_.d_kernel : sums_.floats((shard - 1) * kernel_size());
  }
  Index kernel_size() const { return layer_.own_weights * layer_.parents * layer_.weight_size(); }

  // Add the offsets to the votes of some vectors of children, and round them as asked.
  void finish_votes(Range vectors, Lanes *votes) const {
    const Index size = vectors.size() * vote_size(layer_);
    if (arrays_.offsets) {
      const Lanes *offsets = offsets_.get(vectors.first * vote_size(layer_));
      for (Index n = 0; n < size; ++n) votes[n] += offsets[n];
    }
    for (Index n = 0; layer_.bfloat16 && n < size; ++n) votes[n] = to_bfloat16(votes[n]);
  }

  // Add up the shards' sums, in their order.
  void write_gradient(Loops &loops) const {
    if (layer_.source == kGiven) return;
    if (layer_.source == kRemade || plan_.shards == 0) {
      std::fill_n(arrays_.d_kernel, kernel_size(), 0.0F);
    }
    if (plan_.shards == 0) return;
    if (layer_.source == kStored) {
      if (plan_.shards == 1) return;
      add_up(loops, sum(1), plan_.shards - 1, kernel_size());
      loops.in_ranges(kernel_size(), 1, [&](Range range, int /*thread*/) {
        add(sum(0) + range.first, sum(1) + range.first, range.size());
      });
      return;
    }
    add_up(loops, sums_.floats(), plan_.shards * plan_.slices, packed_.size() * kWidth);
    loops.in_ranges(layer_.parents, 4 * plan_.parent_weights, [&](Range types, int /*thread*/) {
      const Index size = layer_.weight_size();
      for (Index k = 0; k < plan_.vectors; ++k) {
        const auto places = matrices(arrays_.d_kernel, k);
        for (Index type = types.first; type < types.end; ++type) {
          from_lanes<true>(sums_.get(type * plan_.parent_weights + k * size), places, type * size,
                           size);
        }
      }
    });
  }

 private:
  Index sums_size() const {
    if (layer_.source == kRemade) return plan_.shards * plan_.slices * packed_.size();
    return divide_up(std::max<Index>(plan_.shards - 1, 0) * kernel_size(), kWidth);
  }

  // The children of vector k in an array that has `size` floats for each of `own` children.
  template <class Float>
  Places<Float> places_of(Float *array, Index k, Index own, Index size) const {
    Places<Float> places{};
    Index at = k * kWidth % own;
    for (Index n = 0; n < std::min<Index>(kWidth, layer_.children() - k * kWidth); ++n) {
      places[n] = array + at * size;
      at = at + 1 == own ? 0 : at + 1;
    }
    return places;
  }

  const Plan &plan_;
  const Layer &layer_;
  const Arrays &arrays_;
  const Vectors packed_;   // [parent][vector][entry]
  const Vectors offsets_;  // Like a tile.
  const Vectors sums_;
};

}  // namespace capsjax
