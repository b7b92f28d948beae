// What runs on a GPU: layers of 4x4 poses, and given votes of up to 16 entries. No sum uses
// atomics, so results repeat exactly.
#pragma once

#include "cuda_tile.h"

namespace capsjax {

// The blocks of `route_gradients` are squares of this many children and parents.
constexpr int kSide = 16;
constexpr int kPoseGradient = 17;  // A pose's entries and the activation.

// The arrays that a call works in. A matrix is stored row by row, with the children adjacent.
struct Work {
  float4 *weights;                // [parents][4][children of a parent]
  float4 *offsets;                // [4][children of a parent]
  float4 *poses;                  // [examples][4][capsules]
  float *log_activations, *pull;  // [examples][capsules]
  float *records, *normalisers;
  float *pairs;  // [arrays][rows][parents][children of a parent]
  Index pair_stride;
  float *gradients;      // [rows][parents][iterations][...]
  float *d_activations;  // Per pair.
  float *d_patches;      // [squares of parents][rows][kPoseGradient][children of a parent]
  float4 *d_weights;     // [splits] of `weights`
  int splits;
};

// The sizes that are fixed on a GPU, so that the compiler can fold them.
template <class Rule>
DEVICE Layer with_constants(Layer layer) {
  layer.pose_rows = layer.in_columns = layer.out_columns = 4;
  layer.sizes = Rule::sizes(layer);
  return layer;
}

DEVICE Parent parent_at(const Layer &layer, const Arrays &arrays, const Work &work, int row,
                        int type) {
  const Index index = Index{row} * layer.parents + type;
  return {layer,
          arrays,
          row,
          type,
          work.records + index * layer.iterations * layer.record_size(),
          work.gradients + index * layer.iterations * layer.gradient_size(),
          work.pairs + index * layer.children(),
          work.pair_stride};
}

// The place in its example of a position's child; -1 for padding.
DEVICE int capsule_of(const Layer &layer, const Arrays &arrays, int position, int slot, int type) {
  if (slot >= layer.slots) return -1;
  const int cell = __ldg(arrays.cells + position * static_cast<int>(layer.slots) + slot);
  return cell >= 0 && cell < layer.cells ? cell * static_cast<int>(layer.types) + type : -1;
}

DEVICE void load_matrix(const float4 *from, int stride, bool exists, float *matrix) {
  UNROLL for (int p = 0; p < 4; ++p) {
    const float4 row = exists ? __ldg(from + p * stride) : float4{};
    matrix[4 * p] = row.x, matrix[4 * p + 1] = row.y;
    matrix[4 * p + 2] = row.z, matrix[4 * p + 3] = row.w;
  }
}

DEVICE void make_votes(const Layer &layer, const Work &work, int child, const float *pose,
                       const float *weight, float *votes) {
  UNROLL for (int h = 0; h < 16; ++h) {
    const int p = h / 4;
    const int r = h % 4;
    votes[h] = pose[4 * p] * weight[r];
    UNROLL for (int q = 1; q < 4; ++q) votes[h] = fma(pose[4 * p + q], weight[4 * q + r], votes[h]);
  }
  if (work.offsets) {
    float offset[16];
    const auto children = static_cast<int>(layer.children());
    load_matrix(work.offsets + child, children, child < children, offset);
    UNROLL for (int h = 0; h < 16; ++h) votes[h] += offset[h];
  }
  if (layer.bfloat16) {
    UNROLL for (int h = 0; h < 16; ++h) votes[h] = to_bfloat16(votes[h]);
  }
}

// Lay the inputs out so that neighbouring threads read neighbouring memory.
__global__ void pack(const Layer layer, const Arrays arrays, const Work work) {
  const Index n = Index{blockIdx.x} * blockDim.x + threadIdx.x;
  const auto row_at = [](const float *x, Index at) {
    return float4{x[4 * at], x[4 * at + 1], x[4 * at + 2], x[4 * at + 3]};
  };
  const Index children = layer.children();
  const Index capsules = layer.capsules();
  const Index matrix = n / 4;
  if (n < layer.examples * capsules) work.log_activations[n] = log(arrays.activations[n]);
  if (layer.source == kGiven) return;
  if (matrix < layer.parents * children) {
    const Index child = matrix % children;
    const Index type = matrix / children;
    const Index from = child % layer.own_weights * layer.parents + type;
    work.weights[(type * 4 + n % 4) * children + child] = row_at(arrays.kernel, from * 4 + n % 4);
  }
  if (work.offsets && matrix < children) {
    work.offsets[n % 4 * children + matrix] = row_at(arrays.offsets, n);
  }
  if (matrix < layer.examples * capsules) {
    work.poses[(matrix / capsules * 4 + n % 4) * capsules + matrix % capsules] =
        row_at(arrays.poses, n);
  }
}

// A pair's place among the given votes, or their gradients.
DEVICE Index vote_at(const Layer &layer, Index row, Index child, Index type) {
  return ((row * layer.children() + child) * layer.parents + type) * layer.dim();
}

// Zeros for padding, and for a masked child or parent, whose vote may be NaN.
DEVICE void load_vote(const Parent &parent, int child, int capsule, float *vote) {
  const Layer &layer = parent.layer;
  const float *log_first =
      parent.arrays.log_first + parent.row / layer.positions * layer.capsules();
  const bool exists = capsule >= 0 && log_first[capsule] != -kInfinity && !parent.is_masked();
  const float *from = parent.arrays.poses + vote_at(layer, parent.row, child, parent.type);
  const int dim = layer.dim();
  if (dim == kBlock) return load_matrix(reinterpret_cast<const float4 *>(from), 1, exists, vote);
  UNROLL for (int h = 0; h < kBlock; ++h) vote[h] = exists && h < dim ? __ldg(from + h) : 0;
}

// One block is one parent of one row.
template <class Rule, bool kIsGiven, int kCount, bool kIsBackward>
__global__ void __launch_bounds__(kMostThreads)
    route_step(const Layer any_layer, const Arrays arrays, const Work work, int t) {
  const Layer layer = kIsGiven ? any_layer : with_constants<Rule>(any_layer);
  const auto children = static_cast<int>(layer.children());
  const auto capsules = static_cast<int>(layer.capsules());
  const auto types = static_cast<unsigned>(layer.types);
  const unsigned row = blockIdx.x / static_cast<unsigned>(layer.parents);
  const unsigned type = blockIdx.x % static_cast<unsigned>(layer.parents);
  const Index example = row / static_cast<unsigned>(layer.positions);
  const unsigned position = row % static_cast<unsigned>(layer.positions);
  const Parent parent = parent_at(layer, arrays, work, row, type);

  CudaTile<kCount> tile;
  tile.children = children;
  tile.dim = layer.dim();
  tile.starts_d_activations = t == layer.last();
  tile.d_activations = work.d_activations + parent.index() * children;
  const float *normalisers = work.normalisers + (example * layer.last() + t - 1) * 2 * capsules;
  tile.fields[kActivation] = arrays.activations + example * capsules;
  tile.fields[kLogActivation] = work.log_activations + example * capsules;
  tile.fields[kShift] = t == 0 ? arrays.log_first + example * capsules : normalisers;
  tile.fields[kLogTotal] = normalisers + capsules;
  tile.fields[kPull] = work.pull + example * capsules;
  UNROLL for (int k = 0; k < kCount; ++k) {
    const unsigned child = tile.child_index(k);
    tile.capsule[k] = capsule_of(layer, arrays, position, child / types, child % types);
  }
  UNROLL for (int k = 0; k < kCount; ++k) {
    const int child = tile.child_index(k);
    if constexpr (kIsGiven) {
      load_vote(parent, child, tile.capsule[k], tile.all_votes[k]);
    } else {
      const bool is_real = tile.capsule[k] >= 0;
      float pose[16];
      float weight[16];
      load_matrix(work.poses + example * 4 * capsules + tile.capsule[k], capsules, is_real, pose);
      load_matrix(work.weights + Index{type} * 4 * children + child, children, child < children,
                  weight);
      make_votes(layer, work, child, pose, weight, tile.all_votes[k]);
    }
  }
  if constexpr (kIsBackward) {
    backward_step<Rule>(tile, parent, t);
  } else {
    forward_step<Rule>(tile, parent, t);
  }
}

// Call `visit(row, child)` for each window that holds a capsule, counted over the whole batch.
template <class Visit>
DEVICE void each_window(const Layer &layer, const Arrays &arrays, Index capsule, Visit visit) {
  if (capsule >= layer.examples * layer.capsules()) return;
  const auto types = static_cast<unsigned>(layer.types);
  const auto cells = static_cast<unsigned>(layer.cells);
  const auto slots = static_cast<int>(layer.slots);
  const unsigned cell = static_cast<unsigned>(capsule) / types;
  const unsigned type = static_cast<unsigned>(capsule) % types;
  const int32_t *positions = arrays.windows + cell % cells * slots;
  const Index first_row = cell / cells * layer.positions;
#pragma unroll 9
  for (int slot = 0; slot < slots; ++slot) {
    const int position = __ldg(positions + slot);
    if (position >= 0 && position < layer.positions) {
      visit(first_row + position, slot * types + type);
    }
  }
}

// In the kernels below, a block is a warp of capsules, by some threads that share their parents.
constexpr int kSharers = 16;

template <class Term, class Combine>
DEVICE float reduce_parents(const Layer &layer, const Arrays &arrays, const float *pairs,
                            float result, Term term, Combine combine) {
  __shared__ float parts[kSharers][kWarp];
  for (Index type = threadIdx.y; type < layer.parents; type += kSharers) {
    each_window(layer, arrays, Index{blockIdx.x} * kWarp + threadIdx.x, [&](Index row, int child) {
      const Index at = (row * layer.parents + type) * layer.children() + child;
      result = combine(result, term(__ldg(pairs + at)));
    });
  }
  __syncthreads();
  parts[threadIdx.y][threadIdx.x] = result;
  __syncthreads();
  result = parts[0][threadIdx.x];
  UNROLL for (int n = 1; n < kSharers; ++n) result = combine(result, parts[n][threadIdx.x]);
  return result;
}

// Find each child's largest score, and the total of the exponentials below it.
__global__ void normalise(const Layer layer, const Arrays arrays, const Work work, int t) {
  const float *scores = parent_at(layer, arrays, work, 0, 0).scores(t);
  const float top = reduce_parents(
      layer, arrays, scores, layer.leaky ? 0 : -kInfinity, [](float x) { return x; }, Max{});
  const float total =
      reduce_parents(layer, arrays, scores, 0, [&](float x) { return exp(x - top); }, Add{});
  const Index capsule = Index{blockIdx.x} * kWarp + threadIdx.x;
  const Index size = layer.capsules();
  if (threadIdx.y > 0 || capsule >= layer.examples * size) return;
  const bool is_real = arrays.log_first[capsule] != -kInfinity;
  float *kept = work.normalisers + (capsule / size * layer.last() + t - 1) * 2 * size;
  kept[capsule % size] = is_real ? -top : -kInfinity;
  kept[capsule % size + size] = is_real ? log(total + (layer.leaky ? exp(-top) : 0)) : 0;
}

// Add up a value per pair for each child. With no pairs, the sums are zeros.
__global__ void sum_over_parents(const Layer layer, const Arrays arrays, const float *pairs,
                                 float *sums) {
  const auto same = [](float x) { return x; };
  const float sum = pairs ? reduce_parents(layer, arrays, pairs, 0, same, Add{}) : 0;
  const Index capsule = Index{blockIdx.x} * kWarp + threadIdx.x;
  if (threadIdx.y == 0 && capsule < layer.examples * layer.capsules()) sums[capsule] = sum;
}

// Add what every iteration gives to the gradient of one pair's vote.
template <class Rule, bool kIsAligned>
DEVICE void add_vote_gradients(const Parent &parent, int child, const float *vote, float *d) {
  const Layer &layer = parent.layer;
  for (int t = layer.first(); t < layer.iterations; ++t) {
    const bool is_last = t == layer.last();
    const auto *coefficients = static_cast<const float *>(
        __builtin_assume_aligned(parent.gradient(t), kIsAligned ? 16 : 4));
    const float d_score = is_last ? 0 : __ldg(parent.d_scores(t + 1) + child);
    add_vote_gradient<Rule, 16>(coefficients, 16, is_last, __ldg(parent.weights(t) + child),
                                d_score, vote, d);
  }
}

// The gradient of given votes. A thread is one pair, and a block's pairs share their parent.
template <class Rule>
__global__ void given_gradients(const Layer layer, const Arrays arrays, const Work work) {
  const auto row = static_cast<int>(blockIdx.x / layer.parents);
  const auto type = static_cast<int>(blockIdx.x % layer.parents);
  const auto child = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x);
  if (child >= layer.children()) return;
  const Index at = vote_at(layer, row, child, type);
  float vote[16];
  float d[16] = {};
  const Parent parent = parent_at(layer, arrays, work, row, type);
  const auto types = static_cast<int>(layer.types);
  const auto position = static_cast<int>(row % layer.positions);
  load_vote(parent, child, capsule_of(layer, arrays, position, child / types, child % types), vote);
  add_vote_gradients<Rule, false>(parent, child, vote, d);
  if (layer.dim() == kBlock) {
    auto *to = reinterpret_cast<float4 *>(arrays.d_poses + at);
    UNROLL for (int p = 0; p < 4; ++p) to[p] = {d[4 * p], d[4 * p + 1], d[4 * p + 2], d[4 * p + 3]};
    return;
  }
  UNROLL for (int h = 0; h < kBlock; ++h) {
    if (h < layer.dim()) arrays.d_poses[at + h] = d[h];
  }
}

