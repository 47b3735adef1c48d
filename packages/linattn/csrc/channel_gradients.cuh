// A chunk's gradients with one gate a channel: through pairs of 16-row blocks, and then level by
// level within each block.
//
// A term `x_t y_j decay(j, t)` adds its gradient to row t's sum of gates, and takes it from row
// j's. Both sides use the same rounded operands, so the two cancel outside the span from j to t.
#pragma once

#include "gradient_tiles.cuh"

namespace samebits::linattn {

struct RowsAcrossColumns {
  static __device__ constexpr int lane_mask(int level) {
    return level == 1 || level == 2 ? level : 0;
  }
  static __device__ constexpr int value_mask(int level) {
    return level == 0 ? 1 : level == 3 ? 4 : 0;
  }
};

// From the start of each row's run through the row, and from there to the run's end.
struct ColumnDecays : Runs<RowsAcrossColumns> {
  Block through, after;

  __device__ __forceinline__ explicit ColumnDecays(const Block& decays)
      : Runs{decays}, through(decays), after(block_of([](int) { return 1.0f; })) {}

  __device__ __forceinline__ void merge(int level) { Runs::merge(level, after, through); }
};

__device__ __forceinline__ ColumnDecays within_block(const Block& decays) {
  ColumnDecays result(decays);
#pragma unroll
  for (int level = 0; level < kBlockLevels; ++level) result.merge(level);
  return result;
}

__device__ __forceinline__ Block by_channel(const float2& values) {
  return block_of([&](int i) { return i & 2 ? values.y : values.x; });
}

// Calls `visit(i, row, channel)` for each value of block b that the chunk has.
template <typename Visit>
__device__ __forceinline__ void for_present(const Tokens& x, const Item& item, int width, int b,
                                            Visit visit) {
  const int channel = 16 * gradient_warp() + quad(), first = 16 * b + 2 * quad_lane();
  const int rows = item.chunk.count - first;
  char* start = new_row(x, item.chunk, item.head, first) + channel * x.item_bytes;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int down = i / 4 * 8 + i % 2, across = i / 2 % 2 * 8;
    visit(i, start + down * x.token_bytes, across, down < rows && channel + across < width);
  }
}

// The values' bits, which `as_floats` then converts.
template <typename Word>
__device__ __forceinline__ Block load_words(const Tokens& x, const Item& item, int width, int b) {
  Block bits;
  for_present(x, item, width, b, [&](int i, const char* row, int at, bool present) {
    bits.x[i] = __uint_as_float(present ? reinterpret_cast<const Word*>(row)[at] : 0);
  });
  return bits;
}

// Blocks `first` to `first + kCount - 1`, all in flight at once.
template <int kCount>
__device__ __forceinline__ void load_channels(Block* bits, const Tokens& x, const Item& item,
                                              int width, int first) {
  const auto load = [&](auto word) {
#pragma unroll
    for (int b = 0; b < kCount; ++b)
      bits[b] = load_words<decltype(word)>(x, item, width, first + b);
  };
  x.dtype == Dtype::kFloat32 ? load(uint32_t{}) : load(uint16_t{});
}

__device__ __forceinline__ Block as_floats(const Block& bits, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return bits;
  return block_of([&](int i) { return unpack(__float_as_uint(bits.x[i]), dtype).x; });
}

__device__ __forceinline__ void store_channels(const Block& values, const Tokens& x,
                                               const Item& item, int width, int b) {
  if (x.dtype == Dtype::kFloat32) {
    for_present(x, item, width, b, [&](int i, char* row, int at, bool present) {
      if (present) reinterpret_cast<float*>(row)[at] = values.x[i];
    });
  } else {
    const Fragment f = rounded(values, x.dtype);
    for_present(x, item, width, b, [&](int i, char* row, int at, bool present) {
      const uint16_t bits = f.x[i / 2] >> i % 2 * 16;
      if (present) reinterpret_cast<uint16_t*>(row)[at] = bits;
    });
  }
}

// A thread's gates, and the parameters of its two channels, as loaded.
struct RawGates {
  Matrix bits;
  Scalar bias[2], log_rate;

  __device__ __forceinline__ void load(const Call& call, const Item& item) {
    const int width = call.sizes.key_dim, channel = 16 * gradient_warp() + quad();
    load_channels<4>(bits.block, call.g, item, width, 0);
    bias[0] = {call.gate.bias, item.head * width + channel, channel < width};
    bias[1] = {call.gate.bias, item.head * width + channel + 8, channel + 8 < width};
    log_rate = {call.gate.log_rate, item.head};
  }
};

// Each row's decay. Shared memory has room for three blocks, and the last stays in registers.
struct RowDecays {
  GradientTiles& tiles;
  Block last;

