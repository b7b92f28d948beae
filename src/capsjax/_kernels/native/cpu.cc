// The kernel's entry point on a CPU. It is compiled once for each instruction set.

#include "call.h"
#include "cpu_threads.h"
#include "cpu_worker.h"
#include "dynamic.h"
#include "em.h"

namespace capsjax {
namespace {

// Call `visit(packed, natural)` with the places of each child's matrix for one parent type. Its
// entries are a vector apart in the first array, and adjacent in the second.
template <class Visit>
void each_matrix(const Plan &plan, Index type, Visit visit) {
  const Layer &layer = plan.layer;
  for (Index child = 0, own = 0; child < layer.children(); ++child) {
    const Index vector = type * plan.parent_weights + child / kWidth * layer.weight_size();
    visit(vector * kWidth + child % kWidth, (own * layer.parents + type) * layer.weight_size());
    own = own + 1 == layer.own_weights ? 0 : own + 1;
  }
}

void pack(const Plan &plan, ffi::ThreadPool *pool) {
  const Layer &layer = plan.layer;
  const Index size = layer.weight_size();
  share_out(pool, layer.parents, [&] {
    return [&](Index type) {
      std::fill_n(plan.weights.get((type + 1) * plan.parent_weights - size), size, Lanes{});
      each_matrix(plan, type, [&](Index packed, Index natural) {
        float *to = plan.weights.floats() + packed;
        for (Index n = 0; n < size; ++n) to[n * kWidth] = plan.arrays.kernel[natural + n];
      });
    };
  });
  plan.offsets.fill(0);
  for (Index child = 0; plan.arrays.offsets && child < layer.children(); ++child) {
    Lanes *to = plan.offsets.get(child / kWidth * (plan.tile_size / plan.vectors));
    const float *from = plan.arrays.offsets + child * layer.dim();
    for (int h = 0; h < layer.dim(); ++h) to[h][child % kWidth] = from[h];
  }
}

template <class Worker>
void forward(const Plan &plan, ffi::ThreadPool *pool) {
  share_out(pool, plan.tasks, [&] {
    return [worker = std::make_unique<Worker>(plan, false)](Index task) { worker->forward(task); };
  });
}

template <class Worker>
void backward(const Plan &plan, ffi::ThreadPool *pool) {
  const Layer &layer = plan.layer;
  const Arrays &arrays = plan.arrays;
  OrderedSum sum(plan.gradient_size, plan.tasks);
  share_out(pool, plan.tasks, [&] {
    return [&, worker = std::make_unique<Worker>(plan, true)](Index task) {
      sum.add(task, worker->backward(task));
    };
  });
  const Vectors &total = sum.total();
  std::copy_n(total.floats() + plan.weights.size() * kWidth, plan.params_size, arrays.d_params);
  const Index size = layer.weight_size();
  std::fill_n(arrays.d_kernel, layer.own_weights * layer.parents * size, 0.0F);
  share_out(pool, layer.parents, [&] {
    return [&](Index type) {
      each_matrix(plan, type, [&](Index packed, Index natural) {
        const float *from = total.floats() + packed;
        for (Index n = 0; n < size; ++n) arrays.d_kernel[natural + n] += from[n * kWidth];
      });
    };
  });
}

template <class Rule>
auto pass_of(const Call &call) {
  using Usual = Worker<Rule, 16>;
  using Any = Worker<Rule, 0>;
  if (call.layer.dim() == 16) return call.is_backward ? backward<Usual> : forward<Usual>;
  return call.is_backward ? backward<Any> : forward<Any>;
}

ffi::Error route(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                 int64_t options) {
  return reporting_errors([&] {
    const Call call(arguments, results, options);
    const auto pass = call.layer.is_em ? pass_of<Em>(call) : pass_of<Dynamic>(call);
    // The threads share whichever there are more of: groups, or the examples of each.
    const bool by_groups = call.groups > call.layer.examples;
    share_out(by_groups ? &pool : nullptr, call.groups, [&] {
      return [&](Index group) {
        const Arrays arrays = call.arrays(group);
        const Plan plan{call.layer, arrays};
        pack(plan, by_groups ? nullptr : &pool);
        pass(plan, by_groups ? nullptr : &pool);
      };
    });
  });
}

}  // namespace
}  // namespace capsjax

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    capsjax_route, capsjax::route,
    xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<int64_t>(
        "options"));

// The floats in the widest vector that this processor can use. Ask the baseline's library.
EXPORT int capsjax_widest() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) return 16;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
  return 4;
}