// From the votes' gradient to the poses' and the weights'. A thread keeps one pair's weights and
// their gradient while it goes through a share of the rows; the block sums over its parents.
template <class Rule>
__global__ void __launch_bounds__(kSide *kSide, 2)
    route_gradients(const Layer any_layer, const Arrays arrays, const Work work) {
  __shared__ float parts[2][kPoseGradient][kSide * kSide / kWarp][kSide];
  const Layer layer = with_constants<Rule>(any_layer);
  const auto children = static_cast<int>(layer.children());
  const auto capsules = static_cast<int>(layer.capsules());
  const auto positions = static_cast<unsigned>(layer.positions);
  const int child = blockIdx.x * kSide + threadIdx.x;
  const int type = blockIdx.y * kSide + threadIdx.y;
  const int slot = child / static_cast<int>(layer.types);
  const int child_type = child % static_cast<int>(layer.types);
  const bool exists = child < children && type < layer.parents;
  const Index matrix = Index{type} * 4 * children + child;
  float weight[16];
  float d_weight[16] = {};
  load_matrix(work.weights + matrix, children, exists, weight);

  const auto end = static_cast<int>((blockIdx.z + 1) * layer.rows() / gridDim.z);
  for (auto row = static_cast<int>(blockIdx.z * layer.rows() / gridDim.z); row < end; ++row) {
    float d_pose[kPoseGradient] = {};
    if (exists) {
      const Parent parent = parent_at(layer, arrays, work, row, type);
      const int capsule = capsule_of(layer, arrays, row % positions, slot, child_type);
      float pose[16];
      float votes[16];
      float d[16] = {};
      load_matrix(work.poses + Index{row / positions} * 4 * capsules + capsule, capsules,
                  capsule >= 0, pose);
      if (Rule::kUsesActivations) {
        d_pose[16] = __ldg(work.d_activations + parent.index() * children + child);
      }
      make_votes(layer, work, child, pose, weight, votes);
      add_vote_gradients<Rule, true>(parent, child, votes, d);
      UNROLL for (int n = 0; n < 64; ++n) {
        const int p = n / 16;
        const int q = n / 4 % 4;
        const int r = n % 4;
        d_pose[4 * p + q] = fma(d[4 * p + r], weight[4 * q + r], d_pose[4 * p + q]);
        d_weight[4 * q + r] = fma(d[4 * p + r], pose[4 * p + q], d_weight[4 * q + r]);
      }
    }
    // A warp holds two parents. Rows alternate between two buffers, to need one barrier each.
    auto &part = parts[row % 2];
    const bool is_upper = threadIdx.y % 2;
    UNROLL for (int n = 0; n < 8; ++n) {
      const float given = __shfl_xor_sync(kWholeWarp, is_upper ? d_pose[n] : d_pose[n + 8], kSide);
      part[n + 8 * is_upper][threadIdx.y / 2 ^ is_upper][threadIdx.x] =
          (is_upper ? d_pose[n + 8] : d_pose[n]) + given;
    }
    const float d_activation = d_pose[16] + __shfl_xor_sync(kWholeWarp, d_pose[16], kSide);
    if (!is_upper) part[16][threadIdx.y / 2][threadIdx.x] = d_activation;
    __syncthreads();
    float *d_patch = work.d_patches + (blockIdx.y * layer.rows() + row) * kPoseGradient * children;
    for (int n = threadIdx.y; n < kPoseGradient && child < children; n += kSide) {
      float sum = 0;
      UNROLL for (int w = 0; w < kSide / 2; ++w) sum += part[n][w ^ is_upper][threadIdx.x];
      d_patch[n * children + child] = sum;
    }
  }
  if (!exists) return;
  float4 *to = work.d_weights + blockIdx.z * layer.parents * 4 * children + matrix;
  UNROLL for (int q = 0; q < 4; ++q) {
    const float *d = d_weight + 4 * q;
    to[q * children] = {d[0], d[1], d[2], d[3]};
  }
}