  __device__ __forceinline__ void set(const RawGates& raw, const Call& call, const Item& item) {
    Matrix gates = raw.bits;
    const Gate& gate = call.gate;
    const Block bias =
        by_channel({raw.bias[0].as(gate.bias.dtype), raw.bias[1].as(gate.bias.dtype)});
    const float rate = fast_exp(raw.log_rate.as(gate.log_rate.dtype));
#pragma unroll 1
    for (int b = 0; b < 4; ++b) {
      const Block logs = log_decays(gate, rate, as_floats(gates.block[0], call.g.dtype), bias);
      const int rows = item.chunk.count - 16 * b - block_column(0);
      last = block_of([&](int i) { return i / 4 * 8 + i % 2 < rows ? fast_exp(logs.x[i]) : 1.0f; });
      if (b == 3) break;
      const float* x = last.x;
      tiles.decays[b][0][thread()] = {x[0], x[1], x[2], x[3]};
      tiles.decays[b][1][thread()] = {x[4], x[5], x[6], x[7]};
      gates = {gates.block[1], gates.block[2], gates.block[3], gates.block[3]};
    }
  }

  __device__ __forceinline__ Block stored(int b) const {
    return joined(tiles.decays[b][0][thread()], tiles.decays[b][1][thread()]);
  }
};

// One level's pairs of a diagonal block, and their mirror images. One product with it then serves
// the later rows and the earlier ones.
__device__ __forceinline__ Fragment level_of(const Fragment& symmetric, int level) {
  if (level == 3) return {0, symmetric.x[1], symmetric.x[2], 0};
  const int differing = quad() ^ 2 * quad_lane();
  const uint32_t mask =
      (differing >> level == 1 ? 0xffffu : 0) | ((differing ^ 1) >> level == 1 ? 0xffff0000u : 0);
  return {symmetric.x[0] & mask, 0, 0, symmetric.x[3] & mask};
}

__device__ __forceinline__ Fragment mirrored_block(Panel& lower, int b) {
  const Fragment f = lower.load(b, b), mirror = lower.load_transposed(b, b);
  return {f.x[0] | mirror.x[0], f.x[1], mirror.x[2], f.x[3] | mirror.x[3]};
}

// A gate is in the sums of its own row and of every later one. `later` has those of later blocks.
__device__ __forceinline__ Block reverse_sums(const Block& terms, float (&later)[2]) {
  Block sums;
#pragma unroll
  for (int i = 6; i >= 0; i -= 2) {
    float& carry = later[i / 2 % 2];
    const float two = terms.x[i] + terms.x[i + 1], next_two = from_lane_xor(two, 1);
    const float four = two + next_two, next_four = from_lane_xor(four, 2);
    const float after = (lane() & 1 ? 0 : next_two) + (lane() & 2 ? 0 : next_four);
    sums.x[i + 1] = carry + after + terms.x[i + 1];
    sums.x[i] = sums.x[i + 1] + terms.x[i];
    carry += four + next_four;
  }
  return sums;
}

// Block b of q and k, and of beta or GDN-2's b.
template <typename T, Rule kRule>
struct BlockInputs {
  Block q, k, factor;

  // GDN-2's b comes from global memory, so it is asked for a block ahead.
  static __device__ __forceinline__ Block request(const Desk& desk, const Call& call, int b) {
    Block bits{};
    if (kRule == Rule::kGdn2) load_channels<1>(&bits, call.b, desk.item, call.sizes.key_dim, b);
    return bits;
  }

  __device__ __forceinline__ BlockInputs(const Desk& desk, const Call& call, int b,
                                         const Block& requested)
      : q(widened<T>(desk.q.load_transposed(b, warp()))),
        k(widened<T>(desk.k.load_transposed(b, warp()))),
        factor(kRule == Rule::kGdn2 ? as_floats(requested, call.b.dtype)
                                    : by_column(desk.rows.beta, b)) {}

  __device__ __forceinline__ Block eraser() const { return kRule == Rule::kGdn2 ? k * factor : k; }
  __device__ __forceinline__ Block writer() const { return kRule == Rule::kGdn2 ? k : k * factor; }
};

// Adds what readers and erasers get from earlier blocks, which leaves them the gradients of rows
// that are decayed within their block only: Horner's rule applies the decays of whole blocks.
// Returns the thread's share of the gradient that all of the chunk's gates have in common.
template <typename T, Rule kRule>
__device__ __forceinline__ float2 from_earlier_blocks(const Desk& desk, RoleGradients& of,
                                                      const RowDecays& decays, float2 common,
                                                      const Call& call) {
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    of.reader.block[b] = of.reader.block[b] * call.scale;
    of.eraser.block[b] = -of.eraser.block[b];
  }
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    // The branch also keeps the compiler from overlapping blocks, for which it lacks registers.
    if (uniform(16 * b >= desk.item.chunk.count)) break;
    const ColumnDecays block = within_block(b == 3 ? decays.last : decays.stored(b));
    const Fragment writer =
        rounded<T>(BlockInputs<T, kRule>(desk, call, b, {}).writer() * block.after);
    const Block terms =
        without_last_row(widened<T>(writer) * of.writer.block[b], desk.item.chunk, b);
    const float* written = terms.x;
    common.x = fmaf(common.x, block.total.x[0], written[0] + written[1] + written[4] + written[5]);
    common.y = fmaf(common.y, block.total.x[2], written[2] + written[3] + written[6] + written[7]);
