// The shared GEMM under several configs and schedulers, for test_gemm.py.
#include "samebits/sm90/gemm.cuh"
#include "samebits/sm90/tile_scheduler.cuh"

using namespace samebits;
using namespace samebits::sm90;

struct Problem {
  TmaTensor a, b;
  float* out;  // contiguous, [m, n] or one such for each group
  const int* offsets;
  int m, n, k, groups, cluster_size;
};

// Stores the accumulator straight from its registers.
template <typename Rows>
struct Store : EpilogueBase {
  Problem problem;

  template <int kRegisters, typename Work>
  __device__ void store(const float (&acc)[kRegisters], const Work& work, int m, int n, State&,
                        Storage&) const {
    const int lane = threadIdx.x % kWarp;
    float* out = problem.out + Rows::matrix(work) * problem.m * problem.n;
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) {
      const int row = m + i / 2 % 2 * 8 + lane / 4, column = n + i / 4 * 8 + lane % 4 * 2 + i % 2;
      if (row < Rows::end(work, problem) && column < problem.n) {
        out[row * problem.n + column] = acc[i];
      }
    }
  }
};

struct AllRows {
  template <typename Work>
  static __device__ int matrix(const Work&) {
    return 0;
  }
  template <typename Work>
  static __device__ int end(const Work&, const Problem& problem) {
    return problem.m;
  }
};

template <typename Config>
void dense(const Problem& p) {
  // Few clusters, so that each goes round its ring of stages many times.
  DenseScheduler<Config::kBlockM, Config::kBlockN> scheduler{3, p.cluster_size, 2, 2};
  scheduler.m_blocks = ceil_div(p.m, Config::kBlockM * p.cluster_size);
  scheduler.n_end = p.n;
  scheduler.k_blocks = ceil_div(p.k, kBlockK);
  launch_gemm<Config>(p.a, p.b, scheduler, Store<AllRows>{{}, p}, {});
}

// A CTA for each group. The offsets cut A's rows, and each group has its own B; or they cut k, and
// each group has its own output.
template <typename Config, bool kCutsK>
struct GroupedScheduler {
  static constexpr int cluster_size = 1;
  int clusters;
  Problem problem;

  struct Work {
    int m, begin, end;
  };

  static __device__ int matrix(const Work&) { return kCutsK ? blockIdx.x : 0; }
  static __device__ int end(const Work& work, const Problem& p) { return kCutsK ? p.m : work.end; }

  template <typename Body>
  __device__ void for_each_work(Body&& body) const {
    Work work{0, problem.offsets[blockIdx.x], problem.offsets[blockIdx.x + 1]};
    for (work.m = kCutsK ? 0 : work.begin; work.m < end(work, problem); work.m += Config::kBlockM) {
      body(work);
    }
  }

  template <typename Body>
  __device__ void for_each_tile(const Work& work, Body&& body) const {
    const int length = kCutsK ? work.end - work.begin : problem.k;
    const int k = problem.k - length, k_blocks = max(int(ceil_div(length, kBlockK)), 1);
    for (int n = 0; n < problem.n; n += Config::kBlockN) {
      body(Tile{{work.m, k, kCutsK ? work.end : 0},
                {n, k, kCutsK ? work.end : int(blockIdx.x)},
                k_blocks});
    }
  }
};

// Batch `end` is the window of rows that ends before row `end`, so TMA reads zeros from there on.
TmaTensor sliding_windows(const TmaTensor& x) {
  char* before = static_cast<char*>(x.data) - x.rows * x.row_stride * 2;
  return {before, x.rows, x.columns, x.row_stride, x.rows + 1, x.row_stride};
}

template <typename Config, bool kCutsK>
void grouped(const Problem& p) {
  using Scheduler = GroupedScheduler<Config, kCutsK>;
  launch_gemm<Config>(kCutsK ? sliding_windows(p.a) : p.a, kCutsK ? sliding_windows(p.b) : p.b,
                      Scheduler{p.groups, p}, Store<Scheduler>{{}, p}, {});
}

#define EXPORT(name, ...)                       \
  extern "C" int name(const Problem* problem) { \
    __VA_ARGS__(*problem);                      \
    return cudaDeviceSynchronize();             \
  }

using Bf16 = __nv_bfloat16;
constexpr Major K = Major::K, MN = Major::MN;

EXPORT(bf16_128x256, dense<GemmConfig<Bf16, K, K, 128, 256, 4>>)
EXPORT(bf16_64x8, dense<GemmConfig<Bf16, K, K, 64, 8, 13>>)
EXPORT(bf16_64x16, dense<GemmConfig<Bf16, MN, K, 64, 16, 7>>)
EXPORT(bf16_128x72, dense<GemmConfig<Bf16, K, K, 128, 72, 2, 1>>)
EXPORT(bf16_192x192, dense<GemmConfig<Bf16, K, MN, 192, 192, 3>>)
EXPORT(bf16_256x128, dense<GemmConfig<Bf16, MN, MN, 256, 128, 4, 2>>)
EXPORT(fp16_128x256, dense<GemmConfig<__half, K, K, 128, 256, 4>>)
EXPORT(fp16_64x24, dense<GemmConfig<__half, K, K, 64, 24, 5>>)
EXPORT(bf16_grouped_rows, grouped<GemmConfig<Bf16, K, K, 64, 128, 5>, false>)
EXPORT(bf16_grouped_k, grouped<GemmConfig<Bf16, MN, MN, 128, 128, 5>, true>)
