// The fast backward: the gradients of x and the branch, and the tables' partial sums, in one pass.
#include "early_start.cuh"
#include "gradient.cuh"
#include "samebits/architecture.cuh"
#include "samebits/launch.cuh"
#include "samebits/sm90/cache_policy.cuh"
#include "samebits/sm90/cp_async.cuh"

namespace samebits::adaln {
namespace {

constexpr int kMaxThreads = 768;  // 80 registers each
constexpr int kStages = 2;        // of the pipeline, one token each. More are slower

// Inputs leave L2 first if x has at most this many elements. Far beyond L2's size, that is slower.
constexpr int64_t kEvictFirstElements = 1 << 26;

// The inputs that are read for each token.
enum Input { kX, kGradY, kGradGateCopy, kGradUpdated, kBranch };

// Which inputs a pipeline stage holds, and in what order.
template <bool Norm, bool GateCopy, bool Residual>
struct StageLayout {
  static constexpr int kCount = 2 * Norm + GateCopy + 2 * Residual;

  __host__ __device__ static constexpr int slot(Input input) {
    return input <= kGradGateCopy ? input : kCount - 1 - (kBranch - input);
  }
};

struct alignas(16) SharedStorage {
  float warp_sums[2][kWarp][2];  // double-buffered, so a token needs only one barrier
  int counts[kWarp];             // block_prefix_count's scratch
  char* gate;                    // the gate's row for this bank
};

// A thread that sums all four tables has no registers left for these, so they go to shared memory.
struct alignas(16) SpilledValues {
  Float8 one_plus_scale, weight_sums;
  float4 padding;  // avoids shared-memory bank conflicts
};

// One of the block's tokens, with the addresses of its N input rows.
template <int N>
struct TokenEntry {
  TokenState state;
  const char* rows[N];
  int token;
};

// How many earlier threads set `flag`, and how many in the whole block do.
__device__ __forceinline__ int2 block_prefix_count(bool flag, int* counts) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const unsigned votes = __ballot_sync(kAllLanes, flag);
  if (lane == 0) counts[warp] = __popc(votes);
  const int count = __syncthreads_count(flag);
  const int before = __reduce_add_sync(kAllLanes, lane < warp ? counts[lane] : 0);
  return {before + __popc(votes & ((1u << lane) - 1)), count};
}

// Stores a warp's part of a float32 row. A thread's vector is one 32-byte sector, and takes two
// stores. Neighbouring lanes swap halves, so that each store fills whole sectors.
__device__ __forceinline__ void store_sectors(Row row, int column, int width, const Float8& own) {
  const bool odd = threadIdx.x % 2;
  const auto swapped = [&](int i) {
    return __shfl_xor_sync(kAllLanes, odd ? own[i] : own[4 + i], 1);
  };
  const float4 other{swapped(0), swapped(1), swapped(2), swapped(3)};
  const int first = column - 4 * odd, second = first + kRowVector;
  const auto store = [&](int at, const float4& four) {
    if (at < width) *reinterpret_cast<float4*>(row.at(at)) = four;
  };
  store(first, odd ? other : float4{own[0], own[1], own[2], own[3]});
  store(second, odd ? float4{own[4], own[5], own[6], own[7]} : other);
}

// Grid: one block a fold, that is, for each tile and bank. The block lists the tile's tokens that
// use its bank, then takes them in order. A thread owns 8 columns throughout, so the tables' sums
// stay in its registers. It prefetches its own columns of later tokens with cp.async, and no
// other thread reads them, so the pipeline needs no barrier. Threads past the row's end take no
// branch: they compute on whatever their stages hold, and their results are dropped.
template <typename T, bool Norm, bool Weighted, bool GateCopy, bool Residual>
__global__ void __launch_bounds__(kMaxThreads)
    tile_gradients_kernel(Backward call, Tiling tiling, Partials partials) {
  using Stage = StageLayout<Norm, GateCopy, Residual>;
  constexpr Dtype kType = kDtype<T>;
  constexpr int kCopies = sizeof(T) / 2;  // 16-byte copies a vector
  // A float32 vector's two copies share a 32-byte sector, which through L1 is fetched once.
  constexpr auto kCache = kCopies == 2 ? sm90::CacheOp::kAlways : sm90::CacheOp::kGlobal;
  constexpr bool kMayEvictFirst = kCopies == 1 && !Residual;  // where it measures faster
  constexpr int kStageVectors = Stage::kCount * kCopies;
  constexpr bool kSpills = Weighted && Residual;
  extern __shared__ SharedStorage shared[];  // followed by `buffers`, `spilled` and `entries`
  const int threads = blockDim.x, stage_size = kStageVectors * threads;
  auto& warp_sums = shared->warp_sums;
  auto* buffers = reinterpret_cast<uint4*>(shared + 1);  // [stages][warps][inputs][copies][lanes]
  auto* spilled = reinterpret_cast<SpilledValues*>(buffers + kStages * stage_size);
  auto* entries = reinterpret_cast<TokenEntry<Stage::kCount>*>(spilled + kSpills * threads);
  const int width = call.shape.width, column = threadIdx.x * kRowVector;
  const int table_column = min(column, width - kRowVector);
  const bool in_row = column < width, has_updated = Residual && call.grad_updated.data;
  const auto each_input = [&](auto visit) {
    if (Norm) visit(kX, call.x), visit(kGradY, call.grad_y);
    if (GateCopy) visit(kGradGateCopy, call.grad_gate_copy);
    if (Residual) visit(kBranch, call.branch);
    if (has_updated) visit(kGradUpdated, call.grad_updated);
  };

  // Thread t checks the tile's token t. Those of this bank are compacted into `entries`.
  const unsigned tiles = tiling.groups * tiling.tiles, tile = blockIdx.x % tiles;
  Fold fold(tiling, tile * tiling.banks);
  const int token = fold.first + threadIdx.x;
  TokenState own_state{0.0f, 0.0f, -1.0f, 0.0f};
  // The pipeline needs the tokens' states, so one block a tile prefetches its first rows meanwhile.
  if (blockIdx.x < tiles && in_row) {
#pragma unroll 1
    for (int k = 0; k < min(kStages, fold.count); ++k) {
      const TokenCoord coord = token_coord(call.shape, fold.first + k);
      each_input(
          [&](Input, const View& view) { prefetch_to_l2(row_of<T>(view, coord).at(column)); });
    }
  }
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (threadIdx.x < fold.count) own_state = call.state[token];
  if (tiling.banks > 1) {
    // Most tiles use one bank. Counting from the first token's puts the empty blocks last.
    fold.bank = blockIdx.x / tiles + static_cast<int>(call.state[fold.first].bank);
    if (fold.bank >= tiling.banks) fold.bank -= tiling.banks;
  }
  const unsigned fold_index = tile * tiling.banks + fold.bank;
  const auto [rank, count] = block_prefix_count(own_state.bank == fold.bank, shared->counts);
  if (partials.used && threadIdx.x == 0) partials.used[fold_index] = count > 0;
  if (count == 0) return;
  if (own_state.bank == fold.bank) {
    auto& entry = entries[rank];
    const TokenCoord coord = token_coord(call.shape, token);
    entry.state = own_state, entry.token = token;
    each_input([&](Input input, const View& view) {
      entry.rows[Stage::slot(input)] = row_of(view, coord).data;
    });
  }
  const TokenCoord table_coord = token_coord(call.shape, fold.first, fold.bank);
  const Row scale = row_of(call.tables.scale, table_coord);
  RowVector<true> raw_scale;
  if (Norm) raw_scale.load(scale, table_column, width);  // or it would queue behind the tokens
  if (Residual && threadIdx.x == 0) shared->gate = row_of(call.tables.gate, table_coord).data;
  if (threadIdx.x < kWarp) {
    for (auto& sums : warp_sums) sums[threadIdx.x][0] = sums[threadIdx.x][1] = 0.0f;
  }
  __syncthreads();

  const uint64_t policy = int64_t{call.shape.tokens} * width <= kEvictFirstElements
                              ? sm90::evict_first_policy()
                              : sm90::evict_normal_policy();
  const auto prefetch = [&, count = count](int k, uint4* stage) {
    if (k < count) {
      const char* rows[Stage::kCount];
      unrolled<Stage::kCount>([&](int at) { rows[at] = entries[k].rows[at] + column * sizeof(T); });
#pragma unroll
      for (int at = 0; at < kStageVectors; ++at) {
        if (!in_row || (Residual && at / kCopies == Stage::slot(kGradUpdated) && !has_updated))
          continue;
        const char* source = rows[at / kCopies] + at % kCopies * 16;
        if constexpr (kMayEvictFirst) {
          sm90::cp_async_with_policy(stage + at * kWarp, source, policy);
        } else {
          sm90::cp_async<16, kCache>(stage + at * kWarp, source);
        }
      }
    }
    sm90::cp_async_commit();
  };
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  uint4* const first_stage = buffers + warp * kStageVectors * kWarp + lane;
#pragma unroll 1
  for (int k = 0; k < kStages; ++k) prefetch(k, first_stage + k * stage_size);

  const Row weight = row_of(call.tables.weight, {});
  Float8 one_plus_scale_registers, sums[kTables] = {};
  Float8& one_plus_scale = kSpills ? spilled[threadIdx.x].one_plus_scale : one_plus_scale_registers;
  Float8& weight_sums = kSpills ? spilled[threadIdx.x].weight_sums : sums[kWeight];
  each_column([&](int i) { weight_sums[i] = 0.0f; });
  if (Norm) {
    raw_scale.to_floats(scale.dtype, one_plus_scale);
    each_column([&](int i) { one_plus_scale[i] += 1.0f; });
  }

#pragma unroll 1
  for (int k = 0; k < count; ++k) {
    uint4* stage = first_stage + k % kStages * stage_size;
    const auto read = [&](Input input, Float8& values) {
      RowVector<true> vector;
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy) {
        vector.set_half(copy, stage[(Stage::slot(input) * kCopies + copy) * kWarp]);
      }
      vector.to_floats(kType, values);
    };
    const auto write = [&](const Output& output, const Float8& values) {
      if (output.data && in_row)
        store_floats<true>(row_of<T>(output, entries[k].token), column, width, values);
    };
    sm90::cp_async_wait<kStages - 1>();
    Float8 g = {}, operand;
    if constexpr (Norm) {
      Float8 n;
      const TokenState state = entries[k].state;
      read(kX, n), read(kGradY, g);
      normalize(n, state);
      if (Weighted) load_floats<true>(weight, table_column, width, operand);
      each_column([&](int i) {
        sums[kShift][i] += g[i];
        sums[kScale][i] += g[i] * (Weighted ? n[i] * operand[i] : n[i]);
        g[i] *= one_plus_scale[i];
        if (Weighted) weight_sums[i] += g[i] * n[i], g[i] *= operand[i];
        operand[i] = g[i] * n[i];
      });
      const float sum_g = pairwise_sum(g), sum_gn = pairwise_sum(operand);
      if constexpr (GateCopy) {
        read(kGradGateCopy, operand);
        each_column([&](int i) { sums[kGate][i] += operand[i]; });
      }
      if (!Residual) prefetch(k + kStages, stage);
      const float sum =
          block_pairwise_sums(in_row ? sum_g : 0.0f, in_row ? sum_gn : 0.0f, warp_sums[k % 2]);
      const RowMeans means(call, __shfl_sync(kAllLanes, sum, 0), __shfl_sync(kAllLanes, sum, 1));
      means.norm_backward(g, n, entries[k].state.rstd);
    }
    if constexpr (Residual) {
      if (Norm) round_to(kType, g);
      const float zero = entries[k].state.zero;
      each_column([&](int i) { g[i] += zero; });
      if (has_updated) {
        read(kGradUpdated, operand);
        each_column([&](int i) { g[i] += operand[i]; });
        if (Norm) round_to(kType, g);
      }
      read(kBranch, operand);
      each_column([&](int i) { sums[kGate][i] += g[i] * operand[i]; });
      load_floats<true>({shared->gate, call.tables.gate.dtype}, table_column, width, operand);
      each_column([&](int i) { operand[i] *= g[i]; });
      write(call.grad_branch, operand);
    }
    write(call.grad_x, g);
    if (Residual) prefetch(k + kStages, stage);
  }

#pragma unroll
  for (int table = 0; table < kTables; ++table) {
    if (partials.of[table]) {
      store_sectors(partial_row(partials, table, fold_index, width), column, width,
                    table == kWeight ? weight_sums : sums[table]);
    }
  }
}

