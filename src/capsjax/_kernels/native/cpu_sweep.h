// One pass over votes that are made from poses and weights, for the rules that the kernel does not
// know. `_sweep.py` makes the operations of `Votes`, and their gradients, out of it.
//
// With weights w per pair and c, a and b per parent, a vote's gap is g = V - c. A sweep gives any
// of
//
//   firsts     sum_i w g
//   seconds    sum_i w g^2
//   pairs      sum_h g (a + b g)
//   gradients  those of the poses and the kernel, if the votes' own is w (a + 2 b g)
//
// An absent c, a or b is 0. With seconds and no c, the firsts take its place.
#pragma once

#include "call.h"
#include "cpu_tile.h"
#include "cpu_votes.h"

namespace capsjax {

struct Sweep {
  Arrays arrays{};
  const float *weights, *centres, *linear, *quadratic;
  float *firsts, *seconds, *pairs;

  Sweep(Buffers::Reader read, const Layer &l, bool has_gradients) {
    constexpr auto kOptional = Buffers::kOptional;
    const Buffers::Shape per_pair = {l.examples, l.positions, l.parents, l.children()};
    const Buffers::Shape per_parent = {l.examples, l.positions, l.parents, l.dim()};
    read_layer(read, l, arrays);
    weights = read.floats("weights", per_pair, kOptional);
    centres = read.floats("centres", per_parent, kOptional);
    linear = read.floats("linear", per_parent, kOptional);
    quadratic = read.floats("quadratic", per_parent, kOptional);
    firsts = read.floats("firsts", per_parent, kOptional);
    seconds = read.floats("seconds", per_parent, kOptional);
    pairs = read.floats("pairs", per_pair, kOptional);
    if (has_gradients) read_gradients(read, l, arrays);
    require(weights || !(firsts || seconds || (has_gradients && l.examples > 0)),
            "a sweep without weights");
  }
};

template <int kDim>
void sweep_parent(const Sweep &sweep, CpuTile<kDim> &tile, Index parent, bool has_gradients) {
  const Index entries = parent * tile.dim();
  const auto read = [&](const float *from, int b) {
    return from ? tile.read(from + entries, b) : Lanes{};
  };
  Lanes *weights = tile.row(kCouplings);
  for (int k = 0; sweep.weights && k < tile.count(); ++k) {
    weights[k] = tile.read_pairs(sweep.weights + parent * tile.children, k);
  }
  for (int b = 0; b < tile.blocks(); ++b) {
    Lanes centre = read(sweep.centres, b);
    if (sweep.centres) {
      sum_over_entries(tile, b, centre, centre, [](Lanes &v, Lanes c, Lanes /*y*/, Lanes sum) {
        v -= c;
        return sum;
      });
    }
    if (sweep.firsts) {
      const Lanes first = weighted_sum(tile, b, weights);
      tile.write(sweep.firsts + entries, b, first);
      centre = sweep.centres ? Lanes{} : first;
    }
    if (sweep.seconds) {
      const auto term = [](Lanes w, Lanes v, Lanes c, Lanes sum) {
        return fma(w * (v - c), v - c, sum);
      };
      tile.write(sweep.seconds + entries, b, sum_over_children(tile, b, weights, centre, term));
    }
    const Lanes linear = read(sweep.linear, b);
    const Lanes quadratic = read(sweep.quadratic, b);
    if (sweep.pairs && sweep.quadratic) {
      sum_over_entries(tile, b, linear, quadratic, [](Lanes gap, Lanes x, Lanes y, Lanes sum) {
        return fma(gap, fma(y, gap, x), sum);
      });
    } else if (sweep.pairs) {
      dot_with(tile, b, linear);
    }
    if (!has_gradients) continue;
    const Spread constant(linear);
    const Spread slope(2 * quadratic);
    for (int k = 0; k < tile.count(); ++k) {
      Lanes *votes = tile.votes(k, b);
      const Lanes weight = weights[k];
      if (sweep.quadratic) {
        UNROLL for (int h = 0; h < kBlock; ++h) votes[h] =
            weight * fma(votes[h], slope[h], constant[h]);
      } else {
        UNROLL for (int h = 0; h < kBlock; ++h) votes[h] = weight * constant[h];
      }
    }
  }
  for (int k = 0; sweep.pairs && k < tile.count(); ++k) {
    tile.write_pairs(sweep.pairs + parent * tile.children, k, tile.row(kWork)[k]);
  }
}

template <int kDim>
void sweep_layer(const Layer &layer, const Sweep &sweep, bool has_gradients,
                 ffi::ThreadPool *pool) {
  const Plan plan(layer, has_gradients);
  const Threads threads(pool, plan.cost());
  const Weights weights(plan, sweep.arrays);
  const Votes::Space space(plan, threads.count());
  const PerThread rows(threads.count(), kRows * plan.vectors);
  const bool reads =
      sweep.firsts || sweep.seconds || sweep.pairs || sweep.centres || sweep.quadratic;
  const auto backward = reads ? Votes::kDifferentiates : Votes::kOnlyDifferentiates;
  weights.pack_all(threads);
  threads.share_out(plan.shards, [&](Loops &loops) {
    auto chunk = std::make_unique<Chunk>(Chunk{plan, sweep.arrays, loops});
    auto votes = std::make_unique<Votes>(*chunk, weights, space);
    return [&, chunk = std::move(chunk), votes = std::move(votes)](Index shard) {
      chunk->each_of(shard, [&] {
        votes->pass(has_gradients ? backward : Votes::kReads, [&](const Visit &visit) {
          CpuTile<kDim> tile{static_cast<int>(plan.vectors),
                             layer.dim(),
                             layer.children(),
                             visit.votes,
                             rows[visit.thread],
                             nullptr,
                             nullptr,
                             nullptr};
          const Index parent = (chunk->first_row() + visit.row) * layer.parents + visit.type;
          sweep_parent(sweep, tile, parent, has_gradients);
        });
      });
    };
  });
  if (has_gradients) threads.together([&](Loops &loops) { weights.write_gradient(loops); });
}

}  // namespace capsjax
