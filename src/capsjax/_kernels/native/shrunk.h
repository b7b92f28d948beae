// What variational Bayes and Heinsen routing share: EM's Gaussian, shrunk towards zero by factors
// that follow from the parent's mass.
#pragma once

#include "em.h"

namespace capsjax {

// With the votes' weighted mean mu and variance S, the Gaussian has the centre `mean` mu and the
// variance `spread` S + `square` mu^2 + `constant`.
struct Factors {
  Lanes mean, spread, square, constant;

  INLINE Lanes variance(Lanes mu, Lanes s) const {
    return fma(spread, s, fma(square * mu, mu, constant));
  }
};

// `Rule` gives the `factors` for a mass, and their `slopes` in it. A record holds mu and S.
template <class Rule>
struct Shrunk : Em {
  template <class Tile>
  static INLINE Lanes variance_of(Tile &tile, const Parent &parent, int t, int b, Factors factors) {
    const Lanes mean = tile.read(parent.record(t), b);
    const Lanes spread = tile.read(parent.record(t) + parent.layer.dim(), b);
    return tile.is_entry(b) ? factors.variance(mean, spread) : splat(1);
  }

  // Record the parent up to its peak, and return the last one.
  template <class Tile>
  static INLINE void fit(Tile &tile, const Parent &parent, int t) {
    const Layer &layer = parent.layer;
    const Arrays &arrays = parent.arrays;
    const auto [top, total] = find_weights(tile);
    float *kept = numbers(parent, t);
    tile.put_one(kept + kTop, top);
    tile.put_one(kept + kTotal, total);
    const Factors factors = Rule::factors(parent, mass_of(parent, t));
    const Lanes *weights = tile.row(kLogCouplings);
    const Lanes to_shares = 1 / safe(total);

    Lanes log_variances = splat(0);
    for (int b = 0; b < tile.blocks(); ++b) {
      const Lanes mean = weighted_sum(tile, b, weights) * to_shares;
      const Lanes spread = sum_over_children(
          tile, b, weights, mean,
          [](Lanes w, Lanes v, Lanes mu, Lanes sum) { return fma(w, (v - mu) * (v - mu), sum); });
      tile.write(parent.record(t), b, mean);
      tile.write(parent.record(t) + layer.dim(), b, spread * to_shares);
      const Lanes variance = variance_of(tile, parent, t, b, factors);
      log_variances += log(variance);
      if (t < layer.last()) continue;
      const Index at = parent.index() * layer.dim();
      tile.write(arrays.out_poses + at, b, factors.mean * mean);
      if (arrays.out_variances) tile.write(arrays.out_variances + at, b, variance);
    }
    tile.put_one(kept + kLogWidth, tile.sum_entries(log_variances) * 0.5F);
  }

  template <class Tile>
  static INLINE void replay(Tile &tile, const Parent &parent, int t) {
    const Factors factors = Rule::factors(parent, mass_of(parent, t));
    for (int b = 0; b < tile.blocks(); ++b) {
      const Lanes centre = factors.mean * tile.read(parent.record(t), b);
      add_distances(tile, b, centre, variance_of(tile, parent, t, b, factors));
    }
    save_densities(tile, parent, t, splat(numbers(parent, t)[kPeak]));
  }

  // The way back through `fit` and the distances, given what the rule's own terms contribute.
  template <class Tile>
  static INLINE void pull_back(Tile &tile, const Parent &parent, int t, Lanes d_peak, Lanes d_mass,
                               Lanes d_log_width) {
    const Layer &layer = parent.layer;
    const Arrays &arrays = parent.arrays;
    const Lanes mass = mass_of(parent, t);
    const Factors factors = Rule::factors(parent, mass);
    const Factors slopes = Rule::slopes(parent, mass);
    float *gradient = parent.gradient(t);
    const int stride = layer.padded_dim();
    Lanes through_factors = splat(0);
    Lanes mean_d_share = splat(0);
    for (int b = 0; b < tile.blocks(); ++b) {
      const Lanes mean = tile.read(parent.record(t), b);
      const Lanes spread = tile.read(parent.record(t) + layer.dim(), b);
      const Lanes shift = mean - factors.mean * mean;  // From the centre to the mean.
      const Lanes precision = 1 / variance_of(tile, parent, t, b, factors);
      Lanes d_centre;
      Lanes d_variance = 0.5F * d_log_width * precision;
      if (t == layer.last()) {
        const Index at = parent.index() * layer.dim();
        d_centre = tile.read(arrays.out_poses + at, b);
        if (arrays.out_variances) d_variance += tile.read(arrays.out_variances + at, b);
        subtract(tile, b, mean);
      } else {
        const auto [first, second] = subtract_and_weigh(tile, b, mean);
        const Lanes about_centre = fma(shift, d_peak, first);
        const Lanes squares = fma(shift, first + about_centre, second);
        d_centre = about_centre * precision;
        d_variance = fma(squares * precision, 0.5F * precision, d_variance);
      }
      d_variance = tile.is_entry(b) ? d_variance : splat(0);
      const Lanes d_mean = factors.mean * d_centre + 2 * factors.square * mean * d_variance;
      const Lanes d_spread = factors.spread * d_variance;
      through_factors += slopes.mean * mean * d_centre + slopes.variance(mean, spread) * d_variance;
      mean_d_share = fma(d_spread, spread, mean_d_share);
      add_d_shares(tile, b, d_mean, d_spread);

      const Lanes origin = tile.read(parent.record(layer.first()), b);
      tile.put(gradient + kCentre * stride, b, mean - origin - shift);
      tile.put(gradient + kDMean * stride, b, d_mean - 2 * d_spread * shift);
      tile.put(gradient + kDVariance * stride, b, 2 * d_spread);
      tile.put(gradient + kPrecision * stride, b, -precision);
    }
    d_mass += tile.sum_entries(through_factors);
    to_couplings(tile, parent, t, d_mass, tile.sum_entries(mean_d_share));
  }

 private:
  Shrunk() = default;
  friend Rule;
};

}  // namespace capsjax
