// Matrices whose entries are vectors of children: how they are made, and their products.
#pragma once

#include <array>

#include "cpu_memory.h"

namespace capsjax {

// Where each lane's child has its floats; null for a lane with no child.
template <class Float>
using Places = std::array<Float *, kWidth>;

// Lane n of `to[h]` becomes `from[n][first + h]`, or 0.
inline void to_lanes(const Places<const float> &from, Index first, Index count, Lanes *to) {
  for (Index h = 0; h < count; h += kWidth) {
    Lanes x[kWidth];
    if (count - h >= kWidth) {
      UNROLL for (int n = 0; n < kWidth; ++n) x[n] = from[n] ? load(from[n] + first + h) : Lanes{};
      transpose(x, EachLane{});
      UNROLL for (int n = 0; n < kWidth; ++n) to[h + n] = x[n];
    } else {
      UNROLL for (int n = 0; n < kWidth; ++n) {
        x[n] = from[n] ? load(from[n] + first + h, count - h) : Lanes{};
      }
      transpose(x, EachLane{});
      UNROLL for (int n = 0; n < kWidth - 1; ++n) {
        if (n < count - h) to[h + n] = x[n];
      }
    }
  }
}

// The reverse, which adds to what is there if `kAdds`. Lanes may then share a place.
template <bool kAdds>
void from_lanes(const Lanes *from, const Places<float> &to, Index first, Index count) {
  for (Index h = 0; h < count; h += kWidth) {
    const auto move = [&](Index left) __attribute__((always_inline)) {
      Lanes x[kWidth];
      UNROLL for (int n = 0; n < kWidth; ++n) x[n] = n < left ? from[h + n] : Lanes{};
      transpose(x, EachLane{});
      UNROLL for (int n = 0; n < kWidth; ++n) {
        if (!to[n]) continue;
        float *place = to[n] + first + h;
        store(place, kAdds ? load(place, left) + x[n] : x[n], left);
      }
    };
    count - h >= kWidth ? move(kWidth) : move(count - h);
  }
}

struct Matrix {
  Lanes *start;
  Index row_step, column_step;

