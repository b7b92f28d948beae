// Reads XLA's buffers in order, and refuses any whose type or size does not fit.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "layer.h"
#include "xla/ffi/api/ffi.h"

namespace capsjax {

namespace ffi = xla::ffi;

inline void require(bool condition, const char *name) {
  if (condition) return;
  throw std::invalid_argument(std::string("capsjax's kernel cannot use ") + name + ".");
}

inline Index positive(Index size) {
  require(size > 0 && size < Index{1} << 31, "an axis that is empty or so long");
  return size;
}

// A size within a pose or a matrix, which must fit an int after a few doublings.
inline int small(Index size) {
  require(size < 1 << 26, "so large a pose or matrix");
  return static_cast<int>(positive(size));
}

// A call's arguments and then its results. The first axis of every array of floats is the group,
// and this is one group's part. Groups have weights of their own.
class Buffers {
 public:
  using Shape = std::initializer_list<Index>;
  enum Need { kRequired, kOptional };  // An optional array may be empty, which gives null.

  Buffers(ffi::RemainingArgs arguments, ffi::RemainingRets results, size_t count) {
    require(arguments.size() + results.size() == count, "the number of buffers");
    buffers_.reserve(count);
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
  }

  const ffi::AnyBuffer &last() const { return buffers_.back(); }

  ffi::Span<const int64_t> shape_of(size_t n, size_t rank, const char *name) const {
    check(buffers_[n].dimensions().size() == rank, "the rank of ", name);
    return buffers_[n].dimensions();
  }

  class Reader {
   public:
    Reader(const Buffers &buffers, Index groups, Index group)
        : next_(buffers.buffers_.data()), groups_(groups), group_(group) {}

    const int32_t *table(const char *name, Shape shape) {
      const ffi::AnyBuffer &buffer = *next_++;
      const auto found = buffer.dimensions();
      check(buffer.element_type() == ffi::S32, "the type of ", name);
      check(std::equal(found.begin(), found.end(), shape.begin(), shape.end()), "the shape of ",
            name);
      return static_cast<const int32_t *>(buffer.untyped_data());
    }

    float *floats(const char *name, Shape shape, Need need = kRequired) {
      const ffi::AnyBuffer &buffer = *next_++;
      const auto found = buffer.dimensions();
      const auto count = static_cast<Index>(buffer.element_count());
      check(buffer.element_type() == ffi::F32, "the type of ", name);
      if (need == kOptional && count == 0) return nullptr;
      check(found.size() > 0 && found[0] == groups_ &&
                std::equal(found.begin() + 1, found.end(), shape.begin(), shape.end()),
            "the shape of ", name);
      if (count == 0) return nullptr;
      return static_cast<float *>(buffer.untyped_data()) + group_ * (count / groups_);
    }

   private:
    const ffi::AnyBuffer *next_;
    Index groups_, group_;
  };

 private:
  static void check(bool condition, const char *aspect, const char *name) {
    if (!condition) require(false, (std::string(aspect) + name).c_str());
  }

  std::vector<ffi::AnyBuffer> buffers_;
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
