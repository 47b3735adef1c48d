// Forward holds a token's row in registers, so it reads and writes each element once.
#include "samebits/launch.cuh"
#include "sums.cuh"

namespace samebits::adaln {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kSlots = 4;  // vectors a thread, one block's width apart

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

// One thread's share of a row. It stays in its stored type, so that more blocks fit a processor.
template <bool Aligned>
struct Share {
  int width;
  Dtype dtype;
  Vector<Aligned> vectors[kSlots];

  // Calls `body(slot, column)` for the vectors that start inside the row.
  template <typename Body>
  __device__ __forceinline__ void each_vector(Body&& body) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int column = (slot * blockDim.x + threadIdx.x) * kVector;
      if (column < width) body(slot, column);
    }
  }

  __device__ __forceinline__ void load(Row row) {
    each_vector([&](int slot, int column) { vectors[slot].load(row, column, width); });
  }

  // The threads may cover more than the contract's padding. Where that has no +0, -0 adds nothing.
  __device__ __forceinline__ float padding() const { return width & (width - 1) ? 0.0f : -0.0f; }

  // The halving tree's levels that fall inside the thread, over `term(value)`. Vectors past the
  // row's end are skipped, which can only leave -0 for +0: add `padding()` to the final sum.
  template <typename Term>
  __device__ __forceinline__ void first_levels(Floats& sums, Term&& term) const {
    Floats odd;
    each([&](int i) { sums[i] = odd[i] = padding(); });
    each_vector([&](int slot, int column) {
      Floats values;
      vectors[slot].decode(dtype, values);
      Floats& half = slot % 2 ? odd : sums;
      each([&](int i) {
        const float value = Aligned || column + i < width ? term(values[i]) : padding();
        half[i] = slot < 2 ? value : half[i] + value;
      });
    });
    each([&](int i) { sums[i] += odd[i]; });
  }
};

template <bool Aligned>
__device__ __forceinline__ void modulate(Floats& values, Row weight, Row scale, Row shift, Row y,
                                         int column, int width, bool eager) {
  Vector<Aligned> raw_scale, raw_shift;
  raw_scale.load(scale, column, width);
  if (shift.data) raw_shift.load(shift, column, width);
  Floats operand;
  if (weight.data) {
    load<Aligned>(weight, column, width, operand);
    each([&](int i) { values[i] *= operand[i]; });
  }
  raw_scale.decode(scale.dtype, operand);
  each([&](int i) { operand[i] += 1.0f; });
  if (eager) {
    round_to(y.dtype, values), round_to(y.dtype, operand);
    each([&](int i) { values[i] *= operand[i]; });
    round_to(y.dtype, values);
  } else {
    each([&](int i) { values[i] *= operand[i]; });
  }
  if (shift.data) {
    raw_shift.decode(shift.dtype, operand);
    each([&](int i) { values[i] += operand[i]; });
  }
  store<Aligned>(y, column, width, values);
}

