// The gradients of q, k, g and b, once both scans have saved their states. A block takes one chunk
// of one head at a time, a group's heads in turn, and each of its two working warpgroups has half
// of the key channels.
//
//   d reads = dO U^T     d erases = -dR U^T     d queries = dO S^T     d erasers = -dR S^T
//   d keys = U dS^T
#include <algorithm>

#include "channel_gradients.cuh"
#include "dispatch.cuh"
#include "gradient_loader.cuh"
#include "head_gradients.cuh"

namespace samebits::linattn {
namespace {

constexpr int kThreads = kWorkerThreads + kWarpgroup;
static_assert(sizeof(GradientTiles) <= 227 * 1024);

// The first warpgroup has the gradient of the reads, and the second that of the erases. With
// one gate a head, `dots` has their undecayed values: a pair then adds its gradient to the later
// row's sum of gates, and takes it from the earlier row's.
template <typename T, Rule kRule>
__device__ __forceinline__ void keep_pair_gradients(GradientTiles& tiles, int side, int half,
                                                    const Matrix& products, const Matrix& dots,
                                                    float scale) {
  Panel& target = half ? tiles.of_erases : tiles.of_reads;
  const int own = uniform(warp()), below = block_row(0) - block_column(0);
  float* of_sums = tiles.of_gates[side].by_pairs[gradient_warp()];
  Block row_terms{};
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    Block block{};
    if (b <= own) {
      block = products.block[b] * (half ? -1 : scale);
      if (b == own && half == 0 && (below == 0 || below == 1)) {
        tiles.of_own_reads[16 * b + quad()] = below ? block.x[1] : block.x[0];
        tiles.of_own_reads[16 * b + 8 + quad()] = below ? block.x[7] : block.x[6];
      }
      if (kRule == Rule::kGdn) block = block * pair_decays(tiles.rows[side].exponents, b);
      if (b == own) block = lower_triangle(block, 1);
    }
    target.store(own, b, rounded<T>(block));
    if constexpr (kRule == Rule::kGdn) {
      const Block terms = block * dots.block[b] * by_column(tiles.rows[side].beta, b);
      sum_columns(-terms, of_sums, b);
      row_terms = row_terms + terms;
    }
  }
  if constexpr (kRule == Rule::kGdn) {
    const float* x = row_terms.x;
    const float upper = lane_sum<4>(x[0] + x[1] + x[4] + x[5]),
                lower = lane_sum<4>(x[2] + x[3] + x[6] + x[7]);
    __syncwarp();
    if (quad_lane() < 2)
      of_sums[16 * own + 8 * quad_lane() + quad()] += quad_lane() ? lower : upper;
  }
}

// A warpgroup adds the gradient of q or k to those of its group's earlier heads. After
// the last head, it goes back through the norm and writes the result.
template <typename T>
__device__ __forceinline__ void finish_rows(GradientTiles& tiles, int side, const Call& call,
                                            const KeyGradients& grads, const Item& item) {
  const int half = warpgroup();
  Panel* panels = half ? tiles.keys[side] : tiles.queries[side];
  const Tokens &x = half ? call.k : call.q, &out = half ? grads.k : grads.q;
  if (!call.normalize && call.sizes.heads == call.sizes.key_heads) {
    const Chunk chunk{item.chunk.batch, item.chunk.token, 0, item.chunk.count};
    store_rows(panels[0], out, chunk, item.head, 0, call.sizes.key_dim);
    store_rows(panels[1], out, chunk, item.head, kPanelWidth, call.sizes.key_dim);
    return;
  }
  float4* sums =
      reinterpret_cast<float4*>(grads.group_sums) + blockIdx.x * (kGroupSums / 4) + thread();
  const auto sum_at = [&](int i, int p) { return sums + (i * kPanels + p) * 2 * kWorkerThreads; };
  const bool closes_group = uniform(item.heads_left == 0);
  const auto width = [&](int i) { return own_row(i) < item.chunk.count ? call.sizes.key_dim : 0; };
  const auto row_of = [&](const Tokens& y, int i) {
    return new_row(y, item.chunk, item.key_head, own_row(i));
  };
  Block grad[kOwnRows][kPanels], unit[kOwnRows][kPanels];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    load_row<T>(unit[i], row_of(x, i), closes_group && call.normalize ? width(i) : 0);
#pragma unroll
    for (int p = 0; p < kPanels; ++p) grad[i][p] = widened<T>(own_vector(panels[p], i));
  }
  if (!item.opens_group) {
#pragma unroll
    for (int at = 0; at < kOwnRows * kPanels; ++at) {
      const float4* sum = sum_at(at / kPanels, at % kPanels);
      Block& own = grad[at / kPanels][at % kPanels];
      own = own + joined(sum[0], sum[kWorkerThreads]);
    }
  }
  if (!closes_group) {
#pragma unroll
    for (int at = 0; at < kOwnRows * kPanels; ++at) {
      float4* sum = sum_at(at / kPanels, at % kPanels);
      const float* own = grad[at / kPanels][at % kPanels].x;
      sum[0] = {own[0], own[1], own[2], own[3]},
      sum[kWorkerThreads] = {own[4], own[5], own[6], own[7]};
    }
    return;
  }
  if (call.normalize) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float inverse = inverse_norm(unit[i]), along = row_dot(grad[i], unit[i]) * inverse;
#pragma unroll
      for (int p = 0; p < kPanels; ++p)
        grad[i][p] = (grad[i][p] + unit[i][p] * (-along * inverse)) * inverse;
    }
  }
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) store_row<T>(grad[i], row_of(out, i), width(i));
}

