// Moves values between the children's grid and the windows of a chunk's rows.
#pragma once

#include "cpu_plan.h"

namespace capsjax {

// The examples that one thread is routing. Rows and children count from its first.
struct Chunk {
  const Plan &plan;
  const Arrays &arrays;
  Loops &loops;
  Index shard = 0;
  bool opens_shard = false;
  Range examples{};

  const Layer &layer() const { return plan.layer; }
  Index rows() const { return examples.size() * layer().positions; }
  Index first_row() const { return examples.first * layer().positions; }
  Index first_child() const { return examples.first * layer().capsules(); }

  // Call `action()` with this as each of a shard's chunks in turn.
  template <class Action>
  void each_of(Index job, Action action) {
    const Range chunks = Range{0, plan.chunks}.part(job, plan.shards);
    for (Index n = chunks.first; n < chunks.end; ++n) {
      shard = job;
      opens_shard = n == chunks.first;
      examples = Range{0, layer().examples}.part(n, plan.chunks);
      action();
    }
  }

  // The first child of the cell in a slot of a row's window; -1 for padding.
  class Window {
   public:
    Window(const Chunk &chunk, Index row) : layer_(chunk.layer()) {
      const Index example = layer_.positions == 1 ? row : row / layer_.positions;
      cells_ = chunk.arrays.cells + (row - example * layer_.positions) * layer_.slots;
      first_ = example * layer_.capsules();
    }
    Index operator[](Index slot) const {
      const Index cell = cells_[slot];
      return cell >= 0 && cell < layer_.cells ? first_ + cell * layer_.types : -1;
    }

   private:
    const Layer &layer_;
    const int32_t *cells_;
    Index first_;
  };

  // Where the poses of a row's vector k lie. A masked child has none.
  Places<const float> poses_of(Index row, Index k) const {
    const Layer &l = layer();
    const Window window(*this, row);
    Places<const float> places{};
    Index slot = l.slots == 1 ? 0 : k * kWidth / l.types;
    Index type = k * kWidth - slot * l.types;
    for (int n = 0; n < kWidth && slot < l.slots; ++n) {
      const Index child = first_child() + window[slot] + type;
      if (window[slot] >= 0 && (!arrays.log_first || arrays.log_first[child] != -kInfinity)) {
        const Index pair = (first_row() + row) * l.children() + k * kWidth + n;
        places[n] = arrays.poses + (l.source == kGiven ? pair : child) * l.pose_size();
      }
      if (++type == l.types) type = 0, ++slot;
    }
    return places;
  }

  // Copy a value per child into a row's vectors. It may write one vector more.
  void gather(Index row, const float *values, float padding, Lanes *to) const {
    const Layer &l = layer();
    const Window window(*this, row);
    to[plan.vectors - 1] = splat(padding);
    for (Index slot = 0; slot < l.slots; ++slot) {
      const Index child = window[slot];
      for (Index type = 0; type < l.types; type += kWidth) {
        const int left = static_cast<int>(std::min<Index>(l.types - type, kWidth));
        Lanes x = splat(padding);
        if (child >= 0) x = lane_numbers() < left ? load(values + child + type, left) : x;
        store(floats(to) + slot * l.types + type, x);
      }
    }
  }

  // The windows that hold one cell.
  struct Holders {
    const Layer &layer;
    const int32_t *positions;
    Index first_row;

    // Call `visit(row, the cell's first child among the row's)`.
    template <class Visit>
    INLINE void each(Visit visit) const {
      for (Index slot = 0; slot < layer.slots; ++slot) {
        const Index position = positions[slot];
        if (position >= 0 && position < layer.positions)
          visit(first_row + position, slot * layer.types);
      }
    }
  };

  // Call `visit(holders, example, cell, at, count)` for each piece of a cell's `size` floats that
  // fills at most a vector.
  template <class Visit>
  void each_piece(Index size, Visit visit) const {
    const Layer &l = layer();
    const Index pieces = divide_up(size, kWidth);
    loops.in_ranges(
        examples.size() * l.cells * pieces, 10 + 4 * l.slots, [&](Range range, int /*thread*/) {
          Index piece = range.first % pieces;
          Index cell = range.first / pieces % l.cells;
          Index example = range.first / pieces / l.cells;
          for (Index n = range.first; n < range.end; ++n) {
            const Holders holders{l, arrays.windows + cell * l.slots, example * l.positions};
            visit(holders, example, cell, piece * kWidth, size - piece * kWidth);
            if (++piece == pieces) piece = 0, ++cell;
            if (cell == l.cells) cell = 0, ++example;
          }
        });
  }

  // Add up `size` floats per child over its windows and over some groups of parents. `from` is
  // [group][row], with `stride` floats for each.
  void sum_windows(const float *from, Index groups, Index stride, Index size, float *to) const {
    const Layer &l = layer();
    each_piece(l.types * size, [&](const Holders &holders, Index example, Index cell, Index at,
                                   Index count) {
      Lanes sum{};
      holders.each([&](Index row, Index child) {
        for (Index group = 0; group < groups; ++group) {
          sum += load(from + (group * plan.chunk_rows() + row) * stride + child * size + at, count);
        }
      });
      store(to + (example * l.cells + cell) * l.types * size + at, sum, count);
    });
  }
};

}  // namespace capsjax
