// Routes a layer without windows with a row in each lane of a vector, where the other files have a
// child. `cpu_given_rows.h` and `cpu_factored_rows.h` do the routing.
//
// A few rows' work stays in the cache, so the backward pass repeats the forward pass, and nothing
// is kept between the two.
#pragma once

#include "cpu_products.h"
#include "cpu_threads.h"

namespace capsjax {

// The rows that are in the lanes. The lanes past the last row read zeros.
struct Rows {
  Index first, count;

  // These take an array with `size` floats for each row, which may be null.
  void read(const float *from, Index size, Lanes *to) const {
    if (from) to_lanes(places(from, size), 0, size, to);
  }
  void write(const Lanes *from, Index size, float *to) const {
    if (to) from_lanes<false>(from, places(to, size), 0, size);
  }

  template <class Float>
  Places<Float> places(Float *array, Index size) const {
    Places<Float> found{};
    for (Index n = 0; n < count; ++n) found[n] = array + (first + n) * size;
    return found;
  }
};

inline void zero_where(Mask is_absent, Lanes *x, Index count) {
  if (sum_of_lanes(is_absent ? splat(1) : splat(0))[0] == 0) return;
  for (Index n = 0; n < count; ++n) x[n] = is_absent ? Lanes{} : x[n];
}

// What a row has beside its poses or votes.
class RowMasks {
 public:
  RowMasks(const Layer &layer, const Arrays &arrays) : layer_(layer), arrays_(arrays) {}

  void read(Rows rows) {
    rows.read(arrays_.log_first, log_first_.size(), log_first_.get());
    rows.read(arrays_.parent_mask, parent_mask_.size(), parent_mask_.get());
    rows.read(arrays_.scales, 1, &scale_);
    scale_ = lane_numbers() < static_cast<int>(rows.count) ? scale_ : splat(1);
  }

  Lanes scale() const { return scale_; }
  Lanes log_first(Index child) const { return *log_first_.get(child); }
  Mask lacks_child(Index child) const { return log_first(child) == -kInfinity; }
  Mask lacks_parent(Index type) const {
    return arrays_.parent_mask ? *parent_mask_.get(type) == 0 : Mask{};
  }

 private:
  Lanes scale_{};
  const Layer &layer_;
  const Arrays &arrays_;
  const Vectors log_first_{layer_.children()}, parent_mask_{layer_.parents};
};

// The least that a child's largest score counts as.
inline Lanes least_top(const Layer &layer) {
  return splat(layer.leaky ? 0 : std::numeric_limits<float>::lowest());
}

// A shard has sums of its own for the gradients of the rule's parameters, and then the kernel's.
template <class Router>
void route_rows(const Layer &layer, const Arrays &arrays, bool is_backward,
                xla::ffi::ThreadPool *pool) {
  const Index params_size = is_backward ? layer.iterations * layer.parents * layer.param_size() : 0;
  const Index kernel_size =
      is_backward ? layer.own_weights * layer.parents * layer.weight_size() : 0;
  const Index sum_size = params_size + kernel_size;
  const Index vectors = divide_up(layer.examples, kWidth);
  const Index shards = std::min(vectors, std::clamp<Index>((1 << 18) / (sum_size + 1), 2, 64));
  const Vectors sums = Vectors::of_floats(shards * sum_size);
  if (is_backward) advise_huge_pages(arrays.d_poses, layer.examples * layer.example_size());

  struct Worker {
    Router router;
    const Layer &layer;
    const Vectors d_params;
    Index shards, sum_size;
    float *sums;

    void operator()(Index shard) {
      float *sum = sums + shard * sum_size;
      std::fill_n(sum, sum_size, 0.0F);
      clear(d_params.get(), d_params.size());
      const Range own = Range{0, divide_up(layer.examples, kWidth)}.part(shard, shards);
      for (Index n = own.first; n < own.end; ++n) {
        const Rows rows{n * kWidth, std::min<Index>(layer.examples - n * kWidth, kWidth)};
        router.forward(rows);
        sums ? router.backward(rows, d_params.get(), sum + d_params.size()) : router.write(rows);
      }
      for (Index n = 0; n < d_params.size(); ++n) sum[n] = sum_of_lanes(*d_params.get(n))[0];
    }
  };
  const Index cost = layer.iterations * layer.children() * layer.parents * (4 * layer.dim() + 30);
  Threads(pool, vectors * cost).share_out(shards, [&](Loops & /*loops*/) {
    return Worker{Router(layer, arrays, is_backward),
                  layer,
                  Vectors(params_size),
                  shards,
                  sum_size,
                  sums.floats()};
  });

  std::fill_n(arrays.d_params, params_size, 0.0F);
  std::fill_n(arrays.d_kernel, kernel_size, 0.0F);
  for (Index shard = 0; shard < shards; ++shard) {
    add(arrays.d_params, sums.floats(shard * sum_size), params_size);
    add(arrays.d_kernel, sums.floats(shard * sum_size + params_size), kernel_size);
  }
}

}  // namespace capsjax