// Grid: tokens. T is the type of x and the branch, and U that of the tables; void leaves it open.
template <typename T, typename U, bool Aligned, bool Residual, int Blocks = sizeof(std::conditional_t<std::is_void_v<T>, float, T>) == 2 ? 2 : 1>
__global__ void __launch_bounds__(kMaxThreads, Blocks) forward_kernel(Forward call, int prefetch) {
  extern __shared__ float4 scratch[];
  __shared__ float result;
  const Tables& tables = call.tables;
  const int token = blockIdx.x, width = call.shape.width;
  Place place = place_of(call.shape, token);

  Share<Aligned> x{width, dtype_or<T>(call.x.dtype)}, branch{width, dtype_or<T>(call.branch.dtype)};
  x.load(row_of<T>(call.x, place));
  if (Residual) branch.load(row_of<T>(call.branch, place));
  if (prefetch && token + prefetch < call.shape.tokens) {
    const Row ahead = row_of<T>(call.x, place_of(call.shape, token + prefetch));
    if (threadIdx.x * 128 < width * size_of(x.dtype)) prefetch_to_l2(ahead.data + threadIdx.x * 128);
  }
  const int bank = bank_of(call.index, token, call.shape.banks);
  place.bank = max(bank, 0);
  TokenState state{0.0f, 0.0f, float(place.bank), bank < 0 ? CUDART_NAN_F : 0.0f};

  if constexpr (Residual) {
    const Row gate = row_of<U>(tables.gate, place), updated = row_of<T>(call.updated, token);
    x.each_vector([&](int slot, int column) {
      Floats product, values;
      load<Aligned>(gate, column, width, product);
      branch.vectors[slot].decode(branch.dtype, values);
      each([&](int i) { product[i] *= values[i]; });
      if (call.eager) round_to(x.dtype, product);
      x.vectors[slot].decode(x.dtype, values);
      each([&](int i) { values[i] = bank < 0 ? CUDART_NAN_F : values[i] + product[i]; });
      x.vectors[slot].encode(x.dtype, values);
      x.vectors[slot].store(updated, column, width);
    });
  } else if (call.gate_copy.data && (call.index.data || place.position == 0)) {
    const Row gate = row_of<U>(tables.gate, place);
    const Row copy = row_of<U>(call.gate_copy, call.index.data ? token : place.sample);
    Share<Aligned> bits{width};
    bits.load(gate);
    bits.each_vector([&](int slot, int column) {
      if (bank < 0) each([&](int i) { bits.vectors[slot].words[i] = ~0u; });  // NaN in every type
      bits.vectors[slot].store(copy, column, width);
    });
  }

  if (call.y.data) {
    Floats values;
    if (call.centred) {
      x.first_levels(values, [](float value) { return value; });
      state.mean = halving_sum(values, scratch, &result,
                               [&](float sum) { return (sum + x.padding()) / width; });
    }
    x.first_levels(values, [&](float value) { return (value - state.mean) * (value - state.mean); });
    state.rstd = halving_sum(values, scratch, &result, [&](float sum) {
      return 1.0f / sqrtf(sum / width + call.eps) + state.zero;
    });

    const Row scale = row_of<U>(tables.scale, place), shift = row_of<U>(tables.shift, place);
    const Row weight = row_of<U>(tables.weight, {}), y = row_of<T>(call.y, token);
    x.each_vector([&](int slot, int column) {
      x.vectors[slot].decode(x.dtype, values);
      normalise(values, state);
      modulate<Aligned>(values, weight, scale, shift, y, column, width, call.eager);
    });
  }
  if (threadIdx.x == 0) call.state[token] = state;
}

// The usual mixes of types get kernels of their own.
template <bool Residual>
auto kernel_for(const Forward& call, bool aligned) {
  if (!aligned) return forward_kernel<void, void, false, Residual>;
  auto kernel = forward_kernel<void, void, true, Residual>;
  const auto offer = [&](auto element, auto table_element) {
    using T = decltype(element);
    using U = decltype(table_element);
    const Tables& tables = call.tables;
    if (all_are(kDtype<T>, {call.x, call.branch}) &&
        all_are(kDtype<U>, {tables.shift, tables.scale, tables.gate, tables.weight})) {
      kernel = forward_kernel<T, U, true, Residual>;
    }
  };
  offer(__nv_bfloat16{}, __nv_bfloat16{}), offer(__nv_bfloat16{}, float{});
  offer(__half{}, __half{}), offer(float{}, float{});
  return kernel;
}

}  // namespace

void forward(const Forward& call, bool aligned, int threads, int prefetch, int blocks, Stream stream) {
  if (threads < kWarp || threads & (threads - 1) || threads * kSlots * kVector < call.shape.width) {
    throw std::invalid_argument("samebits: threads must be a power of two that covers the row");
  }
  const Grid grid{call.shape.tokens, threads, threads * kVector * int{sizeof(float)}};
  if (blocks == 3) return launch(forward_kernel<__nv_bfloat16, __nv_bfloat16, true, false, 3>, grid, stream, call, prefetch);
  launch(call.branch.data ? kernel_for<true>(call, aligned) : kernel_for<false>(call, aligned), grid,
         stream, call, prefetch);
}

}  // namespace samebits::adaln
