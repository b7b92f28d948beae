// One iteration for one parent, forward and backward, for any rule on any processor.
//
// A `Tile` holds the parent's votes as vectors of type `Lanes`, and is all that differs between a
// CPU and a GPU. The lanes of a vector are either children or the entries of a pose:
//
//   count(), blocks()   the vectors of children, and the blocks of `kBlock` entries
//   votes(k, b)         the entries of block b, for the children of vector k
//   child(field, k)     a value per child
//   load, store         a padded array of pairs;  read_pairs, write_pairs: an unpadded one
//   read, write         a block of an unpadded pose;  put: of a padded one;  put_one: a number
//   row(n), entries()   working space per vector of children, and per block
//   max, sum            over the children;  sum_entries: over a block
//   sum_each            the sums of `kBlock` vectors of children, as one block
//   Spread              a block's entries, each repeated in every lane
//
// `cpu_row_tile.h` has a third kind, whose lanes are rows, and its own kind of `Parent`.
//
// A rule makes the parent from the couplings, and gives each pair a score for the next iteration.
// Between iterations, the caller normalises each child's scores over all the windows that hold it.
#pragma once

#include "layer.h"

namespace capsjax {

enum Row { kLogCouplings, kCouplings, kWork, kDScores, kRows };

// Whether a parent depends on the others at its position. Such a rule runs only on a CPU, and is
// given each row in `after_forward` and `before_backward`.
template <class Rule>
constexpr bool kJoinsParents = false;

template <class Tile, class Parent>
DEVICE void find_log_couplings(Tile &tile, const Parent &parent, int t) {
  const auto is_masked = parent.is_masked();
  EACH_VECTOR for (int k = 0; k < tile.count(); ++k) {
    Lanes shifted = tile.child(kShift, k);
    if (t > 0) shifted = (tile.load(parent.scores(t), k) + shifted) - tile.child(kLogTotal, k);
    tile.row(kLogCouplings)[k] = is_masked ? splat(-kInfinity) : shifted;
  }
}

template <class Tile>
DEVICE void find_couplings(Tile &tile) {
  EACH_VECTOR for (int k = 0; k < tile.count(); ++k) {
    tile.row(kCouplings)[k] = exp(tile.row(kLogCouplings)[k]);
  }
}

// Save the scores of iteration t + 1, given what iteration t adds for each vector of children.
template <class Tile, class Parent, class Score>
DEVICE void save_scores(Tile &tile, const Parent &parent, int t, Score score) {
  const bool adds = parent.layer.accumulates && t > 0;
  const auto is_masked = parent.is_masked();
  EACH_VECTOR for (int k = 0; k < tile.count(); ++k) {
    const Lanes old = adds ? tile.load(parent.scores(t), k) : splat(0);
    tile.store(parent.scores(t + 1), k, is_masked ? splat(-kInfinity) : old + score(k));
  }
}

// The loops below take `kPart` entries at a time, so that their constants stay in registers.

// For each entry of block b, add up `term(weight, vote, constant, sum so far)` over the children.
// It may change the vote.
template <class Tile, class Term>
DEVICE Lanes sum_over_children(Tile &tile, int b, const Lanes *weights, Lanes constants,
                               Term term) {
  const Spread spread(constants);
  Lanes sums[kBlock] = {};
  UNROLL for (int start = 0; start < kBlock; start += kPart) {
    Lanes x[kPart];
    UNROLL for (int h = 0; h < kPart; ++h) x[h] = spread[start + h];
    EACH_VECTOR for (int k = 0; k < tile.count(); ++k) {
      const Lanes weight = weights[k];
      Lanes *votes = tile.votes(k, b) + start;
      UNROLL for (int h = 0; h < kPart; ++h) {
        sums[start + h] = term(weight, votes[h], x[h], sums[start + h]);
      }
    }
  }
  return tile.sum_each(sums);
}

// sum_i weights_i V_i, for block b.
template <class Tile>
DEVICE Lanes weighted_sum(Tile &tile, int b, const Lanes *weights) {
  Lanes sums[kBlock] = {};
  EACH_VECTOR for (int k = 0; k < tile.count(); ++k) {
    UNROLL for (int h = 0; h < kBlock; ++h) sums[h] = fma(weights[k], tile.votes(k, b)[h], sums[h]);
  }
  return tile.sum_each(sums);
}

// For each child, add `term(vote, first, second, sum so far)` over the entries of block b to the
// row `kWork`. It may change the vote.
template <class Tile, class Term>
DEVICE void sum_over_entries(Tile &tile, int b, Lanes firsts, Lanes seconds, Term term) {
  const Spread first(firsts);
  const Spread second(seconds);
  Lanes *sums = tile.row(kWork);
  UNROLL for (int start = 0; start < kBlock; start += kPart) {
    Lanes x[kPart];
    Lanes y[kPart];
    UNROLL for (int h = 0; h < kPart; ++h) x[h] = first[start + h], y[h] = second[start + h];
    EACH_VECTOR for (int k = 0; k < tile.count(); ++k) {
      Lanes *votes = tile.votes(k, b) + start;
      Lanes sum = b == 0 && start == 0 ? splat(0) : sums[k];
      UNROLL for (int h = 0; h < kPart; ++h) sum = term(votes[h], x[h], y[h], sum);
      sums[k] = sum;
    }
  }
}

// V_i . pose, for block b, added up in the row `kWork`.
template <class Tile>
DEVICE void dot_with(Tile &tile, int b, Lanes pose) {
  sum_over_entries(tile, b, pose, pose,
                   [](Lanes vote, Lanes x, Lanes /*y*/, Lanes sum) { return fma(x, vote, sum); });
}

// Add what an iteration gives to the gradient of n entries of the votes. Its coefficients for
// them lie in rows that are `stride` apart.
template <class Rule, int n>
DEVICE void add_vote_gradient(const float *coefficients, int stride, bool is_last, Lanes weight,
                              Lanes d_score, const Lanes *votes, Lanes *d) {
  UNROLL for (int h = 0; h < n; ++h) {
    const auto at = [&](int which) { return splat(coefficients[which * stride + h]); };
    d[h] = Rule::add_vote_gradient(at, is_last, weight, d_score, votes[h], d[h]);
  }
}

template <class Rule, class Tile, class Parent>
DEVICE void forward_step(Tile &tile, const Parent &parent, int t) {
  find_log_couplings(tile, parent, t);
  const bool returns_couplings = t == parent.layer.last() && parent.arrays.out_couplings;
  if (Rule::kUsesCouplings || returns_couplings) find_couplings(tile);
  if (returns_couplings) {
    auto *out = parent.arrays.out_couplings + parent.index() * parent.layer.children();
    EACH_VECTOR for (int k = 0; k < tile.count(); ++k) {
      tile.write_pairs(out, k, tile.row(kCouplings)[k]);
    }
  }
  Rule::forward(tile, parent, t);
}

// The cotangent of the scores that iteration t normalised, from that of its log couplings.
template <class Tile, class Parent>
DEVICE Lanes d_score(Tile &tile, const Parent &parent, int t, int k) {
  const Lanes coupling = tile.load(parent.scores(t), k);
  return fma(-coupling, tile.child(kPull, k), tile.load(parent.d_scores(t), k));
}

// Iterations run from the last to the first. Between them, the caller sums `d_scores` over each
// child's parents into the field `kPull`, which is what the softmax's derivative needs.
template <class Rule, class Tile, class Parent>
DEVICE void backward_step(Tile &tile, const Parent &parent, int t) {
  const Layer &layer = parent.layer;
  if (t == layer.last()) {
    // Scores are made again, bit for bit, because keeping them would take memory per pair.
    for (int before = 0; before < t; ++before) Rule::replay(tile, parent, before);
  } else {
    const bool adds = layer.accumulates && t + 1 < layer.last();
    EACH_VECTOR for (int k = 0; k < tile.count(); ++k) {
      Lanes d = d_score(tile, parent, t + 1, k);
      if (adds) d += tile.load(parent.d_scores(t + 2), k);
      tile.store(parent.d_scores(t + 1), k, d);
      tile.row(kDScores)[k] = d;
    }
  }
  find_log_couplings(tile, parent, t);
  if (Rule::kUsesCouplings || t > layer.first()) find_couplings(tile);
  Rule::backward(tile, parent, t);  // It leaves the log couplings' cotangent in `kWork`.
  if (t == layer.first()) return;

  const auto *returned = t == layer.last() ? parent.arrays.out_couplings : nullptr;
  EACH_VECTOR for (int k = 0; k < tile.count(); ++k) {
    const Lanes coupling = tile.row(kCouplings)[k];
    Lanes d = tile.row(kWork)[k];
    if (returned) {
      d = fma(coupling, tile.read_pairs(returned + parent.index() * layer.children(), k), d);
    }
    tile.store(parent.scores(t), k, coupling);
    tile.store(parent.d_scores(t), k, d);
  }
}

}  // namespace capsjax
