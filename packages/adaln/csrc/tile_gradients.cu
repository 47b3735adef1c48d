// Backward in one pass. A block takes the tokens of one bank in one tile, in order. A thread keeps
// eight columns throughout, so its sums stay in registers, and it copies its own columns of later
// tokens to shared memory meanwhile, so those copies need no barrier.
#include "gradient.cuh"
#include "samebits/launch.cuh"
#include "samebits/sm90/cp_async.cuh"

namespace samebits::adaln {
namespace {

constexpr int kMaxThreads = 768;  // 80 registers each
constexpr int kMaxStages = 4;     // tokens in shared memory

// The inputs that are read for each token.
enum Input { kX, kGradY, kGradGateCopy, kGradUpdated, kBranch };

template <bool Norm, bool GateCopy, bool Residual>
struct Inputs {
  static constexpr int kCount = 2 * Norm + GateCopy + 2 * Residual;

  __host__ __device__ static constexpr int slot(Input input) {
    return input <= kGradGateCopy ? input : kCount - 1 - (kBranch - input);
  }
};

struct alignas(16) Header {
  float warp_sums[2][kWarp][2];
  int counts[kWarp];
  char* gate;  // the fold's row of it
};

// With all four sums, these don't fit a thread's registers.
struct alignas(16) Parked {
  Float8 factor, weight_sums;
  float4 gap;  // between threads, against bank conflicts
};

template <int N>
struct Entry {
  TokenState state;
  const char* rows[N];
  int token;
};

__device__ __forceinline__ void wait_for_oldest(int stages) {
  switch (stages) {
    case 2:
      return sm90::cp_async_wait<1>();
    case 3:
      return sm90::cp_async_wait<2>();
    default:
      return sm90::cp_async_wait<kMaxStages - 1>();
  }
}

// The number of threads before this one with `chosen`, and the block's number.
__device__ __forceinline__ int2 rank_and_count(bool chosen, int* counts) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const unsigned votes = __ballot_sync(kAllLanes, chosen);
  if (lane == 0) counts[warp] = __popc(votes);
  const int count = __syncthreads_count(chosen);
  const int before = __reduce_add_sync(kAllLanes, lane < warp ? counts[lane] : 0);
  return {before + __popc(votes & ((1u << lane) - 1)), count};
}

// Grid: folds.
template <typename T, bool Norm, bool Weighted, bool GateCopy, bool Residual>
__global__ void __launch_bounds__(kMaxThreads)
    tile_kernel(Backward call, Tiling tiling, Partials partials, int stages) {
  using In = Inputs<Norm, GateCopy, Residual>;
  constexpr Dtype kType = kDtype<T>;
  constexpr int kParts = sizeof(T) / 2;  // of 16 bytes in a vector
  // A float32 vector's two copies share a 32-byte sector, which through L1 is fetched once.
  constexpr auto kCache = kParts == 2 ? sm90::CacheOp::kAlways : sm90::CacheOp::kGlobal;
  constexpr bool kParks = Weighted && Residual;
  extern __shared__ Header shared[];  // then the ring, the parked values and the entries
  const int threads = blockDim.x, stage_size = In::kCount * kParts * threads;
  auto& warp_sums = shared->warp_sums;
  auto* ring = reinterpret_cast<uint4*>(shared + 1);  // [stages][inputs][parts][threads]
  auto* parked = reinterpret_cast<Parked*>(ring + stages * stage_size);
  auto* entries = reinterpret_cast<Entry<In::kCount>*>(parked + kParks * threads);
  const int width = call.shape.width, column = threadIdx.x * kRowVector;
  const bool inside = column < width, has_updated = Residual && call.grad_updated.data;

  // List the fold's tokens.
  const Fold fold(tiling, blockIdx.x);
  const int token = fold.first + threadIdx.x;
  TokenState listed{0.0f, 0.0f, -1.0f, 0.0f};
  if (threadIdx.x < fold.count) listed = call.state[token];
  const auto [rank, count] = rank_and_count(listed.bank == fold.bank, shared->counts);
  if (partials.used && threadIdx.x == 0) partials.used[blockIdx.x] = count > 0;
  if (count == 0) return;
  if (listed.bank == fold.bank) {
    auto& entry = entries[rank];
    const Place place = place_of(call.shape, token);
    const auto list = [&](Input input, const View& view) {
      entry.rows[In::slot(input)] = row_of(view, place).data;
    };
    entry.state = listed, entry.token = token;
    if (Norm) list(kX, call.x), list(kGradY, call.grad_y);
    if (GateCopy) list(kGradGateCopy, call.grad_gate_copy);
    if (Residual) list(kBranch, call.branch);
    if (has_updated) list(kGradUpdated, call.grad_updated);
  }
  const Place table_place = place_of(call.shape, fold.first, fold.bank);
  if (Residual && threadIdx.x == 0) shared->gate = row_of(call.tables.gate, table_place).data;
  if (threadIdx.x < kWarp) {
    for (auto& sums : warp_sums) sums[threadIdx.x][0] = sums[threadIdx.x][1] = 0.0f;
  }
  __syncthreads();

  const auto fetch = [&, count = count](int k, uint4* stage) {
    if (inside && k < count) {
#pragma unroll
      for (int at = 0; at < In::kCount * kParts; ++at) {
        if (Residual && at / kParts == In::slot(kGradUpdated) && !has_updated) continue;
        const char* source = entries[k].rows[at / kParts] + column * sizeof(T) + at % kParts * 16;
        sm90::cp_async<16, kCache>(stage + at * threads, source);
      }
    }
    sm90::cp_async_commit();
  };
  uint4* const first_stage = ring + threadIdx.x;
  for (int k = 0; k < stages; ++k) fetch(k, first_stage + k * stage_size);

  const Row weight = row_of(call.tables.weight, {});
  Float8 kept_factor, sums[kTables] = {};
  Float8& factor = kParks ? parked[threadIdx.x].factor : kept_factor;
  Float8& weight_sums = kParks ? parked[threadIdx.x].weight_sums : sums[kWeight];
  each_column([&](int i) { weight_sums[i] = 0.0f; });
  if (Norm && inside) {
    load_floats<true>(row_of(call.tables.scale, table_place), column, width, factor);
    each_column([&](int i) { factor[i] += 1.0f; });
  }

  uint4* stage = first_stage;
  const auto read = [&](Input input, Float8& values) {
    RowVector<true> vector;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      vector.set_half(part, stage[(In::slot(input) * kParts + part) * threads]);
    }
    vector.to_floats(kType, values);
  };
#pragma unroll 1
  for (int k = 0; k < count; ++k) {
    const TokenState state = entries[k].state;
    wait_for_oldest(stages);
    Float8 g = {}, other;
    if constexpr (Norm) {
      Float8 n;
      float sum_g = 0.0f, sum_gn = 0.0f;
      if (inside) {
        read(kX, n), read(kGradY, g);
        normalise(n, state);
        if (Weighted) load_floats<true>(weight, column, width, other);
        each_column([&](int i) {
          sums[kShift][i] += g[i];
          sums[kScale][i] += g[i] * (Weighted ? n[i] * other[i] : n[i]);
          g[i] *= factor[i];
          if (Weighted) weight_sums[i] += g[i] * n[i], g[i] *= other[i];
          other[i] = g[i] * n[i];
        });
        sum_g = pairwise_sum(g), sum_gn = pairwise_sum(other);
      }
      const float sum = block_pairwise_sums(sum_g, sum_gn, warp_sums[k % 2]);
      const Means means(call, __shfl_sync(kAllLanes, sum, 0), __shfl_sync(kAllLanes, sum, 1));
      means.through_norm(g, n, state.rstd);
    }
    if (inside) {
      const auto write = [&](const Output& output, const Float8& values) {
        if (output.data)
          store_floats<true>(row_of<T>(output, entries[k].token), column, width, values);
      };
      if constexpr (Residual) {
        if (Norm) round_to(kType, g);
        each_column([&](int i) { g[i] += state.zero; });
        if (has_updated) {
          read(kGradUpdated, other);
          each_column([&](int i) { g[i] += other[i]; });
          if (Norm) round_to(kType, g);
        }
        read(kBranch, other);
        each_column([&](int i) { sums[kGate][i] += g[i] * other[i]; });
        load_floats<true>({shared->gate, call.tables.gate.dtype}, column, width, other);
        each_column([&](int i) { other[i] *= g[i]; });
        write(call.grad_branch, other);
      } else if constexpr (GateCopy) {
        read(kGradGateCopy, other);
        each_column([&](int i) { sums[kGate][i] += other[i]; });
      }
      write(call.grad_x, g);
    }
    fetch(k + stages, stage);
    stage += stage_size;
    if (stage == first_stage + stages * stage_size) stage = first_stage;
  }

#pragma unroll
  for (int table = 0; table < kTables; ++table) {
    if (inside && partials.of[table]) {
      store_floats<true>(partial_row(partials, table, blockIdx.x, width), column, width,
                         table == kWeight ? weight_sums : sums[table]);
    }
  }
}