// The last sums, each done by a share of the blocks: of the children's gradients over their
// windows, of the weights' over the splits, and of the parameters' over the rows.
constexpr int kSumThreads = kWarp * kPoseGradient;

DEVICE void sum_d_children(const Layer &layer, const Arrays &arrays, const Work &work,
                           Index block) {
  __shared__ float sums[kWarp][kPoseGradient];
  const Index first = block * kWarp;
  const unsigned entry = threadIdx.x / kWarp;
  float sum = 0;
  for (Index square = 0; square < divide_up(layer.parents, kSide); ++square) {
    each_window(layer, arrays, first + threadIdx.x % kWarp, [&](Index row, int child) {
      const Index patch = (square * layer.rows() + row) * kPoseGradient + entry;
      sum += __ldg(work.d_patches + patch * layer.children() + child);
    });
  }
  sums[threadIdx.x % kWarp][entry] = sum;
  __syncthreads();
  const unsigned own = entry < 16 ? threadIdx.x / 16 : threadIdx.x % kWarp;
  if (first + own >= layer.examples * layer.capsules()) return;
  if (entry < 16) {
    arrays.d_poses[first * 16 + threadIdx.x] = sums[own][threadIdx.x % 16];
  } else {
    arrays.d_activations[first + own] = sums[own][16];
  }
}

