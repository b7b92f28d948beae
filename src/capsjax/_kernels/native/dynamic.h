// Dynamic routing. `routing/_dynamic.py` is the definition, and has the same names.
#pragma once

#include "step.h"

namespace capsjax {

// The parameters are the bias. A record is the total s, and the factor that squashes it.
struct Dynamic {
  static constexpr bool kUsesCouplings = true;
  static constexpr bool kUsesActivations = false;

  static INLINE RuleSizes sizes(const Layer &layer) {
    return {layer.dim(), layer.dim() + 1, 2 * layer.padded_dim()};
  }

  // The votes' gradient is the sum over the iterations of coupling kDTotal + d_score kPose.
  enum Coefficient { kDTotal, kPose };

  template <class Tile>
  static DEVICE void save_agreements(Tile &tile, const Parent &parent, int t) {
    save_scores(tile, parent, t, [&](int k) { return tile.row(kWork)[k]; });
  }

  template <class Tile>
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
    squares = tile.sum_entries(squares);
    const Lanes factor = root(squares) / (1 + squares);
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

  template <class Tile>
  static DEVICE void replay(Tile &tile, const Parent &parent, int t) {
    const float *record = parent.record(t);
    for (int b = 0; b < tile.blocks(); ++b) {
      dot_with(tile, b, tile.read(record, b) * record[parent.layer.dim()]);
    }
    save_agreements(tile, parent, t);
  }

  template <class Tile>
  static DEVICE void backward(Tile &tile, const Parent &parent, int t) {
    const Layer &layer = parent.layer;
    const float *record = parent.record(t);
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
    // The factor is n / (1 + n^2) for a length n, whose derivative at 0 counts as 0.
    squares = tile.sum_entries(squares);
    const Lanes shrink = 1 / (1 + squares);
    const Lanes d_length = tile.sum_entries(along) * shrink * ((1 - squares) * shrink);
    const Lanes radial = squares == 0 ? splat(0) : d_length / root(squares);
    const float factor = record[layer.dim()];

    float *gradient = parent.gradient(t);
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

  // Add what iteration t gives to the gradient of n entries of the votes.
  template <int n>
  static DEVICE void add_vote_gradient(const float *coefficients, int stride, bool is_last,
                                       Lanes coupling, Lanes d_score, const Lanes * /*votes*/,
                                       Lanes *d) {
    UNROLL for (int h = 0; h < n; ++h) {
      d[h] = fma(coupling, splat(coefficients[kDTotal * stride + h]), d[h]);
    }
    if (is_last) return;
    UNROLL for (int h = 0; h < n; ++h) {
      d[h] = fma(d_score, splat(coefficients[kPose * stride + h]), d[h]);
    }
  }
};

}  // namespace capsjax
