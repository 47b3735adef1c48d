// Backward reads each row once. A team adds up one of the contract's folds as it goes, and a small
// second kernel adds the folds together.
#include "elements.cuh"

namespace samebits::norm {
namespace {

constexpr int kWarpSumsBytes = sizeof(float[2][2][kWarp]);  // two buffers of two means

// A float32 for each column of each team, in shared memory. Each thread has its own, placed so that
// its accesses are free of bank conflicts.
struct Columns {
  float4* data;

  __device__ __forceinline__ float4& half(int v, int half, int thread) const {
    return data[(2 * v + half) * blockDim.x + thread];
  }

  __device__ __forceinline__ void get(int v, Float8& values, int thread = threadIdx.x) const {
    unrolled<2>([&](int h) {
      const float4 four = half(v, h, thread);
      values[4 * h] = four.x, values[4 * h + 1] = four.y;
      values[4 * h + 2] = four.z, values[4 * h + 3] = four.w;
    });
  }

  __device__ __forceinline__ void set(int v, const Float8& values) const {
    half(v, 0, threadIdx.x) = {values[0], values[1], values[2], values[3]};
    half(v, 1, threadIdx.x) = {values[4], values[5], values[6], values[7]};
  }

  template <typename Term>
  __device__ __forceinline__ void add(int v, Term&& term) const {
    Float8 sums;
    get(v, sums);
    each_column([&](int i) { sums[i] += term(i); });
    set(v, sums);
  }
};

// Adds the folds of a block's teams pairwise, into its row of `partials`.
template <bool Aligned, int Vectors>
__device__ __forceinline__ void store_partial(Columns folds, const Team<Vectors>& team, int teams,
                                              float* partials) {
  const int width = team.shape.width;
  Float8 values;
#pragma unroll 1
  for (int distance = 1; distance < teams; distance *= 2) {
    __syncthreads();
    if (team.index & 2 * distance - 1) continue;
    team.each_vector(width, [&](int v, int) {
      folds.get(v, values, threadIdx.x + distance * team.shape.threads());
      folds.add(v, [&](int i) { return values[i]; });
    });
  }
  const Row target = row_of<float>(Dense{partials}, blockIdx.x, width);
  team.each_vector(team.index ? 0 : width, [&](int v, int column) {
    folds.get(v, values);
    store_floats<Aligned>(target, column, width, values);
  });
}

// A thread's vectors of one input. They are fetched a row ahead, into registers or only into L2.
template <typename T, bool Aligned, int Vectors, bool InRegisters>
struct Input {
  const Rows& rows;
  const Team<Vectors>& team;
  RowVector<Aligned> vectors[Vectors];

  __device__ __forceinline__ Row locate(int row) const { return row_of<T>(rows, row); }

  // A vector past the row's end reads the first one. After a load that may have been skipped, the
  // compiler would make the next wait for all that are in flight.
  __device__ __forceinline__ void fetch(Row source) {
    const int width = team.shape.width;
    if (!InRegisters) {
      return team.each_vector(width, [&](int, int column) { prefetch_to_l2(source.at(column)); });
    }
    unrolled<Vectors>([&](int v) {
      vectors[v].load(source, team.column_of(v) < width ? team.column_of(v) : 0, width);
    });
  }

