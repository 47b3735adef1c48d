// The products whose sums are stored: the logits, and the gradients of hidden, weight and bias.
#include "logits.cuh"

namespace samebits::logprob {
namespace {

// Stores `logits.project` of the sums, which for a gradient is the sums themselves.
template <typename Out>
struct StoreSums : LogitsEpilogue {
  static constexpr int kRun = kPerVector<Out>;
  Matrix out;

  __device__ __forceinline__ void take(State, const Slab& slab) const {
    if (logits.are_the_sums() && fits_whole<Out>(out, slab)) {
      slab.for_each_run<kRun, 8>([&](int column, float (&run)[kRun]) {
        store_run<Out, true>(out, slab.row, column, run);
      });
    } else {
      slab.for_each_run<kRun, 1>([&](int column, float (&run)[kRun]) {
        logits.project(run, column);
        store_run<Out, false>(out, slab.row, column, run);
      });
    }
  }
};

// `out` has an even number of columns.
struct ResumeSums : StoreSums<float> {
  bool resumes;

  __device__ __forceinline__ void prepare(float (&sums)[kSums], int warp_row, int rows,
                                          int tile) const {
    if (!resumes) return;
    const int lane = threadIdx.x % kWarp, first = tile + lane % 4 * 2;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int64_t row = min(warp_row + 8 * h + lane / 4, rows - 1);
      const float* source = static_cast<const float*>(out.data) + row * out.stride + first;
#pragma unroll
      for (int j = 0; j < kTileColumns / 8; ++j) {
        float2 pair{};
        if (first + 8 * j < int(out.columns))
          pair = *reinterpret_cast<const float2*>(source + 8 * j);
        sums[4 * j + 2 * h] = pair.x, sums[4 * j + 2 * h + 1] = pair.y;
      }
    }
  }
};

// Grid: rows. A block marks one row's ids.
__global__ void mark_allowed_kernel(Allowed allowed, int skew) {
  const int64_t row = blockIdx.x, end = allowed.first_id - skew + int64_t{allowed.words} * 32;
  for (int64_t k = threadIdx.x; k < allowed.per_row; k += blockDim.x) {
    const int64_t id = allowed.ids[row * allowed.per_row + k];
    if (id < allowed.first_id || id >= end) continue;
    const int64_t bit = id - allowed.first_id + skew;
    atomicOr(allowed.bits + row * allowed.words + bit / 32, 1u << bit % 32);
  }
}

}  // namespace

void mark_allowed(const Allowed& allowed, int64_t rows, int skew, Stream stream) {
  if (allowed.ids != nullptr) launch(mark_allowed_kernel, {rows, 128}, stream, allowed, skew);
}

void project(const Projection& projection, const Matrix& logits, const Plan& plan, Stream stream) {
  const LogitMaker maker(projection);
  with_operand_type(projection.hidden.dtype, [&](auto element) {
    launch_product<decltype(element), Depth::kAlongRows, Depth::kAlongRows>(
        projection.hidden, projection.weight, StoreSums<float>{{{}, maker}, logits}, plan, stream);
  });
}

void multiply(const Matrix& a, bool transposed, const Matrix& b, const Matrix& out, bool resume,
              const Plan& plan, Stream stream) {
  constexpr Depth kAlong = Depth::kAlongRows, kAcross = Depth::kAcrossRows;
  with_operand_type(a.dtype, [&](auto element) {
    using T = decltype(element);
    if (out.dtype == Dtype::kFloat32) {
      const ResumeSums epilogue{{{{}, LogitMaker()}, out}, resume};
      transposed ? launch_product<T, kAcross, kAcross>(a, b, epilogue, plan, stream)
                 : launch_product<T, kAlong, kAcross>(a, b, epilogue, plan, stream);
    } else if (transposed && !resume && out.dtype == a.dtype) {
      launch_product<T, kAcross, kAcross>(a, b, StoreSums<T>{{{}, LogitMaker()}, out}, plan,
                                          stream);
    } else {
      throw std::invalid_argument("samebits: only a fresh, transposed product may be narrow");
    }
  });
}

}  // namespace samebits::logprob
