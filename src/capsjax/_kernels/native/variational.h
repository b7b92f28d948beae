// Variational Bayes routing, up to the standardising of its logits. `routing/_variational.py` is
// the definition, and has the same names. The Gaussian's variance is its P / nu.
#pragma once

#include "shrunk.h"

namespace capsjax {

// For x >= 1: five steps of the recurrence, and then the asymptotic series.
INLINE Lanes digamma(Lanes x) {
  Lanes steps = splat(0);
  UNROLL for (int n = 0; n < 5; ++n, x += 1) steps += 1 / x;
  const Lanes r = 1 / x;
  return log(x) - steps - r * polynomial(r, 1 / 2.F, 1 / 12.F, 0.F, -1 / 120.F, 0.F, 1 / 252.F);
}
INLINE Lanes trigamma(Lanes x) {
  Lanes steps = splat(0);
  UNROLL for (int n = 0; n < 5; ++n, x += 1) steps += 1 / (x * x);
  const Lanes r = 1 / x;
  return steps + r * polynomial(r, 1.F, 1 / 2.F, 1 / 6.F, 0.F, -1 / 30.F, 0.F, 1 / 42.F);
}

// The one parameter is beta_a - beta_u, of which only the last iteration's counts.
struct Variational : Shrunk<Variational> {
  enum MoreNumber { kLogPrecision = kPeak + 1, kLogShare, kAllKappas, kNumbers };

  // After EM's coefficients comes the cotangent of the sum of the position's kappas.
  static INLINE RuleSizes sizes(const Layer &layer) {
    return {1, 2 * layer.dim() + kNumbers, 4 * layer.padded_dim() + 1};
  }
  static INLINE float &d_all_kappas(const Parent &parent, int t) {
    return parent.gradient(t)[parent.layer.coefficients_size() - 1];
  }

  static INLINE float dim_of(const Parent &parent) {
    return static_cast<float>(parent.layer.dim());
  }
  static INLINE Factors factors(const Parent &parent, Lanes mass) {
    const Lanes shrink = mass / (1 + mass);
    const Lanes by_nu = 1 / (dim_of(parent) + 1 + mass);
    return {shrink, mass * by_nu, shrink * by_nu, by_nu};
  }
  static INLINE Factors slopes(const Parent &parent, Lanes mass) {
    const Factors at = factors(parent, mass);
    const Lanes slope = 1 / ((1 + mass) * (1 + mass));
    const Lanes by_nu = at.constant;
    return {slope, (dim_of(parent) + 1) * by_nu * by_nu, (slope - at.square) * by_nu,
            -by_nu * by_nu};
  }

  // sum_d f((nu - d) / 2)
  template <Lanes (*f)(Lanes), class Tile>
  static INLINE Lanes sum_at_halves(Tile &tile, Lanes nu) {
    Lanes sum = splat(0);
    for (int b = 0; b < tile.blocks(); ++b) {
      const Lanes d = __builtin_convertvector(lane_numbers() + b * kBlock, Lanes);
      sum += tile.is_entry(b) ? f(0.5F * (nu - d)) : splat(0);
    }
    return tile.sum_entries(sum);
  }

  // exp(pi), and the entropy that it multiplies in the logit.
  static INLINE Lanes share_of(const Parent &parent, int t) {
    return exp(splat(numbers(parent, t)[kLogShare]));
  }
  static INLINE float entropy_of(const Parent &parent, int t) {
    constexpr float kLogTwoPiE = 2.8378770664F;
    return 0.5F * (dim_of(parent) * kLogTwoPiE - numbers(parent, t)[kLogPrecision]);
  }

  // The scores that this leaves lack the peak, which needs all the position's parents.
  template <class Tile>
  static INLINE void forward(Tile &tile, const Parent &parent, int t) {
    fit(tile, parent, t);
    float *kept = numbers(parent, t);
    const Lanes nu = dim_of(parent) + 1 + mass_of(parent, t);
    const Lanes log_precision =
        sum_at_halves<digamma>(tile, nu) + dim_of(parent) * log(2 / nu) - 2 * kept[kLogWidth];
    tile.put_one(kept + kLogPrecision, log_precision);
    kept[kPeak] = 0;
    if (t < parent.layer.last()) replay(tile, parent, t);
  }

