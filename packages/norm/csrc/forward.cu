// Forward holds a row in registers, so it reads and writes each element once.
#include "elements.cuh"

namespace samebits::norm {
namespace {

constexpr int kBlockThreads = 128;  // unless one team has more

// Grid: one team a row, and as many teams a block as fill it. Each thread starts all its loads,
// takes part in the team's sums, and stores its vectors of y.
//
// T is the type of the `[..., H]` tensors, and U that of the weight and bias.
template <Kind kKind, typename T, typename U, bool Aligned, int Vectors>
__global__ void __launch_bounds__(Vectors == 1 ? 1024 : 512, 1)
    forward_kernel(const __grid_constant__ Forward call, const __grid_constant__ TeamShape shape,
                   int teams) {
  __shared__ float warp_sums[2][1][kWarp];
  const Team<Vectors> team(shape);
  const Options& options = call.options;
  const int64_t row = int64_t{blockIdx.x} * teams + team.index;
  const int width = shape.width, end = row < call.x.count ? width : 0;

  RowVector<Aligned> xs[Vectors], others[Vectors], weights[Vectors];
  const auto load = [&](RowVector<Aligned>(&vectors)[Vectors], Row source) {
    team.each_vector(end, [&](int v, int column) { vectors[v].load(source, column, width); });
    return source.dtype;
  };
  Dtype x_dtype = load(xs, row_of<T>(call.x, row)), other_dtype{};
  if (kKind == Kind::kAdd) other_dtype = load(others, row_of<T>(call.residual, row));
  if (kKind == Kind::kGated) other_dtype = load(others, row_of<T>(call.gate, row));
  const Row weight = row_of<U>(call.weight), bias = row_of<U>(call.bias);
  // Loading the parameters now hides their latency, where that takes few registers.
  constexpr bool kEarly =
      Vectors == 1 || (size_of(kDtype<U>) == 2 && !std::is_void_v<U> && kKind != Kind::kLayer);
  if (kEarly && weight.data) load(weights, weight);
  if (kEarly && kKind == Kind::kLayer && bias.data) load(others, bias);

  Float8 values, operand;
  if constexpr (kKind == Kind::kAdd) {
    const Row total = row_of<T>(call.total, row, width);
    team.each_vector(end, [&](int v, int column) {
      xs[v].to_floats(x_dtype, values);
      others[v].to_floats(other_dtype, operand);
      each_column([&](int i) { values[i] += operand[i]; });
      xs[v].from_floats(total.dtype, values);
      xs[v].store(total, column, width);
    });
    x_dtype = total.dtype;
  }

  const auto mean_of = [&](int buffer, auto&& term) {
    float sums[1][Vectors] = {}, mean[1];
    team.each_vector(end, [&](int v, int column) {
      xs[v].to_floats(x_dtype, values);
      sums[0][v] = vector_sum<Aligned>(column, width, [&](int i) { return term(values[i]); });
    });
    team.means(sums, warp_sums[buffer], mean);
    return mean[0];
  };
  const float mean = kKind == Kind::kLayer ? mean_of(0, [](float x) { return x; }) : 0.0f;
  const auto centred = [&](float x) { return kKind == Kind::kLayer ? x - mean : x; };
  const float variance = mean_of(1, [&](float x) { return centred(x) * centred(x); });
  const float rstd = 1.0f / sqrtf(variance + call.eps);

  const Row y = row_of<T>(call.y, row, width);
  team.each_vector(end, [&](int v, int column) {
    xs[v].to_floats(x_dtype, values);
    each_column([&](int i) { values[i] = centred(values[i]) * rstd; });
    round_eagerly<T>(options.before, values);
    if (weight.data) {
      if (!kEarly) weights[v].load(weight, column, width);
      to_parameter(weights[v], weight.dtype, options, operand);
      add_offset(options, operand);
      each_column([&](int i) { values[i] *= operand[i]; });
    }
    if (kKind == Kind::kGated) {
      round_eagerly<T>(options.after, values);
      others[v].to_floats(other_dtype, operand);
      each_column([&](int i) { values[i] *= Activation(operand[i], options.sigmoid).value; });
    } else if (kKind != Kind::kAdd && bias.data) {
      round_eagerly<T>(options.after, values);
      if (!kEarly || kKind != Kind::kLayer) others[v].load(bias, column, width);
      to_parameter(others[v], bias.dtype, options, operand);
      each_column([&](int i) { values[i] += operand[i]; });
    }
    store_floats<Aligned>(y, column, width, values);
  });
  if (call.stats && team.member == 0 && end) {
    call.stats[kKind == Kind::kLayer ? 2 * row : row] = rstd;
    if (kKind == Kind::kLayer) call.stats[2 * row + 1] = mean;
  }
}

template <Kind kKind, typename T, typename U, bool Aligned, int Vectors>
void launch_forward(const Forward& call, Stream stream) {
  const TeamShape shape(call.x.width, Vectors);
  const int teams = max(1, kBlockThreads / shape.threads());
  const Grid grid{ceil_div(call.x.count, teams), teams * shape.threads()};
  launch(forward_kernel<kKind, T, U, Aligned, Vectors>, grid, stream, call, shape, teams);
}

// Four vectors a thread move the most bytes. One has the least latency, and keeps the accesses to
// narrow rows contiguous.
template <Kind kKind>
void choose_forward(const Forward& call, bool aligned, Stream stream) {
  using Bf16 = __nv_bfloat16;
  const auto dtypes_are = [&](Dtype of_rows, Dtype of_parameters) {
    return all_have_dtype(of_rows, call.x, call.residual, call.gate, call.y) &&
           all_have_dtype(of_parameters, call.weight, call.bias);
  };
  const int64_t width = call.x.width;
  const bool one_vector = width <= 64 || (width <= 8192 && call.x.count * width <= 1 << 20);
  if (!aligned) {
    launch_forward<kKind, void, void, false, 4>(call, stream);
  } else if (dtypes_are(Dtype::kBFloat16, Dtype::kBFloat16)) {
    one_vector || (width <= 256 && kKind == Kind::kRms)
        ? launch_forward<kKind, Bf16, Bf16, true, 1>(call, stream)
        : launch_forward<kKind, Bf16, Bf16, true, 4>(call, stream);
  } else if (one_vector) {
    launch_forward<kKind, void, void, true, 1>(call, stream);
  } else if (dtypes_are(Dtype::kBFloat16, Dtype::kFloat32)) {
    launch_forward<kKind, Bf16, float, true, 4>(call, stream);
  } else if (dtypes_are(Dtype::kFloat16, Dtype::kFloat16)) {
    launch_forward<kKind, __half, __half, true, 4>(call, stream);
  } else {
    launch_forward<kKind, void, void, true, 4>(call, stream);
  }
}

}  // namespace

void normalize(const Forward& call, bool aligned, Stream stream) {
  with_kind(call.options.centred, call.residual.data, call.gate.data,
            [&](auto kind) { choose_forward<decltype(kind)::value>(call, aligned, stream); });
}

}  // namespace samebits::norm
