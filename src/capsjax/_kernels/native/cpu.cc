// The kernel's entry points on a CPU. They are compiled once for each instruction set.

#include "call.h"
#include "cpu_convolution.h"
#include "cpu_factored_rows.h"
#include "cpu_given_rows.h"
#include "cpu_router.h"
#include "cpu_sweep.h"
// The rules are written for any processor's vectors, so they come after this one's.
#include "attention.h"
#include "dynamic.h"
#include "em.h"
#include "heinsen.h"
#include "primed.h"
#include "variational.h"

namespace capsjax {
namespace {

constexpr int kUsualDim = 16;

template <class Rule>
auto router_for(const Call &call) {
  const Layer &layer = call.layer;
  if (!call.lanes_are_rows) {
    return layer.dim() == kUsualDim ? route_layer<Rule, kUsualDim> : route_layer<Rule, 0>;
  }
  decltype(&route_layer<Rule, 0>) router = nullptr;
  if constexpr (std::is_same_v<Rule, Dynamic>) {
    if (layer.source != kGiven && !call.arrays(0).offsets) router = route_rows<FactoredRows>;
  }
  if constexpr (std::is_same_v<Rule, Dynamic> || std::is_same_v<Rule, Em>) {
    const bool has_own_votes = layer.in_columns == layer.parents * layer.dim();
    if (layer.source == kGiven && has_own_votes) router = route_rows<GivenRows<Rule>>;
  }
  require(router && layer.positions * layer.slots * layer.cells == 1, "rows in the lanes");
  return router;
}

ffi::Error route(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                 int64_t rule, int64_t source, int64_t options) {
  return reporting_errors([&] {
    Rules<Dynamic, Em, SelfAttention, Primed, Variational, Heinsen>::with(rule, [&](auto chosen) {
      using Rule = decltype(chosen);
      const Call call(chosen, arguments, results, source, options);
      const Layer &layer = call.layer;
      const auto run = router_for<Rule>(call);
      each_group(&pool, call.groups, layer.examples, [&](Index group, ffi::ThreadPool *threads) {
        run(layer, call.arrays(group), call.is_backward, threads);
      });
    });
  });
}

ffi::Error sweep(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                 bool has_gradients) {
  return reporting_errors([&] {
    const Buffers buffers(arguments, results, has_gradients ? 13 : 11);
    Layer layer = layer_of(buffers, kRemade);
    layer.iterations = 1;
    const Index groups = buffers.shape_of(2, 5, "kernel")[0];
    const auto read = [&](Index group) {
      return Sweep({buffers, groups, group}, layer, has_gradients);
    };
    read(0);  // So that no thread meets an error.
    const auto run = layer.dim() == kUsualDim ? sweep_layer<kUsualDim> : sweep_layer<0>;
    each_group(&pool, groups, layer.examples, [&](Index group, ffi::ThreadPool *threads) {
      run(layer, read(group), has_gradients, threads);
    });
  });
}

ffi::Error convolve(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                    bool is_gradient) {
  return reporting_errors([&] {
    const Buffers buffers(arguments, results, 6);
    const Convolution convolution(buffers, is_gradient);
    each_group(&pool, convolution.groups, convolution.examples,
               [&](Index group, ffi::ThreadPool *threads) { convolution.run(group, threads); });
  });
}

auto binding() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets(); }

}  // namespace
}  // namespace capsjax

EXPORT XLA_FFI_Error *capsjax_sweep(XLA_FFI_CallFrame *);
EXPORT XLA_FFI_Error *capsjax_convolve(XLA_FFI_CallFrame *);

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    capsjax_route, capsjax::route,
    capsjax::binding().Attr<int64_t>("rule").Attr<int64_t>("source").Attr<int64_t>("options"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(capsjax_sweep, capsjax::sweep,
                              capsjax::binding().Attr<bool>("has_gradients"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(capsjax_convolve, capsjax::convolve,
                              capsjax::binding().Attr<bool>("is_gradient"));

// The most working memory that has been held at once since this was last asked.
EXPORT int64_t capsjax_most_bytes() { return capsjax::most_bytes_held.exchange(0); }

// The floats in the widest vector that this processor can use. Ask the baseline's library.
EXPORT int capsjax_widest() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) return 16;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
  return 4;
}
