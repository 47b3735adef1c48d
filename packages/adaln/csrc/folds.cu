// Sums down the columns, in order. Only the additions are serial: where a fold is long, many warps
// fetch its terms into shared memory and one warp adds them.
#include "gradient.cuh"
#include "samebits/launch.cuh"

namespace samebits::adaln {
namespace {

constexpr int kThreads = 224;  // with a warp to add, a multiple of the four schedulers
constexpr int kShortThreads = 128;
constexpr int kInFlight = 4;                            // tokens a thread
constexpr int kAcross = kWarp / kRowVector;             // threads across a strip of columns
constexpr int kChunk = kInFlight * kThreads / kAcross;  // terms between two barriers
using Chunk = float[kChunk][kWarp];
using Banks = float[kInFlight];

// The tables that a launch works on, as its grid's fastest axis.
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

// A fold starts at +0 and so is never -0. Hence a term of +0 stands for a skipped one.
__device__ __forceinline__ float add_chunk(float sum, const Chunk& terms) {
#pragma unroll 32
  for (int at = 0; at < kChunk; ++at) sum += terms[at][threadIdx.x % kWarp];
  return sum;
}

// Evenly spaced rows.
struct Strided {
  Row first;
  int64_t stride;

  __device__ __forceinline__ Row operator[](int at) const {
    return {first.data + at * stride, first.dtype};
  }
};

// One table's terms for one vector of columns, over a run: a fold's tokens in one sample, whose
// rows are evenly spaced. Narrow says that the tokens' rows have 16-bit types.
template <bool Aligned, bool Narrow>
struct Run {
  int table, column, width, count;
  float bank;
  const TokenState* states;
  Strided grad, input, factor;  // the last two may be null

  // The run that starts `done` tokens into the fold.
  __device__ Run(const Backward& call, const Fold& fold, int done, int table, int column)
      : table(table), column(column), width(call.shape.width), bank(fold.bank), input{}, factor{} {
    const int token = fold.first + done;
    const Place place = place_of(call.shape, token, fold.bank);
    const auto rows = [&](const View& view) {
      return Strided{row_of(view, place), view.position_stride};
    };
    count = min(fold.count - done, call.shape.length - static_cast<int>(place.position));
    states = call.state + token;
    grad = rows(table == kGate ? call.grad_gate_copy : call.grad_y);
    if (table == kScale || table == kWeight) {
      input = rows(call.x);
      // The 0 is spelled out: nvcc 13.0 leaves an omitted field undefined in a conditional.
      factor =
          table == kWeight ? rows(call.tables.scale) : Strided{row_of(call.tables.weight, {}), 0};
    } else if (table == kGate && call.branch.data) {
      grad = {row_of(call.grad_x, token), call.grad_x.stride}, input = rows(call.branch);
    }
    grad.first.dtype = known(grad.first.dtype), input.first.dtype = known(input.first.dtype);
  }

  __device__ static Dtype known(Dtype dtype) {
    return !Narrow ? dtype : dtype == Dtype::kFloat16 ? Dtype::kFloat16 : Dtype::kBFloat16;
  }

  __device__ __forceinline__ void load_banks(int first, int step, Banks& banks) const {
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int at = first + j * step;
      banks[j] = at < count && column < width ? states[at].bank : -1.0f;
    }
  }

  // Calls `use(j, terms)` for tokens `first + j * step` of the run, with +0 for those left out.
  // `banks` has their banks, and gets those of the next call, which then needn't wait for them.
  template <typename Use>
  __device__ __forceinline__ void fetch(int first, int step, Banks& banks, Use&& use) const {
    bool chosen[kInFlight];
    TokenState state[kInFlight];
    RowVector<Aligned> raw_grad[kInFlight], raw_input[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int at = first + j * step;
      chosen[j] = banks[j] == bank;
      if (chosen[j]) raw_grad[j].load(grad[at], column, width);
      if (chosen[j] && input.first.data) {
        raw_input[j].load(input[at], column, width), state[j] = states[at];
      }
    }
    load_banks(first + kInFlight * step, step, banks);
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      Float8 terms = {}, other, operand;
      if (chosen[j]) raw_grad[j].to_floats(grad.first.dtype, terms);
      if (chosen[j] && input.first.data) {
        raw_input[j].to_floats(input.first.dtype, other);
        if (table != kGate) normalise(other, state[j]);
        if (factor.first.data) {
          load_floats<Aligned>(factor[first + j * step], column, width, operand);
          if (table == kWeight) each_column([&](int i) { terms[i] *= operand[i] + 1.0f; });
          if (table == kScale) each_column([&](int i) { other[i] *= operand[i]; });
        }
        each_column([&](int i) { terms[i] *= other[i]; });
      }
      use(j, terms);
    }
  }
};

// Grid: folds x spans x tables. A thread adds up one vector of columns.
template <bool Aligned, bool Narrow>
__global__ void __launch_bounds__(kShortThreads, 1)
    short_folds_kernel(const __grid_constant__ Backward call, Tiling tiling,
                       const __grid_constant__ Partials partials, TableList list, int spans) {
  const int number = list.block() / spans, width = call.shape.width, table = list.table();
  const int column = (list.block() % spans * blockDim.x + threadIdx.x) * kRowVector;
  if (column >= width) return;
  const Fold fold(tiling, number);
  Float8 sums = {};
  for (int done = 0; done < fold.count;) {
    const Run<Aligned, Narrow> run(call, fold, done, table, column);
    Banks banks;
    run.load_banks(0, 1, banks);
    for (int first = 0; first < run.count; first += kInFlight) {
      run.fetch(first, 1, banks,
                [&](int, const Float8& term) { each_column([&](int i) { sums[i] += term[i]; }); });
    }
    done += run.count;
  }
  store_floats<Aligned>(partial_row(partials, table, number, width), column, width, sums);
}