template <typename T, bool Norm, bool Weighted, bool GateCopy, bool Residual>
bool launch_tile_gradients(const Backward& call, const Tiling& tiling, const Partials& partials,
                           int threads, Stream stream) {
  constexpr int kInputs = StageLayout<Norm, GateCopy, Residual>::kCount;
  constexpr int kReserved = 1024;  // bytes of shared memory that CUDA keeps for each block
  const int stage = kInputs * threads * kRowVector * sizeof(T);
  const int bytes = sizeof(SharedStorage) + kStages * stage +
                    (Weighted && Residual) * threads * sizeof(SpilledValues) +
                    tiling.tile * sizeof(TokenEntry<kInputs>);
  int shared_memory, sms;
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, stream.device));
  check(cudaDeviceGetAttribute(&shared_memory, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                               stream.device));
  if (bytes + kReserved > shared_memory) return false;
  const auto kernel = tile_gradients_kernel<T, Norm, Weighted, GateCopy, Residual>;
  Grid grid{fold_count(tiling), threads, bytes};
  // With few tiles, an early start could give two each to the SMs that come free first.
  grid.starts_early =
      tiling.groups * tiling.tiles > sms && is_compiled_for_sm90(kernel, stream.device);
  launch(kernel, grid, stream, call, tiling, partials);
  return true;
}

}  // namespace

