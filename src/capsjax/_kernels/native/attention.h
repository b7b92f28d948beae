// Self-attention routing up to its squash. `routing/_self_attention.py` is the definition, and has
// the same names. The first iteration finds the consensus, and the second the parent.
#pragma once

#include "dynamic.h"

namespace capsjax {

// The parameters are the prior, of which only the second iteration's counts. A record is a sum.
struct SelfAttention : Dynamic {
  static INLINE RuleSizes sizes(const Layer &layer) {
    return {layer.children(), layer.dim(), 2 * layer.padded_dim()};
  }

  static DEVICE float averaging(const Parent &parent) {
    return parent.scale() < 1 ? parent.scale() : 1;
  }

  template <class Tile>
  static DEVICE Mask is_real(Tile &tile, int k) {
    return tile.child(kShift, k) != -kInfinity;
  }

  // Leave the weights of iteration t's sum in a row.
  template <class Tile>
  static DEVICE void find_weights(Tile &tile, const Parent &parent, int t, Lanes *weights) {
    const Lanes even = averaging(parent) / root(splat(static_cast<float>(parent.layer.dim())));
    for (int k = 0; k < tile.count(); ++k) {
      Lanes weight = even;
      if (t > 0) {
        const Lanes prior = tile.read_pairs(parent.params(t), k) * averaging(parent);
        weight = fma(tile.row(kCouplings)[k], splat(parent.scale()), prior);
      }
      weights[k] = is_real(tile, k) ? weight : splat(0);
    }
  }

  template <class Tile>
  static DEVICE void forward(Tile &tile, const Parent &parent, int t) {
    find_weights(tile, parent, t, tile.row(kDScores));
    float *out = parent.arrays.out_poses + parent.index() * parent.layer.dim();
    for (int b = 0; b < tile.blocks(); ++b) {
      const Lanes sum = weighted_sum(tile, b, tile.row(kDScores));
      tile.write(parent.record(t), b, sum);
      if (t > 0) tile.write(out, b, sum);
    }
    if (t == 0) replay(tile, parent, t);
  }

  template <class Tile>
  static DEVICE void replay(Tile &tile, const Parent &parent, int t) {
    for (int b = 0; b < tile.blocks(); ++b) dot_with(tile, b, tile.read(parent.record(t), b));
    save_agreements(tile, parent, t);
  }

  template <class Tile>
  static DEVICE void backward(Tile &tile, const Parent &parent, int t) {
    const Layer &layer = parent.layer;
    const float *d_out = parent.arrays.out_poses + parent.index() * layer.dim();
    float *gradient = parent.gradient(t);
    for (int b = 0; b < tile.blocks(); ++b) {
      const Lanes d_sum = t > 0 ? tile.read(d_out, b) : weighted_sum(tile, b, tile.row(kDScores));
      tile.put(gradient + kDTotal * layer.padded_dim(), b, d_sum);
      tile.put(gradient + kPose * layer.padded_dim(), b, tile.read(parent.record(t), b));
      if (t > 0) dot_with(tile, b, d_sum);
    }
    find_weights(tile, parent, t, tile.row(kDScores));
    for (int k = 0; k < tile.count(); ++k) {
      const Lanes d_weight = t > 0 ? (is_real(tile, k) ? tile.row(kWork)[k] : splat(0)) : splat(0);
      tile.store(parent.weights(t), k, tile.row(kDScores)[k]);
      tile.write_pairs(gradient + layer.coefficients_size(), k, d_weight * averaging(parent));
      tile.row(kWork)[k] = d_weight * parent.scale() * tile.row(kCouplings)[k];
    }
  }
};

}  // namespace capsjax
