// An ordinary convolution on three axes, and the gradient of its kernel. `_direct.py` calls it.
//
// A table for each axis gives the cell in each slot of each position's window, so that strides,
// padding, dilation and transposition are all alike, and the input's gradient is a convolution too.
// Each cell holds several planes of channels, which the one kernel treats alike. An item is one
// plane of one position. A vector's lanes are output channels.
#pragma once

#include <numeric>

#include "buffers.h"
#include "cpu_threads.h"

namespace capsjax {

class Convolution {
 public:
  // The buffers are the tables, the input, and then the kernel and the output; or for the kernel's
  // gradient, the output's and that.
  Convolution(const Buffers &buffers, bool is_gradient)
      : buffers_(buffers), is_gradient_(is_gradient) {
    const auto input = buffers.shape_of(3, 7, "the input");
    groups = input[0];
    examples = input[1];
    planes_ = positive(input[5]);
    channels_ = positive(input[6]);
    features_ = positive(buffers.shape_of(is_gradient ? 5 : 4, 4, "the kernel")[3]);
    for (int axis = 0; axis < 3; ++axis) {
      const auto table = buffers.shape_of(axis, 2, "a table");
      out_[axis] = positive(table[0]);
      window_[axis] = positive(table[1]);
      grid_[axis] = positive(input[2 + axis]);
    }
    slots_ = small(window_[0] * window_[1] * window_[2]);
    example_size_ = grid_[0] * grid_[1] * grid_[2] * planes_ * channels_;
    require(example_size_ < -kHole, "so large an example");
    items_ = examples * out_[0] * out_[1] * out_[2] * planes_;
    panels_ = divide_up(features_, kPanel);
    const Arrays arrays = read(0);
    spread_tables(arrays.tables);
  }

  Index groups, examples;

  void run(Index group, ffi::ThreadPool *pool) const {
    const Threads threads(pool, items_ * slots_ * channels_ * divide_up(features_, kWidth));
    threads.together([&](Loops &loops) {
      is_gradient_ ? differentiate(read(group), threads, loops)
                   : convolve(read(group), threads, loops);
    });
  }

 private:
  static constexpr int kPanel = 2 * kWidth;  // The output channels that are in registers together.
  static constexpr int kTile = 6;            // Likewise the items, or the input channels.
  static constexpr int kItems = 16 * kTile;  // Of one task.
  static constexpr int32_t kHole = -(1 << 29);  // Any sum of three offsets with it is negative.

  struct Arrays {
    const int32_t *tables[3];
    const float *input;
    float *kernel, *output;
  };

  Arrays read(Index group) const {
    Buffers::Reader read(buffers_, groups, group);
    Arrays a{};
    for (int axis = 0; axis < 3; ++axis)
      a.tables[axis] = read.table("a table", {out_[axis], window_[axis]});
    a.input =
        read.floats("the input", {examples, grid_[0], grid_[1], grid_[2], planes_, channels_});
    const Buffers::Shape output = {examples, out_[0], out_[1], out_[2], planes_, features_};
    if (is_gradient_) a.output = read.floats("the output", output);
    a.kernel = read.floats("the kernel", {slots_, channels_, features_});
    if (!is_gradient_) a.output = read.floats("the output", output);
    return a;
  }

  Index slot_vectors() const { return divide_up(slots_, kWidth); }

  // Give each axis an offset in the input for each of the whole window's slots.
  void spread_tables(const int32_t *const *tables) {
    Index step = planes_ * channels_;
    Index repeats = 1;
    for (int axis = 2; axis >= 0; --axis) {
      offsets_[axis].resize(out_[axis] * slot_vectors());
      for (Index position = 0; position < out_[axis]; ++position) {
        for (Index slot = 0; slot < slots_; ++slot) {
          const Index cell =
              tables[axis][position * window_[axis] + slot / repeats % window_[axis]];
          const bool is_inside = cell >= 0 && cell < grid_[axis];
          offsets_[axis][position * slot_vectors() + slot / kWidth][slot % kWidth] =
              is_inside ? static_cast<int32_t>(cell * step) : kHole;
        }
      }
      step *= grid_[axis];
      repeats *= window_[axis];
    }
    // Positions whose windows have the same holes go together, so that a tile can skip those.
    order_.resize(out_[2]);
    std::iota(order_.begin(), order_.end(), 0);
    const auto are_alike = [](int32_t a, int32_t b) { return (a < 0) == (b < 0); };
    std::sort(order_.begin(), order_.end(), [&](Index a, Index b) {
      const int32_t *x = tables[2] + a * window_[2];
      const int32_t *y = tables[2] + b * window_[2];
      const auto differs = std::mismatch(x, x + window_[2], y, are_alike);
      return differs.first == x + window_[2] ? a < b : *differs.second < 0;
    });
  }

  // The items of one task. The last is repeated to fill a tile.
  struct Block {
    Index count;
    const float *inputs[kItems];
    float *outputs[kItems];
    const int32_t *offsets[kItems];  // [slot]
  };

