// A chunk's votes, one parent at a time, and the way back from their gradient.
//
// Small poses' votes are made again in each pass and never leave the nearest cache. Wide poses' are
// made once, by matrix products, and given ones are turned once into vectors of children.
#pragma once

#include <functional>

#include "cpu_weights.h"
#include "cpu_windows.h"

namespace capsjax {

// One parent of a pass. `votes` is [vector of children][entry].
struct Visit {
  Lanes *votes;
  Index row, type, group;
  int thread;
};

class Votes {
 public:
  enum Use {
    kReads,
    kChanges,
    kDifferentiates,  // The pass leaves the votes' gradient in their place. It must be the last.
    kOnlyDifferentiates,  // The same, and it does not read them first.
  };
  using Visitor = std::function<void(const Visit &)>;

  // The threads' own working space.
  struct Space {
    PerThread tile, poses, d_poses, matrix, d_matrix;

    Space(const Plan &plan, int threads)
        : tile(threads, plan.tile_size),
          poses(threads, gathered(plan)),
          d_poses(threads, plan.has_gradients ? gathered(plan) : 0),
          matrix(threads, matrix_size(plan.layer)),
          d_matrix(threads, plan.has_gradients ? matrix_size(plan.layer) : 0) {}

    static Index gathered(const Plan &plan) {
      if (plan.layer.source == kGiven) return 0;
      const Index vectors = plan.layer.source == kRemade ? plan.vectors : 1;
      return plan.held_rows * vectors * pose_step(plan.layer);
    }
    static Index matrix_size(const Layer &layer) {
      return layer.source == kStored ? layer.in_columns * matrix_step(layer) : 0;
    }
  };

  Votes(const Chunk &chunk, const Weights &weights, const Space &space)
      : chunk_(chunk),
        plan_(chunk.plan),
        layer_(plan_.layer),
        weights_(weights),
        space_(space),
        products_(layer_),
        stored_(layer_.source == kRemade ? 0 : plan_.held_rows * plan_.row_size),
        d_windows_(Vectors::of_floats(plan_.has_gradients && !is_direct()
                                          ? plan_.pose_groups * plan_.chunk_rows() * window_size()
                                          : 0)) {}

  // The chunk has other examples now.
  void forget() { is_stored_ = false; }

  // Visit every parent of the chunk.
  void pass(Use use, const Visitor &visit) {
    if (layer_.source == kRemade) {
      pass_remade(use, visit);
    } else {
      const Index blocks = divide_up(chunk_.rows(), plan_.held_rows);
      for (Index n = 0; n < blocks; ++n) {
        const Range rows = Range{0, chunk_.rows()}.part(n, blocks);
        if (!is_stored_) layer_.source == kGiven ? store_given(rows) : store_made(rows);
        pass_stored(rows, use, visit);
        if (use < kDifferentiates) continue;
        layer_.source == kGiven ? return_given(rows) : differentiate_made(rows);
      }
      is_stored_ = blocks == 1;
    }
    if (use < kDifferentiates || is_direct()) return;
    chunk_.sum_windows(d_windows_.floats(), plan_.pose_groups, window_size(), layer_.pose_size(),
                       d_poses());
  }

 private:
  // Steps that keep the rows of a wide matrix in different sets of the cache.
  static Index spread_out(Index size) { return size < 32 ? size : divide_up(size, 8) * 8 + 4; }
  static Index matrix_step(const Layer &layer) { return spread_out(layer.out_columns); }
  static Index pose_step(const Layer &layer) {
    return layer.source == kStored ? spread_out(layer.pose_size()) : layer.pose_size();
  }

