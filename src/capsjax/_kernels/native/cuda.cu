// The kernel's entry point on an NVIDIA GPU: one launch for each stage of each iteration.

#include <algorithm>

#include "call.h"
#include "cuda_kernels.h"
#include "dynamic.h"
#include "em.h"

namespace capsjax {
namespace {

constexpr int kMostPerThread = 9;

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
  work.weights = take_matrices(layer.parents * layer.children());
  work.offsets = take_matrices(layer.children());
  if (!arrays.offsets) work.offsets = nullptr;
  work.poses = take_matrices(capsules);
  work.log_activations = take(capsules);
  work.records = arrays.records;
  work.normalisers = arrays.normalisers;
  if (is_backward) {
    work.pull = take(capsules);
    work.pairs = take(layer.backward_arrays() * pairs);
    work.pair_stride = pairs;
    work.gradients = take(parents * layer.iterations * layer.gradient_size());
    work.d_activations = take(Rule::kUsesActivations ? pairs : 0);
    work.d_patches =
        take(divide_up(layer.parents, kSide) * layer.rows() * kPoseGradient * layer.children());
    work.splits = splits_of(layer);
    work.d_weights = take_matrices(work.splits * layer.parents * layer.children());
  } else {
    work.pairs = take(pairs);
    if (!work.records) work.records = take(parents * layer.iterations * layer.record_size());
    if (!work.normalisers) work.normalisers = take(capsules * layer.last() * 2);
  }
  return {work, used};
}

template <class Rule, bool kIsBackward>
void launch_step(const Layer &layer, const Arrays &arrays, const Work &work, int t,
                 cudaStream_t stream) {
  const auto threads = [&](int count) {
    return divide_up(layer.children(), count * kWarp) * kWarp;
  };
  auto kernel = route_step<Rule, kMostPerThread, kIsBackward>;
  int count = kMostPerThread;
  if (threads(3) == threads(5)) {
    kernel = route_step<Rule, 3, kIsBackward>, count = 3;
  } else if (threads(5) <= kMostThreads) {
    kernel = route_step<Rule, 5, kIsBackward>, count = 5;
  }
  kernel<<<layer.rows() * layer.parents, threads(count), 0, stream>>>(layer, arrays, work, t);
}

template <class Rule>
void launch(const Layer &layer, const Arrays &arrays, const Work &work, bool is_backward,
            cudaStream_t stream) {
  const Index capsules = layer.examples * layer.capsules();
  const Index child_blocks = divide_up(capsules, kWarp);
  const dim3 sharers(kWarp, kSharers);
  const Index matrices = std::max(capsules, layer.parents * layer.children());
  pack<<<divide_up(4 * matrices, 256), 256, 0, stream>>>(layer, arrays, work);
  if (!is_backward) {
    for (int t = 0; t < layer.iterations && layer.examples > 0; ++t) {
      if (t > 0) normalise<<<child_blocks, sharers, 0, stream>>>(layer, arrays, work, t);
      launch_step<Rule, false>(layer, arrays, work, t, stream);
    }
    return;
  }
  for (int t = layer.last(); t >= layer.first() && layer.examples > 0; --t) {
    if (t < layer.last())
      sum_pull<<<child_blocks, sharers, 0, stream>>>(layer, arrays, work, t + 1);
    launch_step<Rule, true>(layer, arrays, work, t, stream);
  }
  const dim3 squares(divide_up(layer.children(), kSide), divide_up(layer.parents, kSide),
                     work.splits);
  route_gradients<Rule><<<squares, dim3(kSide, kSide), 0, stream>>>(layer, arrays, work);
  const Index weight_blocks = divide_up(layer.own_weights * layer.parents * 16, kSumThreads);
  const Index blocks = layer.iterations * layer.parents + weight_blocks + child_blocks;
  sum_gradients<<<blocks, kSumThreads, 0, stream>>>(layer, arrays, work, weight_blocks);
}

using GpuRules = Rules<Dynamic, Em>;

template <class Rule>
void route_by(const Call &call, cudaStream_t stream) {
  const Layer &layer = call.layer;
  require(layer.source == kRemade, "stored or given votes on a GPU");
  require(layer.pose_rows == 4 && layer.in_columns == 4 && layer.out_columns == 4,
          "poses other than 4x4 on a GPU");
  require(layer.children() <= kMostPerThread * kMostThreads, "so many children on a GPU");
  require(
      std::max(layer.rows() * layer.parents, layer.examples * layer.capsules()) < Index{1} << 28,
      "so large a batch on a GPU");
  for (Index group = 0; group < call.groups; ++group) {
    const Arrays arrays = call.arrays(group);
    const auto [work, size] = lay_out<Rule>(layer, arrays, call.is_backward, call.scratch);
    require(size <= call.scratch_size, "so small a scratch buffer");
    launch<Rule>(layer, arrays, work, call.is_backward, stream);
  }
  if (const cudaError_t error = cudaGetLastError()) {
    throw std::runtime_error(std::string("capsjax's kernel: ") + cudaGetErrorString(error));
  }
}

ffi::Error route(cudaStream_t stream, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                 int64_t rule, int64_t source, int64_t options) {
  return reporting_errors([&] {
    GpuRules::with(rule, [&](auto chosen) {
      route_by<decltype(chosen)>(Call(chosen, arguments, results, source, options), stream);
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
EXPORT int64_t capsjax_scratch_size(const int64_t *sizes, int iterations, int rule,
                                    bool is_backward) {
  capsjax::Layer layer{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4],  sizes[5],
                       1,        4,        4,        4,        iterations};
  int64_t floats = 0;
  capsjax::GpuRules::with(rule, [&](auto chosen) {
    layer.sizes = chosen.sizes(layer);
    floats = capsjax::lay_out<decltype(chosen)>(layer, {}, is_backward, nullptr).second;
  });
  return floats;
}
