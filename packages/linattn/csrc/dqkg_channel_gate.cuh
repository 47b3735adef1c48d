// The consumers' part of dqkg.cu for channel gates (KDA, GDN-2): first between blocks of 16 tokens,
// and then level by level within each block (see decays.cuh).
//
// A term `x_t y_j decay(j, t)` adds its gradient to that of row t's cumulative gate, and subtracts
// it from row j's. Both use the same rounded operands, so they cancel exactly outside the span from
// j to t.
#pragma once

#include "dqkg_common.cuh"

namespace samebits::linattn {

struct RowsAcrossColumns {
  static __device__ constexpr int lane_mask(int level) {
    return level == 1 || level == 2 ? level : 0;
  }
  static __device__ constexpr int value_mask(int level) {
    return level == 0 ? 1 : level == 3 ? 4 : 0;
  }
};

// The decays from the start of each token's segment through the token, and from there to its end.
struct ColumnDecays : SegmentDecays<RowsAcrossColumns> {
  AccFragment from_start, to_end;

  __device__ __forceinline__ explicit ColumnDecays(const AccFragment& decays)
      : SegmentDecays{decays}, from_start(decays), to_end(make_acc([](int) { return 1.0f; })) {}

  __device__ __forceinline__ void merge(int level) {
    SegmentDecays::merge(level, to_end, from_start);
  }
};

__device__ __forceinline__ ColumnDecays block_decays(const AccFragment& decays) {
  ColumnDecays result(decays);
#pragma unroll
  for (int level = 0; level < kBlockLevels; ++level) result.merge(level);
  return result;
}

__device__ __forceinline__ AccFragment broadcast_channels(const float2& values) {
  return make_acc([&](int i) { return i & 2 ? values.y : values.x; });
}

// Calls `visit(i, row, channel)` for each value of block b that the chunk has.
template <typename Visit>
__device__ __forceinline__ void for_present(const TokenTensor& x, const HeadChunk& item, int width,
                                            int b, Visit visit) {
  const int channel = 16 * consumer_warp() + quad(), first = 16 * b + 2 * quad_lane();
  const int rows = item.chunk.count - first;
  char* start = new_row(x, item.chunk, item.head, first) + channel * x.item_bytes;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int token_offset = i / 4 * 8 + i % 2, channel_offset = i / 2 % 2 * 8;
    visit(i, start + token_offset * x.token_bytes, channel_offset,
          token_offset < rows && channel + channel_offset < width);
  }
}

// Loads raw bits, which `as_floats` converts later.
template <typename Word>
__device__ __forceinline__ AccFragment load_words(const TokenTensor& x, const HeadChunk& item,
                                                  int width, int b) {
  AccFragment bits;
  for_present(x, item, width, b, [&](int i, const char* row, int at, bool present) {
    bits.x[i] = __uint_as_float(present ? reinterpret_cast<const Word*>(row)[at] : 0);
  });
  return bits;
}

// Loads fragments `first` to `first + kCount - 1`, all in flight at once.
template <int kCount>
__device__ __forceinline__ void load_channels(AccFragment* bits, const TokenTensor& x,
                                              const HeadChunk& item, int width, int first) {
  const auto load = [&](auto word) {
#pragma unroll
    for (int b = 0; b < kCount; ++b)
      bits[b] = load_words<decltype(word)>(x, item, width, first + b);
  };
  x.dtype == Dtype::kFloat32 ? load(uint32_t{}) : load(uint16_t{});
}

__device__ __forceinline__ AccFragment as_floats(const AccFragment& bits, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return bits;
  return make_acc([&](int i) { return unpack_pair(__float_as_uint(bits.x[i]), dtype).x; });
}

__device__ __forceinline__ void store_channels(const AccFragment& values, const TokenTensor& x,
                                               const HeadChunk& item, int width, int b) {
  if (x.dtype == Dtype::kFloat32) {
    for_present(x, item, width, b, [&](int i, char* row, int at, bool present) {
      if (present) reinterpret_cast<float*>(row)[at] = values.x[i];
    });
  } else {
    const Fragment f = downcast(values, x.dtype);
    for_present(x, item, width, b, [&](int i, char* row, int at, bool present) {
      const uint16_t bits = f.x[i / 2] >> i % 2 * 16;
      if (present) reinterpret_cast<uint16_t*>(row)[at] = bits;
    });
  }
}