  Index window_size() const { return layer_.children() * layer_.pose_size(); }
  float *d_poses() const {
    return chunk_.arrays.d_poses + chunk_.examples.first * layer_.example_size();
  }
  // Whether a row's gradient is that of the poses themselves.
  bool is_direct() const {
    if (layer_.source == kGiven) return true;
    return layer_.cells == 1 && layer_.slots == 1 && layer_.positions == 1 &&
           plan_.pose_groups == 1;
  }
  Places<float> d_places(Index group, Index row, Index k) const {
    float *start =
        is_direct() ? d_poses() : d_windows_.floats(group * plan_.chunk_rows() * window_size());
    Places<float> places{};
    for (Index n = 0; n < std::min<Index>(kWidth, layer_.children() - k * kWidth); ++n) {
      places[n] = start + row * window_size() + (k * kWidth + n) * layer_.pose_size();
    }
    return places;
  }

  void pass_remade(Use use, const Visitor &visit) const {
    const bool differentiates = use >= kDifferentiates;
    const Index slices = differentiates ? plan_.slices : divide_up(chunk_.rows(), plan_.held_rows);
    chunk_.loops.each(slices * plan_.groups, [&](Index task, int thread) {
      const Index slice = task / plan_.groups;
      const Index group = task % plan_.groups;
      const Range rows = Range{0, chunk_.rows()}.part(slice, slices);
      const Range types = plan_.parents_of(group, plan_.groups);
      Lanes *sum = differentiates ? weights_.packed_sum(chunk_.shard, slice) : nullptr;
      if (sum && chunk_.opens_shard) {
        clear(sum + types.first * plan_.parent_weights, types.size() * plan_.parent_weights);
      }
      for (Index row = rows.first; row < rows.end; row += plan_.held_rows) {
        remake({row, std::min(row + plan_.held_rows, rows.end)}, group, use, sum, thread, visit);
      }
    });
  }

  void remake(Range rows, Index group, Use use, Lanes *sum, int thread,
              const Visitor &visit) const {
    const Index size = layer_.pose_size();
    const Range types = plan_.parents_of(group, plan_.groups);
    const auto at = [&](Index row, Index k) {
      return ((row - rows.first) * plan_.vectors + k) * size;
    };
    Lanes *poses = space_.poses[thread];
    Lanes *d_poses = space_.d_poses[thread];
    Lanes *votes = space_.tile[thread];
    for (Index row = rows.first; row < rows.end; ++row) {
      for (Index k = 0; k < plan_.vectors; ++k)
        to_lanes(chunk_.poses_of(row, k), 0, size, poses + at(row, k));
    }
    if (sum) clear(d_poses, at(rows.end, 0));
    for (Index type = types.first; type < types.end; ++type) {
      for (Index row = rows.first; row < rows.end; ++row) {
        if (use != kOnlyDifferentiates) {
          products_.make_votes(layer_, plan_.vectors, poses + at(row, 0), weights_.packed(type),
                               votes);
          weights_.finish_votes({0, plan_.vectors}, votes);
        }
        visit({votes, row, type, group, thread});
        if (!sum) continue;
        products_.add_gradients(layer_, plan_.vectors, poses + at(row, 0), weights_.packed(type),
                                votes, d_poses + at(row, 0), sum + type * plan_.parent_weights);
      }
    }
    for (Index row = rows.first; sum && row < rows.end; ++row) {
      for (Index k = 0; k < plan_.vectors; ++k) {
        from_lanes<false>(d_poses + at(row, k), d_places(group, row, k), 0, size);
      }
    }
  }

  // The stored votes of the held rows' number `held`.
  Lanes *stored(Index held, Index type, Index k) const {
    return stored_.get(held * plan_.row_size + type * plan_.tile_size + k * vote_size(layer_));
  }

  void pass_stored(Range rows, Use use, const Visitor &visit) const {
    const Index cost = plan_.row_cost() / plan_.groups;
    chunk_.loops.in_ranges(rows.size() * plan_.groups, cost, [&](Range tasks, int thread) {
      for (Index task = tasks.first; task < tasks.end; ++task) {
        const Index held = task / plan_.groups;
        const Index group = task % plan_.groups;
        const Range types = plan_.parents_of(group, plan_.groups);
        for (Index type = types.first; type < types.end; ++type) {
          Lanes *votes = stored(held, type, 0);
          if (use == kChanges)
            votes = std::copy_n(votes, plan_.tile_size, space_.tile[thread]) - plan_.tile_size;
          visit({votes, rows.first + held, type, group, thread});
        }
      }
    });
  }

