// The values per child that a step reads, and the competition of a child's parents that sets them.
#pragma once

#include "cpu_windows.h"

namespace capsjax {

class Fields {
 public:
  explicit Fields(const Chunk &chunk)
      : chunk_(chunk),
        plan_(chunk.plan),
        layer_(plan_.layer),
        rows_(plan_.chunk_rows() * kFields * (plan_.vectors + 1)),
        tops_(plan_.chunk_rows() * plan_.vectors + 1),
        totals_(plan_.chunk_rows() * plan_.vectors + 1),
        shifts_(Vectors::of_floats(plan_.chunk_examples * layer_.capsules())),
        log_totals_(shifts_.size()) {}

  // [field][vector], with one spare vector after each field.
  Lanes *of(Index row, int field = 0) const {
    return rows_.get((row * kFields + field) * (plan_.vectors + 1));
  }

  void set_activations() const {
    each_row([&](Index row) {
      gather(row, kActivation, chunk_.arrays.activations + chunk_.first_child());
      for (Index k = 0; k < plan_.vectors; ++k)
        of(row, kLogActivation)[k] = log(of(row, kActivation)[k]);
    });
  }

  // Set the shifts and totals that a forward pass found for iteration t.
  void restore(int t) const {
    if (t == 0) {
      each_row(
          [&](Index row) { gather(row, kShift, chunk_.arrays.log_first + chunk_.first_child()); });
      return;
    }
    for (Index e = 0; e < chunk_.examples.size(); ++e) {
      std::copy_n(kept(e, t), layer_.capsules(), shifts_.floats(e * layer_.capsules()));
      std::copy_n(kept(e, t) + layer_.capsules(), layer_.capsules(),
                  log_totals_.floats(e * layer_.capsules()));
    }
    gather_normalisers();
  }

  // Find each child's largest score, and the total of the exponentials below it: first in each of
  // its windows, and then in all. The scores are [row][parent][vector].
  void normalise(int t, const Lanes *scores) const {
    each_vector(12, [&](Index n, Index first) {
      Lanes top = splat(kLowest);
      for (Index type = 0; type < layer_.parents; ++type)
        top = max(top, scores[first + type * plan_.vectors]);
      Lanes total{};
      for (Index type = 0; type < layer_.parents; ++type) {
        total += exp(scores[first + type * plan_.vectors] - top);
      }
      *tops_.get(n) = top;
      *totals_.get(n) = total;
    });
    const Index stride = plan_.vectors * kWidth;
    chunk_.each_piece(layer_.types, [&](const Chunk::Holders &holders, Index example, Index cell,
                                        Index type, Index count) {
      Lanes top = splat(layer_.leaky ? 0 : kLowest);
      holders.each([&](Index row, Index child) {
        top = max(top, load(tops_.floats(row * stride + child + type), count));
      });
      Lanes total = layer_.leaky ? exp(-top) : splat(0);
      holders.each([&](Index row, Index child) {
        const Index at = row * stride + child + type;
        total =
            fma(load(totals_.floats(at), count), exp(load(tops_.floats(at), count) - top), total);
      });
      const Index own = cell * layer_.types + type;
      const Index child = example * layer_.capsules() + own;
      const Mask is_real =
          load(chunk_.arrays.log_first + chunk_.first_child() + child, count) != -kInfinity;
      const Lanes shift = is_real ? -top : splat(-kInfinity);
      const Lanes log_total = (is_real & (total != 0)) ? log(total) : splat(0);
      store(shifts_.floats(child), shift, count);
      store(log_totals_.floats(child), log_total, count);
      if (!chunk_.arrays.normalisers) return;
      store(kept(example, t) + own, shift, count);
      store(kept(example, t) + layer_.capsules() + own, log_total, count);
    });
    gather_normalisers();
  }

  // Add up the scores' cotangents over each child's parents.
  void set_pull(const Lanes *d_scores) const {
    each_vector(1, [&](Index n, Index first) {
      Lanes total{};
      for (Index type = 0; type < layer_.parents; ++type)
        total += d_scores[first + type * plan_.vectors];
      *totals_.get(n) = total;
    });
    float *pulls = shifts_.floats();
    chunk_.sum_windows(totals_.floats(), 1, plan_.vectors * kWidth, 1, pulls);
    each_row([&](Index row) { gather(row, kPull, pulls); });
  }

 private:
  static constexpr float kLowest = std::numeric_limits<float>::lowest();

  float *kept(Index example, int t) const {
    const Index n = (chunk_.examples.first + example) * layer_.last() + t - 1;
    return chunk_.arrays.normalisers + n * 2 * layer_.capsules();
  }

  void gather(Index row, Field field, const float *values) const {
    chunk_.gather(row, values, padding_of(field), of(row, field));
  }

  void gather_normalisers() const {
    each_row([&](Index row) {
      gather(row, kShift, shifts_.floats());
      gather(row, kLogTotal, log_totals_.floats());
    });
  }

  template <class Action>
  void each_row(Action action) const {
    chunk_.loops.in_ranges(chunk_.rows(), 10 * (plan_.vectors + layer_.slots),
                           [&](Range rows, int /*thread*/) {
                             for (Index row = rows.first; row < rows.end; ++row) action(row);
                           });
  }

  // Call `action(n, first)` for the nth vector of children, whose first parent's pairs are at
  // `first`.
  template <class Action>
  void each_vector(Index cost, Action action) const {
    const Index vectors = plan_.vectors;
    chunk_.loops.in_ranges(chunk_.rows() * vectors, cost * layer_.parents,
                           [&](Range range, int /*thread*/) {
                             Index row = range.first / vectors;
                             for (Index n = range.first; n < range.end; ++n) {
                               if (n == (row + 1) * vectors) ++row;
                               action(n, n + row * (layer_.parents - 1) * vectors);
                             }
                           });
  }

  const Chunk &chunk_;
  const Plan &plan_;
  const Layer &layer_;
  const Vectors rows_;
  const Vectors tops_, totals_;        // [row][vector]
  const Vectors shifts_, log_totals_;  // Per child.
};

}  // namespace capsjax