// A thread's gates, and the parameters of its two channels, as loaded.
struct RawGates {
  AccTile bits;
  RawScalar bias[2], log_rate;

  __device__ __forceinline__ void load(const Call& call, const HeadChunk& item) {
    const int width = call.sizes.key_dim, channel = 16 * consumer_warp() + quad();
    load_channels<4>(bits.frag, call.g, item, width, 0);
    bias[0] = {call.gate.bias, item.head * width + channel, channel < width};
    bias[1] = {call.gate.bias, item.head * width + channel + 8, channel + 8 < width};
    log_rate = {call.gate.log_rate, item.head};
  }
};

// Each row's decay. Shared memory has room for three blocks, and the last stays in registers.
struct RowDecays {
  DqkgStorage& smem;
  AccFragment last;

  __device__ __forceinline__ void set(const RawGates& raw, const Call& call,
                                      const HeadChunk& item) {
    AccTile gates = raw.bits;
    const Gate& gate = call.gate;
    const AccFragment bias =
        broadcast_channels({raw.bias[0].as(gate.bias.dtype), raw.bias[1].as(gate.bias.dtype)});
    const float rate = fast_exp(raw.log_rate.as(gate.log_rate.dtype));
#pragma unroll 1
    for (int b = 0; b < 4; ++b) {
      const AccFragment logs = log_decays(gate, rate, as_floats(gates.frag[0], call.g.dtype), bias);
      const int rows = item.chunk.count - 16 * b - frag_column(0);
      last = make_acc([&](int i) { return i / 4 * 8 + i % 2 < rows ? fast_exp(logs.x[i]) : 1.0f; });
      if (b == 3) break;
      const float* x = last.x;
      smem.decays[b][0][thread_index()] = {x[0], x[1], x[2], x[3]};
      smem.decays[b][1][thread_index()] = {x[4], x[5], x[6], x[7]};
      gates = {gates.frag[1], gates.frag[2], gates.frag[3], gates.frag[3]};
    }
  }

  __device__ __forceinline__ AccFragment stored(int b) const {
    return concat(smem.decays[b][0][thread_index()], smem.decays[b][1][thread_index()]);
  }
};

// One level's entries of a symmetric diagonal block. One product with it serves both the later rows
// and the earlier ones.
__device__ __forceinline__ Fragment level_of(const Fragment& symmetric, int level) {
  if (level == 3) return {0, symmetric.x[1], symmetric.x[2], 0};
  const int differing = quad() ^ 2 * quad_lane();
  const uint32_t mask =
      (differing >> level == 1 ? 0xffffu : 0) | ((differing ^ 1) >> level == 1 ? 0xffff0000u : 0);
  return {symmetric.x[0] & mask, 0, 0, symmetric.x[3] & mask};
}

__device__ __forceinline__ Fragment mirrored_block(SmemTile& lower, int b) {
  const Fragment f = lower.load(b, b), mirror = lower.load_transposed(b, b);
  return {f.x[0] | mirror.x[0], f.x[1], mirror.x[2], f.x[3] | mirror.x[3]};
}

// A gate counts for its own row and every later one. `later` carries the sums of later blocks.
__device__ __forceinline__ AccFragment reverse_cumsum(const AccFragment& terms, float (&later)[2]) {
  AccFragment sums;
#pragma unroll
  for (int i = 6; i >= 0; i -= 2) {
    float& carry = later[i / 2 % 2];
    const float two = terms.x[i] + terms.x[i + 1], next_two = shfl_xor(two, 1);
    const float four = two + next_two, next_four = shfl_xor(four, 2);
    const float later_lanes = (lane() & 1 ? 0 : next_two) + (lane() & 2 ? 0 : next_four);
    sums.x[i + 1] = carry + later_lanes + terms.x[i + 1];
    sums.x[i] = sums.x[i + 1] + terms.x[i];
    carry += four + next_four;
  }
  return sums;
}

struct ChannelGateView : ConsumerView {
  const HeadChunk& item;
};

// Fragment b of q and k, and of beta or GDN-2's b.
template <typename T, Rule kRule>
struct FragmentInputs {
  AccFragment q, k, factor;

