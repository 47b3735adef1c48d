// The gradients of one sequence's key head, as reference/backward.py.
#include "tiles.h"

namespace samebits::attention::cpu {
namespace {

// Turns a tile's dot products into weights, and the weights' gradients into the logits'.
void differentiate_softmax(const Block& block, const float* lse, const float* delta,
                           int32_t first_key, int keys, Tile& scores, Tile& grads) {
  const float inner_scale = block.p.inner_scale, outer_scale = block.p.outer_scale;
  for (int key = 0; key < keys; ++key) {
    for (int row = 0; row < block.rows; row += LANES) {
      Vector logit = scores.at(key, row) * inner_scale, slope = broadcast(1.0f);
      if (outer_scale != 0) {
        const Vector capped = tanh(logit);
        logit = capped * outer_scale, slope = 1.0f - capped * capped;
      }
      const Vector share = weight(logit - load<Vector>(lse + row));
      const Vector grad = share * (grads.at(key, row) - load<Vector>(delta + row)) * slope;
      const Integers seen = block.sees(row, first_key + key);
      scores.at(key, row) = seen ? share : Vector{}, grads.at(key, row) = seen ? grad : Vector{};
    }
  }
}

// The float64 sums of a gradient's tiles.
struct Gradient {
  const int size;
  Matrix<double> totals;

  Gradient(int64_t rows, int size) : size(size), totals(rows, size) { totals.clear(rows); }

  void add_product(Operand a, const Tile& b, int64_t first, int rows, int depth, Tile& room) {
    multiply(a, b, rows, depth, size, room);
    for (int row = 0; row < rows; ++row) {
      for (int at = 0; at < size; ++at) totals[first + row][at] += room[row][at];
    }
  }

  template <class T>
  void write(int64_t row, double scale, T* target) const {
    for (int at = 0; at < size; ++at) narrow(float(totals[row][at] * scale), target + at);
  }
};

template <class T>
void differentiate_head(const Backward& call, const Task& task) {
  const Problem& p = call.problem;
  const Sequence& sequence = *task.sequence;
  const int size = p.head_size;
  const auto key_of = [&](const Strided& x, int64_t key) {
    return head_at<T>(x, sequence.batch, sequence.key_start + key, task.kv_head);
  };
  Heads q(size), upstream(size), k(size), v(size);
  Tile q_columns(size, kTile), upstream_columns(size, kTile);
  Tile scores(kTile, kTile), grads(kTile, kTile), room(kTile, size);
  Gradient grad_k(sequence.keys, size), grad_v(sequence.keys, size);

  for (int64_t first_row = 0; first_row < sequence.queries * p.heads / p.kv_heads;
       first_row += kTile) {
    const Block block(p, task, first_row);
    const int rows = block.rows;
    block.read_rows<T>(p.q, q, q_columns);
    block.read_rows<T>(call.upstream, upstream, upstream_columns);
    float lse[kTile] = {}, delta[kTile] = {};
    for (int row = 0; row < rows; ++row) {
      lse[row] = p.lse[block.lse_index(row)], delta[row] = call.delta[block.lse_index(row)];
    }
    Gradient grad_q(rows, size);
    block.for_each_tile([&](int32_t first, int keys) {
      k.read(keys, size, [&](int key) { return key_of(p.k, first + key); });
      v.read(keys, size, [&](int key) { return key_of(p.v, first + key); });
      multiply(as_is(k.values), q_columns, keys, size, rows, scores);
      multiply(as_is(v.values), upstream_columns, keys, size, rows, grads);
      differentiate_softmax(block, lse, delta, first, keys, scores, grads);
      grad_q.add_product(transposed(grads), k.values, 0, rows, keys, room);
      grad_k.add_product(as_is(grads), q.values, first, keys, rows, room);
      grad_v.add_product(as_is(scores), upstream.values, first, keys, rows, room);
    });
    for (int row = 0; row < rows; ++row) {
      grad_q.write(row, call.scale, block.row_of<T>(call.grad_q, row));
    }
  }
  for (int64_t key = 0; key < sequence.keys; ++key) {
    grad_k.write(key, call.scale, key_of(call.grad_k, key));
    grad_v.write(key, 1.0, key_of(call.grad_v, key));
  }
}

}  // namespace

template <>
void differentiate<LANES>(const Backward& call, const Task& task) {
  with_type(call.problem.dtype, [&](auto type) { differentiate_head<decltype(type)>(call, task); });
}

}  // namespace samebits::attention::cpu
