// The tables' gradients: the two levels of sequential sums that gradient.cuh describes. Only the
// additions must be serial, so in a long sum many warps load the terms and one warp adds them.
#include "early_start.cuh"
#include "gradient.cuh"
#include "samebits/architecture.cuh"
#include "samebits/launch.cuh"

namespace samebits::adaln {
namespace {

constexpr int kLoaderThreads = 224;  // 7 warps; with the adding warp, two for each scheduler
constexpr int kShortThreads = 128;
constexpr int kInFlight = 4;  // tokens that a thread loads at once

// A strip is 32 columns, one for each lane of the adding warp. A chunk is the terms of a strip that
// pass through shared memory between two barriers.
constexpr int kThreadsPerStrip = kWarp / kRowVector;
constexpr int kChunk = kInFlight * kLoaderThreads / kThreadsPerStrip;
using Chunk = float[kChunk][kWarp];
using Banks = float[kInFlight];  // of the tokens in flight

// The tables that need a gradient. They are the fastest-varying part of the block index.
struct TableList {
  int count;
  unsigned packed;  // two bits each

  template <typename Wanted>
  static TableList of(Wanted&& wanted) {
    TableList list{0, 0};
    for (int table = 0; table < kTables; ++table) {
      if (wanted(table)) list.packed |= table << 2 * list.count++;
    }
    return list;
  }

  __device__ int table() const { return packed >> 2 * (blockIdx.x % count) & 3; }
  __device__ unsigned block() const { return blockIdx.x / count; }
};

// Skipped tokens have terms of +0. Those change no bit: the sum starts at +0, so it is never -0.
__device__ __forceinline__ float add_chunk(float sum, const Chunk& terms) {
#pragma unroll 32
  for (int at = 0; at < kChunk; ++at) sum += terms[at][threadIdx.x % kWarp];
  return sum;
}

struct StridedRows {
  Row first;
  int64_t stride;

  __device__ __forceinline__ Row operator[](int at) const {
    return {first.data + at * stride, first.dtype};
  }
};

// Computes one table's terms for one vector of columns. It covers the part of a fold that lies in
// one sample, where rows are evenly spaced. `Is16Bit` says that no per-token tensor is float32.
template <bool Aligned, bool Is16Bit>
struct TermLoader {
  int table, column, width, count;
  float bank;
  const TokenState* states;
  StridedRows grad, input, factor;  // a term is their product; the last two may be null

  // Starts `done` tokens into the fold.
  __device__ TermLoader(const Backward& call, const Fold& fold, int done, int table, int column)
      : table(table), column(column), width(call.shape.width), bank(fold.bank), input{}, factor{} {
    const int token = fold.first + done;
    const TokenCoord coord = token_coord(call.shape, token, fold.bank);
    const auto rows = [&](const View& view) {
      return StridedRows{row_of(view, coord), view.position_stride};
    };
    count = min(fold.count - done, call.shape.length - static_cast<int>(coord.position));
    states = call.state + token;
    grad = rows(table == kGate ? call.grad_gate_copy : call.grad_y);
    if (table == kScale || table == kWeight) {
      input = rows(call.x);
      // The 0 is spelled out: nvcc 13.0 leaves an omitted field undefined in a conditional.
      factor = table == kWeight ? rows(call.tables.scale)
                                : StridedRows{row_of(call.tables.weight, {}), 0};
    } else if (table == kGate && call.branch.data) {
      grad = {row_of(call.grad_x, token), call.grad_x.stride}, input = rows(call.branch);
    }
    grad.first.dtype = narrowed(grad.first.dtype), input.first.dtype = narrowed(input.first.dtype);
  }

  // Lets the compiler drop the float32 branches.
  __device__ static Dtype narrowed(Dtype dtype) {
    return !Is16Bit ? dtype : dtype == Dtype::kFloat16 ? Dtype::kFloat16 : Dtype::kBFloat16;
  }

  __device__ __forceinline__ void load_banks(int first, int step, Banks& banks) const {
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int at = first + j * step;
      banks[j] = at < count && column < width ? states[at].bank : -1.0f;
    }
  }

