// Dynamic routing with a row in each lane, on votes that are never made. As in `_factored.py`,
//
//   sum_i c_i (u_i W) = (sum_i c_i u_i) W          (u_i W) . v = u_i . (v W^T)
//
// for the children that share a matrix W. Each side is a matrix product over all the parents, so
// this does not go a parent at a time, as `dynamic.h` does.
//
// The votes' gradient is a sum of terms, each a weight per pair times a pose per parent. Term 2t
// has iteration t's couplings and its total's cotangent. Term 2t + 1 has the next scores' cotangent
// and its poses.
#pragma once

#include "cpu_rows.h"
#include "dynamic.h"

namespace capsjax {

// `to[n]` gains the sum over k of x[k] matrix[k * step + n * next], for `kCount` of n.
template <int kCount>
INLINE void add_some_products(const Lanes *x, Index inner, const float *matrix, Index step,
                              Index next, Lanes *to) {
  Lanes sums[kCount];
  UNROLL for (int n = 0; n < kCount; ++n) sums[n] = to[n];
  for (Index k = 0; k < inner; ++k, matrix += step) {
    UNROLL for (int n = 0; n < kCount; ++n) sums[n] = fma(x[k], splat(matrix[n * next]), sums[n]);
  }
  UNROLL for (int n = 0; n < kCount; ++n) to[n] = sums[n];
}

// The same for any count.
INLINE void add_products(const Lanes *x, Index inner, const float *matrix, Index step, Index next,
                         Lanes *to, Index count) {
  static constexpr int kMost = 8;
  Index n = 0;
  const auto add = [&](auto size) __attribute__((always_inline)) {
    add_some_products<size()>(x, inner, matrix + n * next, step, next, to + n);
    n += size();
  };
  while (n + kMost <= count) add(std::integral_constant<int, kMost>{});
  if (count & 4) add(std::integral_constant<int, 4>{});
  if (count & 2) add(std::integral_constant<int, 2>{});
  if (count & 1) add(std::integral_constant<int, 1>{});
}

class FactoredRows {
 public:
  FactoredRows(const Layer &layer, const Arrays &arrays, bool has_gradients)
      : masks_(layer, arrays), layer_(layer), arrays_(arrays), has_gradients_(has_gradients) {}

  void forward(Rows rows) {
    masks_.read(rows);
    rows.read(arrays_.poses, poses_.size(), poses_.get());
    for (Index k = 0; k < children_; ++k) {
      zero_where(masks_.lacks_child(k), poses_.get(k * size_), size_);
    }
    clear(scores_.get(), pairs_);
    for (int t = 0; t < layer_.iterations; ++t) {
      find_couplings(t);
      weighted_sums(2 * t, totals(t));
      squash(t, t == layer_.last() ? out_.get() : factors(2 * t + 1));
      if (t < layer_.last()) add_agreements(2 * t + 1, scores_.get());
    }
  }

  void write(Rows rows) const {
    rows.write(out_.get(), out_.size(), arrays_.out_poses);
    rows.write(weights(2 * layer_.last()), pairs_, arrays_.out_couplings);
  }

  void backward(Rows rows, Lanes *d_biases, float *d_kernel) const {
    Lanes *d_couplings = scores_.get();
    clear(d_couplings, pairs_);
    rows.read(arrays_.out_couplings, pairs_, d_couplings);
    rows.read(arrays_.out_poses, out_.size(), out_.get());
    for (int t = layer_.last(); t >= layer_.first(); --t) {
      if (t < layer_.last()) weighted_sums(2 * t + 1, out_.get());
      unsquash(t, out_.get(), d_biases + t * out_.size());
      if (t == layer_.first()) break;
      add_agreements(2 * t, d_couplings);
      find_d_scores(t, d_couplings);
      clear(d_couplings, pairs_);
    }
    pull(2 * layer_.first());
    add_d_kernel(d_kernel);
    find_d_poses();
    rows.write(poses_.get(), poses_.size(), arrays_.d_poses);
    std::fill_n(arrays_.d_activations + rows.first * children_, rows.count * children_, 0.0F);
  }

