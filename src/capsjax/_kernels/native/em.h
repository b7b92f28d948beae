// EM routing. `routing/_em.py` is the definition, and has the same names.
#pragma once

#include "step.h"

namespace capsjax {

struct Em {
  static constexpr bool kUsesCouplings = false;  // Only their logarithms, which cannot underflow.
  static constexpr bool kUsesActivations = true;

  static INLINE RuleSizes sizes(const Layer &layer) {
    return {4, 2 * layer.dim() + 4, 4 * layer.padded_dim()};
  }

  enum Param { kBetaU, kBetaA, kLambda, kFloor };
  // A record is the mean, the variance and these.
  enum Number { kTop, kTotal, kLogWidth, kPeak };
  // The votes' gradient is the sum over the iterations of
  // share (kDMean + kDVariance g) + d_score kPrecision g, where g = vote - kCentre.
  enum Coefficient { kCentre, kDMean, kDVariance, kPrecision };

  template <class Parent>
  static DEVICE auto *numbers(const Parent &parent, int t) {
    return parent.record(t) + 2 * parent.layer.dim();
  }
  template <class Parent>
  static DEVICE Lanes mass_of(const Parent &parent, int t) {
    const auto *kept = numbers(parent, t);
    return kept[kTotal] * exp(splat(kept[kTop]));
  }
  // What the cost is divided by.
  template <class Parent>
  static DEVICE Lanes unit(const Parent &parent) {
    return parent.layer.relative_cost ? splat(parent.scale()) : splat(1);
  }
  // What beta_a is divided by. With the cost's unit, it is lambda that follows the sizes.
  template <class Parent>
  static DEVICE Lanes beta_unit(const Parent &parent) {
    return parent.layer.relative_beta ? splat(parent.scale()) : splat(1);
  }
  // What multiplies an E-step's log density.
  static DEVICE float damping(const Layer &layer) {
    return layer.accumulates ? 1 / static_cast<float>(layer.last()) : 1;
  }
  // The limit on the logarithm of `relative`. `Votes.shares` gives the reason.
  static DEVICE Lanes cap(Lanes activation) { return activation > 0 ? splat(80) : splat(30); }
  // A coupling over the parent's largest R a.
  static DEVICE Lanes relative(Lanes log_coupling, Lanes top, Lanes activation) {
    return exp(min(log_coupling - top, cap(activation)));
  }
  static DEVICE Lanes safe(Lanes total) { return total > 1e-12F ? total : splat(1); }
  static DEVICE Lanes log_sigmoid(Lanes x) { return min(x, splat(0)) - log(1 + exp(min(x, -x))); }

  template <class Tile, class Parent>
  static DEVICE Lanes variance_of(Tile &tile, const Parent &parent, int t, int b) {
    return tile.is_entry(b) ? tile.read(parent.record(t) + parent.layer.dim(), b) : splat(1);
  }

  template <class Tile, class Parent>
  static DEVICE void save_densities(Tile &tile, const Parent &parent, int t, Lanes peak) {
    const float factor = damping(parent.layer);
    save_scores(tile, parent, t, [&](int k) { return (peak - tile.row(kWork)[k]) * factor; });
  }

  struct Weight {
    Lanes top, total;  // The mass is total exp(top).
  };

  // Replace the log couplings by R a over the parent's largest.
  template <class Tile>
  static DEVICE Weight find_weights(Tile &tile) {
    Lanes *weights = tile.row(kLogCouplings);
    Lanes top = splat(-kInfinity);
    EACH_VECTOR for (int k = 0; k < tile.count(); ++k) {
      top = max(top, weights[k] + tile.child(kLogActivation, k));
    }
    top = tile.max(top);
    top = top == -kInfinity ? splat(0) : top;
    Lanes total = splat(0);
    EACH_VECTOR for (int k = 0; k < tile.count(); ++k) {
      const Lanes activation = tile.child(kActivation, k);
      weights[k] = relative(weights[k], top, activation) * activation;
      total += weights[k];
    }
    return {top, tile.sum(total)};
  }

