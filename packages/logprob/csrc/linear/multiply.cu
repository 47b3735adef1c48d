// The GEMMs that store their result: the logits, and the gradients of hidden, weight and bias.
// gemm.cuh gives the grid and the warpgroups' jobs.
#include "logits.cuh"

namespace samebits::logprob {
namespace {

// Applies the bias and scale, of which a gradient has none, and stores the result.
template <typename Out>
struct StoreOutput : LogitsVisitor {
  static constexpr int kVector = kPerVector<Out>;
  Matrix out;

  __device__ __forceinline__ void visit(State, const EpilogueTile& tile) const {
    if (logits.is_identity() && is_full_and_aligned<Out>(out, tile)) {
      tile.for_each_vector<kVector, 8>([&](int column, float (&values)[kVector]) {
        store_vector<Out, true>(out, tile.row, column, values);
      });
    } else {
      tile.for_each_vector<kVector, 1>([&](int column, float (&values)[kVector]) {
        logits.bias_and_scale(values, column);
        store_vector<Out, false>(out, tile.row, column, values);
      });
    }
  }
};

// With `resumes`, the accumulator starts from `out`, so that a sum over several launches has the
// bits of one. `out` has an even number of columns.
struct AccumulateOutput : StoreOutput<float> {
  bool resumes;

  __device__ __forceinline__ void prologue(Accumulator& acc, int m, int rows, int n) const {
    if (!resumes) return;
    const int lane = threadIdx.x % kWarp, first = n + lane % 4 * 2;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int64_t row = min(m + 8 * h + lane / 4, rows - 1);
      const float* source = static_cast<const float*>(out.data) + row * out.stride + first;
#pragma unroll
      for (int j = 0; j < kBlockN / 8; ++j) {
        float2 pair{};
        if (first + 8 * j < int(out.columns))
          pair = *reinterpret_cast<const float2*>(source + 8 * j);
        acc[4 * j + 2 * h] = pair.x, acc[4 * j + 2 * h + 1] = pair.y;
      }
    }
  }
};

// Grid: rows. A CTA sets the bits of one row's ids.
__global__ void mark_allowed_kernel(Allowed allowed, int left_pad) {
  const int64_t row = blockIdx.x, end = allowed.first_id - left_pad + int64_t{allowed.words} * 32;
  for (int64_t k = threadIdx.x; k < allowed.per_row; k += blockDim.x) {
    const int64_t id = allowed.ids[row * allowed.per_row + k];
    if (id < allowed.first_id || id >= end) continue;
    const int64_t bit = id - allowed.first_id + left_pad;
    atomicOr(allowed.bits + row * allowed.words + bit / 32, 1u << bit % 32);
  }
}

}  // namespace

void mark_allowed(const Allowed& allowed, int64_t rows, int left_pad, Stream stream) {
  if (allowed.ids != nullptr) launch(mark_allowed_kernel, {rows, 128}, stream, allowed, left_pad);
}

void project(const Projection& projection, const Matrix& logits, const Plan& plan, Stream stream) {
  const LogitTransform transform(projection);
  with_operand_type(projection.hidden.dtype, [&](auto element) {
    launch_head_gemm<decltype(element), Major::K, Major::K>(
        projection.hidden, projection.weight, StoreOutput<float>{{{}, transform}, logits}, plan,
        stream);
  });
}

void multiply(const Matrix& a, bool transposed, const Matrix& b, const Matrix& out, bool resume,
              const Plan& plan, Stream stream) {
  with_operand_type(a.dtype, [&](auto element) {
    using T = decltype(element);
    if (out.dtype == Dtype::kFloat32) {
      const AccumulateOutput visitor{{{{}, LogitTransform()}, out}, resume};
      transposed ? launch_head_gemm<T, Major::MN, Major::MN>(a, b, visitor, plan, stream)
                 : launch_head_gemm<T, Major::K, Major::MN>(a, b, visitor, plan, stream);
    } else if (transposed && !resume && out.dtype == a.dtype) {
      launch_head_gemm<T, Major::MN, Major::MN>(a, b, StoreOutput<T>{{{}, LogitTransform()}, out},
                                                plan, stream);
    } else {
      throw std::invalid_argument("samebits: a 16-bit result needs a transposed a, and no resume");
    }
  });
}

}  // namespace samebits::logprob
