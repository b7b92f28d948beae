// The kernel's entry point on an NVIDIA GPU: one launch for each stage of each iteration.

#include <algorithm>

#include "call.h"
#include "cuda_kernels.h"
#include "dynamic.h"
#include "em.h"

namespace capsjax {
namespace {

constexpr int kMostPerThread = 9;
constexpr int kShapeBit = 8;  // From this bit on, the attribute `options` holds a launch shape.

// Enough blocks to fill a large card. It is fixed, so that sums have one order on every card.
int splits_of(const Layer &layer) {
  const Index squares = divide_up(layer.children(), kSide) * divide_up(layer.parents, kSide);
  return static_cast<int>(std::clamp<Index>(264 / squares, 1, std::max<Index>(layer.rows(), 1)));
}

// Cut the working arrays out of `scratch`, and count the floats that they take.
template <class Rule>
std::pair<Work, Index> lay_out(const Layer &layer, const Arrays &arrays, bool is_backward,
                               void *scratch) {
  Index used = 0;
  const auto take = [&](Index floats) {
    float *start = scratch ? static_cast<float *>(scratch) + used : nullptr;
    used += divide_up(floats, 64) * 64;
    return start;
  };
  const auto take_matrices = [&](Index count) {
    return reinterpret_cast<float4 *>(take(16 * count));
  };
  const Index capsules = layer.examples * layer.capsules();
  const Index parents = layer.rows() * layer.parents;
  const Index pairs = parents * layer.children();
  Work work{};
  const bool makes_votes = layer.source != kGiven;
  if (makes_votes) {
    work.weights = take_matrices(layer.parents * layer.children());
    work.offsets = take_matrices(layer.children());
    if (!arrays.offsets) work.offsets = nullptr;
    work.poses = take_matrices(capsules);
  }
  work.log_activations = take(capsules);
  work.records = arrays.records;
  work.normalisers = arrays.normalisers;
  if (is_backward) {
    work.pull = take(capsules);
    work.pairs = take(layer.backward_arrays() * pairs);
    work.pair_stride = pairs;
    work.gradients = take(parents * layer.iterations * layer.gradient_size());
    work.d_activations = take(Rule::kUsesActivations ? pairs : 0);
  } else {
    work.pairs = take(pairs);
    if (!work.records) work.records = take(parents * layer.iterations * layer.record_size());
    if (!work.normalisers) work.normalisers = take(capsules * layer.last() * 2);
  }
  if (is_backward && makes_votes) {
    work.d_patches =
        take(divide_up(layer.parents, kSide) * layer.rows() * kPoseGradient * layer.children());
    work.splits = splits_of(layer);
    work.d_weights = take_matrices(work.splits * layer.parents * layer.children());
  }
  return {work, used};
}

// The launches of one group of a call.
template <class Rule>
struct Launcher {
  const Layer &layer;
  const Arrays &arrays;
  const Work &work;
  cudaStream_t stream;
  int shape;  // The least children per thread. With 0, a block gets as few warps as it can.

  void forward() const {
    prepare();
    for (int t = 0; t < layer.iterations && layer.examples > 0; ++t) {
      if (t > 0) launch(normalise, child_blocks(), {kWarp, kSharers}, work, t);
      step<false>(t);
    }
  }

  void backward() const {
    prepare();
    for (int t = layer.last(); t >= layer.first() && layer.examples > 0; --t) {
      // This is `Parent::d_scores(t + 1)` of the first parent.
      if (t < layer.last()) sum_pairs(work.pairs + (3 * t + 1) * work.pair_stride, work.pull);
      step<true>(t);
    }
    const Index param_blocks = layer.iterations * layer.parents;
    if (is_given()) {
      const dim3 pairs(layer.rows() * layer.parents, divide_up(layer.children(), 2 * kWarp));
      launch(given_gradients<Rule>, pairs, 2 * kWarp, work);
      sum_pairs(Rule::kUsesActivations ? work.d_activations : nullptr, arrays.d_activations);
      return launch(sum_gradients, param_blocks, kSumThreads, work, Index{0});
    }
    const dim3 squares(divide_up(layer.children(), kSide), divide_up(layer.parents, kSide),
                       work.splits);
    launch(route_gradients<Rule>, squares, {kSide, kSide}, work);
    const Index weight_blocks = divide_up(layer.own_weights * layer.parents * 16, kSumThreads);
    launch(sum_gradients, param_blocks + weight_blocks + child_blocks(), kSumThreads, work,
           weight_blocks);
  }

