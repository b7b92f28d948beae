// How a layer's work is cut up. It follows from the sizes alone and never from the number of
// threads, because it decides the order of the gradients' sums.
#pragma once

#include "cpu_products.h"
#include "cpu_threads.h"

namespace capsjax {

struct Plan {
  const Layer &layer;
  const bool has_gradients;
  const Index vectors = divide_up(layer.children(), kWidth);  // Of one parent's children.
  const Index tile_size = vectors * vote_size(layer);         // One parent's votes.
  // One row's votes. An odd number of cache lines puts the rows in different sets of the cache.
  const Index row_size = (divide_up(layer.parents * tile_size, 16 / kWidth) | 1) * (16 / kWidth);
  const Index parent_weights = vectors * layer.weight_size();
  const Index weight_bytes =
      Index{sizeof(float)} * layer.own_weights * layer.parents * layer.weight_size();

  Index chunk_examples;  // The examples that are routed side by side.
  Index chunks;
  Index held_rows;   // The rows whose votes are stored at once, or whose poses one task gathers.
  Index shards;      // The jobs. Each has sums of its own for the gradients that examples share.
  Index slices = 1;  // Remade votes: the parts of a chunk's rows, which have sums of their own too.
  Index groups;      // The parts of a row's parents.
  Index pose_groups;  // The same, for the poses' gradient.

  Plan(const Layer &layer, bool has_gradients) : layer(layer), has_gradients(has_gradients) {
    const Index row_bytes = row_size * Index{sizeof(Lanes)};
    const Index rows = wanted_rows(row_bytes);
    chunks = divide_up(layer.examples, std::max<Index>(rows / layer.positions, 1));
    chunk_examples = divide_up(layer.examples, std::max<Index>(chunks, 1));
    held_rows = std::min(chunk_rows(), kGatheredRows);
    if (layer.source != kRemade) {
      const bool fits = chunk_rows() * row_bytes <= std::max(kMostStoredBytes, weight_bytes);
      held_rows = fits ? chunk_rows() : rows;
    }

    // A sum must have enough rows to pay for clearing it and adding it up.
    const Index sum_bytes = Index{sizeof(Lanes)} * layer.parents * parent_weights;
    Index sums = layer.rows() / (layer.source == kStored ? 4 * rows : 48);
    if (layer.source != kGiven) sums = std::min(sums, kMostSumBytes / sum_bytes);
    sums = std::clamp<Index>(sums, 1, 64);
    shards = has_gradients ? std::min(chunks, sums) : chunks;
    if (layer.source == kRemade) {
      slices = std::max<Index>(sums / std::max<Index>(shards, 1), 1);
      groups = pose_groups = parts_of_parents(has_gradients ? sums : layer.rows() / kGatheredRows);
    } else {
      groups = parts_of_parents(std::max(held_rows, shards));
      pose_groups = layer.source == kStored ? parts_of_parents(shards * vector_tasks()) : 1;
    }
  }

  Index chunk_rows() const { return chunk_examples * layer.positions; }
  // Children with the same weights add to the same gradient, so one task must have them all.
  Index vector_tasks() const { return layer.own_weights == layer.children() ? vectors : 1; }
  Range parents_of(Index group, Index count) const {
    return Range{0, layer.parents}.part(group, count);
  }
  // About how many operations on vectors one pass over a row takes.
  Index row_cost() const { return 4 * row_size + 100 * layer.parents; }
  Index cost() const {
    const Index making = layer.source == kGiven ? 0 : row_size * layer.in_columns;
    return layer.rows() * (row_cost() * layer.iterations + making);
  }

 private:
  static constexpr Index kGatheredRows = 4;
  static constexpr Index kMostStoredBytes = Index{16} << 20;
  static constexpr Index kMostSumBytes = Index{8} << 20;

  // Enough rows to pay for a loop. Stored votes need enough to pay for fetching the weights, but
  // should stay in the cache unless the weights cannot.
  Index wanted_rows(Index row_bytes) const {
    if (layer.source != kStored) return std::max<Index>((128 << 10) / row_bytes, 1);
    const Index room = std::max<Index>(4 << 20, 2 * weight_bytes);
    return std::clamp<Index>(room / row_bytes, 1, std::max<Index>(48, (128 << 10) / row_bytes));
  }

  // Into how many parts the parents must be cut if the rest of the work gives so few tasks.
  Index parts_of_parents(Index tasks) const {
    return std::min(layer.parents, divide_up(4, std::max<Index>(tasks, 1)));
  }
};

}  // namespace capsjax