#pragma unroll
    for (int later = b + 1; later < 4; ++later) {
      Block &of_reader = of.reader.block[later], &of_eraser = of.eraser.block[later];
      of_reader = of_reader * block.total, of_eraser = of_eraser * block.total;
      add_product<T>(of_reader, writer, desk.tiles.of_reads.load(later, b));
      add_product<T>(of_eraser, writer, desk.tiles.of_erases.load(later, b));
    }
  }
  return common;
}

// Adds the pairs within block b to `of`, and to the gradients of its rows' sums of gates.
template <typename T, Rule kRule>
__device__ __forceinline__ void within_levels(GradientTiles& tiles, int b,
                                              const BlockInputs<T, kRule>& x, const Block& decays,
                                              RoleBlocks& of, Block& of_sums) {
  const Fragment reads = mirrored_block(tiles.of_reads, b),
                 erases = mirrored_block(tiles.of_erases, b);
  ColumnDecays runs(decays);
#pragma unroll
  for (int level = 0; level < kBlockLevels; ++level) {
    const auto choose = [&](const Block& later_row, const Block& earlier_row) {
      return ColumnDecays::choose(level, later_row, earlier_row);
    };
    // Each is zero in the rows that it isn't for.
    const Block through = choose(runs.through, {}), after = choose({}, runs.after);
    const Block written = x.writer() * after, sign = choose(block_of([](int) { return 1.0f; }),
                                                            block_of([](int) { return -1.0f; }));
    const Fragment reading = rounded<T>(fma(x.q, through, written));
    const Fragment erasing = rounded<T>(fma(x.eraser(), through, written));
    Block of_reading{}, of_erasing{};
    add_product<T>(of_reading, reading, level_of(reads, level));
    add_product<T>(of_erasing, erasing, level_of(erases, level));
    of_sums =
        fma(fma(widened<T>(reading), of_reading, widened<T>(erasing) * of_erasing), sign, of_sums);
    of.reader = fma(of_reading, through, of.reader),
    of.eraser = fma(of_erasing, through, of.eraser);
    of.writer = fma(of_reading + of_erasing, after, of.writer);
    if (level + 1 < kBlockLevels) runs.merge(level);
  }
}

// `all` comes holding the undecayed terms through the states.
template <typename T, Rule kRule>
__device__ __forceinline__ void channel_gradients(const Desk& desk, RoleGradients& all,
                                                  RowDecays& decays, float2 dots, const Call& call,
                                                  const KeyGradients& grads) {
  using Inputs = BlockInputs<T, kRule>;
  GradientTiles& tiles = desk.tiles;
  const Item& item = desk.item;
  Block requested = Inputs::request(desk, call, 3);
  const float2 common = from_earlier_blocks<T, kRule>(desk, all, decays, dots, call);
  float later[2] = {lane_sum<4>(common.x), lane_sum<4>(common.y)};
  // Unrolled, this would overflow the instruction cache. So blocks move up to the last place.
#pragma unroll 1
  for (int b = 3; b >= 0; --b) {
    RoleBlocks of = all.block(3);
    const auto move_up = [](Matrix& m) { m = {m.block[0], m.block[0], m.block[1], m.block[2]}; };
    move_up(all.reader), move_up(all.eraser), move_up(all.writer);
    const Inputs x(desk, call, b, requested);
    const ColumnDecays block = within_block(decays.last);
    const Fragment reader = rounded<T>(x.q * block.through);
    const Fragment eraser = rounded<T>(x.eraser() * block.through);
#pragma unroll
    for (int distance = 1; distance < 4; ++distance) {
      if (distance > b) break;
      Block& sum = all.writer.block[4 - distance];
      sum = sum * block.total;
      add_product<T>(sum, reader, tiles.of_reads.load_transposed(b, b - distance));
      add_product<T>(sum, eraser, tiles.of_erases.load_transposed(b, b - distance));
    }
    const Block writer = widened<T>(rounded<T>(x.writer() * block.after));
    Block of_sums = -without_last_row(writer * of.writer, item.chunk, b);
    of_sums = fma(widened<T>(reader), of.reader, fma(widened<T>(eraser), of.eraser, of_sums));
    of = {of.reader * block.through, of.eraser * block.through, of.writer * block.after};
    within_levels(tiles, b, x, decays.last, of, of_sums);

    if (b > 0) requested = Inputs::request(desk, call, b - 1);
    const Block sums = reverse_sums(of_sums, later);
    const Block of_gate = block_of([&](int i) { return decays.last.x[i] == 0 ? 0 : sums.x[i]; });
    store_channels(of_gate, grads.g, item, call.sizes.key_dim, b);
    const Block of_factor = finish_block<T, kRule>(desk, of, b, x.q, x.k, x.factor);
    if constexpr (kRule == Rule::kGdn2) {
      store_channels(of_factor, grads.b, item, call.sizes.key_dim, b);
    } else {
      sum_columns(of_factor, desk.rows.of_beta[gradient_warp()], b);
    }
    if (b > 0) decays.last = decays.stored(b - 1);
  }
}

}  // namespace samebits::linattn