  void find_items(const Arrays &arrays, Index number, Lanes *space, Block &block) const {
    const Index first = number * kItems;
    block.count = std::min<Index>(kItems, items_ - first);
    Index plane = first % planes_;
    Index column = first / planes_ % out_[2];
    Index line = first / planes_ / out_[2];
    Index row = line % out_[1];
    Index depth = line / out_[1] % out_[0];
    Index example = line / out_[1] / out_[0];
    auto *offsets = reinterpret_cast<Mask *>(space);
    for (Index n = 0; n < block.count; ++n) {
      if (n == 0 || plane == 0) {
        if (n > 0) offsets += slot_vectors();
        for (Index v = 0; v < slot_vectors(); ++v) {
          offsets[v] = offsets_[0][depth * slot_vectors() + v] +
                       offsets_[1][row * slot_vectors() + v] +
                       offsets_[2][order_[column] * slot_vectors() + v];
        }
      }
      block.inputs[n] = arrays.input + example * example_size_ + plane * channels_;
      block.outputs[n] =
          arrays.output + ((line * out_[2] + order_[column]) * planes_ + plane) * features_;
      block.offsets[n] = reinterpret_cast<const int32_t *>(offsets);
      if (++plane == planes_) plane = 0, ++column;
      if (column == out_[2]) column = 0, ++line, ++row;
      if (row == out_[1]) row = 0, ++depth;
      if (depth == out_[0]) depth = 0, ++example;
    }
    for (Index n = block.count; n % kTile != 0; ++n) {
      block.inputs[n] = block.inputs[n - 1];
      block.outputs[n] = block.outputs[n - 1];
      block.offsets[n] = block.offsets[n - 1];
    }
  }

  // A panel of the kernel, or of its gradient, is [slot][channel][vector].
  Index panel_size() const { return 2 * slots_ * channels_; }
  Index features_from(Index panel) const { return features_ - panel * kPanel; }