 private:
  // A forward pass that stands alone needs only its latest term.
  Index slot(int term) const { return has_gradients_ ? term : 0; }
  Lanes *weights(int term) const { return weights_.get(slot(term) * pairs_); }
  Lanes *factors(int term) const { return factors_.get(slot(term) * out_.size()); }
  Lanes *mixed(int term) const { return mixed_.get(slot(term) * parents_ * own_ * size_); }
  Lanes *pulled(int term) const { return pulled_.get(slot(term) * parents_ * own_ * size_); }
  Lanes *totals(int t) const { return totals_.get(slot(t) * out_.size()); }

  // The part of an array that belongs to the children with one matrix.
  Matrix of_pairs(Lanes *x, Index own) const { return {x + own, children_, own_}; }
  Matrix of_poses(Lanes *x, Index own) const { return {x + own * size_, own_ * size_, 1}; }
  Index matrix_at(Index own, Index type) const {
    return (own * parents_ + type) * layer_.weight_size();
  }

  void find_couplings(int t) const {
    for (Index k = 0; k < children_; ++k) {
      const auto score = [&](Index type) {
        return masks_.lacks_parent(type) ? splat(-kInfinity) : *scores_.get(type * children_ + k);
      };
      Lanes *couplings = weights(2 * t) + k;
      Lanes top = least_top(layer_);
      for (Index type = 0; type < parents_; ++type) top = max(top, score(type));
      Lanes total = layer_.leaky ? exp(-top) : Lanes{};
      for (Index type = 0; type < parents_; ++type) {
        total += couplings[type * children_] = exp(score(type) - top);
      }
      const Lanes share = (masks_.lacks_child(k) | (total == 0)) ? Lanes{} : 1 / total;
      for (Index type = 0; type < parents_; ++type) couplings[type * children_] *= share;
    }
  }

  // The way back through iteration t's softmax, and to the scores that those add to.
  void find_d_scores(int t, const Lanes *d_couplings) const {
    const Lanes *couplings = weights(2 * t);
    for (Index k = 0; k < children_; ++k) {
      Lanes pull{};
      for (Index n = k; n < pairs_; n += children_) pull = fma(couplings[n], d_couplings[n], pull);
      for (Index n = k; n < pairs_; n += children_) {
        const Lanes later = t < layer_.last() ? weights(2 * t + 1)[n] : Lanes{};
        weights(2 * t - 1)[n] = fma(couplings[n], d_couplings[n] - pull, later);
      }
    }
  }

  // Each parent's sum of its votes under a term's weights.
  void weighted_sums(int term, Lanes *sums) const {
    clear(sums, out_.size());
    for (Index own = 0; own < own_; ++own) {
      const Matrix mixtures = of_poses(mixed(term), own);
      multiply(of_pairs(weights(term), own), of_poses(poses_.get(), own), mixtures, parents_,
               cells_, size_, false);
      for (Index type = 0; type < parents_; ++type) {
        for (Index p = 0; p < layer_.pose_rows; ++p) {
          add_products(&mixtures(type, p * in_), in_, arrays_.kernel + matrix_at(own, type),
                       columns_, 1, sums + type * dim_ + p * columns_, columns_);
        }
      }
    }
  }

  // A term's poses, times each matrix's transpose.
  void pull(int term) const {
    clear(pulled(term), parents_ * own_ * size_);
    for (Index own = 0; own < own_; ++own) {
      for (Index type = 0; type < parents_; ++type) {
        for (Index p = 0; p < layer_.pose_rows; ++p) {
          add_products(factors(term) + type * dim_ + p * columns_, columns_,
                       arrays_.kernel + matrix_at(own, type), 1, columns_,
                       &of_poses(pulled(term), own)(type, p * in_), in_);
        }
      }
    }
  }

  // Add each vote's dot product with its parent's pose in a term.
  void add_agreements(int term, Lanes *pairs) const {
    pull(term);
    for (Index own = 0; own < own_; ++own) {
      multiply(of_poses(pulled(term), own), of_poses(poses_.get(), own).transposed(),
               of_pairs(pairs, own), parents_, size_, cells_, true);
    }
  }

