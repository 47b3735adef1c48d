// Forward holds a token's row in registers, so it reads and writes each element once.
#include "samebits/launch.cuh"
#include "tokens.cuh"

namespace samebits::adaln {
namespace {

template <typename T>
constexpr bool kIs16Bit = std::is_same_v<T, __nv_bfloat16> || std::is_same_v<T, __half>;

// A 16-bit row with no residual has the fewest bytes to hide a thread's fixed costs behind, so each
// thread takes more of it. Most models' widths are 6 * 2^n, or just under.
template <typename T, bool Residual>
constexpr int kVectorsPerThread = kIs16Bit<T> && !Residual ? 6 : 4;

// A call with few tokens is bound by latency. Its threads take fewer vectors, which leaves them the
// registers to load 16-bit tables' rows while x arrives. That pays while all blocks run at once.
constexpr int kPreloadVectors = 2;
constexpr int kPreloadThreads = 1 << 16;  // in the grid
constexpr int kMaxThreads = 512;          // in a block

// The token's table row, or -1 if its index is out of range.
__device__ __forceinline__ int load_bank(const Index& index, int token, int banks) {
  if (!index.data) return 0;
  const unsigned at = token < index.period ? token : unsigned(token) % index.period;
  int64_t bank;
  if (index.dtype == Dtype::kInt64) {
    bank = static_cast<const int64_t*>(index.data)[at];
  } else if (index.dtype == Dtype::kInt32) {
    bank = static_cast<const int32_t*>(index.data)[at];
  } else {
    bank = static_cast<const uint8_t*>(index.data)[at] != 0;
  }
  return bank >= 0 && bank < banks ? bank : -1;
}

// Stores y = values * weight * (1 + scale) + shift for one vector. `eager` rounds each step to y's
// dtype, as separate PyTorch operations do. `load(table, row)` gives a table's vector.
template <bool Aligned, typename Load>
__device__ __forceinline__ void modulate(Float8& values, Row weight, Row scale, Row shift, Row y,
                                         int column, int width, bool eager, Load&& load) {
  RowVector<Aligned> raw_scale = load(kScale, scale), raw_shift;
  if (shift.data) raw_shift = load(kShift, shift);
  Float8 operand;
  if (weight.data) {
    load(kWeight, weight).to_floats(weight.dtype, operand);
    each_column([&](int i) { values[i] *= operand[i]; });
  }
  raw_scale.to_floats(scale.dtype, operand);
  each_column([&](int i) { operand[i] += 1.0f; });
  if (eager) {
    round_to(y.dtype, values), round_to(y.dtype, operand);
    each_column([&](int i) { values[i] *= operand[i]; });
    round_to(y.dtype, values);
  } else {
    each_column([&](int i) { values[i] *= operand[i]; });
  }
  if (shift.data) {
    raw_shift.to_floats(shift.dtype, operand);
    each_column([&](int i) { values[i] += operand[i]; });
  }
  store_floats<Aligned>(y, column, width, values);
}

#if __CUDA_ARCH__ >= 900
constexpr int kBoundFor16BitTables = 768;
#else
constexpr int kBoundFor16BitTables = 640;  // Ampere's code would spill at 80 registers
#endif

// Blocks have at most kMaxThreads. The larger launch bounds only cap the registers, at 80 and 96.
template <typename T, typename U, bool Preload>
constexpr int kBound = Preload       ? kMaxThreads
                       : kIs16Bit<U> ? kBoundFor16BitTables
                       : kIs16Bit<T> ? 640
                                     : kMaxThreads;

// Grid: one block a token. Each thread loads its vectors of the row, adds gate * branch if
// `Residual`, takes part in the block's sums for the mean and variance, and stores its vectors of
// y.
//
// T is the type of x and the branch, and U that of the tables; void means a run-time dtype.
template <typename T, typename U, bool Aligned, bool Residual, bool Preload>
__global__ void __launch_bounds__(kBound<T, U, Preload>, 1) forward_kernel(Forward call) {
  using Fragment = RowFragment<Aligned, Preload ? kPreloadVectors : kVectorsPerThread<T, Residual>>;
  extern __shared__ float4 scratch[];
  __shared__ float result;
  const Tables& tables = call.tables;
  const int token = blockIdx.x, width = call.shape.width;
  TokenCoord coord = token_coord(call.shape, token);

  Fragment x{width, dtype_or<T>(call.x.dtype)}, branch{width, dtype_or<T>(call.branch.dtype)};
  x.load(row_of<T>(call.x, coord));
  if (Residual) branch.load(row_of<T>(call.branch, coord));
  const int bank = load_bank(call.index, token, call.shape.banks);
  coord.bank = max(bank, 0);
  TokenState state{0.0f, 0.0f, float(coord.bank), bank < 0 ? CUDART_NAN_F : 0.0f};

  const bool copies_gate =
      !Residual && call.gate_copy.data && (call.index.data || coord.position == 0);
  Fragment preloaded[kTables] = {{width}, {width}, {width}, {width}};
  if constexpr (Preload) {
    if (Residual || copies_gate) preloaded[kGate].load(row_of<U>(tables.gate, coord));
    if (tables.scale.data) preloaded[kScale].load(row_of<U>(tables.scale, coord));
    if (tables.shift.data) preloaded[kShift].load(row_of<U>(tables.shift, coord));
    if (tables.weight.data) preloaded[kWeight].load(row_of<U>(tables.weight, {}));
  }
  const auto table_vector = [&](Table table, Row row, int v, int column) {
    if (Preload) return preloaded[table].vectors[v];
    RowVector<Aligned> vector;
    vector.load(row, column, width);
    return vector;
  };

  // The gate's copy holds all its loads at once. Unless preloaded, a 16-bit gate fits beside x, and
  // is copied while x arrives. Any other waits until x's registers are free.
  constexpr bool kCopiesGateFirst = !Preload && kIs16Bit<U>;
  const auto copy_gate = [&](Fragment& fragment) {
    const Row copy = row_of<U>(call.gate_copy, call.index.data ? token : coord.sample);
    if (!Preload) fragment.load(row_of<U>(tables.gate, coord));
    fragment.each_vector([&](int v, int column) {
      RowVector<Aligned>& vector = fragment.vectors[v];
      if (bank < 0) each_column([&](int i) { vector.words[i] = ~0u; });  // NaN in every type
      vector.store(copy, column, width);
    });
  };
  if (kCopiesGateFirst && copies_gate) copy_gate(branch);

  if constexpr (Residual) {
    const Row gate = row_of<U>(tables.gate, coord), updated = row_of<T>(call.updated, token);
    x.each_vector([&](int v, int column) {
      Float8 product, values;
      table_vector(kGate, gate, v, column).to_floats(gate.dtype, product);
      branch.vectors[v].to_floats(branch.dtype, values);
      each_column([&](int i) { product[i] *= values[i]; });
      if (call.eager) round_to(x.dtype, product);
      x.vectors[v].to_floats(x.dtype, values);
      each_column([&](int i) { values[i] = bank < 0 ? CUDART_NAN_F : values[i] + product[i]; });
      x.vectors[v].from_floats(x.dtype, values);
      x.vectors[v].store(updated, column, width);
    });
  }

  if (call.y.data) {
    Float8 values;
    if (call.centred) {
      x.partial_sums(values, [](float value) { return value; });
      state.mean = row_tree_sum(values, scratch, &result,
                                [&](float sum) { return (sum + x.padding()) / width; });
    }
    x.partial_sums(values,
                   [&](float value) { return (value - state.mean) * (value - state.mean); });
    state.rstd = row_tree_sum(values, scratch, &result, [&](float sum) {
      return 1.0f / sqrtf(sum / width + call.eps) + state.zero;
    });

    const Row scale = row_of<U>(tables.scale, coord), shift = row_of<U>(tables.shift, coord);
    const Row weight = row_of<U>(tables.weight, {}), y = row_of<T>(call.y, token);
    const auto write_y = [&](Row weight_or_null, bool eager) {
      x.each_vector([&](int v, int column) {
        x.vectors[v].to_floats(x.dtype, values);
        normalize(values, state);
        modulate<Aligned>(
            values, weight_or_null, scale, shift, y, column, width, eager,
            [&](Table table, Row row) { return table_vector(table, row, v, column); });
      });
    };
    // The least memory-bound case gets its own copy of the loop, with no branches.
    const bool plain = !Preload && kIs16Bit<T> && !Residual && !weight.data && !call.eager;
    plain ? write_y({}, false) : write_y(weight, call.eager);
  }
  if (threadIdx.x == 0) call.state[token] = state;
  if (!kCopiesGateFirst && copies_gate) copy_gate(Preload ? preloaded[kGate] : x);
}

template <typename T, typename U, bool Aligned>
void launch_forward(const Forward& call, int min_threads, Stream stream) {
  with_flag(call.branch.data != nullptr, [&](auto residual) {
    constexpr bool kResidual = decltype(residual)::value;
    const auto run = [&](auto kernel, int threads) {
      launch(kernel, {call.shape.tokens, threads, threads * int{sizeof(Float8)}}, stream, call);
    };
    if constexpr (kIs16Bit<U>) {
      const int threads = threads_for_row(call.shape.width, kPreloadVectors, min_threads);
      if (threads <= kMaxThreads && call.shape.tokens <= kPreloadThreads / threads) {
        return run(forward_kernel<T, U, Aligned, kResidual, true>, threads);
      }
    }
    run(forward_kernel<T, U, Aligned, kResidual, false>,
        threads_for_row(call.shape.width, kVectorsPerThread<T, kResidual>, min_threads));
  });
}

template <typename T, typename U>
bool launch_if_dtypes_match(const Forward& call, int min_threads, Stream stream) {
  const Tables& tables = call.tables;
  const bool match =
      all_have_dtype(kDtype<T>, {call.x, call.branch}) &&
      all_have_dtype(kDtype<U>, {tables.shift, tables.scale, tables.gate, tables.weight});
  if (match) launch_forward<T, U, true>(call, min_threads, stream);
  return match;
}

}  // namespace

void forward(const Forward& call, bool aligned, int min_threads, Stream stream) {
  if (!aligned) return launch_forward<void, void, false>(call, min_threads, stream);
  // Common dtype combinations have specialised kernels. The rest branch on dtypes at run time.
  for (const auto try_launch :
       {launch_if_dtypes_match<__nv_bfloat16, __nv_bfloat16>,
        launch_if_dtypes_match<__nv_bfloat16, float>, launch_if_dtypes_match<__half, __half>,
        launch_if_dtypes_match<float, float>}) {
    if (try_launch(call, min_threads, stream)) return;
  }
  launch_forward<void, void, true>(call, min_threads, stream);
}

}  // namespace samebits::adaln
