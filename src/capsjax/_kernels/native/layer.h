// One routed layer as the kernel sees it: its sizes, its arrays, and one parent's share of them.
//
// N positions each route I children to J parents. A row is one position of one example, and a
// pair is one child of one parent. `_routing.py` gives the shape of every array.
#pragma once

#include <cstdint>
#include <limits>

#ifdef __CUDACC__
#define INLINE __host__ __device__ __forceinline__
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define EACH_VECTOR _Pragma("unroll")  // A GPU keeps the votes in registers.
#else
#define INLINE inline __attribute__((always_inline))
#define DEVICE INLINE
#define UNROLL _Pragma("GCC unroll 16")
#define EACH_VECTOR
#endif

namespace capsjax {

using Index = int64_t;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

INLINE constexpr Index divide_up(Index x, Index y) { return (x + y - 1) / y; }

// Where a CPU gets the votes from: it makes them again in each pass, it makes them once, or they
// stand in the place of the children's poses.
enum Source { kRemade, kStored, kGiven };

// The floats that a rule has per parent and iteration.
struct RuleSizes {
  Index params;
  int record;        // What a forward pass leaves.
  int coefficients;  // What a backward pass makes the votes' gradient from.
};

struct Layer {
  Index examples, positions, slots, cells, types, parents;
  Index own_weights;  // The children with a kernel of their own; the others repeat them.
  int pose_rows, in_columns, out_columns, iterations;
  bool leaky, relative_cost, relative_beta, stop_gradient, bfloat16;
  bool accumulates;  // Whether an iteration adds to the last one's scores or replaces them.
  Source source;
  RuleSizes sizes;

  INLINE Index rows() const { return examples * positions; }
  INLINE Index children() const { return slots * types; }  // Of one parent.
  INLINE Index capsules() const { return cells * types; }  // Of one example's input.
  // The axes of an example's poses. Given votes have one for each child of each position.
  INLINE Index pose_cells() const { return source == kGiven ? positions : cells; }
  INLINE Index pose_types() const { return source == kGiven ? children() : types; }
  INLINE Index example_size() const { return pose_cells() * pose_types() * pose_size(); }
  INLINE int dim() const { return pose_rows * out_columns; }
  INLINE int padded_dim() const { return static_cast<int>(divide_up(dim(), 16) * 16); }
  INLINE int pose_size() const { return pose_rows * in_columns; }
  INLINE int weight_size() const { return in_columns * out_columns; }
  INLINE int last() const { return iterations - 1; }
  // The earliest iteration that a gradient reaches.
  INLINE int first() const { return stop_gradient ? last() : 0; }

  INLINE Index param_size() const { return sizes.params; }
  INLINE int record_size() const { return sizes.record; }
  INLINE int coefficients_size() const { return sizes.coefficients; }
  // The coefficients, followed by the parameters' gradient.
  INLINE Index gradient_size() const { return coefficients_size() + param_size(); }
  // The arrays of one value per pair that a backward pass works in.
  INLINE int backward_arrays() const { return 3 * iterations - 2; }
};

// A null pointer is an array that the caller does not want or does not have.
struct Arrays {
  const float *kernel, *params, *offsets;
  const int32_t *cells;    // [positions, slots]; out of range for padding.
  const int32_t *windows;  // [cells, slots]: the position with that cell in that slot, likewise.
  const float *poses, *activations, *log_first, *scales;
  const float *parent_mask, *first_logits;
  // A forward pass writes these, and a backward pass reads their cotangents.
  float *out_poses, *out_logits, *out_variances, *out_couplings;
  // A forward pass writes these, and a backward pass reads them.
  float *records, *normalisers;
  float *d_kernel, *d_params, *d_poses, *d_activations, *d_first_logits;
};

// The values per child that a step reads, with what stands in a slot that is padding.
enum Field { kActivation, kLogActivation, kShift, kLogTotal, kPull, kFields };
INLINE constexpr float padding_of(int field) { return field == kShift ? -kInfinity : 0; }

// One parent of one row.
struct Parent {
  const Layer &layer;
  const Arrays &arrays;
  Index row, type;
  float *records, *gradients;  // This parent's, for all iterations.
  float *pairs;                // This parent's part of the first array of pairs.
  Index pair_stride;           // To the next array; 0 in a forward pass, which needs only one.

  INLINE Index index() const { return row * layer.parents + type; }
  INLINE bool is_masked() const { return arrays.parent_mask && arrays.parent_mask[index()] == 0; }
  INLINE float scale() const { return arrays.scales[row]; }
  INLINE const float *params(int t) const {
    return arrays.params + (t * layer.parents + type) * layer.param_size();
  }
  INLINE float *record(int t) const { return records + Index{t} * layer.record_size(); }
  INLINE float *gradient(int t) const { return gradients + Index{t} * layer.gradient_size(); }

  // The weights that iteration t gives the votes; the scores that it normalises, which the
  // backward pass replaces by the couplings; and the scores' cotangent. Iteration 0 has no scores.
  INLINE float *weights(int t) const { return pairs + 3 * pair_stride * t; }
  INLINE float *scores(int t) const { return weights(t) - pair_stride; }
  INLINE float *d_scores(int t) const { return weights(t) - 2 * pair_stride; }
};

}  // namespace capsjax