  bool is_given() const { return layer.source == kGiven; }
  Index child_blocks() const { return divide_up(layer.examples * layer.capsules(), kWarp); }
  Index threads(int count) const { return divide_up(layer.children(), count * kWarp) * kWarp; }

  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, dim3 blocks, dim3 threads, Arguments... arguments) const {
    cudaLaunchConfig_t config{};
    config.gridDim = blocks;
    config.blockDim = threads;
    config.stream = stream;
    if (blocks.x > 0) cudaLaunchKernelEx(&config, kernel, layer, arrays, arguments...);
  }

  void prepare() const {
    const Index capsules = layer.examples * layer.capsules();
    const Index matrices = std::max(capsules, layer.parents * layer.children());
    launch(pack, divide_up(is_given() ? capsules : 4 * matrices, 256), 256, work);
  }

  void sum_pairs(const float *pairs, float *sums) const {
    launch(sum_over_parents, child_blocks(), {kWarp, kSharers}, pairs, sums);
  }

  template <bool kIsBackward>
  void step(int t) const {
    const auto suits = [&](int count) {
      const bool is_wanted = shape > 0 ? count >= shape : threads(count) == threads(5);
      return is_wanted && threads(count) <= kMostThreads;
    };
    if (suits(1)) return step<1, kIsBackward>(t);
    if (suits(3)) return step<3, kIsBackward>(t);
    if (suits(5)) return step<5, kIsBackward>(t);
    step<kMostPerThread, kIsBackward>(t);
  }

  template <int kCount, bool kIsBackward>
  void step(int t) const {
    const auto kernel = is_given() ? route_step<Rule, true, kCount, kIsBackward>
                                   : route_step<Rule, false, kCount, kIsBackward>;
    launch(kernel, layer.rows() * layer.parents, threads(kCount), work, t);
  }
};

using GpuRules = Rules<Dynamic, Em>;

template <class Rule>
void route_by(const Call &call, cudaStream_t stream, int shape) {
  const Layer &layer = call.layer;
  if (layer.source == kGiven) {
    require(layer.dim() <= kBlock && layer.in_columns == layer.parents * layer.dim(),
            "shared votes, or votes of so many entries, on a GPU");
  } else {
    require(layer.pose_rows == 4 && layer.in_columns == 4 && layer.out_columns == 4,
            "poses other than 4x4 on a GPU");
  }
  require(layer.children() <= kMostPerThread * kMostThreads, "so many children on a GPU");
  require(
      std::max(layer.rows() * layer.parents, layer.examples * layer.capsules()) < Index{1} << 28,
      "so large a batch on a GPU");
  for (Index group = 0; group < call.groups; ++group) {
    const Arrays arrays = call.arrays(group);
    const auto [work, size] = lay_out<Rule>(layer, arrays, call.is_backward, call.scratch);
    require(size <= call.scratch_size, "so small a scratch buffer");
    const Launcher<Rule> launcher{layer, arrays, work, stream, shape};
    call.is_backward ? launcher.backward() : launcher.forward();
  }
  if (const cudaError_t error = cudaGetLastError()) {
    throw std::runtime_error(std::string("capsjax's kernel: ") + cudaGetErrorString(error));
  }
}

ffi::Error route(cudaStream_t stream, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                 int64_t rule, int64_t source, int64_t options) {
  return reporting_errors([&] {
    GpuRules::with(rule, [&](auto chosen) {
      const Call call(chosen, arguments, results, source, options);
      route_by<decltype(chosen)>(call, stream, static_cast<int>(options >> kShapeBit));
    });
  });
}

}  // namespace
}  // namespace capsjax

XLA_FFI_DEFINE_HANDLER_SYMBOL(capsjax_route, capsjax::route,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<cudaStream_t>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<int64_t>("rule")
                                  .Attr<int64_t>("source")
                                  .Attr<int64_t>("options"),
                              {xla::ffi::Traits::kCmdBufferCompatible});

// The floats of scratch that a call needs, for the sizes that open `Layer`.
EXPORT int64_t capsjax_scratch_size(const int64_t *sizes, int iterations, int rule, int source,
                                    int dim, bool is_backward) {
  capsjax::Layer layer{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4],  sizes[5],
                       1,        1,        1,        dim,      iterations};
  layer.source = static_cast<capsjax::Source>(source);
  int64_t floats = 0;
  capsjax::GpuRules::with(rule, [&](auto chosen) {
    layer.sizes = chosen.sizes(layer);
    floats = capsjax::lay_out<decltype(chosen)>(layer, {}, is_backward, nullptr).second;
  });
  return floats;
}
