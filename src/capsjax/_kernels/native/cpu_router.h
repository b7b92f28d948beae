// Routes a layer on a CPU, a chunk of examples at a time.
//
// Each iteration is one pass over the votes. Only values per pair are kept between iterations.
#pragma once

#include "cpu_fields.h"
#include "cpu_tile.h"
#include "cpu_votes.h"

namespace capsjax {

// What all the threads of one call share.
struct Shared {
  const Plan &plan;
  const Arrays &arrays;
  const int threads;
  const Layer &layer = plan.layer;
  const Index params_size = layer.iterations * layer.parents * layer.param_size();
  const Weights weights{plan, arrays};
  const Votes::Space space{plan, threads};
  const PerThread rows{threads, kRows *plan.vectors};
  const PerThread entries{threads, divide_up(layer.dim(), kBlock)};
  // For a forward pass that keeps none.
  const PerThread records{threads,
                          divide_up(Index{layer.iterations} * layer.record_size(), kWidth)};
  const Vectors d_params = Vectors::of_floats(plan.has_gradients ? plan.shards * params_size : 0);
};

template <class Rule, int kDim>
class Router {
 public:
  Router(const Shared &shared, Loops &loops)
      : shared_(shared),
        plan_(shared.plan),
        layer_(shared.layer),
        arrays_(shared.arrays),
        chunk_{plan_, arrays_, loops},
        votes_(chunk_, shared.weights, shared.space),
        fields_(chunk_),
        parents_(plan_.chunk_rows() * layer_.parents),
        pair_stride_(plan_.has_gradients ? parents_ * plan_.vectors * kWidth : 0),
        pairs_((plan_.has_gradients ? layer_.backward_arrays() : 1) * parents_ * plan_.vectors),
        gradients_(Vectors::of_floats(
            plan_.has_gradients ? parents_ * layer_.iterations * layer_.gradient_size() : 0)),
        records_(Vectors::of_floats(kJoinsParents<Rule> && !arrays_.records
                                        ? parents_ * layer_.iterations * layer_.record_size()
                                        : 0)),
        d_activations_(plan_.has_gradients ? plan_.groups * plan_.chunk_rows() * plan_.vectors
                                           : 0) {}

  void operator()(Index shard) {
    chunk_.each_of(shard, [&] {
      votes_.forget();
      if (Rule::kUsesActivations) fields_.set_activations();
      plan_.has_gradients ? backward() : forward();
    });
  }

 private:
  using Tile = CpuTile<kDim>;
  // A rule that takes moments works on the votes in place.
  static constexpr Votes::Use kUse = Rule::kUsesActivations ? Votes::kChanges : Votes::kReads;

  void forward() {
    fields_.restore(0);
    for (int t = 0; t < layer_.iterations; ++t) {
      if (t > 0) fields_.normalise(t, pairs_.get());
      votes_.pass(t == layer_.last() ? Votes::kReads : kUse, [&](const Visit &visit) {
        Tile tile = tile_of(visit);
        forward_step<Rule>(tile, parent_of(visit), t);
      });
      if constexpr (kJoinsParents<Rule>) {
        each_row([&](Tile &tile, auto parent_at) { Rule::after_forward(tile, parent_at, t); });
      }
    }
  }

  void backward() {
    clear(d_activations_.get(), d_activations_.size());
    for (int t = layer_.last(); t >= layer_.first(); --t) {
      fields_.restore(t);
      if (t < layer_.last()) {
        fields_.set_pull(reinterpret_cast<Lanes *>(parent_of({}).d_scores(t + 1)));
      }
      if constexpr (kJoinsParents<Rule>) {
        each_row([&](Tile &tile, auto parent_at) { Rule::before_backward(tile, parent_at, t); });
      }
      const bool finishes = t == layer_.first();
      votes_.pass(finishes ? Votes::kDifferentiates : kUse, [&](const Visit &visit) {
        Tile tile = tile_of(visit);
        const Parent parent = parent_of(visit);
        backward_step<Rule>(tile, parent, t);
        if (finishes) to_vote_gradient(tile, parent);
      });
    }
    float *d_activations = arrays_.d_activations + chunk_.first_child();
    if (Rule::kUsesActivations) {
      chunk_.sum_windows(d_activations_.floats(), plan_.groups, plan_.vectors * kWidth, 1,
                         d_activations);
    } else {
      std::fill_n(d_activations, chunk_.examples.size() * layer_.capsules(), 0.0F);
    }
    add_d_params();
  }

