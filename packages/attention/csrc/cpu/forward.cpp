// The online softmax of one block of rows, as reference/forward.py.
#include <type_traits>

#include "tiles.h"

namespace samebits::attention::cpu {
namespace {

// Where a key or value lies, or null if its page is outside the pool.
template <class T>
const T* key_at(const Strided& x, const Pages& pages, const Block& block, int32_t key) {
  const Sequence& sequence = block.sequence;
  if (!pages.table) return head_at<T>(x, sequence.batch, sequence.key_start + key, block.kv_head);
  const int32_t page_size = pages.size;
  const int64_t at = sequence.number * pages.stride + key / page_size;
  const int64_t page = pages.dtype == Dtype::kInt32 ? static_cast<const int32_t*>(pages.table)[at]
                                                    : static_cast<const int64_t*>(pages.table)[at];
  if (page < 0 || page >= pages.count) return nullptr;
  return head_at<T>(x, page, key % page_size, block.kv_head);
}

struct Softmax {
  alignas(64) float maxima[kTile], rescales[kTile];
  double denominators[kTile];

  Softmax(const Block& block, const float* sinks) {
    for (int row = 0; row < round_up(block.rows, LANES); ++row) {
      const float sink = sinks ? sinks[block.head(row)] : -kInfinity;
      maxima[row] = sink < -__FLT_MAX__ ? -__FLT_MAX__ : sink;
      denominators[row] = weight(broadcast(sink - maxima[row]))[0];
    }
  }

  // Turns a tile's dot products into weights, for the LANES rows from `row` on.
  void add(const Block& block, int row, int32_t first_key, int keys, const bool* spoiled,
           Tile& scores) {
    const float inner_scale = block.p.inner_scale, outer_scale = block.p.outer_scale;
    const Vector previous = load<Vector>(maxima + row);
    Vector maximum = previous, sum{};
    for (int key = 0; key < keys; ++key) {
      Vector logit = scores.at(key, row) * (spoiled[key] ? kNaN : inner_scale);
      if (outer_scale != 0) logit = tanh(logit) * outer_scale;
      logit = block.sees(row, first_key + key) ? logit : broadcast(-kInfinity);
      scores.at(key, row) = logit, maximum = logit > maximum ? logit : maximum;
    }
    for (int key = 0; key < keys; ++key) {
      sum += scores.at(key, row) = weight(scores.at(key, row) - maximum);
    }
    const Vector rescale = weight(previous - maximum);
    store(maxima + row, maximum), store(rescales + row, rescale);
    for (int lane = 0; lane < LANES; ++lane) {
      denominators[row + lane] = denominators[row + lane] * rescale[lane] + sum[lane];
    }
  }
};

template <class T>
void write_result(const double* total, double denominator, int size, float* room, T* result) {
  int spoiled = 0;
  for (int at = 0; at < size; ++at) {
    room[at] = total[at] / denominator;
    spoiled |= !__builtin_isfinite(room[at]);
  }
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  for (int at = 0; at < size; ++at) {
    narrow(spoiled ? kNaN : room[at], result + at);
    const Bits bits = load<Bits>(result + at);
    store(result + at, Bits(Bits(bits << 1) ? bits : 0));  // -0 becomes +0
  }
}

template <class T>
void attend_block(const Forward& call, const Block& block) {
  const Problem& p = call.problem;
  const int size = p.head_size, rows = block.rows;
  Heads q(size), k(size), v(size);
  Tile q_columns(size, rows), scores(kTile, rows), sums(rows, size);
  Matrix<double> totals(rows, size);
  Softmax softmax(block, call.sinks);
  block.read_rows<T>(p.q, q, q_columns);
  totals.clear(rows);

  block.for_each_tile([&](int32_t first, int keys) {
    k.read(keys, size, [&](int key) { return key_at<T>(p.k, call.pages, block, first + key); });
    v.read(keys, size, [&](int key) { return key_at<T>(p.v, call.pages, block, first + key); });
    for (int key = 0; key < keys; ++key) k.spoiled[key] |= v.spoiled[key];
    multiply(as_is(k.values), q_columns, keys, size, rows, scores);
    for (int row = 0; row < rows; row += LANES) {
      softmax.add(block, row, first, keys, k.spoiled, scores);
    }
    multiply(transposed(scores), v.values, rows, keys, size, sums);
    for (int row = 0; row < rows; ++row) {
      const double rescale = softmax.rescales[row];
      for (int at = 0; at < size; ++at) totals[row][at] = totals[row][at] * rescale + sums[row][at];
    }
  });

  for (int row = 0; row < rows; ++row) {
    const double denominator = q.spoiled[row] ? kNaN : softmax.denominators[row];
    write_result(totals[row], denominator, size, sums[row], block.row_of<T>(call.result, row));
    p.lse[block.lse_index(row)] = softmax.maxima[row] + portable_log(denominator) * kLog2e;
  }
}

}  // namespace

template <>
void attend<LANES>(const Forward& call, const Task& task) {
  const Block block(call.problem, task, task.first_row);
  with_type(call.problem.dtype, [&](auto type) { attend_block<decltype(type)>(call, block); });
}

}  // namespace samebits::attention::cpu
