// Routes a few examples from start to end on one thread.
//
// Votes are made for one parent at a time and stay in the cache; only values per pair, a sixteenth
// as many, are kept between iterations.
#pragma once

#include "cpu_tile.h"
#include "cpu_votes.h"
#include "cpu_windows.h"

namespace capsjax {

// What all the workers of one call share.
struct Plan {
  const Layer &layer;
  const Arrays &arrays;
  Index vectors = divide_up(layer.children(), kWidth);
  Index tile_size = vectors * divide_up(layer.dim(), kBlock) * kBlock;
  Index parent_weights = vectors * layer.weight_size();
  // Examples with few positions go together, so that weights are fetched for several rows at
  // once. The threads have no say in this, because it decides the order of the gradients' sums.
  Index task_examples =
      std::max<Index>(1, std::min<Index>(layer.examples / 16, 8 / layer.positions));
  Index tasks = divide_up(layer.examples, task_examples);
  Index block_rows = task_examples;
  Index params_size = layer.iterations * layer.parents * layer.param_size();
  Index gradient_size = layer.parents * parent_weights + divide_up(params_size, kWidth);
  Windows windows{layer, arrays.cells};
  Products products{layer};
  Vectors weights{layer.parents * parent_weights};  // [parent][vector][entry]
  Vectors offsets{arrays.offsets ? tile_size : 0};  // Like a tile.
};

template <class Rule, int kDim>
class Worker {
 public:
  Worker(const Plan &plan, bool is_backward)
      : plan_(plan),
        layer_(plan.layer),
        arrays_(plan.arrays),
        most_parents_(plan.task_examples * layer_.positions * layer_.parents),
        poses_(layer_.pose_size(), plan.task_examples * layer_.capsules()),
        fields_(kFields, plan.task_examples * layer_.capsules()),
        d_children_(is_backward ? layer_.pose_size() + 1 : 0,
                    plan.task_examples * layer_.capsules()),
        pairs_((is_backward ? layer_.backward_arrays() : 1) * most_parents_ * plan.vectors),
        gradients_(
            is_backward
                ? divide_up(most_parents_ * layer_.iterations * layer_.gradient_size(), kWidth)
                : 0),
        spare_records_(Index{layer_.iterations} * layer_.record_size()),
        patches_(plan.block_rows * patch_size()),
        d_patches_(is_backward ? patches_.size() : 0),
        row_fields_(plan.block_rows * plan.vectors * kFields),
        d_activations_(plan.block_rows * plan.vectors),
        votes_(plan.block_rows * plan.tile_size),
        rows_(kRows * plan.vectors),
        entries_(divide_up(layer_.dim(), kBlock)),
        d_weights_(is_backward ? plan.gradient_size : 0),
        pair_stride_(is_backward ? most_parents_ * plan.vectors * kWidth : 0) {}

  void forward(Index task) {
    start(task);
    for (int t = 0; t < layer_.iterations; ++t) {
      if (t > 0) normalise(t);
      each_block([&](Index first, Index end) {
        for (Index type = 0; type < layer_.parents; ++type) {
          each_tile(first, end, type,
                    [&](Tile &tile, const Parent &parent) { forward_step<Rule>(tile, parent, t); });
        }
      });
    }
  }

  // Returns the task's part of the weights' gradient, followed by the parameters'.
  Vectors &backward(Index task) {
    start(task);
    d_children_.fill(0);
    d_weights_.fill(0);
    for (int t = layer_.last(); t >= layer_.first(); --t) {
      restore_normalisers(t);
      if (t < layer_.last()) sum_pull(t + 1);
      each_block([&](Index first, Index end) { backward_block(first, end, t); });
    }
    const int size = layer_.pose_size();
    float *d_poses = arrays_.d_poses + first_child() * size;
    for (Index child = 0; child < children_; ++child) {
      for (int n = 0; n < size; ++n) d_poses[child * size + n] = d_children_[n][child];
    }
    std::copy_n(d_children_[size], children_, arrays_.d_activations + first_child());
    add_d_params(d_weights_.floats() + plan_.weights.size() * kWidth);
    return d_weights_;
  }