  INLINE Lanes &operator()(Index row, Index column) const {
    return start[row * row_step + column * column_step];
  }
  INLINE Matrix from(Index row, Index column) const {
    return {&(*this)(row, column), row_step, column_step};
  }
  Matrix transposed() const { return {start, column_step, row_step}; }
};

template <int kRows, int kColumns>
void multiply_tile(const Matrix &left, const Matrix &right, const Matrix &result, Index inner,
                   bool adds) {
  const Matrix a = left, b = right, c = result;
  Lanes sums[kRows][kColumns];
  UNROLL for (int m = 0; m < kRows; ++m) {
    UNROLL for (int n = 0; n < kColumns; ++n) sums[m][n] = adds ? c(m, n) : Lanes{};
  }
  for (Index k = 0; k < inner; ++k) {
    Lanes column[kRows];
    UNROLL for (int m = 0; m < kRows; ++m) column[m] = a(m, k);
    UNROLL for (int n = 0; n < kColumns; ++n) {
      const Lanes factor = in_register(b(k, n));
      UNROLL for (int m = 0; m < kRows; ++m) sums[m][n] = fma(column[m], factor, sums[m][n]);
    }
  }
  UNROLL for (int m = 0; m < kRows; ++m) {
    UNROLL for (int n = 0; n < kColumns; ++n) c(m, n) = sums[m][n];
  }
}

// c = a b, or c += a b. An entry's sum runs in one order, whatever the sizes.
inline void multiply(Matrix a, Matrix b, Matrix c, Index rows, Index inner, Index columns,
                     bool adds) {
  static constexpr decltype(&multiply_tile<1, 1>) kTiles[3][4] = {
      {multiply_tile<1, 1>, multiply_tile<1, 2>, multiply_tile<1, 3>, multiply_tile<1, 4>},
      {multiply_tile<2, 1>, multiply_tile<2, 2>, multiply_tile<2, 3>, multiply_tile<2, 4>},
      {multiply_tile<3, 1>, multiply_tile<3, 2>, multiply_tile<3, 3>, multiply_tile<3, 4>}};
  constexpr Index kDepth = 512 / kWidth;  // Four columns of b then take 8 KB.
  for (Index k = 0; k < inner; k += kDepth) {
    for (Index n = 0; n < columns; n += 4) {
      for (Index m = 0; m < rows;) {
        const Index height = rows - m == 4 ? 2 : std::min<Index>(3, rows - m);
        kTiles[height - 1][std::min<Index>(4, columns - n) - 1](
            a.from(m, k), b.from(k, n), c.from(m, n), std::min(kDepth, inner - k), adds || k > 0);
        m += height;
      }
    }
  }
}

// The votes of `count` vectors of children, from arrays that are [vector][entry]. It runs
// backwards, so that it starts where the last pass over the votes ended, in the cache.
template <int kP, int kQ, int kR>
void make_votes(const Layer & /*layer*/, Index count, Lanes *__restrict poses,
                Lanes *__restrict weights, Lanes *__restrict votes) {
  constexpr int kPadded = divide_up(kP * kR, kBlock) * kBlock;
  poses += count * kP * kQ;
  weights += count * kQ * kR;
  votes += count * kPadded;
  for (Index k = 0; k < count; ++k) {
    poses -= kP * kQ;
    weights -= kQ * kR;
    votes -= kPadded;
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
    UNROLL for (int h = kP * kR; h < kPadded; ++h) votes[h] = Lanes{};
  }
}

// Add the gradients that follow from the votes' own.
template <int kP, int kQ, int kR>
void add_gradients(const Layer & /*layer*/, Index count, Lanes *__restrict poses,
                   Lanes *__restrict weights, Lanes *__restrict d_votes, Lanes *__restrict d_poses,
                   Lanes *__restrict d_weights) {
  for (Index k = 0; k < count; ++k) {
    for (int q = 0; q < kQ; ++q) {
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
    }
    poses += kP * kQ;
    d_poses += kP * kQ;
    weights += kQ * kR;
    d_weights += kQ * kR;
    d_votes += divide_up(kP * kR, kBlock) * kBlock;
  }
}

// The vectors that one vector of children's votes take in a tile.
inline Index vote_size(const Layer &layer) { return divide_up(layer.dim(), kBlock) * kBlock; }

inline void make_any_votes(const Layer &layer, Index count, Lanes *poses, Lanes *weights,
                           Lanes *votes) {
  const Index inner = layer.in_columns;
  const Index columns = layer.out_columns;
  for (Index k = 0; k < count; ++k) {
    Lanes *vote = votes + k * vote_size(layer);
    multiply({poses + k * layer.pose_size(), inner, 1},
             {weights + k * layer.weight_size(), columns, 1}, {vote, columns, 1}, layer.pose_rows,
             inner, columns, false);
    clear(vote + layer.dim(), vote_size(layer) - layer.dim());
  }
}

inline void add_any_gradients(const Layer &layer, Index count, Lanes *poses, Lanes *weights,
                              Lanes *d_votes, Lanes *d_poses, Lanes *d_weights) {
  const Index inner = layer.in_columns;
  const Index columns = layer.out_columns;
  for (Index k = 0; k < count; ++k) {
    const Matrix d_vote{d_votes + k * vote_size(layer), columns, 1};
    const Index pose = k * layer.pose_size();
    const Index weight = k * layer.weight_size();
    multiply(d_vote, {weights + weight, 1, columns}, {d_poses + pose, inner, 1}, layer.pose_rows,
             columns, inner, true);
    multiply({poses + pose, 1, inner}, d_vote, {d_weights + weight, columns, 1}, inner,
             layer.pose_rows, columns, true);
  }
}

// The products of one parent's children, unrolled for the usual poses.
struct Products {
  decltype(&make_any_votes) make_votes = make_any_votes;
  decltype(&add_any_gradients) add_gradients = add_any_gradients;

  template <int kP, int kQ, int kR>
  void consider(const Layer &layer) {
    if (layer.pose_rows != kP || layer.in_columns != kQ || layer.out_columns != kR) return;
    make_votes = capsjax::make_votes<kP, kQ, kR>;
    add_gradients = capsjax::add_gradients<kP, kQ, kR>;
  }
  explicit Products(const Layer &layer) {
    consider<4, 4, 4>(layer);
    consider<4, 5, 4>(layer);  // With a column of coordinates.
    consider<4, 8, 4>(layer);  // With a bias for each vote.
    consider<1, 8, 8>(layer);
    consider<1, 8, 16>(layer);
  }
};

}  // namespace capsjax