DEVICE void sum_d_weights(const Layer &layer, const Arrays &arrays, const Work &work, Index block) {
  const auto n = static_cast<unsigned>(block * kSumThreads + threadIdx.x);
  const auto own_weights = static_cast<unsigned>(layer.own_weights);
  const unsigned own = n / 4 % own_weights;
  const unsigned line = n / 4 / own_weights;  // A parent type, and a row of its matrices.
  if (line >= layer.parents * 4) return;
  const auto *from = reinterpret_cast<const float *>(work.d_weights + line * layer.children());
  const Index stride = layer.parents * layer.children() * 16;
  float sum = 0;
  for (Index child = own; child < layer.children(); child += own_weights) {
#pragma unroll 8
    for (int split = 0; split < work.splits; ++split) {
      sum += __ldg(from + split * stride + child * 4 + n % 4);
    }
  }
  arrays.d_kernel[(own * layer.parents + line / 4) * 16 + line % 4 * 4 + n % 4] = sum;
}

DEVICE void sum_d_params(const Layer &layer, const Arrays &arrays, const Work &work, Index block) {
  __shared__ float sums[kSumThreads];
  const auto t = static_cast<int>(block / layer.parents);
  const auto type = static_cast<int>(block % layer.parents);
  const int size = layer.param_size();
  const int width = size <= 4 ? 4 : kBlock;  // The threads that share a row.
  const auto n = static_cast<int>(threadIdx.x);
  const bool has_terms = t >= layer.first() && n % width < size;
  float sum = 0;
#pragma unroll 4
  for (int row = n / width; has_terms && row < layer.rows(); row += kSumThreads / width) {
    const float *gradient = parent_at(layer, arrays, work, row, type).gradient(t);
    sum += __ldg(gradient + layer.coefficients_size() + n % width);
  }
  sums[n] = sum;
  __syncthreads();
  if (n >= kWarp) return;
  UNROLL for (int warp = 1; warp < kSumThreads / kWarp; ++warp) sum += sums[warp * kWarp + n];
  for (int gap = width; gap < kWarp; gap *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, gap);
  if (n < size) arrays.d_params[block * size + n] = sum;
}

__global__ void __launch_bounds__(kSumThreads)
    sum_gradients(const Layer layer, const Arrays arrays, const Work work, Index weight_blocks) {
  const Index block = blockIdx.x - layer.iterations * layer.parents;
  if (block < 0) {
    sum_d_params(layer, arrays, work, blockIdx.x);
  } else if (block < weight_blocks) {
    sum_d_weights(layer, arrays, work, block);
  } else {
    sum_d_children(layer, arrays, work, block - weight_blocks);
  }
}

}  // namespace capsjax
