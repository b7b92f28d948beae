// Votes from poses and weights, and the gradients of both, for one parent's children.
//
// Every array here is [vector of children][entry], so that a loop's addresses are constants.
#pragma once

#include "cpu_lanes.h"

namespace capsjax {

// A size of 0 stands for the layer's own, which is slower.
template <int kP, int kQ, int kR>
struct Shape {
  int rows, inner, columns, padded_dim;

  INLINE explicit Shape(const Layer &layer)
      : rows(kP ? kP : layer.pose_rows),
        inner(kQ ? kQ : layer.in_columns),
        columns(kR ? kR : layer.out_columns),
        padded_dim(static_cast<int>(divide_up(rows * columns, kBlock) * kBlock)) {}
};

// It runs backwards, so that it starts where the last pass over the tile ended, in the cache.
template <int kP, int kQ, int kR>
void make_votes(const Layer &layer, Index count, const Lanes *__restrict poses,
                const Lanes *__restrict weights, Lanes *__restrict votes) {
  const Shape<kP, kQ, kR> s(layer);
  poses += count * s.rows * s.inner;
  weights += count * s.inner * s.columns;
  votes += count * s.padded_dim;
  for (Index k = 0; k < count; ++k) {
    poses -= s.rows * s.inner;
    weights -= s.inner * s.columns;
    votes -= s.padded_dim;
    if constexpr (kR != 0) {
      UNROLL for (int p = 0; p < kP; ++p) {
        Lanes row[kR];
        UNROLL for (int r = 0; r < kR; ++r) row[r] = poses[p * kQ] * weights[r];
        UNROLL for (int q = 1; q < kQ; ++q) {
          UNROLL for (int r = 0; r < kR; ++r) {
            row[r] = fma(poses[p * kQ + q], weights[q * kR + r], row[r]);
          }
        }
        UNROLL for (int r = 0; r < kR; ++r) votes[p * kR + r] = row[r];
      }
    } else {
      for (int p = 0; p < s.rows; ++p) {
        for (int r = 0; r < s.columns; ++r) {
          Lanes vote{};
          for (int q = 0; q < s.inner; ++q) {
            vote = fma(poses[p * s.inner + q], weights[q * s.columns + r], vote);
          }
          votes[p * s.columns + r] = vote;
        }
      }
    }
    for (int h = s.rows * s.columns; h < s.padded_dim; ++h) votes[h] = Lanes{};
  }
}

// Add the gradients that follow from the votes' own.
template <int kP, int kQ, int kR>
void add_gradients(const Layer &layer, Index count, const Lanes *__restrict poses,
                   const Lanes *__restrict weights, const Lanes *__restrict d_votes,
                   Lanes *__restrict d_poses, Lanes *__restrict d_weights) {
  const Shape<kP, kQ, kR> s(layer);
  for (Index k = 0; k < count; ++k) {
    for (int q = 0; q < s.inner; ++q) {
      if constexpr (kR != 0) {
        Lanes d_column[kP];
        UNROLL for (int p = 0; p < kP; ++p) d_column[p] = d_poses[p * kQ + q];
        UNROLL for (int r = 0; r < kR; ++r) {
          Lanes d_weight = d_weights[q * kR + r];
          UNROLL for (int p = 0; p < kP; ++p) {
            d_column[p] = fma(d_votes[p * kR + r], weights[q * kR + r], d_column[p]);
            d_weight = fma(d_votes[p * kR + r], poses[p * kQ + q], d_weight);
          }
          d_weights[q * kR + r] = d_weight;
        }
        UNROLL for (int p = 0; p < kP; ++p) d_poses[p * kQ + q] = d_column[p];
      } else {
        for (int p = 0; p < s.rows; ++p) {
          Lanes d_pose = d_poses[p * s.inner + q];
          for (int r = 0; r < s.columns; ++r) {
            const Lanes d_vote = d_votes[p * s.columns + r];
            const int at = q * s.columns + r;
            d_pose = fma(d_vote, weights[at], d_pose);
            d_weights[at] = fma(d_vote, poses[p * s.inner + q], d_weights[at]);
          }
          d_poses[p * s.inner + q] = d_pose;
        }
      }
    }
    poses += s.rows * s.inner;
    d_poses += s.rows * s.inner;
    weights += s.inner * s.columns;
    d_weights += s.inner * s.columns;
    d_votes += s.padded_dim;
  }
}

struct Products {
  decltype(&capsjax::make_votes<0, 0, 0>) make_votes;
  decltype(&capsjax::add_gradients<0, 0, 0>) add_gradients;

  template <int kP, int kQ, int kR>
  bool choose(const Layer &layer) {
    make_votes = capsjax::make_votes<kP, kQ, kR>;
    add_gradients = capsjax::add_gradients<kP, kQ, kR>;
    return layer.pose_rows == kP && layer.in_columns == kQ && layer.out_columns == kR;
  }
  explicit Products(const Layer &layer) {
    if (!choose<4, 4, 4>(layer) && !choose<1, 8, 16>(layer) && !choose<1, 8, 8>(layer)) {
      choose<0, 0, 0>(layer);
    }
  }
};

}  // namespace capsjax
