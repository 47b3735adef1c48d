// Products that TMA can't feed. Threads load single elements, at any strides, one block of k ahead.
#include "epilogue.cuh"

namespace samebits::matmul {
namespace {

// A thread's share of kExtent values of m or n by kDepth of k. Neighbouring threads follow k if
// that is contiguous, and else m or n.
template <typename Element, int kExtent, int kDepth, int kThreads>
class Loader {
  static_assert(kThreads % kExtent == 0 && kThreads % kDepth == 0);
  static constexpr int kCount = kExtent * kDepth / kThreads;

 public:
  __device__ Loader(const Operand& x, int batch, Range mn) : x_(x), extent_(mn.stop - mn.start) {
    const bool along_k = x.k_stride == 1;
    mn_ = along_k ? threadIdx.x / kDepth : threadIdx.x % kExtent;
    k_ = along_k ? threadIdx.x % kDepth : threadIdx.x / kExtent;
    mn_step_ = along_k ? kThreads / kDepth : 0;
    k_step_ = along_k ? 0 : kThreads / kExtent;
    first_ = static_cast<const Element*>(x.data) + batch * x.group_stride +
             (mn.start + mn_) * x.mn_stride;
  }

  // Elements outside the tile, or from `k_stop` on, are `fill`.
  __device__ __forceinline__ void load(int k, int k_stop, Element fill) {
    const Element* source = first_ + (k + k_) * x_.k_stride;
    const int64_t step = mn_step_ * x_.mn_stride + k_step_ * x_.k_stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i, source += step) {
      const bool inside = mn_ + i * mn_step_ < extent_ && k + k_ + i * k_step_ < k_stop;
      values_[i] = inside ? *source : fill;
    }
  }

  // Calls `body(mn, k, value)` for each element of the latest load.
  template <typename Body>
  __device__ __forceinline__ void for_each(Body&& body) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) body(mn_ + i * mn_step_, k_ + i * k_step_, values_[i]);
  }

 private:
  const Operand& x_;
  const Element* first_;
  int extent_, mn_, k_, mn_step_, k_step_;
  Element values_[kCount];
};

constexpr int kTile = 64, kThreads = 256;

struct alignas(1024) SwizzledTile {
  uint16_t values[kTile][sm90::kBlockK];

  // With the 128-byte swizzle, as TMA would write it.
  __device__ __forceinline__ void operator()(unsigned mn, unsigned k, uint16_t value) {
    values[mn][k ^ (mn % 8 * 8)] = value;
  }
};

struct Stage {
  SwizzledTile a, b;
};

// Grid: persistent. A CTA computes 64 x 64 tiles, and each of its two warpgroups has half of the
// columns. The wgmmas and the zeros that pad k are the TMA kernel's, and so are the bits.
template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    strided_kernel(const __grid_constant__ Product product, const __grid_constant__ Plan plan) {
  using sm90::Major;
  constexpr int kHalf = kTile / 2;
  auto& stage = sm90::shared_storage<Stage>();
  const int warp = sm90::warp_uniform(threadIdx.x / kWarp);
  const int first_column = warp / sm90::kWarpgroupWarps * kHalf;
  Scheduler<kTile, kTile> scheduler(product, plan);
  for (Work work; scheduler.next(work);) {
    using TileLoader = Loader<uint16_t, kTile, sm90::kBlockK, kThreads>;
    TileLoader a(product.a, 0, work.rows);
    TileLoader b(product.b, b_batch(product, work), {work.column, product.n});
    const int k_start = sm90::warp_uniform(work.k.start), k_stop = sm90::warp_uniform(work.k.stop);
    a.load(k_start, k_stop, 0), b.load(k_start, k_stop, 0);
    sm90::Accumulator<kHalf> acc = {};
#pragma unroll 1
    for (int k = k_start; k < k_stop; k += sm90::kBlockK) {
      a.for_each(stage.a), b.for_each(stage.b);
      sm90::fence_proxy_async();
      __syncthreads();
      a.load(k + sm90::kBlockK, k_stop, 0), b.load(k + sm90::kBlockK, k_stop, 0);
      sm90::warpgroup_arrive(acc);
#pragma unroll
      for (int step = 0; step < sm90::kBlockK / sm90::kWgmmaK; ++step) {
        sm90::wgmma<T, Major::K, Major::K>(
            acc, sm90::make_tile_desc<Major::K>(stage.a.values, step),
            sm90::make_tile_desc<Major::K>(stage.b.values[first_column], step));
      }
      sm90::warpgroup_commit_batch();
      sm90::warpgroup_wait<0>(acc);
      __syncthreads();
    }
    work.column += first_column;
    Bias<T, kHalf>(product, work).add_to(acc, product, work);
    const int row = work.rows.start + warp % sm90::kWarpgroupWarps * sm90::kWarpRows;
    store_directly<T>(acc, product, work, row);
  }
}

