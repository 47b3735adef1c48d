// What forward and backward share: rows and keys in float32, and the logits. As reference/tiles.py.
//
// A tile of scores has a row for each key, and a lane for each of the block's rows.
#pragma once

#include "attention.h"
#include "matrix.h"

namespace samebits::attention::cpu {
namespace {

using Integers = int32_t __attribute__((vector_size(4 * LANES)));

template <class Body>
void with_type(Dtype dtype, Body&& body) {
  if (dtype == Dtype::kBFloat16) return body(BFloat16{});
  dtype == Dtype::kFloat16 ? body(Float16{}) : body(float{});
}

template <class T>
T* head_at(const Strided& x, int64_t batch, int64_t row, int head) {
  return static_cast<T*>(x.data) + batch * x.batch_stride + row * x.row_stride +
         head * x.head_stride;
}

// 2^x for x up to 0, without subnormals. NaN stays.
Vector weight(Vector x) { return x >= -125.0f ? exp2_bounded(x) : x < 0.0f ? Vector{} : x; }

Vector tanh(Vector x) {
  const Vector size = Vector(Words(x) & 0x7fffffff), square = x * x;
  Vector series = float(62.0 / 2835) * square;
  series = (series + float(-17.0 / 315)) * square;
  series = (series + float(2.0 / 15)) * square;
  series = (series + float(-1.0 / 3)) * square;
  const Vector decay = weight(size * float(-2 * kLog2e));
  const Vector ratio = Vector(Words((1.0f - decay) / (1.0f + decay)) | (Words(x) & 0x80000000));
  return size < 0.25f ? x + x * series : ratio;
}

// Up to kTile heads in float32. A spoiled one, which is missing or isn't finite, is all zeros.
struct Heads {
  Tile values;
  bool spoiled[kTile];

  explicit Heads(int head_size) : values(kTile, head_size) {}

  // `source(i)` is a head's address, or null.
  template <class Source>
  void read(int count, int head_size, Source&& source) {
    Vector probe{};  // NaN once anything isn't finite
    for (int i = 0; i < count; ++i) {
      const auto* head = source(i);
      spoiled[i] = head == nullptr;
      int at = 0;
      for (; !spoiled[i] && at + LANES <= head_size; at += LANES) {
        const Vector x = widen_vector(head + at);
        values.at(i, at) = x, probe = Vector(Words(probe) | Words(x - x));
      }
      for (; at < values.pitch; ++at) {
        values[i][at] = !spoiled[i] && at < head_size ? widen(head[at]) : 0.0f;
        probe[0] += values[i][at] * 0.0f;
      }
    }
    bool finite = true;
    for (int lane = 0; lane < LANES; ++lane) finite &= probe[lane] == 0.0f;
    for (int i = 0; !finite && i < count; ++i) {
      for (int at = 0; at < head_size; ++at) spoiled[i] |= !__builtin_isfinite(values[i][at]);
      if (spoiled[i]) std::memset(values[i], 0, head_size * sizeof(float));
    }
  }
};

// Up to kTile rows of a task, and the keys that they see.
struct Block {
  const Problem& p;
  const Sequence& sequence;
  const int kv_head, group;
  const int64_t first_row;
  const int rows;
  alignas(64) int32_t starts[kTile] = {}, ends[kTile] = {};  // of each row's keys

  Block(const Problem& p, const Task& task, int64_t first_row)
      : p(p),
        sequence(*task.sequence),
        kv_head(task.kv_head),
        group(p.heads / p.kv_heads),
        first_row(first_row),
        rows(least(sequence.queries * group - first_row, kTile)) {
    for (int row = 0; row < rows; ++row) {
      ends[row] = sequence.keys - (p.causal ? sequence.queries - 1 - query(row) : 0);
      starts[row] = p.window ? most(ends[row] - p.window, 0) : 0;
    }
  }

  int64_t query(int row) const { return (first_row + row) / group; }
  int head(int row) const { return kv_head * group + (first_row + row) % group; }

  template <class T>
  T* row_of(const Strided& x, int row) const {
    return head_at<T>(x, sequence.batch, sequence.query_start + query(row), head(row));
  }

  int64_t lse_index(int row) const {
    return (sequence.batch * p.heads + head(row)) * p.query_rows + sequence.query_start +
           query(row);
  }

  // Also writes them to `columns`, with a lane for each.
  template <class T>
  void read_rows(const Strided& x, Heads& heads, Tile& columns) const {
    heads.read(rows, p.head_size, [&](int row) { return row_of<T>(x, row); });
    columns.clear(p.head_size);
    for (int row = 0; row < rows; ++row) {
      for (int at = 0; at < p.head_size; ++at) columns[at][row] = heads.values[row][at];
    }
  }

  // Calls `body(first key, count)` for the part of each tile that some row sees.
  template <class Body>
  void for_each_tile(Body&& body) const {
    for (int64_t key = starts[0], end; key < ends[rows - 1]; key = end) {
      end = least(key + kTile - (key + sequence.dropped_keys) % kTile, ends[rows - 1]);
      body(key, static_cast<int>(end - key));
    }
  }

  // For the LANES rows from `row` on.
  Integers sees(int row, int32_t key) const {
    return (load<Integers>(starts + row) <= key) & (key < load<Integers>(ends + row));
  }
};

}  // namespace
}  // namespace samebits::attention::cpu