  // Calls `consume(j, terms)` for tokens `first + j * step`, with +0 for those of other banks.
  // `banks` holds these tokens' banks, and is refilled early with the next call's.
  template <typename Consume>
  __device__ __forceinline__ void load_terms(int first, int step, Banks& banks,
                                             Consume&& consume) const {
    bool in_bank[kInFlight];
    TokenState state[kInFlight];
    RowVector<Aligned> raw_grad[kInFlight], raw_input[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int at = first + j * step;
      in_bank[j] = banks[j] == bank;
      if (in_bank[j]) raw_grad[j].load(grad[at], column, width);
      if (in_bank[j] && input.first.data) {
        raw_input[j].load(input[at], column, width), state[j] = states[at];
      }
    }
    load_banks(first + kInFlight * step, step, banks);
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      Float8 terms = {}, inputs, operand;
      if (in_bank[j]) raw_grad[j].to_floats(grad.first.dtype, terms);
      if (in_bank[j] && input.first.data) {
        raw_input[j].to_floats(input.first.dtype, inputs);
        if (table != kGate) normalize(inputs, state[j]);
        if (factor.first.data) {
          load_floats<Aligned>(factor[first + j * step], column, width, operand);
          if (table == kWeight) each_column([&](int i) { terms[i] *= operand[i] + 1.0f; });
          if (table == kScale) each_column([&](int i) { inputs[i] *= operand[i]; });
        }
        each_column([&](int i) { terms[i] *= inputs[i]; });
      }
      consume(j, terms);
    }
  }
};

// Grid: folds x column blocks x tables. Each thread sums one vector of columns over the fold's
// tokens, in registers.
template <bool Aligned, bool Is16Bit>
__global__ void __launch_bounds__(kShortThreads, 1)
    short_folds_kernel(const __grid_constant__ Backward call, Tiling tiling,
                       const __grid_constant__ Partials partials, TableList list,
                       int column_blocks) {
  const int fold_index = list.block() / column_blocks, width = call.shape.width;
  const int table = list.table();
  const int column = (list.block() % column_blocks * blockDim.x + threadIdx.x) * kRowVector;
  if (column >= width) return;
  const Fold fold(tiling, fold_index);
  Float8 sums = {};
  for (int done = 0; done < fold.count;) {
    const TermLoader<Aligned, Is16Bit> loader(call, fold, done, table, column);
    Banks banks;
    loader.load_banks(0, 1, banks);
    for (int first = 0; first < loader.count; first += kInFlight) {
      loader.load_terms(first, 1, banks, [&](int, const Float8& term) {
        each_column([&](int i) { sums[i] += term[i]; });
      });
    }
    done += loader.count;
  }
  store_floats<Aligned>(partial_row(partials, table, fold_index, width), column, width, sums);
}

// Grid: folds x strips x tables. Warps 0 to 6 compute a chunk of terms into one of two buffers in
// shared memory, while warp 7 adds the previous chunk, a column a lane.
template <bool Aligned, bool Is16Bit>
__global__ void __launch_bounds__(kLoaderThreads + kWarp, Is16Bit ? 2 : 1)
    long_folds_kernel(const __grid_constant__ Backward call, Tiling tiling,
                      const __grid_constant__ Partials partials, TableList list, int strips) {
  extern __shared__ float4 shared[];
  Chunk* chunks = reinterpret_cast<Chunk*>(shared);
  constexpr int kStep = kChunk / kInFlight;
  const int fold_index = list.block() / strips, strip = list.block() % strips * kWarp;
  const int strip_column = threadIdx.x % kThreadsPerStrip * kRowVector;
  const int chunk_row = threadIdx.x / kThreadsPerStrip;
  const int table = list.table();
  const bool is_loader = threadIdx.x < kLoaderThreads;
  const Fold fold(tiling, fold_index);
  float sum = 0.0f;
  for (int done = 0, buffer = 0; done < fold.count;) {
    const TermLoader<Aligned, Is16Bit> loader(call, fold, done, table, strip + strip_column);
    Banks banks;
    if (is_loader) loader.load_banks(chunk_row, kStep, banks);
    for (int first = 0; first < loader.count; first += kChunk, buffer ^= 1) {
      Chunk& chunk = chunks[buffer];
      bool has_terms = false;
      if (is_loader) {
        for (const float bank : banks) has_terms |= bank == loader.bank;
        loader.load_terms(first + chunk_row, kStep, banks, [&](int j, const Float8& term) {
          const Row row{reinterpret_cast<char*>(chunk[chunk_row + j * kStep]), Dtype::kFloat32};
          store_floats<true>(row, strip_column, kWarp, term);
        });
      }
      if (__syncthreads_or(has_terms) && !is_loader) sum = add_chunk(sum, chunk);
    }
    done += loader.count;
  }
  const int column = strip + threadIdx.x % kWarp, width = call.shape.width;
  if (!is_loader && column < width) partials.of[table][int64_t{fold_index} * width + column] = sum;
}

// Calls `body` with a reference to one element, in the row's dtype.
template <typename Body>
__device__ __forceinline__ void with_element(Row row, int column, Body&& body) {
  if (row.dtype == Dtype::kFloat32) return body(reinterpret_cast<float*>(row.data)[column]);
  if (row.dtype == Dtype::kFloat16) return body(reinterpret_cast<__half*>(row.data)[column]);
  body(reinterpret_cast<__nv_bfloat16*>(row.data)[column]);
}