constexpr int kSide = 16;  // of the square of threads

// Grid: persistent. A CTA computes square tiles, of which a thread has kEach x kEach sums. Each is
// one chain of FMAs.
template <int kEach>
__global__ void __launch_bounds__(kThreads, 2)
    float32_kernel(const __grid_constant__ Product product, const __grid_constant__ Plan plan) {
  constexpr int kExtent = kSide * kEach, kDepth = kEach == 1 ? 128 : 16;
  __shared__ __align__(16) float tile_a[kExtent][kDepth + 4], tile_b[kExtent][kDepth + 4];
  const int own_row = threadIdx.x / kSide, own_column = threadIdx.x % kSide;
  Scheduler<kExtent, kExtent> scheduler(product, plan);
  for (Work work; scheduler.next(work);) {
    using TileLoader = Loader<float, kExtent, kDepth, kThreads>;
    TileLoader a(product.a, 0, work.rows);
    TileLoader b(product.b, b_batch(product, work), {work.column, product.n});
    // Padding adds -0, which changes no sum, so the tiles may pad k to different lengths.
    const auto load = [&](int k) { a.load(k, work.k.stop, -0.0f), b.load(k, work.k.stop, 0.0f); };
    load(work.k.start);
    float acc[kEach][kEach] = {};
#pragma unroll 1
    for (int k = work.k.start; k < work.k.stop; k += kDepth) {
      a.for_each([&](int m, int at, float value) { tile_a[m][at] = value; });
      b.for_each([&](int n, int at, float value) { tile_b[n][at] = value; });
      __syncthreads();
      load(k + kDepth);
#pragma unroll(8 / kEach)
      for (int at = 0; at < kDepth; at += 4) {
        unrolled<kEach * kEach>([&](int index) {
          const int i = index / kEach, j = index % kEach;
          const auto x = reinterpret_cast<const float4&>(tile_a[own_row + kSide * i][at]);
          const auto y = reinterpret_cast<const float4&>(tile_b[own_column + kSide * j][at]);
          acc[i][j] = fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, fmaf(x.x, y.x, acc[i][j]))));
        });
      }
      __syncthreads();
    }
    unrolled<kEach * kEach>([&](int index) {
      const int i = index / kEach, j = index % kEach;
      const int row = work.rows.start + own_row + kSide * i;
      const int column = work.column + own_column + kSide * j;
      if (row >= work.rows.stop || column >= product.n) return;
      if (has_bias(product, work)) {
        acc[i][j] +=
            static_cast<const float*>(product.bias)[int64_t{work.group} * product.n + column];
      }
      const int64_t out_row = int64_t{out_batch(product, work)} * product.m + row;
      static_cast<float*>(product.out)[out_row * product.n + column] = acc[i][j];
    });
  }
}

}  // namespace

void multiply_strided(const Product& product, const Plan& plan, Stream stream) {
  const bool small = product.dtype == Dtype::kFloat32 && plan.block_m == kSide;
  const int tile = small ? kSide : kTile;
  if (plan.block_m != tile || plan.block_n != tile || plan.cluster_size != 1) {
    throw std::invalid_argument("samebits: no strided kernel has this dtype and tile");
  }
  check_plan(product, plan);
  with_float_type(product.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<T, float>) {
      launch(small ? float32_kernel<1> : float32_kernel<kTile / kSide>, {plan.clusters, kThreads},
             stream, product, plan);
    } else {
      launch(strided_kernel<T>, {plan.clusters, kThreads, sizeof(Stage)}, stream, product, plan);
    }
  });
}

}  // namespace samebits::matmul
