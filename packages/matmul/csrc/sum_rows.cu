// The bias gradient.
#include "samebits/launch.cuh"
#include "scheduler.cuh"

namespace samebits::matmul {
namespace {

constexpr int kWarps = 32, kInFlight = 16;

// Grid: groups x strips of 32 columns. Warp w sums rows w, w + 32, ... from the group's first, and
// the warps' sums are then added in order. So only the group's own rows decide its bits.
template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp)
    sum_rows_kernel(Operand x, int rows, int columns, Offsets offsets, float* out) {
  __shared__ float sums[kWarps][kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int strips = ceil_div(columns, kWarp), group = blockIdx.x / strips;
  const int column = blockIdx.x % strips * kWarp + lane;
  const Range range = offsets.data == nullptr ? Range{0, rows} : group_rows(offsets, group, rows);
  const T* source = static_cast<const T*>(x.data) + min(column, columns - 1) * x.mn_stride;
  float sum = 0.0f;
  for (int first = range.start + warp; first < range.stop; first += kWarps * kInFlight) {
    T values[kInFlight];
    unrolled<kInFlight>([&](int i) {
      const int row = first + i * kWarps;
      values[i] = row < range.stop ? source[row * x.k_stride] : T{};
    });
    unrolled<kInFlight>([&](int i) { sum += float(values[i]); });
  }
  sums[warp][lane] = sum;
  __syncthreads();
  if (warp != 0 || column >= columns) return;
  for (int other = 1; other < kWarps; ++other) sum += sums[other][lane];
  out[int64_t{group} * columns + column] = sum;
}

}  // namespace

void sum_rows(const Operand& x, Dtype dtype, int rows, int columns, const Offsets& offsets,
              float* out, Stream stream) {
  const int64_t blocks = std::max(offsets.groups, 1) * ceil_div(columns, kWarp);
  with_float_type(dtype, [&](auto element) {
    launch(sum_rows_kernel<decltype(element)>, {blocks, kWarps * kWarp}, stream, x, rows, columns,
           offsets, out);
  });
}

}  // namespace samebits::matmul