  template <class Tile, class Parent>
  static DEVICE void forward(Tile &tile, const Parent &parent, int t) {
    const Layer &layer = parent.layer;
    const auto &arrays = parent.arrays;
    const float *params = parent.params(t);
    const bool is_last = t == layer.last();

    const auto [top, total] = find_weights(tile);
    const Lanes *weights = tile.row(kLogCouplings);
    const Lanes to_shares = 1 / safe(total);
    const Lanes mass = total * exp(top);

    Lanes log_variances = splat(0);
    for (int b = 0; b < tile.blocks(); ++b) {
      const Lanes mean = weighted_sum(tile, b, weights) * to_shares;
      const Lanes spread =
          sum_over_children(tile, b, weights, mean, [](Lanes w, Lanes &v, Lanes mu, Lanes sum) {
            v = (v - mu) * (v - mu);  // The E-step needs only these.
            return fma(w, v, sum);
          });
      const Lanes variance =
          tile.is_entry(b) ? fma(spread, to_shares, splat(params[kFloor])) : splat(1);
      log_variances += log(variance);
      tile.write(parent.record(t), b, mean);
      tile.write(parent.record(t) + layer.dim(), b, variance);
      if (is_last) {
        const Index at = parent.index() * layer.dim();
        tile.write(arrays.out_poses + at, b, mean);
        if (arrays.out_variances) tile.write(arrays.out_variances + at, b, variance);
      } else {
        dot_with(tile, b, 0.5F / variance);
      }
    }

    const Lanes log_width = tile.sum_entries(log_variances) * 0.5F;
    const Lanes logit = params[kLambda] * margin(parent, params, log_width, mass);
    const Lanes peak = is_last ? splat(0) : log_sigmoid(logit) - log_width;
    auto *kept = numbers(parent, t);
    tile.put_one(kept + kTop, top);
    tile.put_one(kept + kTotal, total);
    tile.put_one(kept + kLogWidth, log_width);
    tile.put_one(kept + kPeak, peak);
    if (is_last) {
      tile.put_one(arrays.out_logits + parent.index(), logit);
    } else {
      save_densities(tile, parent, t, peak);
    }
  }

  // beta_a - cost
  template <class Parent>
  static DEVICE Lanes margin(const Parent &parent, const float *params, Lanes log_width,
                             Lanes mass) {
    const float dim = static_cast<float>(parent.layer.dim());
    return params[kBetaA] / beta_unit(parent) -
           (dim * params[kBetaU] + log_width) * (mass / unit(parent));
  }

  // Add block b's part of -ln N(V; centre, variance), less its constant, to the row `kWork`.
  template <class Tile>
  static DEVICE void add_distances(Tile &tile, int b, Lanes centre, Lanes variance) {
    sum_over_entries(tile, b, centre, 0.5F / variance,
                     [](Lanes v, Lanes mu, Lanes scale, Lanes sum) {
                       return fma(scale, (v - mu) * (v - mu), sum);
                     });
  }

  template <class Tile, class Parent>
  static DEVICE void replay(Tile &tile, const Parent &parent, int t) {
    for (int b = 0; b < tile.blocks(); ++b) {
      add_distances(tile, b, tile.read(parent.record(t), b), variance_of(tile, parent, t, b));
    }
    save_densities(tile, parent, t, splat(numbers(parent, t)[kPeak]));
  }

  template <class Tile>
  static DEVICE Lanes sum_d_scores(Tile &tile) {
    Lanes sum = splat(0);
    EACH_VECTOR for (int k = 0; k < tile.count(); ++k) sum += tile.row(kDScores)[k];
    return tile.sum(sum);
  }

  template <class Tile>
  static DEVICE void subtract(Tile &tile, int b, Lanes mean) {
    sum_over_entries(tile, b, mean, mean, [](Lanes &v, Lanes mu, Lanes /*y*/, Lanes sum) {
      v -= mu;
      return sum;
    });
  }

  struct Moments {
    Lanes first, second;
  };

  // `subtract`, and the sums of the gaps and their squares under the scores' cotangents.
  template <class Tile>
  static DEVICE Moments subtract_and_weigh(Tile &tile, int b, Lanes mean) {
    const Lanes *d_scores = tile.row(kDScores);
    const Lanes first =
        sum_over_children(tile, b, d_scores, mean, [](Lanes d, Lanes &v, Lanes mu, Lanes sum) {
          v -= mu;
          return fma(d, v, sum);
        });
    const Lanes second = sum_over_children(
        tile, b, d_scores, mean,
        [](Lanes d, Lanes gap, Lanes /*mu*/, Lanes sum) { return fma(d * gap, gap, sum); });
    return {first, second};
  }

  // Add block b's part of the shares' cotangent to the row `kWork`. The tile holds the gaps.
  template <class Tile>
  static DEVICE void add_d_shares(Tile &tile, int b, Lanes d_mean, Lanes d_variance) {
    sum_over_entries(tile, b, d_mean, d_variance, [](Lanes gap, Lanes x, Lanes y, Lanes sum) {
      return fma(gap, fma(y, gap, x), sum);
    });
  }