 private:
  void add_d_params(float *d_params) const {
    const int size = layer_.param_size();
    for (Index row = 0; row < row_count_; ++row) {
      for (Index type = 0; type < layer_.parents; ++type) {
        for (int t = layer_.first(); t < layer_.iterations; ++t) {
          const float *from = parent_at(row, type).gradient(t) + layer_.coefficients_size();
          float *to = d_params + (t * layer_.parents + type) * size;
          for (int n = 0; n < size; ++n) to[n] += from[n];
        }
      }
    }
  }

  using Tile = CpuTile<kDim>;
  static constexpr auto kAdd = [](Lanes x, Lanes y) { return x + y; };
  static constexpr auto kMax = [](Lanes x, Lanes y) { return max(x, y); };

  Index patch_size() const { return plan_.vectors * layer_.pose_size(); }
  Index first_child() const { return first_example_ * layer_.capsules(); }

  // Rows count from the task's first.
  INLINE Parent parent_at(Index row, Index type) const {
    const Index own = row * layer_.parents + type;
    const Index in_batch = first_example_ * layer_.positions + row;
    const Index record = (in_batch * layer_.parents + type) * layer_.iterations;
    float *records =
        arrays_.records ? arrays_.records + record * layer_.record_size() : spare_records_.data();
    const Index gradient = pair_stride_ ? own * layer_.iterations * layer_.gradient_size() : 0;
    float *pairs = pairs_.floats() + own * plan_.vectors * kWidth;
    return {layer_, arrays_,     in_batch, type, records, gradients_.floats() + gradient,
            pairs,  pair_stride_};
  }

  void start(Index task) {
    first_example_ = task * plan_.task_examples;
    examples_ = std::min(plan_.task_examples, layer_.examples - first_example_);
    row_count_ = examples_ * layer_.positions;
    children_ = examples_ * layer_.capsules();
    const int size = layer_.pose_size();
    const float *poses = arrays_.poses + first_child() * size;
    for (Index child = 0; child < children_; ++child) {
      for (int n = 0; n < size; ++n) poses_[n][child] = poses[child * size + n];
    }
    std::copy_n(arrays_.activations + first_child(), children_, fields_[kActivation]);
    for (Index child = 0; Rule::kUsesActivations && child < children_; child += kWidth) {
      store(fields_[kLogActivation] + child, log(load(fields_[kActivation] + child)));
    }
    restore_normalisers(0);
  }

  // Gather the children of a few rows at a time.
  template <class Visit>
  void each_block(Visit visit) {
    const Index blocks = divide_up(row_count_, plan_.block_rows);
    for (Index block = 0; block < blocks; ++block) {
      const Index first = block * row_count_ / blocks;
      const Index end = (block + 1) * row_count_ / blocks;
      std::fill_n(patches_.get(), (end - first) * patch_size(), Lanes{});
      for (Index row = first; row < end; ++row) {
        Lanes *patch = patches_.get((row - first) * patch_size());
        plan_.windows.gather(row, poses_, layer_.pose_size(), patch);
        gather_fields(row, row_fields_.get((row - first) * plan_.vectors * kFields));
      }
      visit(first, end);
    }
  }

  void gather_fields(Index row, Lanes *fields) const {
    for (Index k = 0; k < plan_.vectors; ++k) {
      for (int n = 0; n < kFields; ++n) fields[k * kFields + n] = splat(padding_of(n));
    }
    plan_.windows.gather(row, fields_, kFields, fields);
  }

