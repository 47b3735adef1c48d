// Forward holds a token's row in registers, so it reads and writes each element once.
#include "samebits/launch.cuh"
#include "tokens.cuh"

namespace samebits::adaln {
namespace {

template <typename T>
constexpr bool kNarrow = std::is_same_v<T, __nv_bfloat16> || std::is_same_v<T, __half>;

// Vectors a thread, one block's width apart. A lone 16-bit row has the fewest bytes to hide a
// thread's fixed work behind, so it goes to fewer threads: most models' widths are 6 * 2^n
// or just under.
template <typename T, bool Residual>
constexpr int kSlots = kNarrow<T> && !Residual ? 6 : 4;

// -1 for an index outside the table.
__device__ __forceinline__ int bank_of(const Index& index, int token, int banks) {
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

template <bool Aligned>
__device__ __forceinline__ void modulate(Float8& values, Row weight, Row scale, Row shift, Row y,
                                         int column, int width, bool eager) {
  RowVector<Aligned> raw_scale, raw_shift;
  raw_scale.load(scale, column, width);
  if (shift.data) raw_shift.load(shift, column, width);
  Float8 operand;
  if (weight.data) {
    load_floats<Aligned>(weight, column, width, operand);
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
constexpr int kTightestBound = 768;
#else
constexpr int kTightestBound = 640;  // Ampere's code would spill at 80 registers
#endif

// Grid: tokens. T is the type of x and the branch, and U that of the tables; void leaves it open.
// Blocks have at most 512 threads: the higher bounds hold kernels to 80 and 96 registers.
template <typename T, typename U, bool Aligned, bool Residual>
__global__ void __launch_bounds__(kNarrow<U>   ? kTightestBound
                                  : kNarrow<T> ? 640
                                               : 512,
                                  1) forward_kernel(Forward call) {
  extern __shared__ float4 scratch[];
  __shared__ float result;
  const Tables& tables = call.tables;
  const int token = blockIdx.x, width = call.shape.width;
  Place place = place_of(call.shape, token);

  RowFragment<Aligned, kSlots<T, Residual>> x{width, dtype_or<T>(call.x.dtype)};
  RowFragment<Aligned, kSlots<T, Residual>> branch{width, dtype_or<T>(call.branch.dtype)};
  x.load(row_of<T>(call.x, place));
  if (Residual) branch.load(row_of<T>(call.branch, place));
  const int bank = bank_of(call.index, token, call.shape.banks);
  place.bank = max(bank, 0);
  TokenState state{0.0f, 0.0f, float(place.bank), bank < 0 ? CUDART_NAN_F : 0.0f};

  if constexpr (Residual) {
    const Row gate = row_of<U>(tables.gate, place), updated = row_of<T>(call.updated, token);
    x.each_vector([&](int slot, int column) {
      Float8 product, values;
      load_floats<Aligned>(gate, column, width, product);
      branch.vectors[slot].to_floats(branch.dtype, values);
      each_column([&](int i) { product[i] *= values[i]; });
      if (call.eager) round_to(x.dtype, product);
      x.vectors[slot].to_floats(x.dtype, values);
      each_column([&](int i) { values[i] = bank < 0 ? CUDART_NAN_F : values[i] + product[i]; });
      x.vectors[slot].from_floats(x.dtype, values);
      x.vectors[slot].store(updated, column, width);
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

    const Row scale = row_of<U>(tables.scale, place), shift = row_of<U>(tables.shift, place);
    const Row weight = row_of<U>(tables.weight, {}), y = row_of<T>(call.y, token);
    const auto write_y = [&](Row weight_or_null, bool eager) {
      x.each_vector([&](int slot, int column) {
        x.vectors[slot].to_floats(x.dtype, values);
        normalise(values, state);
        modulate<Aligned>(values, weight_or_null, scale, shift, y, column, width, eager);
      });
    };
    // The tightest case gets a copy of the loop without the options.
    const bool plain = kNarrow<T> && !Residual && !weight.data && !call.eager;
    plain ? write_y({}, false) : write_y(weight, call.eager);
  }
  if (threadIdx.x == 0) call.state[token] = state;

  // Last, when the row's registers are free for all these loads to be in flight together.
  if (!Residual && call.gate_copy.data && (call.index.data || place.position == 0)) {
    const Row copy = row_of<U>(call.gate_copy, call.index.data ? token : place.sample);
    x.load(row_of<U>(tables.gate, place));
    x.each_vector([&](int slot, int column) {
      if (bank < 0)
        each_column([&](int i) { x.vectors[slot].words[i] = ~0u; });  // NaN in every type
      x.vectors[slot].store(copy, column, width);
    });
  }
}

template <typename T, typename U, bool Aligned>
void launch_forward(const Forward& call, int min_threads, Stream stream) {
  with_flag(call.branch.data != nullptr, [&](auto residual) {
    constexpr bool kResidual = decltype(residual)::value;
    const int threads = threads_for_row(call.shape.width, kSlots<T, kResidual>, min_threads);
    launch(forward_kernel<T, U, Aligned, kResidual>,
           {call.shape.tokens, threads, threads * int{sizeof(Float8)}}, stream, call);
  });
}

template <typename T, typename U>
bool launch_if_typed(const Forward& call, int min_threads, Stream stream) {
  const Tables& tables = call.tables;
  const bool fits = all_are(kDtype<T>, {call.x, call.branch}) &&
                    all_are(kDtype<U>, {tables.shift, tables.scale, tables.gate, tables.weight});
  if (fits) launch_forward<T, U, true>(call, min_threads, stream);
  return fits;
}

}  // namespace

void forward(const Forward& call, bool aligned, int min_threads, Stream stream) {
  if (!aligned) return launch_forward<void, void, false>(call, min_threads, stream);
  // The usual mixes of types have kernels of their own.
  for (const auto typed :
       {launch_if_typed<__nv_bfloat16, __nv_bfloat16>, launch_if_typed<__nv_bfloat16, float>,
        launch_if_typed<__half, __half>, launch_if_typed<float, float>}) {
    if (typed(call, min_threads, stream)) return;
  }
  launch_forward<void, void, true>(call, min_threads, stream);
}

}  // namespace samebits::adaln
