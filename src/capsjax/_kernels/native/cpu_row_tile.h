// What the steps of `step.h` are given when a vector's lanes are rows. They then see one row whose
// numbers are vectors, with one child in each vector and one entry in each block.
#pragma once

#include "cpu_lanes.h"
#include "step.h"

namespace capsjax {

// The results, or their cotangents, as in `Arrays`.
struct RowResults {
  Lanes *out_poses, *out_logits, *out_variances, *out_couplings;
};

// What `Parent` is for a single row.
struct RowParent {
  const Layer &layer;
  const RowResults &arrays;
  Index type;
  Mask masked;
  Lanes scales;
  const float *all_params;
  Lanes *records, *gradients, *pairs;

  INLINE Index index() const { return type; }
  INLINE Mask is_masked() const { return masked; }
  INLINE Lanes scale() const { return scales; }
  INLINE const float *params(int t) const {
    return all_params + (t * layer.parents + type) * layer.param_size();
  }
  INLINE Lanes *record(int t) const { return records + Index{t} * layer.record_size(); }
  INLINE Lanes *gradient(int t) const { return gradients + Index{t} * layer.gradient_size(); }
  INLINE Lanes *weights(int t) const { return pairs + 3 * layer.children() * t; }
  INLINE Lanes *scores(int t) const { return weights(t) - layer.children(); }
  INLINE Lanes *d_scores(int t) const { return weights(t) - 2 * layer.children(); }
};

struct RowTile {
  static constexpr bool kIsKept = true;

  int children, dim;
  Lanes *votes;
  Index step;  // From one child's vote to the next.
  Lanes *rows, *pose;
  const Lanes *fields;
  Lanes *d_activations;

  INLINE int count() const { return children; }
  INLINE int blocks() const { return dim; }
  INLINE Lanes &vote(int k, int b) const { return votes[k * step + b]; }
  INLINE Lanes *row(int n) const { return rows + Index{n} * children; }
  INLINE Lanes *entries() const { return pose; }
  INLINE Lanes child(Field field, int k) const { return fields[Index{field} * children + k]; }
  INLINE void add_d_activation(int k, Lanes d) const { d_activations[k] += d; }
  static INLINE bool is_entry(int /*b*/) { return true; }

  static INLINE Lanes load(const Lanes *from, int k) { return from[k]; }
  static INLINE Lanes read_pairs(const Lanes *from, int k) { return from[k]; }
  static INLINE Lanes read(const Lanes *from, int b) { return from[b]; }
  static INLINE Lanes read(const float *from, int b) { return splat(from[b]); }
  static INLINE void store(Lanes *to, int k, Lanes x) { to[k] = x; }
  static INLINE void write_pairs(Lanes *to, int k, Lanes x) { to[k] = x; }
  static INLINE void write(Lanes *to, int b, Lanes x) { to[b] = x; }
  static INLINE void put(Lanes *to, int b, Lanes x) { to[b] = x; }
  static INLINE void put_one(Lanes *to, Lanes x) { *to = x; }

  // The lanes never meet.
  static INLINE Lanes max(Lanes x) { return x; }
  static INLINE Lanes sum(Lanes x) { return x; }
  static INLINE Lanes sum_entries(Lanes x) { return x; }
};

// These overloads replace the loops of `step.h`.
template <class Term>
INLINE Lanes sum_over_children(RowTile &tile, int b, const Lanes *weights, Lanes constant,
                               Term term) {
  Lanes sum{};
  for (int k = 0; k < tile.count(); ++k) sum = term(weights[k], tile.vote(k, b), constant, sum);
  return sum;
}

INLINE Lanes weighted_sum(RowTile &tile, int b, const Lanes *weights) {
  return sum_over_children(tile, b, weights, Lanes{},
                           [](Lanes w, Lanes v, Lanes /*x*/, Lanes sum) { return fma(w, v, sum); });
}

template <class Term>
INLINE void sum_over_entries(RowTile &tile, int b, Lanes first, Lanes second, Term term) {
  Lanes *sums = tile.row(kWork);
  for (int k = 0; k < tile.count(); ++k) {
    sums[k] = term(tile.vote(k, b), first, second, b == 0 ? Lanes{} : sums[k]);
  }
}

}  // namespace capsjax