  // Call `visit(count, patch, weights, votes)` with the places of stretches of a parent's children.
  // Several rows go vector by vector, so that each weight is fetched once for all of them.
  template <class Visit>
  INLINE void each_stretch(Index rows, Index type, Visit visit) const {
    const Index count = rows > 1 ? 1 : plan_.vectors;
    const Index dim = plan_.tile_size / plan_.vectors;
    for (Index k = 0; k < plan_.vectors; k += count) {
      const Index weights = type * plan_.parent_weights + k * layer_.weight_size();
      for (Index slot = 0; slot < rows; ++slot) {
        const Index vector = slot * plan_.vectors + k;
        visit(count, vector * layer_.pose_size(), weights, votes_.get(vector * dim));
      }
    }
  }

  // Make the votes for one parent type in each of a block's rows, and call `visit(tile, parent)`.
  template <class Visit>
  INLINE void each_tile(Index first, Index end, Index type, Visit visit) {
    each_stretch(end - first, type, [&](Index count, Index patch, Index weights, Lanes *votes) {
      plan_.products.make_votes(layer_, count, patches_.get(patch), plan_.weights.get(weights),
                                votes);
    });
    for (Index slot = 0; slot < end - first; ++slot) {
      Lanes *votes = votes_.get(slot * plan_.tile_size);
      for (Index n = 0; n < plan_.offsets.size(); ++n) votes[n] += *plan_.offsets.get(n);
      for (Index n = 0; layer_.bfloat16 && n < plan_.tile_size; ++n) {
        votes[n] = to_bfloat16(votes[n]);
      }
      Tile tile{static_cast<int>(plan_.vectors),
                layer_.dim(),
                layer_.children(),
                votes,
                rows_.get(),
                entries_.get(),
                row_fields_.get(slot * plan_.vectors * kFields),
                d_activations_.get(slot * plan_.vectors)};
      visit(tile, parent_at(first + slot, type));
    }
  }

  void backward_block(Index first, Index end, int t) {
    const bool finishes = t == layer_.first();
    d_activations_.fill(0);
    if (finishes) d_patches_.fill(0);
    for (Index type = 0; type < layer_.parents; ++type) {
      each_tile(first, end, type, [&](Tile &tile, const Parent &parent) {
        backward_step<Rule>(tile, parent, t);
        if (finishes) to_vote_gradient(tile, parent);
      });
      if (!finishes) continue;
      each_stretch(end - first, type, [&](Index count, Index patch, Index weights, Lanes *votes) {
        plan_.products.add_gradients(layer_, count, patches_.get(patch), plan_.weights.get(weights),
                                     votes, d_patches_.get(patch), d_weights_.get(weights));
      });
    }
    const int size = layer_.pose_size();
    for (Index slot = 0; slot < end - first; ++slot) {
      const Index row = first + slot;
      const Lanes *d_activations = d_activations_.get(slot * plan_.vectors);
      plan_.windows.scatter(row, d_activations, d_children_, size, 1, kAdd);
      if (finishes) {
        plan_.windows.scatter(row, d_patches_.get(slot * patch_size()), d_children_, 0, size, kAdd);
      }
    }
  }

  // Replace the tile's votes by their gradient.
  INLINE void to_vote_gradient(Tile &tile, const Parent &parent) const {
    const int stride = kDim ? kDim : layer_.padded_dim();
    const int last = layer_.last();
    for (int k = 0; k < tile.count(); ++k) {
      for (int h = 0; h < tile.blocks() * kBlock; h += kPart) {
        Lanes *votes = tile.votes(k, 0) + h;
        Lanes d[kPart] = {};
        for (int t = layer_.first(); t < last; ++t) {
          Rule::template add_vote_gradient<kPart>(parent.gradient(t) + h, stride, false,
                                                  tile.load(parent.weights(t), k),
                                                  tile.load(parent.d_scores(t + 1), k), votes, d);
        }
        Rule::template add_vote_gradient<kPart>(parent.gradient(last) + h, stride, true,
                                                tile.load(parent.weights(last), k), Lanes{}, votes,
                                                d);
        UNROLL for (int n = 0; n < kPart; ++n) votes[n] = d[n];
      }
    }
  }

