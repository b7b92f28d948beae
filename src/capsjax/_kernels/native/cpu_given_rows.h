// Given votes with a row in each lane, for parents whose children are too few to fill a vector.
#pragma once

#include "cpu_row_tile.h"
#include "cpu_rows.h"

namespace capsjax {

template <class Rule>
class GivenRows {
 public:
  GivenRows(const Layer &layer, const Arrays &arrays, bool has_gradients)
      : masks_(layer, arrays), layer_(layer), arrays_(arrays), has_gradients_(has_gradients) {}

  void forward(Rows rows) {
    read(rows);
    for (int t = 0; t < layer_.iterations; ++t) {
      normalise(t);
      for (Index type = 0; type < parents_; ++type) {
        RowTile tile = tile_of(type, Rule::kUsesActivations);
        forward_step<Rule>(tile, parent_of(type), t);
      }
    }
  }

  void write(Rows rows) const {
    rows.write(results_.out_poses, poses_.size(), arrays_.out_poses);
    rows.write(results_.out_logits, parents_, arrays_.out_logits);
    rows.write(results_.out_variances, poses_.size(), arrays_.out_variances);
    rows.write(results_.out_couplings, parents_ * children_, arrays_.out_couplings);
  }

  void backward(Rows rows, Lanes *d_params, float * /*d_kernel*/) const {
    rows.read(arrays_.out_poses, poses_.size(), results_.out_poses);
    rows.read(arrays_.out_logits, parents_, results_.out_logits);
    rows.read(arrays_.out_variances, poses_.size(), results_.out_variances);
    rows.read(arrays_.out_couplings, parents_ * children_, results_.out_couplings);
    clear(d_activations_.get(), children_);
    for (int t = layer_.last(); t >= layer_.first(); --t) {
      if (t < layer_.last()) {
        normalise(t);
        set_pull(t + 1);
      }
      for (Index type = 0; type < parents_; ++type) {
        RowTile tile = tile_of(type, Rule::kUsesActivations && t > layer_.first());
        const RowParent parent = parent_of(type);
        backward_step<Rule>(tile, parent, t);
        Lanes *sums = d_params + (t * parents_ + type) * layer_.param_size();
        const Lanes *found = parent.gradient(t) + layer_.coefficients_size();
        for (Index n = 0; n < layer_.param_size(); ++n) sums[n] += found[n];
        if (t == layer_.first()) to_vote_gradient(tile, parent);
      }
    }
    rows.write(votes_.get(), votes_.size(), arrays_.d_poses);
    rows.write(d_activations_.get(), children_, arrays_.d_activations);
  }

 private:
  Lanes *field(Field name) const { return fields_.get(name * children_); }
  Lanes *vote(Index k, Index type) const { return votes_.get((k * parents_ + type) * dim_); }

  void read(Rows rows) {
    masks_.read(rows);
    rows.read(arrays_.poses, votes_.size(), votes_.get());
    for (Index k = 0; k < children_; ++k) {
      zero_where(masks_.lacks_child(k), vote(k, 0), parents_ * dim_);
      for (Index type = 0; arrays_.parent_mask && type < parents_; ++type) {
        zero_where(masks_.lacks_parent(type), vote(k, type), dim_);
      }
    }
    if (!Rule::kUsesActivations) return;
    rows.read(arrays_.activations, children_, field(kActivation));
    for (Index k = 0; k < children_; ++k) field(kLogActivation)[k] = log(field(kActivation)[k]);
  }

  // Set the shifts and totals of the softmax that iteration t takes over each child's parents.
  void normalise(int t) const {
    for (Index k = 0; k < children_; ++k) {
      field(kShift)[k] = masks_.log_first(k);
      if (t == 0) continue;
      const Lanes *scores = parent_of(0).scores(t) + k;
      Lanes top = least_top(layer_);
      for (Index type = 0; type < parents_; ++type) top = max(top, scores[type * pair_size_]);
      Lanes total = layer_.leaky ? exp(-top) : Lanes{};
      for (Index type = 0; type < parents_; ++type) total += exp(scores[type * pair_size_] - top);
      field(kShift)[k] = masks_.lacks_child(k) ? splat(-kInfinity) : -top;
      field(kLogTotal)[k] = (masks_.lacks_child(k) | (total == 0)) ? Lanes{} : log(total);
    }
  }