  Lanes dot(const Lanes *x, const Lanes *y) const {
    Lanes sum{};
    for (Index h = 0; h < dim_; ++h) sum = fma(x[h], y[h], sum);
    return sum;
  }

  // Scale iteration t's sums and add the bias, and make the poses of that total.
  void squash(int t, Lanes *poses) const {
    const float *bias = arrays_.params + t * out_.size();
    Lanes *total = totals(t);
    for (Index type = 0; type < parents_; ++type, total += dim_, poses += dim_, bias += dim_) {
      for (Index h = 0; h < dim_; ++h) total[h] = fma(total[h], masks_.scale(), splat(bias[h]));
      const Lanes factor = Squash(dot(total, total)).factor();
      for (Index h = 0; h < dim_; ++h) poses[h] = total[h] * factor;
    }
  }

  void unsquash(int t, const Lanes *d_poses, Lanes *d_bias) const {
    for (Index first = 0; first < out_.size(); first += dim_) {
      const Lanes *total = totals(t) + first;
      const Squash squash(dot(total, total));
      const Lanes factor = squash.factor();
      const Lanes radial = squash.radial(dot(total, d_poses + first));
      for (Index h = 0; h < dim_; ++h) {
        const Lanes d_total = fma(total[h], radial, d_poses[first + h] * factor);
        d_bias[first + h] += d_total;
        factors(2 * t)[first + h] = d_total * masks_.scale();
      }
    }
  }

  // mixed^T factors, summed over the terms, the poses' rows and the lanes.
  void add_d_kernel(float *d_kernel) const {
    const Matrix d_matrix{d_matrix_.get(), columns_, 1};
    const Index size = layer_.weight_size();
    const int first = 2 * layer_.first();
    for (Index type = 0; type < parents_; ++type) {
      for (Index own = 0; own < own_; ++own) {
        for (Index p = 0; p < layer_.pose_rows; ++p) {
          const Matrix left{&of_poses(mixed(first), own)(type, p * in_), 1,
                            parents_ * own_ * size_};
          const Matrix right{factors(first) + type * dim_ + p * columns_, out_.size(), 1};
          multiply(left, right, d_matrix, in_, terms_ - first, columns_, p > 0);
        }
        clear(d_matrix_.get(size), d_matrix_.size() - size);
        float *to = d_kernel + matrix_at(own, type);
        for (Index n = 0; n < size; n += kWidth) {
          store(to + n, load(to + n, size - n) + sum_each(d_matrix_.get(n), EachLane{}), size - n);
        }
      }
    }
  }

  // Replace the poses by weights^T pulled, summed over the terms and the parents.
  void find_d_poses() const {
    const int first = 2 * layer_.first();
    for (Index own = 0; own < own_; ++own) {
      multiply(of_pairs(weights(first), own).transposed(), of_poses(pulled(first), own),
               of_poses(poses_.get(), own), cells_, (terms_ - first) * parents_, size_, false);
    }
  }

  RowMasks masks_;
  const Layer &layer_;
  const Arrays &arrays_;
  const bool has_gradients_;

  const Index children_ = layer_.children(), parents_ = layer_.parents, dim_ = layer_.dim();
  const Index own_ = layer_.own_weights, cells_ = children_ / own_, pairs_ = parents_ * children_;
  const Index in_ = layer_.in_columns, columns_ = layer_.out_columns, size_ = layer_.pose_size();
  const Index terms_ = slot(2 * layer_.last()) + 1;
  const Vectors poses_{children_ * size_};                              // [child][entry]
  const Vectors scores_{pairs_}, weights_{terms_ * pairs_};             // [parent][child]
  const Vectors out_{parents_ * dim_}, factors_{terms_ * out_.size()};  // [parent][entry]
  const Vectors totals_{(slot(layer_.last()) + 1) * out_.size()};
  const Vectors mixed_{terms_ * parents_ * own_ * size_};  // [parent][own][entry]
  const Vectors pulled_{mixed_.size()};
  const Vectors d_matrix_{has_gradients_ ? divide_up(layer_.weight_size(), kWidth) * kWidth : 0};
};

}  // namespace capsjax