  // Reduce `term(pair's value, vector)` over each child's parents into one of the fields.
  template <class Term, class Combine>
  void reduce_parents(Index row, const float *pairs, Field field, float identity, Term term,
                      Combine combine) {
    Lanes *result = rows_.get();
    std::fill_n(result, plan_.vectors, splat(identity));
    for (Index type = 0; type < layer_.parents; ++type, pairs += plan_.vectors * kWidth) {
      for (Index k = 0; k < plan_.vectors; ++k) {
        result[k] = combine(result[k], term(Tile::load(pairs, k), k));
      }
    }
    plan_.windows.scatter(row, result, fields_, field, 1, combine);
  }

  void sum_pull(int t) {
    std::fill_n(fields_[kPull], children_, 0.0F);
    for (Index row = 0; row < row_count_; ++row) {
      reduce_parents(
          row, parent_at(row, 0).d_scores(t), kPull, 0, [](Lanes d, Index /*k*/) { return d; },
          kAdd);
    }
  }

  // Find each child's largest score, and the total of the exponentials below it.
  void normalise(int t) {
    float *shift = fields_[kShift];
    float *total = fields_[kLogTotal];
    std::fill_n(shift, children_, layer_.leaky ? 0 : -kInfinity);
    std::fill_n(total, children_, 0.0F);
    for (Index row = 0; row < row_count_; ++row) {
      reduce_parents(
          row, parent_at(row, 0).scores(t), kShift, -kInfinity,
          [](Lanes score, Index /*k*/) { return score; }, kMax);
    }
    Lanes *fields = row_fields_.get();
    for (Index row = 0; row < row_count_; ++row) {
      gather_fields(row, fields);
      const auto weight = [&](Lanes score, Index k) {
        return exp(min(score - fields[k * kFields + kShift], splat(0)));
      };
      reduce_parents(row, parent_at(row, 0).scores(t), kLogTotal, 0, weight, kAdd);
    }
    const float *log_first = arrays_.log_first + first_child();
    for (Index child = 0; child < children_; child += kWidth) {
      const Mask is_real = load(log_first + child, children_ - child) != -kInfinity;
      const Lanes top = load(shift + child);
      const Lanes leak = layer_.leaky ? exp(-max(top, splat(0))) : splat(0);
      store(shift + child, is_real ? -top : splat(-kInfinity));
      store(total + child, is_real ? log(load(total + child) + leak) : splat(0));
    }
    if (arrays_.normalisers) {
      each_normaliser(
          t, [&](float *kept, float *field) { std::copy_n(field, layer_.capsules(), kept); });
    }
  }

  void restore_normalisers(int t) {
    if (t == 0) {
      std::copy_n(arrays_.log_first + first_child(), children_, fields_[kShift]);
      return;
    }
    each_normaliser(
        t, [&](float *kept, float *field) { std::copy_n(kept, layer_.capsules(), field); });
  }

  template <class Visit>
  void each_normaliser(int t, Visit visit) {
    const Index size = layer_.capsules();
    for (Index e = 0; e < examples_; ++e) {
      float *kept = arrays_.normalisers + ((first_example_ + e) * layer_.last() + t - 1) * 2 * size;
      visit(kept, fields_[kShift] + e * size);
      visit(kept + size, fields_[kLogTotal] + e * size);
    }
  }

  const Plan &plan_;
  const Layer &layer_;
  const Arrays &arrays_;
  const Index most_parents_;
  // Per child of the task. `d_children_` holds the poses' gradient, then the activations'.
  const Planes poses_, fields_, d_children_;
  // Per parent of the task.
  const Vectors pairs_, gradients_;
  mutable std::vector<float> spare_records_;  // For a forward pass that keeps none.
  // Per row of a block.
  const Vectors patches_, d_patches_, row_fields_, d_activations_, votes_;
  // For one parent.
  const Vectors rows_, entries_;
  Vectors d_weights_;
  const Index pair_stride_;
  Index first_example_ = 0, examples_ = 0, row_count_ = 0, children_ = 0;
};

}  // namespace capsjax
