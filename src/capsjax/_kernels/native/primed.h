// Dynamic routing from given first logits. An iteration before the others makes no parent, and
// leaves those logits as its scores.
#pragma once

#include "dynamic.h"

namespace capsjax {

struct Primed : Dynamic {
  template <class Tile>
  static DEVICE void forward(Tile &tile, const Parent &parent, int t) {
    t == 0 ? replay(tile, parent, t) : Dynamic::forward(tile, parent, t);
  }

  template <class Tile>
  static DEVICE void replay(Tile &tile, const Parent &parent, int t) {
    if (t > 0) return Dynamic::replay(tile, parent, t);
    const float *logits = parent.arrays.first_logits + parent.index() * parent.layer.children();
    save_scores(tile, parent, t, [&](int k) { return tile.read_pairs(logits, k); });
  }

  template <class Tile>
  static DEVICE void backward(Tile &tile, const Parent &parent, int t) {
    const Layer &layer = parent.layer;
    if (t > 0) Dynamic::backward(tile, parent, t);
    if (t > layer.first()) return;
    float *d_logits = parent.arrays.d_first_logits + parent.index() * layer.children();
    for (int k = 0; k < tile.count(); ++k) {
      tile.write_pairs(d_logits, k, t == 0 ? tile.row(kDScores)[k] : splat(0));
      if (t == 0) tile.store(parent.weights(t), k, splat(0));
    }
    if (t == 0) std::fill_n(parent.gradient(t), layer.gradient_size(), 0.0F);
  }
};

}  // namespace capsjax
