// Reads XLA's buffers as a layer, and refuses any whose type or size does not fit.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "layer.h"
#include "xla/ffi/api/ffi.h"

namespace capsjax {

namespace ffi = xla::ffi;

// The bits of the attribute `options`.
enum Option { kIsEm, kAccumulates, kLeaky, kRelativeCost, kStopGradient, kBfloat16, kIsBackward };

// The first axis of every array but the two tables is the group. Groups have weights of their own.
class Call {
 public:
  Layer layer{};
  Index groups;
  bool is_backward;
  void *scratch;
  Index scratch_size;  // In floats.

  Call(ffi::RemainingArgs arguments, ffi::RemainingRets results, int64_t options) {
    const auto has = [&](Option option) { return (options >> option & 1) != 0; };
    is_backward = has(kIsBackward);
    require(arguments.size() == (is_backward ? 15 : 9) && results.size() == (is_backward ? 5 : 7),
            "the number of buffers");
    for (size_t n = 0; n < arguments.size(); ++n) {
      const auto buffer = arguments.get<ffi::AnyBuffer>(n);
      require(buffer.has_value(), "an argument");
      buffers_.push_back(*buffer);
    }
    for (size_t n = 0; n < results.size(); ++n) {
      auto buffer = results.get<ffi::AnyBuffer>(n);
      require(buffer.has_value(), "a result");
      buffers_.push_back(**buffer);
    }

    const auto cells = shape_of(0, 2, "cells");
    const auto kernel = shape_of(2, 5, "kernel");
    const auto params = shape_of(3, 4, "params");
    const auto poses = shape_of(5, 6, "poses");
    groups = poses[0];
    layer = {poses[1],           positive(cells[0]),  positive(cells[1]),  positive(poses[2]),
             positive(poses[3]), positive(kernel[2]), positive(kernel[1]), small(poses[4]),
             small(poses[5]),    small(kernel[4]),    small(params[1]),    has(kIsEm),
             has(kLeaky),        has(kRelativeCost),  has(kStopGradient),  has(kBfloat16),
             has(kAccumulates)};
    require(layer.children() % layer.own_weights == 0, "kernel");
    read_arrays();
    require(buffers_.back().element_type() == ffi::F32, "scratch");
    scratch = buffers_.back().untyped_data();
    scratch_size = static_cast<Index>(buffers_.back().element_count());
  }

  // One group's part of every array.
  Arrays arrays(Index group) const {
    Arrays result = arrays_;
    for (const auto &[member, size] : inputs_) result.*member += group * size;
    for (const auto &[member, size] : outputs_) result.*member += group * size;
    return result;
  }

  static void require(bool condition, const std::string &name) {
    if (!condition) throw std::invalid_argument("capsjax's kernel cannot use " + name + ".");
  }

 private:
  using Shape = std::initializer_list<Index>;
  enum Need { kRequired, kOptional };

  static Index positive(Index size) {
    require(size > 0 && size < Index{1} << 31, "an axis of size " + std::to_string(size));
    return size;
  }
  static int small(Index size) {
    require(size < 1 << 14, "a pose's side or iterations of " + std::to_string(size));
    return static_cast<int>(positive(size));
  }

  ffi::Span<const int64_t> shape_of(size_t n, size_t rank, const std::string &name) const {
    require(buffers_[n].dimensions().size() == rank, "the rank of " + name);
    return buffers_[n].dimensions();
  }

  // The next buffer's data. An optional one may be empty, which gives null.
  void *next(const std::string &name, ffi::DataType type, const std::vector<Index> &shape,
             Need need) {
    const ffi::AnyBuffer &buffer = buffers_[next_++];
    require(buffer.element_type() == type, "the type of " + name);
    if (need == kOptional && buffer.element_count() == 0) return nullptr;
    const auto found = buffer.dimensions();
    require(std::vector<Index>(found.begin(), found.end()) == shape, "the shape of " + name);
    return buffer.element_count() ? buffer.untyped_data() : nullptr;
  }

  template <class Float>
  void read(Float *Arrays::*member, const char *name, Shape shape, Need need = kRequired) {
    std::vector<Index> whole{groups};
    whole.insert(whole.end(), shape);
    arrays_.*member = static_cast<Float *>(next(name, ffi::F32, whole, need));
    if (!(arrays_.*member)) return;
    const auto size = static_cast<Index>(buffers_[next_ - 1].element_count()) / groups;
    if constexpr (std::is_const_v<Float>) {
      inputs_.emplace_back(member, size);
    } else {
      outputs_.emplace_back(member, size);
    }
  }

  void read_arrays() {
    const Layer &l = layer;
    const Index batch = l.examples;
    const Shape kernel = {l.own_weights, l.parents, l.in_columns, l.out_columns};
    const Shape params = {l.iterations, l.parents, l.param_size()};
    const Shape poses = {batch, l.cells, l.types, l.pose_rows, l.in_columns};
    const Shape children = {batch, l.cells, l.types};
    const Shape parents = {batch, l.positions, l.parents, l.dim()};
    const Need kept = is_backward ? kRequired : kOptional;
    arrays_.cells =
        static_cast<int32_t *>(next("cells", ffi::S32, {l.positions, l.slots}, kRequired));
    arrays_.windows =
        static_cast<int32_t *>(next("windows", ffi::S32, {l.cells, l.slots}, kRequired));
    read(&Arrays::kernel, "kernel", kernel);
    read(&Arrays::params, "params", params);
    read(&Arrays::offsets, "offsets", {l.children(), l.dim()}, kOptional);
    read(&Arrays::poses, "poses", poses);
    read(&Arrays::activations, "activations", children);
    read(&Arrays::log_first, "log_first", children);
    read(&Arrays::scales, "scales", {batch, l.positions});
    read(&Arrays::out_poses, "the parents' poses", parents);
    read(&Arrays::out_logits, "logits", {batch, l.positions, l.parents},
         l.is_em ? kRequired : kOptional);
    read(&Arrays::out_variances, "variances", parents, kOptional);
    read(&Arrays::out_couplings, "couplings", {batch, l.positions, l.parents, l.children()},
         kOptional);
    read(&Arrays::records, "records",
         {batch, l.positions, l.parents, l.iterations, l.record_size()}, kept);
    read(&Arrays::normalisers, "normalisers", {batch, l.last(), 2, l.capsules()}, kept);
    if (!is_backward) return;
    read(&Arrays::d_kernel, "the kernel's gradient", kernel);
    read(&Arrays::d_params, "the parameters' gradient", params);
    read(&Arrays::d_poses, "the poses' gradient", poses);
    read(&Arrays::d_activations, "the activations' gradient", children);
  }

  std::vector<ffi::AnyBuffer> buffers_;
  size_t next_ = 0;
  Arrays arrays_{};
  std::vector<std::pair<const float * Arrays::*, Index>> inputs_;
  std::vector<std::pair<float * Arrays::*, Index>> outputs_;
};

// Turn an exception into the error that XLA raises in Python.
template <class Action>
ffi::Error reporting_errors(Action action) {
  try {
    action();
    return ffi::Error::Success();
  } catch (const std::bad_alloc &) {
    return {ffi::ErrorCode::kResourceExhausted, "capsjax's kernel ran out of memory."};
  } catch (const std::invalid_argument &error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const std::exception &error) {
    return ffi::Error::Internal(error.what());
  }
}

}  // namespace capsjax

// The libraries export nothing else.
#define EXPORT extern "C" __attribute__((visibility("default")))
EXPORT XLA_FFI_Error *capsjax_route(XLA_FFI_CallFrame *);