  // GDN-2's b comes from global memory, so it is loaded one block ahead.
  static __device__ __forceinline__ AccFragment load_erase_gate(const ChannelGateView& view,
                                                                const Call& call, int b) {
    AccFragment bits{};
    if (kRule == Rule::kGdn2) load_channels<1>(&bits, call.b, view.item, call.sizes.key_dim, b);
    return bits;
  }

  __device__ __forceinline__ FragmentInputs(const ChannelGateView& view, const Call& call, int b,
                                            const AccFragment& erase_gate_bits)
      : q(upcast<T>(view.q.load_transposed(b, warp()))),
        k(upcast<T>(view.k.load_transposed(b, warp()))),
        factor(kRule == Rule::kGdn2 ? as_floats(erase_gate_bits, call.b.dtype)
                                    : broadcast_columns(view.rows.beta, b)) {}

  __device__ __forceinline__ AccFragment k_erase() const {
    return kRule == Rule::kGdn2 ? k * factor : k;
  }
  __device__ __forceinline__ AccFragment k_write() const {
    return kRule == Rule::kGdn2 ? k : k * factor;
  }
};

// Adds the terms that q and k_erase get from earlier blocks. Horner's rule applies the decays of
// whole blocks, which leaves only those within each block to be applied. Returns the thread's part
// of the gradient that all of the chunk's gates share.
template <typename T, Rule kRule>
__device__ __forceinline__ float2 add_inter_block(const ChannelGateView& view, GradTiles& grad,
                                                  const RowDecays& decays, float2 common,
                                                  const Call& call) {
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    grad.query.frag[b] = grad.query.frag[b] * call.scale;
    grad.k_erase.frag[b] = -grad.k_erase.frag[b];
  }
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    // The branch also keeps the compiler from overlapping blocks, for which it lacks registers.
    if (warp_uniform(16 * b >= view.chunk.count)) break;
    const ColumnDecays block = block_decays(b == 3 ? decays.last : decays.stored(b));
    const Fragment k_write =
        downcast<T>(FragmentInputs<T, kRule>(view, call, b, {}).k_write() * block.to_end);
    const AccFragment terms =
        without_last_row(upcast<T>(k_write) * grad.k_write.frag[b], view.chunk, b);
    const float* written = terms.x;
    common.x = fmaf(common.x, block.total.x[0], written[0] + written[1] + written[4] + written[5]);
    common.y = fmaf(common.y, block.total.x[2], written[2] + written[3] + written[6] + written[7]);
#pragma unroll
    for (int later = b + 1; later < 4; ++later) {
      AccFragment &grad_query = grad.query.frag[later], &grad_k_erase = grad.k_erase.frag[later];
      grad_query = grad_query * block.total, grad_k_erase = grad_k_erase * block.total;
      warp_gemm<T>(grad_query, k_write, view.grad_a_qk.load(later, b));
      warp_gemm<T>(grad_k_erase, k_write, view.grad_a_kk.load(later, b));
    }
  }
  return common;
}

// Adds the terms from within block b to `grad` and `grad_cumsum`.
template <typename T, Rule kRule>
__device__ __forceinline__ void add_intra_block(const ConsumerView& view, int b,
                                                const FragmentInputs<T, kRule>& x,
                                                const AccFragment& decays, GradFragments& grad,
                                                AccFragment& grad_cumsum) {
  const Fragment a_qk = mirrored_block(view.grad_a_qk, b), a_kk = mirrored_block(view.grad_a_kk, b);
  ColumnDecays segments(decays);
#pragma unroll
  for (int level = 0; level < kBlockLevels; ++level) {
    const auto choose = [&](const AccFragment& later_row, const AccFragment& earlier_row) {
      return ColumnDecays::choose(level, later_row, earlier_row);
    };
    // `from_start` is zero in the earlier segment, and `to_end` in the later one.
    const AccFragment from_start = choose(segments.from_start, {}),
                      to_end = choose({}, segments.to_end);
    const AccFragment written = x.k_write() * to_end,
                      sign = choose(make_acc([](int) { return 1.0f; }),
                                    make_acc([](int) { return -1.0f; }));
    const Fragment qk_operand = downcast<T>(fma(x.q, from_start, written));
    const Fragment kk_operand = downcast<T>(fma(x.k_erase(), from_start, written));
    AccFragment grad_qk_operand{}, grad_kk_operand{};
    warp_gemm<T>(grad_qk_operand, qk_operand, level_of(a_qk, level));
    warp_gemm<T>(grad_kk_operand, kk_operand, level_of(a_kk, level));
    grad_cumsum =
        fma(fma(upcast<T>(qk_operand), grad_qk_operand, upcast<T>(kk_operand) * grad_kk_operand),
            sign, grad_cumsum);
    grad.query = fma(grad_qk_operand, from_start, grad.query),
    grad.k_erase = fma(grad_kk_operand, from_start, grad.k_erase);
    grad.k_write = fma(grad_qk_operand + grad_kk_operand, to_end, grad.k_write);
    if (level + 1 < kBlockLevels) segments.merge(level);
  }
}

