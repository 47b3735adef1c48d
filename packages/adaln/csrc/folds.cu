// Sums down the columns, in order. Only the additions are serial: where a fold is long, many warps
// fetch its terms into shared memory and one warp adds them.
#include "gradient.cuh"
#include "samebits/launch.cuh"

namespace samebits::adaln {
namespace {

constexpr int kThreads = 224;  // with a warp to add, a multiple of the four schedulers
constexpr int kShortThreads = 128;
constexpr int kInFlight = 4;                            // tokens a thread
constexpr int kAcross = kWarp / kVector;                // threads across a strip of columns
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

// One table's terms for one vector of columns. Narrow says that the tokens' rows have 16-bit types.
template <bool Aligned, bool Narrow>
struct Terms {
  const Backward& call;
  int table, column;

  __device__ static Dtype known(Dtype dtype) {
    return !Narrow ? dtype : dtype == Dtype::kFloat16 ? Dtype::kFloat16 : Dtype::kBFloat16;
  }

  __device__ __forceinline__ void load_banks(const Fold& fold, int first, int step,
                                             Banks& banks) const {
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int at = first + j * step;
      const bool exists = at < fold.count && column < call.shape.width;
      banks[j] = exists ? call.state[fold.first + at].bank : -1.0f;
    }
  }

  // Calls `use(j, terms)` for tokens `first + j * step` of the fold, with +0 for those left out.
  // `banks` has their banks, and gets those of the next call, which then needn't wait for them.
  template <typename Use>
  __device__ __forceinline__ void fetch(const Fold& fold, int first, int step, Banks& banks,
                                        Use&& use) const {
    const int width = call.shape.width;
    const bool of_branch = table == kGate && call.branch.data;
    const bool of_norm = table == kScale || table == kWeight;
    const View& upstream = table == kGate ? call.grad_gate_copy : call.grad_y;
    const View& input = of_branch ? call.branch : call.x;
    const Dtype grad_type = known(of_branch ? call.grad_x.dtype : upstream.dtype);
    bool chosen[kInFlight];
    TokenState states[kInFlight];
    Vector<Aligned> raw_grad[kInFlight], raw_input[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) chosen[j] = banks[j] == fold.bank;
    load_banks(fold, first + kInFlight * step, step, banks);
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (!chosen[j]) continue;
      const int token = fold.first + first + j * step;
      const Place place = place_of(call.shape, token);
      if (of_norm) states[j] = call.state[token];
      const Row grad = of_branch ? row_of(call.grad_x, token) : row_of(upstream, place);
      raw_grad[j].load({grad.data, grad_type}, column, width);
      if (of_branch || of_norm) {
        raw_input[j].load({row_of(input, place).data, known(input.dtype)}, column, width);
      }
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      Floats terms = {}, other, operand;
      if (chosen[j]) {
        raw_grad[j].decode(grad_type, terms);
        if (of_branch || of_norm) {
          raw_input[j].decode(known(input.dtype), other);
          if (of_norm) normalise(other, states[j]);
          if (table == kWeight) {
            const Place place = place_of(call.shape, fold.first + first + j * step, fold.bank);
            load<Aligned>(row_of(call.tables.scale, place), column, width, operand);
            each([&](int i) { terms[i] *= operand[i] + 1.0f; });
          } else if (table == kScale && call.tables.weight.data) {
            load<Aligned>(row_of(call.tables.weight, {}), column, width, operand);
            each([&](int i) { other[i] *= operand[i]; });
          }
          each([&](int i) { terms[i] *= other[i]; });
        }
      }
      use(j, terms);
    }
  }
};

// Grid: folds x spans x tables. A thread adds up one vector of columns.
template <bool Aligned, bool Narrow>
__global__ void __launch_bounds__(kShortThreads)
    short_folds_kernel(const __grid_constant__ Backward call, Tiling tiling,
                       const __grid_constant__ Partials partials, TableList list, int spans) {
  const int number = list.block() / spans, width = call.shape.width;
  const int column = (list.block() % spans * blockDim.x + threadIdx.x) * kVector;
  if (column >= width) return;
  const Fold fold(tiling, number);
  const Terms<Aligned, Narrow> terms{call, list.table(), column};
  Floats sums = {};
  Banks banks;
  terms.load_banks(fold, 0, 1, banks);
  for (int first = 0; first < fold.count; first += kInFlight) {
    terms.fetch(fold, first, 1, banks,
                [&](int, const Floats& term) { each([&](int i) { sums[i] += term[i]; }); });
  }
  store<Aligned>(partial_row(partials, terms.table, number, width), column, width, sums);
}

// Grid: folds x strips x tables. The last warp adds one chunk while the others fetch the next.
template <bool Aligned, bool Narrow>
__global__ void __launch_bounds__(kThreads + kWarp, Narrow ? 2 : 1)
    long_folds_kernel(const __grid_constant__ Backward call, Tiling tiling,
                      const __grid_constant__ Partials partials, TableList list, int strips) {
  extern __shared__ float4 shared[];
  Chunk* chunks = reinterpret_cast<Chunk*>(shared);
  const int number = list.block() / strips, strip = list.block() % strips * kWarp;
  const int across = threadIdx.x % kAcross * kVector, down = threadIdx.x / kAcross;
  const Fold fold(tiling, number);
  const Terms<Aligned, Narrow> terms{call, list.table(), strip + across};
  constexpr int kStep = kChunk / kInFlight;
  const bool fetches = threadIdx.x < kThreads;
  Banks banks;
  if (fetches) terms.load_banks(fold, down, kStep, banks);
  float sum = 0.0f;
  for (int first = 0; first < fold.count; first += kChunk) {
    Chunk& chunk = chunks[first / kChunk % 2];
    bool has_terms = false;
    if (fetches) {
      for (const float bank : banks) has_terms |= bank == fold.bank;
      terms.fetch(fold, first + down, kStep, banks, [&](int j, const Floats& term) {
        const Row row{reinterpret_cast<char*>(chunk[down + j * kStep]), Dtype::kFloat32};
        store<true>(row, across, kWarp, term);
      });
    }
    if (__syncthreads_or(has_terms) && !fetches) sum = add_chunk(sum, chunk);
  }
  const int column = strip + threadIdx.x % kWarp, width = call.shape.width;
  if (!fetches && column < width) {
    partials.of[terms.table][int64_t{number} * width + column] = sum;
  }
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
    const int pieces = ceil_div(call.shape.width, is_long ? kWarp : kShortThreads * kVector);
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
