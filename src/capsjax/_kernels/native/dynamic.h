// Dynamic routing. `routing/_dynamic.py` is the definition, and has the same names.
#pragma once

#include "step.h"

namespace capsjax {

// What squashes a total with this sum of squares.
class Squash {
 public:
  DEVICE explicit Squash(Lanes squares) : squares_(squares) {}

  DEVICE Lanes factor() const { return root(squares_) / (1 + squares_); }
  // What multiplies the total in its cotangent, given its dot product with the pose's. The
  // factor's derivative at 0 counts as 0.
  DEVICE Lanes radial(Lanes along) const {
    const Lanes shrink = 1 / (1 + squares_);
    const Lanes d_length = along * shrink * ((1 - squares_) * shrink);
    return squares_ == 0 ? splat(0) : d_length / root(squares_);
  }

 private:
  Lanes squares_;
};

// The parameters are the bias. A record is the total s, and the factor that squashes it.
struct Dynamic {
  static constexpr bool kUsesCouplings = true;
  static constexpr bool kUsesActivations = false;

  static INLINE RuleSizes sizes(const Layer &layer) {
    return {layer.dim(), layer.dim() + 1, 2 * layer.padded_dim()};
  }

  // The votes' gradient is the sum over the iterations of coupling kDTotal + d_score kPose.
  enum Coefficient { kDTotal, kPose };

  template <class Tile, class Parent>
  static DEVICE void save_agreements(Tile &tile, const Parent &parent, int t) {
    save_scores(tile, parent, t, [&](int k) { return tile.row(kWork)[k]; });
  }

  template <class Tile, class Parent>
  static DEVICE void forward(Tile &tile, const Parent &parent, int t) {
    const Layer &layer = parent.layer;
    Lanes *totals = tile.entries();
    Lanes squares = splat(0);
    for (int b = 0; b < tile.blocks(); ++b) {
      const Lanes sum = weighted_sum(tile, b, tile.row(kCouplings));
      totals[b] = fma(sum, splat(parent.scale()), tile.read(parent.params(t), b));
      squares = fma(totals[b], totals[b], squares);
      tile.write(parent.record(t), b, totals[b]);
    }
    const Lanes factor = Squash(tile.sum_entries(squares)).factor();
    tile.put_one(parent.record(t) + layer.dim(), factor);
    for (int b = 0; b < tile.blocks(); ++b) {
      if (t == layer.last()) {
        tile.write(parent.arrays.out_poses + parent.index() * layer.dim(), b, totals[b] * factor);
      } else {
        dot_with(tile, b, totals[b] * factor);
      }
    }
    if (t < layer.last()) save_agreements(tile, parent, t);
  }

  template <class Tile, class Parent>
  static DEVICE void replay(Tile &tile, const Parent &parent, int t) {
    const auto *record = parent.record(t);
    for (int b = 0; b < tile.blocks(); ++b) {
      dot_with(tile, b, tile.read(record, b) * record[parent.layer.dim()]);
    }
    save_agreements(tile, parent, t);
  }

  template <class Tile, class Parent>
  static DEVICE void backward(Tile &tile, const Parent &parent, int t) {
    const Layer &layer = parent.layer;
    const auto *record = parent.record(t);
    Lanes *d_poses = tile.entries();
    Lanes squares = splat(0);
    Lanes along = splat(0);
    for (int b = 0; b < tile.blocks(); ++b) {
      d_poses[b] = t == layer.last()
                       ? tile.read(parent.arrays.out_poses + parent.index() * layer.dim(), b)
                       : weighted_sum(tile, b, tile.row(kDScores));
      const Lanes total = tile.read(record, b);
      squares = fma(total, total, squares);
      along = fma(total, d_poses[b], along);
    }
    squares = tile.sum_entries(squares);
    const Lanes radial = Squash(squares).radial(tile.sum_entries(along));
    const auto factor = record[layer.dim()];

    auto *gradient = parent.gradient(t);
    for (int b = 0; b < tile.blocks(); ++b) {
      const Lanes total = tile.read(record, b);
      const Lanes d_total = fma(total, radial, d_poses[b] * factor);
      tile.put(gradient + kDTotal * layer.padded_dim(), b, d_total * parent.scale());
      tile.put(gradient + kPose * layer.padded_dim(), b, total * factor);
      tile.write(gradient + layer.coefficients_size(), b, d_total);
      if (t > layer.first()) dot_with(tile, b, d_total * parent.scale());
    }
    EACH_VECTOR for (int k = 0; k < tile.count(); ++k) {
      tile.store(parent.weights(t), k, tile.row(kCouplings)[k]);
      if (t > layer.first()) tile.row(kWork)[k] *= tile.row(kCouplings)[k];
    }
  }

  // Add what an iteration gives to the gradient of a vote's entry. `at` reads its coefficients.
  template <class At>
  static DEVICE Lanes add_vote_gradient(At at, bool is_last, Lanes coupling, Lanes d_score,
                                        Lanes /*vote*/, Lanes d) {
    d = fma(coupling, at(kDTotal), d);
    return is_last ? d : fma(d_score, at(kPose), d);
  }
};

}  // namespace capsjax