// On entry, `grad_tiles` holds the terms that come through the states, without their decays.
template <typename T, Rule kRule>
__device__ __forceinline__ void channel_gate_gradients(const ChannelGateView& view,
                                                       GradTiles& grad_tiles, RowDecays& decays,
                                                       float2 dots, const Call& call,
                                                       const DqkgParams& grads) {
  using Inputs = FragmentInputs<T, kRule>;
  const HeadChunk& item = view.item;
  AccFragment erase_gate_bits = Inputs::load_erase_gate(view, call, 3);
  const float2 common = add_inter_block<T, kRule>(view, grad_tiles, decays, dots, call);
  float later[2] = {warp_pairwise_sum<4>(common.x), warp_pairwise_sum<4>(common.y)};
  // Unrolled, this would overflow the instruction cache. Registers can't be indexed, so each
  // iteration shifts the next block into the last fragment.
#pragma unroll 1
  for (int b = 3; b >= 0; --b) {
    GradFragments grad = grad_tiles.frag(3);
    const auto move_up = [](AccTile& m) { m = {m.frag[0], m.frag[0], m.frag[1], m.frag[2]}; };
    move_up(grad_tiles.query), move_up(grad_tiles.k_erase), move_up(grad_tiles.k_write);
    const Inputs x(view, call, b, erase_gate_bits);
    const ColumnDecays block = block_decays(decays.last);
    const Fragment query = downcast<T>(x.q * block.from_start);
    const Fragment k_erase = downcast<T>(x.k_erase() * block.from_start);
#pragma unroll
    for (int distance = 1; distance < 4; ++distance) {
      if (distance > b) break;
      AccFragment& sum = grad_tiles.k_write.frag[4 - distance];
      sum = sum * block.total;
      warp_gemm<T>(sum, query, view.grad_a_qk.load_transposed(b, b - distance));
      warp_gemm<T>(sum, k_erase, view.grad_a_kk.load_transposed(b, b - distance));
    }
    const AccFragment k_write = upcast<T>(downcast<T>(x.k_write() * block.to_end));
    AccFragment grad_cumsum = -without_last_row(k_write * grad.k_write, item.chunk, b);
    grad_cumsum =
        fma(upcast<T>(query), grad.query, fma(upcast<T>(k_erase), grad.k_erase, grad_cumsum));
    grad = {grad.query * block.from_start, grad.k_erase * block.from_start,
            grad.k_write * block.to_end};
    add_intra_block(view, b, x, decays.last, grad, grad_cumsum);

    if (b > 0) erase_gate_bits = Inputs::load_erase_gate(view, call, b - 1);
    const AccFragment sums = reverse_cumsum(grad_cumsum, later);
    const AccFragment grad_gate =
        make_acc([&](int i) { return decays.last.x[i] == 0 ? 0 : sums.x[i]; });
    store_channels(grad_gate, grads.g, item, call.sizes.key_dim, b);
    const InputGradFragments result = input_gradients<T, kRule>(view, grad, b, x.q, x.k, x.factor);
    result.store(view, b);
    if constexpr (kRule == Rule::kGdn2) {
      store_channels(result.factor_terms, grads.b, item, call.sizes.key_dim, b);
    } else {
      sum_columns(result.factor_terms, view.rows.grad_beta[consumer_warp()], b);
    }
    if (b > 0) decays.last = decays.stored(b - 1);
  }
}

}  // namespace samebits::linattn