  // Call `visit(held, k)` for each vector of children of each held row.
  template <class Action>
  void each_vector(Range rows, Action action) const {
    const Index cost = 4 * layer_.parents * vote_size(layer_);
    chunk_.loops.in_ranges(rows.size() * plan_.vectors, cost, [&](Range range, int /*thread*/) {
      for (Index n = range.first; n < range.end; ++n) action(n / plan_.vectors, n % plan_.vectors);
    });
  }

  // Whether a child has one given vote for all its parents.
  bool are_shared() const { return layer_.in_columns == layer_.dim(); }

  void store_given(Range rows) const {
    const Index dim = layer_.dim();
    const float *mask = chunk_.arrays.parent_mask;
    each_vector(rows, [&](Index held, Index k) {
      const auto places = chunk_.poses_of(rows.first + held, k);
      for (Index type = 0; type < layer_.parents; ++type) {
        Lanes *votes = stored(held, type, k);
        const Index parent = (chunk_.first_row() + rows.first + held) * layer_.parents + type;
        const Index count = mask && mask[parent] == 0 ? 0 : dim;
        to_lanes(places, are_shared() ? 0 : type * dim, count, votes);
        clear(votes + count, vote_size(layer_) - count);
      }
    });
  }

  void return_given(Range rows) const {
    each_vector(rows, [&](Index held, Index k) {
      const auto places = d_places(0, rows.first + held, k);
      const Index votes = are_shared() ? 1 : layer_.parents;
      for (Index type = votes; type < layer_.parents; ++type) {
        add(floats(stored(held, 0, k)), floats(stored(held, type, k)),
            Index{layer_.dim()} * kWidth);
      }
      for (Index type = 0; type < votes; ++type) {
        from_lanes<false>(stored(held, type, k), places, type * layer_.dim(), layer_.dim());
      }
    });
  }

  // Call `action(first float, count, first vector)` for the stretches of a parent's matrix that are
  // unbroken both in the kernel and in a thread's copy.
  template <class Action>
  void each_stretch(Index type, Action action) const {
    const Index first = type * layer_.weight_size();
    if (matrix_step(layer_) == layer_.out_columns) return action(first, layer_.weight_size(), 0);
    for (Index q = 0; q < layer_.in_columns; ++q) {
      action(first + q * layer_.out_columns, layer_.out_columns, q * matrix_step(layer_));
    }
  }

  // Gather the poses of vector k in the held rows, and call `action(type, matrix)` for each parent
  // of a group.
  template <class Action>
  void each_matrix(Range rows, Index k, Index group, int thread, Action action) const {
    for (Index held = 0; held < rows.size(); ++held) {
      to_lanes(chunk_.poses_of(rows.first + held, k), 0, layer_.pose_size(),
               space_.poses[thread] + held * pose_step(layer_));
    }
    const auto places = weights_.matrices(chunk_.arrays.kernel, k);
    const Range types = plan_.parents_of(group, plan_.pose_groups);
    Lanes *matrix = space_.matrix[thread];
    for (Index type = types.first; type < types.end; ++type) {
      each_stretch(type, [&](Index first, Index count, Index at) {
        to_lanes(places, first, count, matrix + at);
      });
      action(type, Matrix{matrix, matrix_step(layer_), 1});
    }
  }

  // The held rows' poses, or votes, as the rows of a few matrices. Each takes one row of every
  // pose, or every row of one pose, whichever are more.
  struct Stack {
    Index matrices, rows;
    bool is_by_pose;