  // `parent_at(type)` is a parent of the row.
  template <class Tile, class ParentAt>
  static void after_forward(Tile &tile, ParentAt parent_at, int t) {
    const Layer &layer = parent_at(0).layer;
    Lanes all_kappas = splat(0);
    for (Index type = 0; type < layer.parents; ++type) {
      if (!parent_at(type).is_masked()) all_kappas += 1 + mass_of(parent_at(type), t);
    }
    all_kappas = max(all_kappas, splat(1));  // There may be no parent.
    const Lanes log_all = digamma(all_kappas);
    for (Index type = 0; type < layer.parents; ++type) {
      const Parent parent = parent_at(type);
      float *kept = numbers(parent, t);
      const Lanes kappa = 1 + mass_of(parent, t);
      tile.put_one(kept + kAllKappas, all_kappas);
      tile.put_one(kept + kLogShare, digamma(kappa) - log_all);
      if (t == layer.last()) {
        const Lanes logit = *parent.params(t) - share_of(parent, t) * entropy_of(parent, t);
        tile.put_one(parent.arrays.out_logits + parent.index(), logit);
        continue;
      }
      const Lanes peak = kept[kLogShare] + 0.5F * (kept[kLogPrecision] - dim_of(parent) / kappa);
      tile.put_one(kept + kPeak, peak);
      float *scores = parent.scores(t + 1);
      for (int k = 0; k < tile.count(); ++k) tile.store(scores, k, tile.load(scores, k) + peak);
    }
  }

  static INLINE Lanes last_d_log_share(const Parent &parent, int t) {
    return -parent.arrays.out_logits[parent.index()] * share_of(parent, t) * entropy_of(parent, t);
  }

  template <class Tile, class ParentAt>
  static void before_backward(Tile &tile, ParentAt parent_at, int t) {
    const Layer &layer = parent_at(0).layer;
    Lanes d_log_shares = splat(0);
    for (Index type = 0; type < layer.parents; ++type) {
      const Parent parent = parent_at(type);
      if (t == layer.last()) {
        d_log_shares += last_d_log_share(parent, t);
        continue;
      }
      for (int k = 0; k < tile.count(); ++k) d_log_shares += d_score(tile, parent, t + 1, k);
    }
    if (t < layer.last()) d_log_shares = tile.sum(d_log_shares);
    const Lanes d = -d_log_shares * trigamma(splat(numbers(parent_at(0), t)[kAllKappas]));
    for (Index type = 0; type < layer.parents; ++type) {
      d_all_kappas(parent_at(type), t) = parent_at(type).is_masked() ? 0 : d[0];
    }
  }

  template <class Tile>
  static INLINE void backward(Tile &tile, const Parent &parent, int t) {
    const bool is_last = t == parent.layer.last();
    const float d_logit = is_last ? parent.arrays.out_logits[parent.index()] : 0;
    const Lanes d_peak = is_last ? splat(0) : sum_d_scores(tile);
    const Lanes d_log_share = is_last ? last_d_log_share(parent, t) : d_peak;
    const Lanes d_log_precision = 0.5F * (is_last ? d_logit * share_of(parent, t) : d_peak);

    const float dim = dim_of(parent);
    const Lanes kappa = 1 + mass_of(parent, t);
    const Lanes nu = dim + kappa;
    const Lanes d_kappa = d_log_share * trigamma(kappa) + d_peak * dim / (2 * kappa * kappa) +
                          d_all_kappas(parent, t);
    const Lanes d_nu = d_log_precision * (0.5F * sum_at_halves<trigamma>(tile, nu) - dim / nu);
    pull_back(tile, parent, t, d_peak, d_kappa + d_nu, -2 * d_log_precision);
    parent.gradient(t)[parent.layer.coefficients_size()] = d_logit;
  }
};

template <>
constexpr bool kJoinsParents<Variational> = true;

}  // namespace capsjax