  __device__ __forceinline__ void get(int row, int v, Float8& values) const {
    if (InRegisters) return vectors[v].to_floats(dtype_or<T>(rows.dtype), values);
    load_floats<Aligned>(locate(row), team.column_of(v), team.shape.width, values);
  }
};

// Writes the gate's gradient, and turns g from y's gradient into that of the norm's result.
template <typename T, bool Aligned>
__device__ __forceinline__ void gate_backward(const Backward& call, int row, int column,
                                              const Float8& gate, const Float8& n,
                                              const Float8& weight, Float8& g) {
  const Options& options = call.options;
  Float8 values;
  each_column([&](int i) { values[i] = n[i]; });
  round_eagerly<T>(options.before, values);
  each_column([&](int i) { values[i] *= weight[i]; });
  round_eagerly<T>(options.after, values);
  const auto apply = [&](bool is_sigmoid) {
    each_column([&](int i) {
      const Activation activation(gate[i], is_sigmoid);
      values[i] = g[i] * values[i] * activation.slope;
      g[i] *= activation.value;
    });
  };
  // The usual call has its own copy of the loop, with no choice inside.
  std::is_same_v<T, __nv_bfloat16> && !options.sigmoid ? apply(false) : apply(options.sigmoid);
  round_eagerly<T>(options.after, g);
  const int width = call.x.width;
  if (!Aligned) asm volatile("" : "+r"(column));  // as in `forget_columns`
  store_floats<Aligned>(row_of<T>(call.grad_gate, row, width), column, width, values);
}

// Grid: one team a fold, and `folds_per_block` of them a block. A team walks its fold's rows. It
// holds a row's n and g in registers, and the weight and the running sums in shared memory.
//
// T is the type of the `[..., H]` tensors.
template <Kind kKind, typename T, bool Aligned, int Vectors>
__global__ void __launch_bounds__(Vectors == 1 ? 1024 : 512, 1)
    backward_kernel(const __grid_constant__ Backward call,
                    const __grid_constant__ TeamShape shape) {
  constexpr bool kCentred = kKind == Kind::kLayer, kAdds = kKind == Kind::kAdd;
  constexpr bool kGated = kKind == Kind::kGated;
  constexpr int kMeans = 1 + kCentred;
  extern __shared__ float4 shared[];
  Team<Vectors> team(shape);
  const int rows = call.x.count, width = shape.width, stride = 2 * Vectors * blockDim.x;
  const auto warp_sums = reinterpret_cast<float (*)[kMeans][kWarp]>(shared);
  const Columns scale{shared + kWarpSumsBytes / sizeof(float4)};
  const Columns weight_folds{scale.data + stride}, bias_folds{scale.data + 2 * stride};

  // `other` is the gate, or the sum's gradient. A run-time dtype takes the registers of float32.
  Input<T, Aligned, Vectors, (Vectors < 4)> x{call.x, team}, grad_y{call.grad_y, team};
  Input<T, Aligned, Vectors, !std::is_void_v<T>> other{kAdds ? call.grad_total : call.gate, team};
  float stats[kMeans];
  const auto fetch = [&](int row) {
    const Row sources[] = {x.locate(row), grad_y.locate(row), other.locate(row)};
    x.fetch(sources[0]), grad_y.fetch(sources[1]);
    if (kAdds || kGated) other.fetch(sources[2]);
    unrolled<kMeans>([&](int i) { stats[i] = call.stats[int64_t{kMeans} * row + i]; });
  };
  int row = blockIdx.x * call.folds_per_block + team.index;
  fetch(min(row, rows - 1));
  team.each_vector(width, [&](int v, int column) {
    Float8 values = {};
    weight_folds.set(v, values);
    if (call.bias_partials) bias_folds.set(v, values);
    each_column([&](int i) { values[i] = 1.0f; });
    if (call.weight.data) {
      RowVector<Aligned> stored;
      stored.load(row_of<void>(call.weight), column, width);
      to_parameter(stored, call.weight.dtype, call.options, values);
      add_offset(call.options, values);
    }
    scale.set(v, values);
  });

  for (int buffer = 0; row - team.index < rows; row += call.folds, buffer ^= 1) {
    team.forget_columns();
    const int end = row < rows ? width : 0;
    const int next = row + call.folds < rows ? row + call.folds : min(row, rows - 1);
    const float rstd = stats[0], mean = stats[kMeans - 1];
    Float8 n[Vectors] = {}, g[Vectors] = {};
    const auto get_n = [&](int v) {
      x.get(row, v, n[v]);
      each_column([&](int i) { n[v][i] = (kCentred ? n[v][i] - mean : n[v][i]) * rstd; });
    };
    // Where registers are short, n is read twice rather than held.
    constexpr bool kHoldsN = Vectors < 4 || (Aligned && !kGated && !kAdds);
    if (kHoldsN) {
      unrolled<Vectors>([&](int v) {
        if (Vectors < 4 || team.column_of(v) < end) get_n(v), grad_y.get(row, v, g[v]);
      });
    }
    const auto this_other = other;
    if (!kGated) fetch(next);

    float sums[kMeans][Vectors] = {}, means[kMeans];
    team.each_vector(end, [&](int v, int column) {
      Float8 weight, gates;
      if (!kHoldsN) get_n(v), grad_y.get(row, v, g[v]);
      if (kGated) {
        this_other.get(row, v, gates), scale.get(v, weight);
        gate_backward<T, Aligned>(call, row, column, gates, n[v], weight, g[v]);
      } else if (!kAdds && call.bias_partials) {
        bias_folds.add(v, [&](int i) { return g[v][i]; });
      }
      weight_folds.add(v, [&](int i) { return g[v][i] * n[v][i]; });
      scale.get(v, weight);
      each_column([&](int i) { g[v][i] *= weight[i]; });
      sums[0][v] = vector_sum<Aligned>(column, width, [&](int i) { return g[v][i] * n[v][i]; });
      if constexpr (kCentred) {
        sums[1][v] = vector_sum<Aligned>(column, width, [&](int i) { return g[v][i]; });
      }
    });
    if (kGated) fetch(next);  // only now, as the sigmoid needs the registers
    team.means(sums, warp_sums[buffer], means);

    team.forget_columns();
    const Row grad_x = row_of<T>(call.grad_x, row, width);
    team.each_vector(end, [&](int v, int column) {
      Float8 values, addend = {};
      if (!kHoldsN) get_n(v);
      each_column([&](int i) {
        values[i] =
            ((kCentred ? g[v][i] - means[kMeans - 1] : g[v][i]) - n[v][i] * means[0]) * rstd;
      });
      round_to(grad_x.dtype, values);
      if (kAdds) this_other.get(row, v, addend);
      each_column([&](int i) { values[i] += addend[i]; });
      store_floats<Aligned>(grad_x, column, width, values);
      if (std::is_void_v<T> && call.narrow_grad_x.data) {
        store_floats<Aligned>(row_of<T>(call.narrow_grad_x, row, width), column, width, values);
      }
    });
  }

#pragma unroll 1
  for (int of_bias = 0; of_bias < 2; ++of_bias) {
    float* partials = of_bias ? call.bias_partials : call.weight_partials;
    const Columns folds = of_bias ? bias_folds : weight_folds;
    if (partials) store_partial<Aligned>(folds, team, call.folds_per_block, partials);
  }
}

constexpr int kPartialsPerThread = 8;  // there are at most 256 blocks

// Grid: one block for 32 columns of one gradient. Warp w adds a run of each column's partial sums,
// and then all the warps' sums of column w.
__global__ void __launch_bounds__(kWarp* kWarp)
    sum_partials_kernel(const __grid_constant__ Backward call, int count) {
  __shared__ float runs[kWarp][kWarp + 1];
  const int width = call.x.width, blocks = ceil_div(width, kWarp);
  const bool of_bias = blockIdx.x >= blocks || !call.weight_partials;
  const float* partials = of_bias ? call.bias_partials : call.weight_partials;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int first = blockIdx.x % blocks * kWarp;

  float terms[kPartialsPerThread];
  unrolled<kPartialsPerThread>([&](int i) {
    const int partial = warp * kPartialsPerThread + i;
    terms[i] =
        partial < count && first + lane < width ? partials[partial * width + first + lane] : 0;
  });
  runs[warp][lane] = pairwise_sum(terms);
  __syncthreads();
  const float sum = warp_pairwise_sum(runs[lane][warp]);
  if (lane > 0 || first + warp >= width) return;
  const Row target = row_of<void>(of_bias ? call.grad_bias : call.grad_weight);
  store_floats<false>(target, first + warp, first + warp + 1, {sum});
}

template <Kind kKind, typename T, bool Aligned, int Vectors>
void launch_backward(const Backward& call, int blocks, Stream stream) {
  const TeamShape shape(call.x.width, Vectors);
  const int threads = call.folds_per_block * shape.threads();
  const int columns_bytes = threads * Vectors * sizeof(Float8);
  const Grid grid{blocks, threads, kWarpSumsBytes + (call.bias_partials ? 3 : 2) * columns_bytes};
  launch(backward_kernel<kKind, T, Aligned, Vectors>, grid, stream, call, shape);
}

template <Kind kKind>
void choose_backward(const Backward& call, bool aligned, int blocks, Stream stream) {
  const auto all_are = [&](Dtype dtype) {
    return all_have_dtype(dtype, call.x, call.gate, call.grad_y, call.grad_total);
  };
  if (!aligned) return launch_backward<kKind, void, false, 4>(call, blocks, stream);
  if (call.x.width > 8192) return launch_backward<kKind, void, true, 4>(call, blocks, stream);
  if (all_are(Dtype::kBFloat16)) {
    return launch_backward<kKind, __nv_bfloat16, true, 1>(call, blocks, stream);
  }
  if constexpr (kKind != Kind::kGated) {  // it would spill
    if (all_are(Dtype::kFloat16)) {
      return launch_backward<kKind, __half, true, 1>(call, blocks, stream);
    }
  }
  launch_backward<kKind, void, true, 2>(call, blocks, stream);
}

}  // namespace

void normalize_backward(const Backward& call, bool aligned, Stream stream) {
  const int blocks = ceil_div(std::min<int64_t>(call.x.count, call.folds), call.folds_per_block);
  with_kind(call.options.centred, call.grad_total.data, call.gate.data, [&](auto kind) {
    choose_backward<decltype(kind)::value>(call, aligned, blocks, stream);
  });
  if (const int gradients = !!call.weight_partials + !!call.bias_partials) {
    const Grid grid{gradients * ceil_div(call.x.width, kWarp), kWarp * kWarp};
    launch(sum_partials_kernel, grid, stream, call, blocks);
  }
}

}  // namespace samebits::norm