    Stack(const Layer &layer, Index held)
        : matrices(std::min<Index>(held, layer.pose_rows)),
          rows(std::max<Index>(held, layer.pose_rows)),
          is_by_pose(held < layer.pose_rows) {}
    Matrix matrix(Index n, Lanes *start, Index held_step, Index columns) const {
      if (is_by_pose) return {start + n * held_step, columns, 1};
      return {start + n * columns, held_step, 1};
    }
  };

  void store_made(Range rows) const {
    const Stack stack(layer_, rows.size());
    const Index inner = layer_.in_columns;
    const Index columns = layer_.out_columns;
    chunk_.loops.each(plan_.vectors * plan_.pose_groups, [&](Index task, int thread) {
      const Index k = task / plan_.pose_groups;
      each_matrix(rows, k, task % plan_.pose_groups, thread, [&](Index type, Matrix weights) {
        for (Index n = 0; n < stack.matrices; ++n) {
          multiply(stack.matrix(n, space_.poses[thread], pose_step(layer_), inner), weights,
                   stack.matrix(n, stored(0, type, k), plan_.row_size, columns), stack.rows, inner,
                   columns, false);
        }
        for (Index held = 0; held < rows.size(); ++held) {
          clear(stored(held, type, k) + layer_.dim(), vote_size(layer_) - layer_.dim());
          weights_.finish_votes({k, k + 1}, stored(held, type, k));
        }
      });
    });
  }

  void differentiate_made(Range rows) const {
    const Index tasks = plan_.vector_tasks();
    const bool opens = chunk_.opens_shard && rows.first == 0;
    const bool has_one_writer = layer_.own_weights == layer_.children();
    if (opens && !has_one_writer)
      std::fill_n(weights_.sum(chunk_.shard), weights_.kernel_size(), 0.0F);
    chunk_.loops.each(tasks * plan_.pose_groups, [&](Index task, int thread) {
      const Range vectors = Range{0, plan_.vectors}.part(task / plan_.pose_groups, tasks);
      for (Index k = vectors.first; k < vectors.end; ++k) {
        differentiate_vector(rows, k, task % plan_.pose_groups, !(opens && has_one_writer), thread);
      }
    });
  }

  void differentiate_vector(Range rows, Index k, Index group, bool adds, int thread) const {
    const Stack stack(layer_, rows.size());
    const Index inner = layer_.in_columns;
    const Index columns = layer_.out_columns;
    const Index step = pose_step(layer_);
    const auto sums = weights_.matrices(weights_.sum(chunk_.shard), k);
    const Matrix d_weights{space_.d_matrix[thread], matrix_step(layer_), 1};
    Lanes *d_poses = space_.d_poses[thread];
    clear(d_poses, rows.size() * step);
    each_matrix(rows, k, group, thread, [&](Index type, Matrix weights) {
      for (Index n = 0; n < stack.matrices; ++n) {
        const Matrix d_votes = stack.matrix(n, stored(0, type, k), plan_.row_size, columns);
        const Matrix poses = stack.matrix(n, space_.poses[thread], step, inner);
        multiply(d_votes, weights.transposed(), stack.matrix(n, d_poses, step, inner), stack.rows,
                 columns, inner, true);
        multiply(poses.transposed(), d_votes, d_weights, inner, stack.rows, columns, n > 0);
      }
      each_stretch(type, [&](Index first, Index count, Index at) {
        (adds ? from_lanes<true> : from_lanes<false>)(d_weights.start + at, sums, first, count);
      });
    });
    for (Index held = 0; held < rows.size(); ++held) {
      from_lanes<false>(d_poses + held * step, d_places(group, rows.first + held, k), 0,
                        layer_.pose_size());
    }
  }

  const Chunk &chunk_;
  const Plan &plan_;
  const Layer &layer_;
  const Weights &weights_;
  const Space &space_;
  const Products products_;
  const Vectors stored_;     // [row][parent][vector][entry]
  const Vectors d_windows_;  // [group][row][child][entry]
  bool is_stored_ = false;
};

}  // namespace capsjax