  // Call `action(tile, parent_at)` for each row. The tile has no votes.
  template <class Action>
  void each_row(Action action) const {
    const Index cost = layer_.parents * (100 + 2 * plan_.vectors);
    chunk_.loops.in_ranges(chunk_.rows(), cost, [&](Range rows, int thread) {
      for (Index row = rows.first; row < rows.end; ++row) {
        Tile tile = tile_of({nullptr, row, 0, 0, thread});
        action(tile, [&](Index type) { return parent_of({nullptr, row, type, 0, thread}); });
      }
    });
  }

  void add_d_params() const {
    const Index size = layer_.param_size();
    float *sum = shared_.d_params.floats(chunk_.shard * shared_.params_size);
    if (chunk_.opens_shard) std::fill_n(sum, shared_.params_size, 0.0F);
    const Index cost = chunk_.rows() * layer_.iterations * (4 + size / kWidth);
    chunk_.loops.in_ranges(layer_.parents, cost, [&](Range types, int /*thread*/) {
      for (Index row = 0; row < chunk_.rows(); ++row) {
        for (Index type = types.first; type < types.end; ++type) {
          const Parent parent = parent_of({nullptr, row, type, 0, 0});
          for (int t = layer_.first(); t < layer_.iterations; ++t) {
            add(sum + (t * layer_.parents + type) * size,
                parent.gradient(t) + layer_.coefficients_size(), size);
          }
        }
      }
    });
  }

  INLINE Tile tile_of(const Visit &visit) const {
    const Index own =
        pair_stride_ ? (visit.group * plan_.chunk_rows() + visit.row) * plan_.vectors : 0;
    return {static_cast<int>(plan_.vectors),
            layer_.dim(),
            layer_.children(),
            visit.votes,
            shared_.rows[visit.thread],
            shared_.entries[visit.thread],
            fields_.of(visit.row),
            d_activations_.get(own)};
  }

  INLINE float *records_of(Index own, int thread) const {
    const Index size = Index{layer_.iterations} * layer_.record_size();
    if (arrays_.records)
      return arrays_.records + (chunk_.first_row() * layer_.parents + own) * size;
    return kJoinsParents<Rule> ? records_.floats(own * size) : floats(shared_.records[thread]);
  }

  INLINE Parent parent_of(const Visit &visit) const {
    const Index own = visit.row * layer_.parents + visit.type;
    const Index gradient = pair_stride_ ? own * layer_.iterations * layer_.gradient_size() : 0;
    return {layer_,
            arrays_,
            chunk_.first_row() + visit.row,
            visit.type,
            records_of(own, visit.thread),
            gradients_.floats(gradient),
            pairs_.floats(own * plan_.vectors * kWidth),
            pair_stride_};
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
          add_vote_gradient<Rule, kPart>(parent.gradient(t) + h, stride, false,
                                         tile.load(parent.weights(t), k),
                                         tile.load(parent.d_scores(t + 1), k), votes, d);
        }
        add_vote_gradient<Rule, kPart>(parent.gradient(last) + h, stride, true,
                                       tile.load(parent.weights(last), k), Lanes{}, votes, d);
        UNROLL for (int n = 0; n < kPart; ++n) votes[n] = d[n];
      }
    }
  }

  const Shared &shared_;
  const Plan &plan_;
  const Layer &layer_;
  const Arrays &arrays_;
  Chunk chunk_;
  Votes votes_;
  const Fields fields_;
  const Index parents_, pair_stride_;
  const Vectors pairs_, gradients_, records_;  // Per parent of the chunk.
  const Vectors d_activations_;                // [group][row][vector]
};

template <class Rule, int kDim>
void route_layer(const Layer &layer, const Arrays &arrays, bool is_backward,
                 xla::ffi::ThreadPool *pool) {
  const Plan plan(layer, is_backward);
  const Threads threads(pool, plan.cost());
  const Shared shared{plan, arrays, threads.count()};
  const Index parents = layer.rows() * layer.parents;
  if (is_backward) {
    advise_huge_pages(arrays.d_poses, layer.examples * layer.example_size());
  } else if (arrays.records) {
    advise_huge_pages(arrays.records, parents * layer.iterations * layer.record_size());
  }
  shared.weights.pack_all(threads);
  threads.share_out(plan.shards, [&](Loops &loops) { return Router<Rule, kDim>(shared, loops); });
  if (!is_backward) return;
  threads.together([&](Loops &loops) {
    shared.weights.write_gradient(loops);
    std::fill_n(arrays.d_params, shared.params_size, 0.0F);
    add_up(loops, shared.d_params.floats(), plan.shards, shared.params_size);
    if (plan.shards > 0) add(arrays.d_params, shared.d_params.floats(), shared.params_size);
  });
}

}  // namespace capsjax
