// Heinsen routing, on votes that have their bias. `routing/_heinsen.py` is the definition.
#pragma once

#include "shrunk.h"

namespace capsjax {

// The parameters are each child's beta_use, each child's beta_ignore, and the floor.
struct Heinsen : Shrunk<Heinsen> {
  static constexpr bool kUsesCouplings = true;
  static constexpr float kEpsilon = 1e-5F;
  static constexpr int kLogit = kPeak + 1;

  static INLINE RuleSizes sizes(const Layer &layer) {
    return {2 * layer.children() + 1, 2 * layer.dim() + kLogit + 1, 4 * layer.padded_dim()};
  }

  static INLINE Factors factors(const Parent &parent, Lanes mass) {
    const Lanes whole = mass / (mass + kEpsilon);
    const Lanes rest = kEpsilon / (mass + kEpsilon);
    const float floor = parent.params(0)[2 * parent.layer.children()];
    return {whole, whole, whole * rest * rest, splat(floor)};
  }
  static INLINE Factors slopes(const Parent & /*parent*/, Lanes mass) {
    const Lanes whole = mass / (mass + kEpsilon);
    const Lanes rest = kEpsilon / (mass + kEpsilon);
    const Lanes slope = rest / (mass + kEpsilon);
    return {slope, slope, slope * rest * (rest - 2 * whole), splat(0)};
  }

  // What a child adds to the logit for each unit of its activation.
  template <class Tile>
  static INLINE Lanes gain(Tile &tile, const Parent &parent, int t, int k) {
    const Lanes use = tile.read_pairs(parent.params(t), k);
    const Lanes ignore = tile.read_pairs(parent.params(t) + parent.layer.children(), k);
    const Lanes coupling = tile.row(kCouplings)[k];
    return use * coupling - ignore * (1 - coupling);
  }

  template <class Tile>
  static INLINE void forward(Tile &tile, const Parent &parent, int t) {
    fit(tile, parent, t);
    Lanes logit = splat(0);
    for (int k = 0; k < tile.count(); ++k) {
      logit = fma(gain(tile, parent, t, k), tile.child(kActivation, k), logit);
    }
    logit = tile.sum(logit);
    float *kept = numbers(parent, t);
    tile.put_one(kept + kLogit, logit);
    tile.put_one(kept + kPeak, log_sigmoid(logit) - kept[kLogWidth]);
    if (t == parent.layer.last()) {
      tile.put_one(parent.arrays.out_logits + parent.index(), logit);
    } else {
      replay(tile, parent, t);
    }
  }

  template <class Tile>
  static INLINE void backward(Tile &tile, const Parent &parent, int t) {
    const Layer &layer = parent.layer;
    Lanes d_peak = splat(0);
    Lanes d_logit = splat(parent.arrays.out_logits[parent.index()]);
    if (t < layer.last()) {
      d_peak = sum_d_scores(tile);
      d_logit = d_peak / (1 + exp(min(splat(numbers(parent, t)[kLogit]), splat(80))));
    }
    pull_back(tile, parent, t, d_peak, splat(0), -d_peak);

    const Index children = layer.children();
    float *d_params = parent.gradient(t) + layer.coefficients_size();
    for (int k = 0; k < tile.count(); ++k) {
      const Lanes d_gain = d_logit * tile.child(kActivation, k);
      const Lanes d_use = d_gain * tile.row(kCouplings)[k];
      const Lanes betas =
          tile.read_pairs(parent.params(t), k) + tile.read_pairs(parent.params(t) + children, k);
      tile.write_pairs(d_params, k, d_use);
      tile.write_pairs(d_params + children, k, d_use - d_gain);
      tile.add_d_activation(k, d_logit * gain(tile, parent, t, k));
      tile.row(kWork)[k] += d_use * betas;
    }
    d_params[2 * children] = 0;  // The floor is a setting of the rule, and never traced.
  }
};

}  // namespace capsjax