bool tile_gradients(const Backward& call, const Tiling& tiling, const Partials& partials,
                    int min_threads, Stream stream) {
  const Dtype dtype = call.grad_x.dtype;
  const bool same_dtype = all_have_dtype(
      dtype, {call.x, call.branch, call.grad_y, call.grad_updated, call.grad_gate_copy});
  const int needed = std::max({call.shape.width / kRowVector, tiling.tile, min_threads});
  const int threads = ceil_div(needed, kWarp) * kWarp;
  if (!same_dtype || threads > kMaxThreads) return false;
  bool launched = false;
  const auto run = [&](auto launcher) {
    launched = launcher(call, tiling, partials, threads, stream);
  };
  with_float_type(dtype, [&](auto element) {
    using T = decltype(element);
    if (!call.grad_y.data) return run(launch_tile_gradients<T, false, false, false, true>);
    if (call.grad_gate_copy.data && partials.of[kGate]) {
      return run(launch_tile_gradients<T, true, false, true, false>);
    }
    with_flag(call.tables.weight.data != nullptr, [&](auto weighted) {
      constexpr bool kWeighted = decltype(weighted)::value;
      call.branch.data ? run(launch_tile_gradients<T, true, kWeighted, false, true>)
                       : run(launch_tile_gradients<T, true, kWeighted, false, false>);
    });
  });
  return launched;
}

}  // namespace samebits::adaln
