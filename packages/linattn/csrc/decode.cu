// One new token for each sequence of a cache. It recomputes the open chunk with the scan's
// arithmetic, and so has its bits, but leaves out what only other rows' outputs need.
//
// Grid: one CTA for each head of each sequence. Two fit on an SM, so one loads while the other
// computes.
//
// Warpgroup 0, the producer: loads the open chunk, appends the token, and computes the inverse.
//
// Warpgroup 1, the consumer: keeps the state in registers, rounded, as two operands of 64 value
// channels. It computes the residuals while the producer inverts, and then v_new and the output.
#include <cstdlib>

#include "decode.h"
#include "decode_intra.cuh"
#include "decode_token.cuh"
#include "dispatch.cuh"
#include "samebits/sm90/grid_dependency.cuh"
#include "state.cuh"

namespace samebits::linattn {
namespace {

__device__ __forceinline__ void prefetch_bulk(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

// Issues the copies of the rows before `new_row`, and of zeros for those after it.
template <Rule kRule>
__device__ __forceinline__ void copy_cached_rows(DecodeStorage<kRule>& smem, const Sizes& sizes,
                                                 const Cache& cache, const DecodeHead& work,
                                                 int new_row) {
  constexpr int kRowVectors = kMaxHeadDim / kVector, kRows = kWarpgroupThreads / kRowVectors;
  const uint32_t vector = thread_index() % kRowVectors, first = thread_index() / kRowVectors;
  const auto copy = [&](SmemTile* tiles, const TokenTensor& x, int head, int width) {
    const char* source = address(x, work.slot, first, head) + 16 * vector;
    uint4* target = &tiles[vector / 8].at(first, vector % 8);
    const int distance = new_row - first, end = kVector * vector < width ? distance : 0;
#pragma unroll
    for (int row = 0; row < kChunk; row += kRows, source += kRows * x.token_bytes) {
      if (row != distance) cp_async_zfill<16>(target + row * 8, source, row < end);
    }
  };
  copy(smem.k_tiles, cache.k, work.key_head, sizes.key_dim);
  if constexpr (kRule == Rule::kGdn2) copy(smem.k_write_tiles, cache.b, work.head, sizes.key_dim);
  if constexpr (kRule != Rule::kGdn) {
    const char* source = address(cache.g, work.slot, warp(), work.head) + 16 * lane();
    const int end = 4 * lane() < sizes.key_dim ? new_row : 0;
#pragma unroll 1
    for (int block = 0; block <= new_row; block += 16) {
#pragma unroll
      for (int i = 0; i < 4; ++i, source += kWarpgroupWarps * cache.g.token_bytes) {
        const int row = block + kWarpgroupWarps * i + warp();
        float4* target = &smem.scratch.gates[row][lane() ^ warp() % 2 * 4];
        if (row != new_row) cp_async_zfill<16>(target, source, row < end);
      }
    }
  }
  copy(smem.v_tiles, cache.v, work.head, sizes.value_dim);
  cp_async_commit();
}

// A slot's length must not change until each of its heads has read it. So they read it by counting
// themselves in its high bits, and the last one adds the token.
struct LengthReader {
  static constexpr int kShift = 40;

  unsigned long long *length, value;

  __device__ __forceinline__ void read() { value = atomicAdd(length, 1ull << kShift); }

  __device__ __forceinline__ void finish(uint32_t heads) const {
    if ((uint32_t(value >> kShift) + 1) % heads == 0)
      atomicAdd(length, 1 - (uint64_t{heads} << kShift));
  }
};

template <typename T, Rule kRule>
__device__ __forceinline__ void produce(DecodeStorage<kRule>& smem, const Call& call,
                                        const Cache& cache, const DecodeHead& work, float* matrix) {
  LengthReader reader{reinterpret_cast<unsigned long long*>(length_of(cache, work.slot))};
  if (work.mode & 8) {
    const uint32_t at = thread_index();
    prefetch_to_l2(address(cache.k, work.slot, at / 2, work.key_head) + at % 2 * 128);
    prefetch_to_l2(address(cache.v, work.slot, at / 2, work.head) + at % 2 * 128);
  }
  if (thread_index() == 0) reader.read(), smem.row = reader.value % kChunk;
  warpgroup_sync();
  named_barrier_arrive<kDecodeThreads>(kRowKnown);
  work.mark(1);
  const int row = warp_uniform(smem.row);
  copy_cached_rows(smem, call.sizes, cache, work, row);
  if (work.mode & 2 && thread_index() == 96) prefetch_bulk(matrix, 4 * call.sizes.key_dim * call.sizes.value_dim);
  if (thread_index() == 0) reader.finish(call.sizes.heads);
  work.mark(2);
  cp_async_wait<0>();
  work.mark(3);
  fence_proxy_async();
  named_barrier_sync<kDecodeThreads>(kTokenStored);
  work.mark(4);
  if constexpr (kRule == Rule::kGdn) {
    named_barrier_arrive<kDecodeThreads>(kKeysReady);
    scalar_gate_a_kk<T>(smem);
  } else {
    channel_gate_row_intra<T>(smem, row, call.scale, call.sizes.key_dim);
    fence_proxy_async();
    named_barrier_arrive<kDecodeThreads>(kKeysReady);
  }
  work.mark(5);
  invert<T>(*reinterpret_cast<CommonStage*>(&smem.inverse - 7), smem.scratch);  // DEV
  fence_proxy_async();
  named_barrier_arrive<kDecodeThreads>(kInverseReady);
  work.mark(6);
}

// Adds the new row's `a_qk v_new` to 16 value channels of `q S`, and returns the thread's two.
//
// Rows after the new one are left out, even if they aren't finite. Odd columns take zeros for
// a_qk, and so become NaN where v_new has overflowed: the scan gives NaN there too.
template <typename T>
__device__ __forceinline__ uint32_t finish_output(const float2& from_state, const AccTile& v_new,
                                                const uint16_t* a_qk, int row) {
  float sum[4] = {from_state.x, 0, from_state.y, 0};
  const uint32_t* pairs = reinterpret_cast<const uint32_t*>(a_qk) + quad_lane();
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    Fragment values = downcast<T>(v_new.frag[b]);
    uint32_t weights[2];
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const int absent = max(16 * b + frag_column(4 * m) + 1 - row, 0);
      const uint32_t mask = __funnelshift_rc(~0u, 0, 16 * absent);
      values.x[2 * m] &= mask, values.x[2 * m + 1] &= mask;
      weights[m] = pairs[8 * b + 4 * m] & mask & (quad() % 2 - 1);
    }
    mma_m16n8k16<T>(sum, values, weights[0], weights[1]);
  }
  return pack_pair<T>(sum[0] + sum[1] + 0.0f, sum[2] + sum[3] + 0.0f);  // the scan never gives -0
}

// For the token that fills its chunk: `S = decay S + k_write^T v_new`.
template <typename T, Rule kRule>
__device__ __forceinline__ void advance_state(DecodeStorage<kRule>& smem, const Sizes& sizes,
                                              float* matrix, const AccTile (&v_new)[kHeadTiles]) {
  const auto update_of = [&](const AccTile& rows) {
    if constexpr (kRule == Rule::kGdn) {
      return make_operand([&](int b) {
        return downcast<T>(rows.frag[b] * broadcast_columns(smem.k_write_scale, b));
      });
    } else {
      return downcast<T>(rows);
    }
  };
  OperandTile update = update_of(v_new[0]);
  const OperandTile second = update_of(v_new[1]);
#pragma unroll 1
  for (int start = 0; start < sizes.value_dim; start += kTileWidth, update = second) {
    State state;
    state.fill(0);
    state.load(sizes, matrix, start);
    const SmemTile* k_write;
#pragma unroll
    for (int b = 0; b < 4 * kHeadTiles; ++b) {
      AccFragment& block = state.tiles[b / 4].frag[b % 4];
      if constexpr (kRule == Rule::kGdn) {
        block = block * smem.decay, k_write = smem.k_tiles;
      } else {
        block = block * broadcast_columns(smem.decay, b), k_write = smem.k_write_tiles;
      }
    }
    warpgroup_arrive(update, state.tiles[0], state.tiles[1]);
    state.issue_accumulate<T>(update, k_write);
    warpgroup_commit_batch();
    warpgroup_wait<0>(state.tiles[0], state.tiles[1]);
    state.store(sizes, matrix, start);
  }
}

// 64 value channels of the state, rounded.
using StateOperand = OperandTile[kHeadTiles];

// Replaces v by the residuals, in the blocks of 16 rows that have tokens. mma.sync rounds as wgmma
// does, and needs fewer registers beside the state.
template <typename T, Rule kRule>
__device__ __forceinline__ void store_residuals(DecodeStorage<kRule>& smem,
                                                const StateOperand (&state)[kHeadTiles], int row) {
#pragma unroll 1
  for (int block = 0; 16 * block <= row; ++block) {
    AccFragment k_state[kHeadTiles] = {};
    Fragment v[kHeadTiles];
    unrolled<kHeadTiles>([&](int h) { v[h] = smem.v_tiles[h].load_transposed(block, warp()); });
    unrolled<4 * kHeadTiles>([&](int b) {
#ifdef WIDE
      const ChannelSlice slice{((16 * block + quad()) * 128 + (quad_lane() * 8 ^ quad() * 16) ^ b % 4 * 32) + b / 4 * 8192};
      const uint2 upper = slice.at(smem.k_tiles, 0), lower = slice.at(smem.k_tiles, 1);
      const Fragment keys{upper.x, lower.x, upper.y, lower.y};
#else
      const Fragment keys = smem.k_tiles[b / 4].load(block, b % 4);
#endif
      unrolled<kHeadTiles>([&](int h) { warp_gemm<T>(k_state[h], state[h][b / 4].frag[b % 4], keys); });
    });
    unrolled<kHeadTiles>([&](int h) {
      AccFragment residual = upcast<T>(v[h]);
      if constexpr (kRule == Rule::kGdn) {
        residual = fma(k_state[h], broadcast_columns(smem.k_erase_scale, block), residual);
      } else {
        residual = residual + k_state[h];
      }
      smem.v_tiles[h].store_transposed(block, warp(), downcast<T>(residual));
    });
  }
}

template <typename T, Rule kRule>
__device__ __forceinline__ void consume(DecodeStorage<kRule>& smem, const Call& call,
                                        const Cache& cache, const DecodeHead& work, float* matrix,
                                        const TokenTensor& output) {
  const Sizes& sizes = call.sizes;
  const int row = add_token<T>(smem, call, cache, work);

  // The two halves of the value channels. Unrolled, this would load both at once, and spill.
  StateOperand state[kHeadTiles] = {};
#pragma unroll 1
  for (int start = 0; start < kMaxHeadDim; start += kTileWidth) {
    State wide;
    wide.fill(0);
#ifdef WIDE
    unrolled<2>([&](int h) {
      const int row = start + 16 * warp() + 8 * h + quad();
      const float4* fours = reinterpret_cast<const float4*>(matrix + row * sizes.key_dim) + quad_lane();
      const int width = row < sizes.value_dim ? sizes.key_dim - 4 * quad_lane() : 0;
      unrolled<8>([&](int b) {
        if (16 * b >= width) return;
        const float4 four = fours[4 * b];
        wide.pair(h, 2 * b)[0] = four.x, wide.pair(h, 2 * b)[1] = four.y;
        wide.pair(h, 2 * b + 1)[0] = four.z, wide.pair(h, 2 * b + 1)[1] = four.w;
      });
    });
#else
    wide.load(sizes, matrix, start);
#endif
    unrolled<kHeadTiles>([&](int p) { state[0][p] = state[1][p], state[1][p] = downcast<T>(wide.tiles[p]); });
  }
  work.mark(10);
  named_barrier_sync<kDecodeThreads>(kKeysReady);
  store_residuals<T>(smem, state, row);
  float q_state[kHeadTiles][4] = {};
  unrolled<4 * kHeadTiles>([&](int b) {
#ifdef WIDE
    const uint2 q = reinterpret_cast<const uint2*>(smem.q)[4 * b + quad_lane()];
    unrolled<kHeadTiles>([&](int h) { mma_m16n8k16<T>(q_state[h], state[h][b / 4].frag[b % 4], q.x, q.y); });
#else
    unrolled<kHeadTiles>([&](int h) { warp_gemv<T>(q_state[h], state[h][b / 4].frag[b % 4], smem.q, b); });
#endif
  });
  float2 from_state[] = {{q_state[0][0], q_state[0][2]}, {q_state[1][0], q_state[1][2]}};
  if constexpr (kRule == Rule::kGdn) {
    scalar_gate_a_qk<T>(smem, row, call.scale);
    const float q_scale = fast_exp2(smem.scratch.g_cumsum[row]) * call.scale;
    for (float2& pair : from_state) pair.x *= q_scale, pair.y *= q_scale;
  }
  fence_proxy_async();
  work.mark(11);

  named_barrier_sync<kDecodeThreads>(kInverseReady);
  AccTile v_new[kHeadTiles];
  warpgroup_arrive();
#pragma unroll
  for (int h = 0; h < kHeadTiles; ++h)
    warpgroup_gemm<T, Major::MN, Major::K>(v_new[h], smem.v_tiles[h], smem.inverse, kZeroInit);
  warpgroup_commit_batch();
  warpgroup_wait<0>(v_new[0], v_new[1]);

  const uint32_t channel = 16 * warp() + quad();
  uint16_t* target = reinterpret_cast<uint16_t*>(work.token(output, work.head)) + channel;
  const int channels = quad_lane() == 0 ? sizes.value_dim - channel : 0;
#pragma unroll
  for (int h = 0; h < kHeadTiles; ++h) {
    const uint32_t pair = finish_output<T>(from_state[h], v_new[h], smem.a_qk, row);
    if (h * kTileWidth < channels) target[h * kTileWidth] = pair;
    if (h * kTileWidth + 8 < channels) target[h * kTileWidth + 8] = pair >> 16;
  }
  work.mark(12);
  if (__builtin_expect(row == kChunk - 1, false)) advance_state<T>(smem, sizes, matrix, v_new);
}

template <typename T, Rule kRule>
__global__ void __launch_bounds__(kDecodeThreads, 2)
    decode_kernel(const __grid_constant__ Call call, const __grid_constant__ Cache cache,
                  const __grid_constant__ ScanParams scan, int mode, unsigned long long* marks) {
  const Sizes& sizes = call.sizes;
  const int number = blockIdx.x / sizes.heads, head = blockIdx.x % sizes.heads;
  DecodeHead{0, 0, 0, 0, 0, mode, marks}.mark(threadIdx.x ? 7 : 0);
  if (mode & 16 && blockIdx.x < 4 && threadIdx.x >= 128) {  // DEV
    const char* code = reinterpret_cast<const char*>(&decode_kernel<T, kRule>);
    if (marks && threadIdx.x == 128 && blockIdx.x == 0) marks[15] = (unsigned long long)code;
    prefetch_to_l2(code + 128 * (threadIdx.x - 128 + blockIdx.x % 2 * 128));
  }
  grid_dependency_wait();
  const uint32_t scaled = head * sizes.key_heads;
  const DecodeHead work{number, warp_uniform(get_slot(cache, number)), head, int(scaled / sizes.heads),
                        scaled % sizes.heads == 0, mode, marks};
  if (__builtin_expect(work.slot < 0, false)) {
    const float fill = Sequence{0, 0, 0, 0, work.slot}.fill_value();
    auto* output = reinterpret_cast<uint16_t*>(work.token(scan.output, head));
    if (thread_index() < sizes.value_dim) output[thread_index()] = pack_pair<T>(fill, 0);
    return;
  }
  DecodeStorage<kRule>& smem = shared_storage<DecodeStorage<kRule>>();
  float* matrix = state_at(scan.state_in + work.slot * scan.state_in_stride, sizes, 0, head);
  if (warpgroup_index() == 0) return produce<T>(smem, call, cache, work, matrix);
  if (mode & 1 && thread_index() == 128) prefetch_bulk(matrix, 4 * sizes.key_dim * sizes.value_dim);
  if (mode & 32 && thread_index() == 128) prefetch_bulk(matrix + 64 * 128, 2 * sizes.key_dim * sizes.value_dim);
  consume<T>(smem, call, cache, work, matrix, scan.output);
}

}  // namespace

void decode(const Call& call, const Cache& cache, const ScanParams& scan, Stream stream) {
  const int64_t heads = int64_t{call.sizes.sequences} * call.sizes.heads;
  if (heads == 0) return;
  const int mode = getenv("DECODE_MODE") ? atoi(getenv("DECODE_MODE")) : 1;  // DEV
  auto* marks = (unsigned long long*)(getenv("DECODE_MARKS") ? atoll(getenv("DECODE_MARKS")) : 0);
  with_type_and_rule(call, [&](auto given, auto rule) {
#ifdef BF16_ONLY
    __nv_bfloat16 type;
#else
    auto type = given;
#endif
    constexpr Rule kRule = decltype(rule)::value;
    static_assert(2 * (sizeof(DecodeStorage<kRule>) + 1024) <= kMaxSmemBytes + 1024);
    Grid grid{heads, kDecodeThreads, sizeof(DecodeStorage<kRule>)};
    grid.starts_early = mode & 64;
    launch(decode_kernel<decltype(type), kRule>, grid, stream, call, cache, scan, mode, marks);
  });
}

}  // namespace samebits::linattn