  void set_pull(int t) const {
    clear(field(kPull), children_);
    for (Index type = 0; type < parents_; ++type) {
      const Lanes *d_scores = parent_of(type).d_scores(t);
      for (Index k = 0; k < children_; ++k) field(kPull)[k] += d_scores[k];
    }
  }

  // Replace the tile's votes by their gradient.
  INLINE void to_vote_gradient(const RowTile &tile, const RowParent &parent) const {
    const Index stride = layer_.padded_dim();
    Lanes *d = tile.entries();
    for (int k = 0; k < tile.count(); ++k) {
      clear(d, dim_);
      const auto add = [&](int t, bool is_last, Lanes d_score) __attribute__((always_inline)) {
        const Lanes *coefficients = parent.gradient(t);
        const Lanes weight = parent.weights(t)[k];
        for (int b = 0; b < tile.blocks(); ++b) {
          const auto at = [&](int which) { return coefficients[which * stride + b]; };
          d[b] = Rule::add_vote_gradient(at, is_last, weight, d_score, tile.vote(k, b), d[b]);
        }
      };
      for (int t = layer_.first(); t < layer_.last(); ++t) add(t, false, parent.d_scores(t + 1)[k]);
      add(layer_.last(), true, Lanes{});
      std::copy_n(d, dim_, &tile.vote(k, 0));
    }
  }

  // A rule that takes moments changes the votes, and so needs a copy while they have other uses.
  INLINE RowTile tile_of(Index type, bool copies) const {
    for (Index k = 0; copies && k < children_; ++k) {
      std::copy_n(vote(k, type), dim_, copy_.get(k * dim_));
    }
    return {static_cast<int>(children_),
            layer_.dim(),
            copies ? copy_.get() : vote(0, type),
            copies ? dim_ : parents_ * dim_,
            rows_.get(),
            entries_.get(),
            fields_.get(),
            d_activations_.get()};
  }

  INLINE RowParent parent_of(Index type) const {
    const Index own = type * layer_.iterations;
    return {layer_,
            results_,
            type,
            masks_.lacks_parent(type),
            masks_.scale(),
            arrays_.params,
            records_.get(own * layer_.record_size()),
            gradients_.get(has_gradients_ ? own * layer_.gradient_size() : 0),
            pairs_.get(type * pair_size_)};
  }

  RowMasks masks_;
  const Layer &layer_;
  const Arrays &arrays_;
  const bool has_gradients_;

  const Index children_ = layer_.children(), parents_ = layer_.parents, dim_ = layer_.dim();
  const Index pair_size_ = layer_.backward_arrays() * children_;  // Of one parent.
  const Index steps_ = layer_.iterations * parents_;
  const Vectors votes_{children_ * parents_ * dim_};  // [child][parent][entry], as they are given.
  const Vectors copy_{children_ * dim_}, rows_{kRows * children_}, entries_{dim_};
  const Vectors fields_{kFields * children_}, d_activations_{children_};
  const Vectors pairs_{parents_ * pair_size_};
  const Vectors records_{steps_ * layer_.record_size()};
  const Vectors gradients_{has_gradients_ ? steps_ * layer_.gradient_size() : 0};
  const Vectors poses_{parents_ * dim_}, logits_{parents_};
  const Vectors variances_{arrays_.out_variances ? poses_.size() : 0};
  const Vectors couplings_{arrays_.out_couplings ? parents_ * children_ : 0};
  const RowResults results_{poses_.get(), logits_.get(), variances_.get(), couplings_.get()};
};

}  // namespace capsjax