// Grid: folds x strips x tables. The last warp adds one chunk while the others fetch the next.
template <bool Aligned, bool Narrow>
__global__ void __launch_bounds__(kThreads + kWarp, Narrow ? 2 : 1)
    long_folds_kernel(const __grid_constant__ Backward call, Tiling tiling,
                      const __grid_constant__ Partials partials, TableList list, int strips) {
  extern __shared__ float4 shared[];
  Chunk* chunks = reinterpret_cast<Chunk*>(shared);
  constexpr int kStep = kChunk / kInFlight;
  const int number = list.block() / strips, strip = list.block() % strips * kWarp;
  const int across = threadIdx.x % kAcross * kRowVector, down = threadIdx.x / kAcross;
  const int table = list.table();
  const bool fetches = threadIdx.x < kThreads;
  const Fold fold(tiling, number);
  float sum = 0.0f;
  for (int done = 0, turn = 0; done < fold.count;) {
    const Run<Aligned, Narrow> run(call, fold, done, table, strip + across);
    Banks banks;
    if (fetches) run.load_banks(down, kStep, banks);
    for (int first = 0; first < run.count; first += kChunk, turn ^= 1) {
      Chunk& chunk = chunks[turn];
      bool has_terms = false;
      if (fetches) {
        for (const float bank : banks) has_terms |= bank == run.bank;
        run.fetch(first + down, kStep, banks, [&](int j, const Float8& term) {
          const Row row{reinterpret_cast<char*>(chunk[down + j * kStep]), Dtype::kFloat32};
          store_floats<true>(row, across, kWarp, term);
        });
      }
      if (__syncthreads_or(has_terms) && !fetches) sum = add_chunk(sum, chunk);
    }
    done += run.count;
  }
  const int column = strip + threadIdx.x % kWarp, width = call.shape.width;
  if (!fetches && column < width) partials.of[table][int64_t{number} * width + column] = sum;
}

template <typename Body>
__device__ __forceinline__ void with_element(Row row, int column, Body&& body) {
  if (row.dtype == Dtype::kFloat32) return body(reinterpret_cast<float*>(row.data)[column]);
  if (row.dtype == Dtype::kFloat16) return body(reinterpret_cast<__half*>(row.data)[column]);
  body(reinterpret_cast<__nv_bfloat16*>(row.data)[column]);
}

// Grid: table rows x strips x tables. A block adds the partials of 32 columns of one row.
__global__ void __launch_bounds__(kThreads)
    tiles_kernel(Tiling tiling, int width, const __grid_constant__ Partials partials,
                 View grad_gate, const __grid_constant__ TableGrads grads, TableList list,
                 int strips) {
  __shared__ Chunk chunk;
  constexpr int kWarps = kThreads / kWarp;
  const int table = list.table(), row = list.block() / strips, warp = threadIdx.x / kWarp;
  const int column = list.block() % strips * kWarp + threadIdx.x % kWarp;
  if (table == kWeight && row > 0) return;
  const int step = table == kWeight ? 1 : tiling.banks;
  const int start = row % tiling.groups * tiling.tiles * tiling.banks + row / tiling.groups;
  const int count = !partials.of[table] ? 0 : table == kWeight ? fold_count(tiling) : tiling.tiles;

  float sum = 0.0f;
  for (int first = 0; first < count; first += kChunk) {
    // A warp fetches 32 consecutive terms, and each lane first checks one of them.
    const int mine = first + threadIdx.x;
    const bool used = mine < count && (!partials.used || partials.used[start + mine * step]);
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

static_assert(kChunk == kThreads, "tiles_kernel checks one term a thread");

}  // namespace

void fold_tokens(const Backward& call, const Tiling& tiling, const Partials& partials, bool aligned,
                 Stream stream) {
  const auto list = TableList::of([&](int table) { return partials.of[table] != nullptr; });
  const int64_t folds = fold_count(tiling) * list.count;
  const auto run = [&](auto long_kernel, auto short_kernel) {
    const bool is_long = tiling.tile > kChunk;
    const int pieces = ceil_div(call.shape.width, is_long ? kWarp : kShortThreads * kRowVector);
    const Grid grid = is_long ? Grid{folds * pieces, kThreads + kWarp, 2 * sizeof(Chunk)}
                              : Grid{folds * pieces, kShortThreads};
    launch(is_long ? long_kernel : short_kernel, grid, stream, call, tiling, partials, list,
           pieces);
  };
  bool narrow = true;
  for (const View& view :
       {call.x, call.branch, call.grad_y, call.grad_updated, call.grad_gate_copy}) {
    narrow &= !view.data || view.dtype != Dtype::kFloat32;
  }
  if (!aligned) return run(long_folds_kernel<false, false>, short_folds_kernel<false, false>);
  if (!narrow) return run(long_folds_kernel<true, false>, short_folds_kernel<true, false>);
  run(long_folds_kernel<true, true>, short_folds_kernel<true, true>);
}

void fold_tiles(const Tiling& tiling, int width, const Partials& partials, const View& grad_gate,
                const TableGrads& grads, Stream stream) {
  const auto list = TableList::of([&](int table) { return grads.of[table].data != nullptr; });
  const int strips = ceil_div(width, kWarp);
  launch(tiles_kernel, {int64_t{tiling.groups} * tiling.banks * strips * list.count, kThreads},
         stream, tiling, width, partials, grad_gate, grads, list, strips);
}

}  // namespace samebits::adaln