  template <class Tile, class Parent>
  static DEVICE void backward(Tile &tile, const Parent &parent, int t) {
    const Layer &layer = parent.layer;
    const auto &arrays = parent.arrays;
    const float *params = parent.params(t);
    const auto *kept = numbers(parent, t);
    const bool is_last = t == layer.last();
    const float factor = damping(layer);
    const Lanes log_width = splat(kept[kLogWidth]);
    const Lanes mass = mass_of(parent, t);
    const Lanes gap_to_cost = margin(parent, params, log_width, mass);

    // From the activation and the peak of the density back to the cost.
    Lanes d_logit = splat(arrays.out_logits[parent.index()]);
    Lanes d_peak = splat(0);
    if (!is_last) {
      d_peak = sum_d_scores(tile) * factor;
      const Lanes logit = params[kLambda] * gap_to_cost;
      d_logit = d_peak / (1 + exp(min(logit, splat(80))));
    }
    const float dim = static_cast<float>(layer.dim());
    const Lanes d_cost = d_logit * (-params[kLambda] / unit(parent));
    const Lanes d_mass = d_cost * (dim * params[kBetaU] + log_width);
    const Lanes d_log_width = d_cost * mass - d_peak;

    auto *gradient = parent.gradient(t);
    const int stride = layer.padded_dim();
    Lanes d_floor = splat(0);
    Lanes mean_d_share = splat(0);
    for (int b = 0; b < tile.blocks(); ++b) {
      const Lanes mean = tile.read(parent.record(t), b);
      const Lanes variance = variance_of(tile, parent, t, b);
      const Lanes precision = 1 / variance;
      Lanes d_mean;
      Lanes d_variance = 0.5F * d_log_width * precision;
      // Either branch leaves the votes less their mean in the tile.
      if (is_last) {
        const Index at = parent.index() * layer.dim();
        d_mean = tile.read(arrays.out_poses + at, b);
        if (arrays.out_variances) d_variance += tile.read(arrays.out_variances + at, b);
        subtract(tile, b, mean);
      } else {
        const auto [first, second] = subtract_and_weigh(tile, b, mean);
        d_mean = first * (factor * precision);
        d_variance = fma(second * precision, 0.5F * factor * precision, d_variance);
      }
      d_variance = tile.is_entry(b) ? d_variance : splat(0);
      d_floor += d_variance;
      mean_d_share = fma(d_variance, variance - params[kFloor], mean_d_share);

      add_d_shares(tile, b, d_mean, d_variance);
      // `add_vote_gradient` is given what the last of these steps leaves, if the tile is kept.
      const Lanes origin = Tile::kIsKept ? tile.read(parent.record(layer.first()), b) : splat(0);
      tile.put(gradient + kCentre * stride, b, mean - origin);
      tile.put(gradient + kDMean * stride, b, d_mean);
      tile.put(gradient + kDVariance * stride, b, 2 * d_variance);
      tile.put(gradient + kPrecision * stride, b, -factor * precision);
    }
    auto *d_params = gradient + layer.coefficients_size();
    tile.put_one(d_params + kBetaU, d_cost * mass * dim);
    tile.put_one(d_params + kBetaA, d_logit * (params[kLambda] / beta_unit(parent)));
    tile.put_one(d_params + kLambda, d_logit * gap_to_cost);
    tile.put_one(d_params + kFloor, tile.sum_entries(d_floor));
    to_couplings(tile, parent, t, d_mass, tile.sum_entries(mean_d_share));
  }

  // From the shares and the mass back to the couplings and the children's activations.
  template <class Tile, class Parent>
  static DEVICE void to_couplings(Tile &tile, const Parent &parent, int t, Lanes d_mass,
                                  Lanes mean_d_share) {
    const Lanes top = splat(numbers(parent, t)[kTop]);
    const Lanes total = splat(numbers(parent, t)[kTotal]);
    const Lanes common = d_mass * safe(total) * exp(top) - mean_d_share;
    const Lanes to_shares = 1 / safe(total);
    EACH_VECTOR for (int k = 0; k < tile.count(); ++k) {
      const Lanes activation = tile.child(kActivation, k);
      const Lanes log_coupling = tile.row(kLogCouplings)[k];
      const Lanes weight = relative(log_coupling, top, activation);
      const Lanes share = weight * activation * to_shares;
      const Lanes d_share = tile.row(kWork)[k] + common;
      tile.add_d_activation(k, weight * (d_share * to_shares));
      tile.store(parent.weights(t), k, share);
      tile.row(kWork)[k] = log_coupling - top > cap(activation) ? splat(0) : share * d_share;
    }
  }

  // Add what an iteration gives to the gradient of a vote's entry. `at` reads its coefficients.
  template <class At>
  static DEVICE Lanes add_vote_gradient(At at, bool is_last, Lanes share, Lanes d_score, Lanes vote,
                                        Lanes d) {
    const Lanes gap = vote - at(kCentre);
    if (is_last) return fma(share, fma(gap, at(kDVariance), at(kDMean)), d);
    const Lanes slope = fma(share, at(kDVariance), d_score * at(kPrecision));
    return fma(gap, slope, fma(share, at(kDMean), d));
  }
};

}  // namespace capsjax