template <typename T, Rule kRule>
__device__ __forceinline__ void work_on(GradientTiles& tiles, uint32_t turn, const Call& call,
                                        const KeyGradients& grads) {
  const int half = warpgroup(), side = turn % 2;
  const Item& item = tiles.item(turn);
  RawGates gates;
  if constexpr (kRule != Rule::kGdn) gates.load(call, item);

  Matrix pairs, pair_dots;
  RoleGradients of;
  const Panel* upstream = half ? tiles.of_residual : tiles.of_output;
  const Panel* later_rows = half ? tiles.keys[side] : tiles.queries[side];
  begin_products();
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    const auto state = tiles.state.panel(p, half), of_state = tiles.of_state.panel(p, half);
    const auto update = tiles.update.panel(p);
    start_product<T, kAsIs, kTransposed>(pairs, upstream[p], update, p > 0);
    start_product<T, kTransposed, kAsIs>(of.reader, state, tiles.of_output[p], p > 0);
    start_product<T, kTransposed, kAsIs>(of.eraser, state, tiles.of_residual[p], p > 0);
    start_product<T, kTransposed, kTransposed>(of.writer, of_state, update, p > 0);
    if constexpr (kRule == Rule::kGdn) {
      start_product<T, kAsIs, kAsIs>(pair_dots, later_rows[p], tiles.keys[side][p], p > 0);
    }
  }
  commit_products();
  const float2 dots = state_dots<T>(tiles, half);
  wait_for_products(pairs, of.reader, of.eraser, of.writer);
  if constexpr (kRule == Rule::kGdn) pin(pair_dots);
  tiles.factors_read.arrive();

  keep_pair_gradients<T, kRule>(tiles, side, half, pairs, pair_dots, call.scale);
  publish_to_tensor_cores();
  sync_two_warpgroups();
  const Desk desk{tiles, item, tiles.rows[side], tiles.queries[side][half], tiles.keys[side][half]};
  if constexpr (kRule == Rule::kGdn) {
    head_gradients<T>(desk, tiles.of_gates[side], of, dots, call.scale);
  } else {
    RowDecays decays{tiles};
    decays.set(gates, call, item);
    channel_gradients<T, kRule>(desk, of, decays, dots, call, grads);
  }
  sync_two_warpgroups();
  finish_rows<T>(tiles, side, call, grads, item);
}

template <typename T, Rule kRule>
__global__ void __launch_bounds__(kThreads, 1)
    key_gradients_kernel(const __grid_constant__ Call call,
                         const __grid_constant__ KeyGradients grads, int groups) {
  constexpr int kRegisters = 168, kWorkerRegisters = kRule == Rule::kGdn ? 224 : 232;
  constexpr int kLoaderRegisters = 3 * kRegisters - 2 * kWorkerRegisters;
  GradientTiles& tiles = shared_memory<GradientTiles>();
  if (thread() == 0) tiles.loaded.expect(kThreads), tiles.factors_read.expect(kWorkerThreads);
  tiles.state.clear(kThreads), tiles.of_state.clear(kThreads), tiles.update.clear(kThreads);
  publish_to_tensor_cores();
  __syncthreads();
  if (warpgroup() == kPanels) {
    change_registers<kRegisters, kLoaderRegisters>();
    serve<T, kRule>(tiles, call, grads, groups);
  } else {
    change_registers<kRegisters, kWorkerRegisters>();
    for (uint32_t turn = 0;; ++turn) {
      tiles.meet(turn);
      if (uniform(tiles.item(turn).chunk.count) == 0) break;
      work_on<T, kRule>(tiles, turn, call, grads);
    }
  }
}

}  // namespace

void key_gradients(const Call& call, const KeyGradients& grads, Stream stream) {
  const Sizes& sizes = call.sizes;
  const int64_t chunks = call.offsets.data
                             ? (sizes.tokens + int64_t{kChunk - 1} * sizes.sequences) / kChunk
                             : sizes.batch * ceil_div(sizes.tokens, kChunk);
  const int64_t count = chunks * sizes.key_heads;
  if (count == 0 || sizes.sequences == 0) return;
  if (count > INT_MAX / 2) throw std::length_error("samebits: more than 2^30 chunks in a call");
  const Grid grid{std::min<int64_t>(count, grads.blocks), kThreads, sizeof(GradientTiles)};
  with_type_and_rule(call, [&](auto type, auto rule) {
    launch(key_gradients_kernel<decltype(type), decltype(rule)::value>, grid, stream, call, grads,
           static_cast<int>(count));
  });
}

}  // namespace samebits::linattn