  template <int kVectors>
  void convolve_tile(const Block &block, Index first, Index panel, const Lanes *weights,
                     const float *zeros) const {
    const Index channels = channels_;
    Lanes sums[kTile][kVectors] = {};
    for (Index slot = 0; slot < slots_; ++slot, weights += 2 * channels) {
      const float *inputs[kTile];
      int32_t all = -1;
      UNROLL for (int m = 0; m < kTile; ++m) {
        const int32_t offset = block.offsets[first + m][slot];
        inputs[m] = offset < 0 ? zeros : block.inputs[first + m] + offset;
        all &= offset;
      }
      if (all < 0) continue;
      for (Index q = 0; q < channels; ++q) {
        Lanes w[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) w[v] = in_register(weights[2 * q + v]);
        UNROLL for (int m = 0; m < kTile; ++m) {
          const Lanes x = splat(inputs[m][q]);
          UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] = fma(x, w[v], sums[m][v]);
        }
      }
    }
    UNROLL for (int m = 0; m < kTile; ++m) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        store(block.outputs[first + m] + panel * kPanel + v * kWidth, sums[m][v],
              features_from(panel) - v * kWidth);
      }
    }
  }

  // Copy the floats of a panel into two vectors.
  INLINE void load_panel(const float *features, Index panel, Lanes *to) const {
    const Index left = features_from(panel);
    to[0] = load(features + panel * kPanel, left);
    to[1] = left > kWidth ? load(features + panel * kPanel + kWidth, left - kWidth) : Lanes{};
  }

  void convolve(const Arrays &arrays, const Threads &threads, Loops &loops) const {
    const Vectors weights(panels_ * panel_size());
    const Vectors zeros = Vectors::of_floats(channels_);
    const PerThread offsets(threads.count(), kItems * slot_vectors());
    clear(zeros.get(), zeros.size());
    advise_huge_pages(arrays.output, items_ * features_);
    loops.in_ranges(slots_ * channels_, 4 * panels_, [&](Range rows, int /*thread*/) {
      for (Index row = rows.first; row < rows.end; ++row) {
        for (Index panel = 0; panel < panels_; ++panel) {
          load_panel(arrays.kernel + row * features_, panel,
                     weights.get(panel * panel_size() + 2 * row));
        }
      }
    });
    const Index blocks = divide_up(items_, kItems);
    const Index parts = std::min(panels_, divide_up(16, std::max<Index>(blocks, 1)));
    loops.each(blocks * parts, [&](Index task, int thread) {
      Block block;
      find_items(arrays, task / parts, offsets[thread], block);
      const Range panels = Range{0, panels_}.part(task % parts, parts);
      for (Index panel = panels.first; panel < panels.end; ++panel) {
        const auto tile = features_from(panel) > kWidth ? &Convolution::convolve_tile<2>
                                                        : &Convolution::convolve_tile<1>;
        for (Index first = 0; first < block.count; first += kTile) {
          (this->*tile)(block, first, panel, weights.get(panel * panel_size()), zeros.floats());
        }
      }
    });
  }

  // The items whose windows have a cell in one slot.
  struct Filled {
    Index count = 0;
    const float *inputs[kItems];
    int32_t items[kItems];
  };

  template <int kChannels, int kVectors>
  static void differentiate_tile(const Filled &filled, Index q, const Lanes *d_outputs,
                                 Lanes *d_weights) {
    Lanes sums[kChannels][kVectors];
    UNROLL for (int m = 0; m < kChannels; ++m) {
      UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] = d_weights[2 * m + v];
    }
    for (Index n = 0; n < filled.count; ++n) {
      const float *input = filled.inputs[n] + q;
      Lanes d[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) d[v] = in_register(d_outputs[filled.items[n] + v]);
      UNROLL for (int m = 0; m < kChannels; ++m) {
        const Lanes x = splat(input[m]);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] = fma(x, d[v], sums[m][v]);
      }
    }
    UNROLL for (int m = 0; m < kChannels; ++m) {
      UNROLL for (int v = 0; v < kVectors; ++v) d_weights[2 * m + v] = sums[m][v];
    }
  }

  template <int kVectors>
  void differentiate_slot(const Filled &filled, const Lanes *d_outputs, Lanes *d_weights) const {
    static constexpr decltype(&differentiate_tile<1, 1>) kTiles[kTile] = {
        differentiate_tile<1, kVectors>, differentiate_tile<2, kVectors>,
        differentiate_tile<3, kVectors>, differentiate_tile<4, kVectors>,
        differentiate_tile<5, kVectors>, differentiate_tile<6, kVectors>};
    for (Index q = 0; q < channels_;) {
      const Index left = channels_ - q;
      const Index count = left <= kTile ? left : std::min<Index>(kTile, left / 2);
      kTiles[count - 1](filled, q, d_outputs, d_weights + 2 * q);
      q += count;
    }
  }

  void differentiate_block(const Block &block, Range slots, Lanes *d_outputs, Lanes *sum) const {
    for (Index panel = 0; panel < panels_; ++panel) {
      for (Index n = 0; n < block.count; ++n)
        load_panel(block.outputs[n], panel, d_outputs + 2 * (panel * kItems + n));
    }
    for (Index slot = slots.first; slot < slots.end; ++slot) {
      Filled filled;
      Index count = 0;
      for (Index n = 0; n < block.count; ++n) {
        const int32_t offset = block.offsets[n][slot];
        filled.inputs[count] = block.inputs[n] + std::max(offset, 0);
        filled.items[count] = static_cast<int32_t>(2 * n);
        count += offset >= 0;
      }
      filled.count = count;
      for (Index panel = 0; count > 0 && panel < panels_; ++panel) {
        const auto add = features_from(panel) > kWidth ? &Convolution::differentiate_slot<2>
                                                       : &Convolution::differentiate_slot<1>;
        (this->*add)(filled, d_outputs + 2 * panel * kItems,
                     sum + panel * panel_size() + 2 * slot * channels_);
      }
    }
  }

  // Shards of the items have sums of their own. Their number follows from the sizes alone.
  void differentiate(const Arrays &arrays, const Threads &threads, Loops &loops) const {
    const Index size = panels_ * panel_size();
    const Index blocks = divide_up(items_, kItems);
    const Index room = (Index{4} << 20) / (size * Index{sizeof(Lanes)});
    const Index shards = std::clamp<Index>(std::min(blocks / 4, room), 1, 64);
    const Index parts = std::min(slots_, divide_up(16, shards));
    const Vectors sums(shards * size);
    const PerThread offsets(threads.count(), kItems * slot_vectors());
    const PerThread d_outputs(threads.count(), 2 * panels_ * kItems);
    loops.in_ranges(sums.size(), 1, [&](Range range, int /*thread*/) {
      clear(sums.get(range.first), range.size());
    });
    loops.each(shards * parts, [&](Index task, int thread) {
      const Range numbers = Range{0, blocks}.part(task / parts, shards);
      for (Index number = numbers.first; number < numbers.end; ++number) {
        Block block;
        find_items(arrays, number, offsets[thread], block);
        differentiate_block(block, Range{0, slots_}.part(task % parts, parts), d_outputs[thread],
                            sums.get(task / parts * size));
      }
    });
    add_up(loops, sums.floats(), shards, size * kWidth);
    loops.in_ranges(slots_ * channels_, 4 * panels_, [&](Range rows, int /*thread*/) {
      for (Index row = rows.first; row < rows.end; ++row) {
        for (Index f = 0; f < features_; f += kWidth) {
          const Lanes sum = *sums.get(f / kPanel * panel_size() + 2 * row + f % kPanel / kWidth);
          store(arrays.kernel + row * features_ + f, sum, features_ - f);
        }
      }
    });
  }

  const Buffers &buffers_;
  const bool is_gradient_;
  Index grid_[3], window_[3], out_[3];
  Index slots_, planes_, channels_, features_, panels_, example_size_, items_;
  std::vector<Mask> offsets_[3];  // [position][vector of slots]
  std::vector<Index> order_;      // Of the last axis' positions.
};

}  // namespace capsjax