template <typename T, bool Norm, bool Weighted, bool GateCopy, bool Residual>
bool launch_tiles(const Backward& call, const Tiling& tiling, const Partials& partials, int threads,
                  Stream stream) {
  constexpr int kInputs = Inputs<Norm, GateCopy, Residual>::kCount;
  constexpr int kReserved = 1024;  // by the system, for each block
  const int stage = kInputs * threads * kRowVector * sizeof(T);
  const int rest = sizeof(Header) + (Weighted && Residual) * threads * sizeof(Parked) +
                   tiling.tile * sizeof(Entry<kInputs>);
  int shared_memory;
  check(cudaDeviceGetAttribute(&shared_memory, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                               stream.device));
  // Leave room for a second block where the registers allow one.
  for (int blocks = 2 * threads <= kMaxThreads ? 2 : 1; blocks > 0; --blocks) {
    const int stages = std::min((shared_memory / blocks - kReserved - rest) / stage, kMaxStages);
    if (stages < 2) continue;
    launch(tile_kernel<T, Norm, Weighted, GateCopy, Residual>,
           {fold_count(tiling), threads, stages * stage + rest}, stream, call, tiling, partials,
           stages);
    return true;
  }
  return false;
}

}  // namespace

bool tile_gradients(const Backward& call, const Tiling& tiling, const Partials& partials,
                    int min_threads, Stream stream) {
  const Dtype dtype = call.grad_x.dtype;
  const bool one_type =
      all_are(dtype, {call.x, call.branch, call.grad_y, call.grad_updated, call.grad_gate_copy});
  const int needed = std::max({call.shape.width / kRowVector, tiling.tile, min_threads});
  const int threads = ceil_div(needed, kWarp) * kWarp;
  if (!one_type || threads > kMaxThreads) return false;
  bool launched = false;
  const auto run = [&](auto launcher) {
    launched = launcher(call, tiling, partials, threads, stream);
  };
  with_float_type(dtype, [&](auto element) {
    using T = decltype(element);
    if (!call.grad_y.data) return run(launch_tiles<T, false, false, false, true>);
    if (call.grad_gate_copy.data && partials.of[kGate]) {
      return run(launch_tiles<T, true, false, true, false>);
    }
    with_flag(call.tables.weight.data != nullptr, [&](auto weighted) {
      constexpr bool kWeighted = decltype(weighted)::value;
      call.branch.data ? run(launch_tiles<T, true, kWeighted, false, true>)
                       : run(launch_tiles<T, true, kWeighted, false, false>);
    });
  });
  return launched;
}

}  // namespace samebits::adaln