// Grid: table rows x strips x tables. All warps load a chunk of the tiles' partial sums into shared
// memory, then warp 0 adds it, a column a lane. The weight has one row, which sums every fold.
__global__ void __launch_bounds__(kLoaderThreads)
    sum_partials_kernel(Tiling tiling, int width, const __grid_constant__ Partials partials,
                        View grad_gate, const __grid_constant__ TableGrads grads, TableList list,
                        int strips) {
  __shared__ Chunk chunk;
  constexpr int kWarps = kLoaderThreads / kWarp;
  const int table = list.table(), row = list.block() / strips, warp = threadIdx.x / kWarp;
  const int column = list.block() % strips * kWarp + threadIdx.x % kWarp;
  if (table == kWeight && row > 0) return;
  const int step = table == kWeight ? 1 : tiling.banks;
  const int start = row % tiling.groups * tiling.tiles * tiling.banks + row / tiling.groups;
  const int count = !partials.of[table] ? 0 : table == kWeight ? fold_count(tiling) : tiling.tiles;

  wait_for_earlier_kernels();
  float sum = 0.0f;
  for (int first = 0; first < count; first += kChunk) {
    // A warp loads 32 consecutive terms. Each lane first checks whether one of them was written.
    const int own_term = first + threadIdx.x;
    const bool used =
        own_term < count && (!partials.used || partials.used[start + own_term * step]);
    const unsigned votes = __ballot_sync(kAllLanes, used), wanted = column < width ? votes : 0;
    const int64_t stride = int64_t{step} * width;
    const float* source =
        partials.of[table] + int64_t{start} * width + (first + warp * kWarp) * stride + column;
    float terms[kChunk / kWarps];
#pragma unroll
    for (int j = 0; j < kWarp; ++j) terms[j] = wanted >> j & 1 ? source[j * stride] : 0.0f;
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kWarp; ++j) chunk[warp * kWarp + j][threadIdx.x % kWarp] = terms[j];
    __syncthreads();
    if (warp == 0) sum = add_chunk(sum, chunk);
  }
  if (warp > 0 || column >= width) return;
  if (table == kGate && grad_gate.data) {
    const Row upstream = row_of(grad_gate, {unsigned(row), 0, 0});
    with_element(upstream, column, [&](auto& element) { sum += float(element); });
  }
  with_element(row_of(grads.of[table], row), column, [&](auto& element) { element = sum; });
}

static_assert(kChunk == kLoaderThreads, "sum_partials_kernel checks one term a thread");

}  // namespace

void fold_tokens(const Backward& call, const Tiling& tiling, const Partials& partials, bool aligned,
                 Stream stream) {
  const auto list = TableList::of([&](int table) { return partials.of[table] != nullptr; });
  const int64_t folds = fold_count(tiling) * list.count;
  const auto run = [&](auto long_kernel, auto short_kernel) {
    const bool is_long = tiling.tile > kChunk;
    const int column_blocks =
        ceil_div(call.shape.width, is_long ? kWarp : kShortThreads * kRowVector);
    const Grid grid = is_long
                          ? Grid{folds * column_blocks, kLoaderThreads + kWarp, 2 * sizeof(Chunk)}
                          : Grid{folds * column_blocks, kShortThreads};
    launch(is_long ? long_kernel : short_kernel, grid, stream, call, tiling, partials, list,
           column_blocks);
  };
  bool is_16_bit = true;
  for (const View& view :
       {call.x, call.branch, call.grad_y, call.grad_updated, call.grad_gate_copy}) {
    is_16_bit &= !view.data || view.dtype != Dtype::kFloat32;
  }
  if (!aligned) return run(long_folds_kernel<false, false>, short_folds_kernel<false, false>);
  if (!is_16_bit) return run(long_folds_kernel<true, false>, short_folds_kernel<true, false>);
  run(long_folds_kernel<true, true>, short_folds_kernel<true, true>);
}

void fold_tiles(const Tiling& tiling, int width, const Partials& partials, const View& grad_gate,
                const TableGrads& grads, Stream stream) {
  const auto list = TableList::of([&](int table) { return grads.of[table].data != nullptr; });
  const int strips = ceil_div(width, kWarp);
  Grid grid{int64_t{tiling.groups} * tiling.banks * strips * list.count, kLoaderThreads};
  grid.starts_early = is_compiled_for_sm90(sum_partials_kernel, stream.device);
  launch(sum_partials_kernel, grid, stream, tiling, width, partials, grad_gate, grads, list,
         strips);
}

}  // namespace samebits::adaln
