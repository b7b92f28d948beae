// The buffers of a call that routes a layer. `_routing.py` makes them.
#pragma once

#include <type_traits>

#include "buffers.h"

namespace capsjax {

struct Primed;

// The bits of the attribute `options`.
enum Option {
  kAccumulates,
  kLeaky,
  kRelativeCost,
  kRelativeBeta,
  kStopGradient,
  kBfloat16,
  kIsBackward,
  kLanesAreRows
};

// The rules that a library knows, in the order of `RULES` in `_routing.py`.
template <class... Known>
struct Rules {
  template <class Visit>
  static void with(Index number, Visit visit) {
    require(number >= 0 && number < Index{sizeof...(Known)}, "that rule");
    ((number-- == 0 ? visit(Known()) : void()), ...);
  }
};

// The sizes that follow from the first buffers of a call: the tables, the kernel and the poses.
inline Layer layer_of(const Buffers &buffers, Source source) {
  const auto cells = buffers.shape_of(0, 2, "cells");
  const auto kernel = buffers.shape_of(2, 5, "kernel");
  const auto poses = buffers.shape_of(3, 6, "poses");
  Layer layer{};
  layer.examples = poses[1];
  layer.positions = positive(cells[0]);
  layer.slots = positive(cells[1]);
  layer.cells = positive(poses[2]);
  layer.types = positive(poses[3]);
  layer.parents = positive(kernel[2]);
  layer.own_weights = kernel[1];
  layer.pose_rows = small(poses[4]);
  layer.in_columns = small(poses[5]);
  layer.out_columns = small(kernel[4]);
  layer.source = source;
  small(Index{layer.pose_rows} * std::max(layer.in_columns, layer.out_columns));
  if (source == kGiven) {
    layer.cells = positive(buffers.shape_of(1, 2, "windows")[0]);
    layer.types = positive(poses[3] / layer.slots);
    require(
        layer.own_weights == 0 && layer.pose_rows == 1 &&
            (layer.in_columns == layer.parents * layer.dim() || layer.in_columns == layer.dim()),
        "those votes");
  } else {
    small(Index{layer.in_columns} * layer.out_columns);
    require(layer.own_weights > 0 && layer.children() % layer.own_weights == 0, "kernel");
  }
  return layer;
}

inline void read_layer(Buffers::Reader &read, const Layer &l, Arrays &arrays) {
  arrays.cells = read.table("cells", {l.positions, l.slots});
  arrays.windows = read.table("windows", {l.cells, l.slots});
  arrays.kernel = read.floats("kernel", {l.own_weights, l.parents, l.in_columns, l.out_columns});
  arrays.poses =
      read.floats("poses", {l.examples, l.pose_cells(), l.pose_types(), l.pose_rows, l.in_columns});
}

inline void read_gradients(Buffers::Reader &read, const Layer &l, Arrays &arrays) {
  arrays.d_kernel =
      read.floats("the kernel's gradient", {l.own_weights, l.parents, l.in_columns, l.out_columns});
  arrays.d_poses = read.floats("the poses' gradient", {l.examples, l.pose_cells(), l.pose_types(),
                                                       l.pose_rows, l.in_columns});
}

class Call {
 public:
  const bool is_backward, lanes_are_rows;
  Layer layer{};
  Index groups;
  void *scratch;
  Index scratch_size;  // In floats.

  template <class Rule>
  Call(Rule /*rule*/, ffi::RemainingArgs arguments, ffi::RemainingRets results, int64_t source,
       int64_t options)
      : is_backward(has(options, kIsBackward)),
        lanes_are_rows(has(options, kLanesAreRows)),
        buffers_(arguments, results, is_backward ? 23 : 18),
        needs_logits_(Rule::kUsesActivations),
        needs_first_logits_(std::is_same_v<Rule, Primed>) {
    require(source >= kRemade && source <= kGiven, "that source of votes");
    layer = layer_of(buffers_, static_cast<Source>(source));
    const auto params = buffers_.shape_of(4, 4, "params");
    groups = params[0];
    layer.iterations = small(params[1]);
    layer.leaky = has(options, kLeaky);
    layer.relative_cost = has(options, kRelativeCost);
    layer.relative_beta = has(options, kRelativeBeta);
    layer.stop_gradient = has(options, kStopGradient);
    layer.bfloat16 = has(options, kBfloat16);
    layer.accumulates = has(options, kAccumulates);
    layer.sizes = Rule::sizes(layer);
    arrays(0);  // So that no thread meets an error.
    require(buffers_.last().element_type() == ffi::F32, "scratch");
    scratch = buffers_.last().untyped_data();
    scratch_size = static_cast<Index>(buffers_.last().element_count());
  }

  Arrays arrays(Index group) const {
    constexpr auto kOptional = Buffers::kOptional;
    const Layer &l = layer;
    const Index batch = l.examples;
    const Buffers::Shape params = {l.iterations, l.parents, l.param_size()};
    const Buffers::Shape children = {batch, l.cells, l.types};
    const Buffers::Shape parents = {batch, l.positions, l.parents, l.dim()};
    const Buffers::Shape pairs = {batch, l.positions, l.parents, l.children()};
    const auto kept = is_backward && !lanes_are_rows ? Buffers::kRequired : kOptional;
    Buffers::Reader read(buffers_, groups, group);
    Arrays a{};
    read_layer(read, l, a);
    a.params = read.floats("params", params);
    a.offsets = read.floats("offsets", {l.children(), l.dim()}, kOptional);
    a.activations = read.floats("activations", children);
    a.log_first = read.floats("log_first", children);
    a.scales = read.floats("scales", {batch, l.positions});
    a.parent_mask = read.floats("parent_mask", {batch, l.positions, l.parents}, kOptional);
    const auto logits = needs_first_logits_ ? Buffers::kRequired : kOptional;
    a.first_logits = read.floats("first_logits", pairs, logits);
    a.out_poses = read.floats("the parents' poses", parents);
    a.out_logits = read.floats("logits", {batch, l.positions, l.parents},
                               needs_logits_ ? Buffers::kRequired : kOptional);
    a.out_variances = read.floats("variances", parents, kOptional);
    a.out_couplings = read.floats("couplings", pairs, kOptional);
    a.records = read.floats("records",
                            {batch, l.positions, l.parents, l.iterations, l.record_size()}, kept);
    a.normalisers = read.floats("normalisers", {batch, l.last(), 2, l.capsules()}, kept);
    if (!is_backward) return a;
    read_gradients(read, l, a);
    a.d_params = read.floats("the parameters' gradient", params);
    a.d_activations = read.floats("the activations' gradient", children);
    a.d_first_logits = read.floats("the first logits' gradient", pairs, logits);
    return a;
  }

 private:
  static bool has(int64_t options, Option option) { return (options >> option & 1) != 0; }

  Buffers buffers_;
  bool needs_logits_, needs_first_logits_;
};

}  // namespace capsjax

EXPORT XLA_FFI_Error *capsjax_route(XLA_FFI_CallFrame *);
