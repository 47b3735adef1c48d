// The one matrix product behind the head. Each sum has one accumulator, and k ascends, so no bit
// depends on the tile or block that computes it.
//
// It is bound by the tensor cores. A block keeps a 128 x 256 tile in the registers of two
// warpgroups, which one thread of a third feeds through a ring of stages. The two blocks of a
// cluster take neighbouring rows and share each load of b.
#pragma once

#include <algorithm>

#include "slab.cuh"

namespace samebits::logprob {

constexpr int kTileRows = 128, kTileColumns = 256, kStages = 4;
constexpr int kWarpgroup = 128, kMathWarps = 8, kProductThreads = kMathWarps * kWarp + kWarpgroup;
constexpr int kBoxesOfA = kTileRows / kBox, kBoxesOfB = kTileColumns / kBox;
constexpr int kStageBytes = (kBoxesOfA + kBoxesOfB) * kBoxBytes;
constexpr int kSlabsAt = kStages * kStageBytes, kBarriersAt = kSlabsAt + kMathWarps * kSlabBytes;
constexpr int kSharedBytes = kBarriersAt + 2 * kStages * 8;

// A cluster's job: a band's rows, and every `splits`-th tile of columns. Jobs that run together
// lie in one band, which then stays in L2.
struct Schedule {
  Plan plan;
  int rows, first_column, end_column, steps;  // the first column may be negative
  int row_units;                              // of one cluster's rows

  struct Job {
    int row, split;
  };

  template <typename Body>
  __device__ __forceinline__ void for_each_job(Body&& body) const {
    const int cluster = blockIdx.x / plan.cluster_size, block = blockIdx.x % plan.cluster_size;
#pragma unroll 1
    for (int job = cluster; job < row_units * plan.splits; job += plan.clusters) {
      const int first_unit = job / (plan.band * plan.splits) * plan.band;
      const int height = min(plan.band, row_units - first_unit);
      const int within = job - first_unit * plan.splits, unit = first_unit + within % height;
      body(Job{(unit * plan.cluster_size + block) * kTileRows, within / height});
    }
  }

  template <typename Body>
  __device__ __forceinline__ void for_each_tile(Job job, Body&& body) const {
#pragma unroll 1
    for (int column = first_column + job.split * kTileColumns; column < end_column;
         column += plan.splits * kTileColumns) {
      body(column);
    }
  }
};

// A position in the ring of stages.
struct Ring {
  uint32_t shared;
  uint32_t count = 0;

  __device__ int stage() const { return count % kStages; }
  __device__ int parity() const { return count / kStages % 2; }
  __device__ uint32_t a() const { return shared + stage() * kStageBytes; }
  __device__ uint32_t b() const { return a() + kBoxesOfA * kBoxBytes; }
  __device__ Barrier full() const { return {shared + kBarriersAt + 16 * stage()}; }
  __device__ Barrier empty() const { return {full().address + 8}; }
  __device__ Ring previous() const { return {shared, count - 1}; }
};

template <Depth D>
__device__ __forceinline__ void load_operand(uint32_t target, const CUtensorMap& map, int index,
                                             int k, Barrier barrier, bool to_pair) {
  const bool along = D == Depth::kAlongRows;
  load_box(target, map, along ? k : index, along ? index : k, barrier, to_pair);
}

template <Depth A, Depth B>
__device__ __forceinline__ void feed(const CUtensorMap& a, const CUtensorMap& b,
                                     const Schedule& schedule, Ring ring) {
  const int blocks = schedule.plan.cluster_size, block = blockIdx.x % blocks;
  schedule.for_each_job([&](Schedule::Job job) {
    schedule.for_each_tile(job, [&](int column) {
#pragma unroll 1
      for (int k = 0; k < schedule.steps * kBox; k += kBox, ++ring.count) {
        ring.empty().wait(ring.parity() ^ 1);
        ring.full().expect(kStageBytes);
#pragma unroll 1
        for (int box = block; box < kBoxesOfB; box += blocks) {
          load_operand<B>(ring.b() + box * kBoxBytes, b, column + box * kBox, k, ring.full(),
                          blocks > 1);
        }
#pragma unroll
        for (int box = 0; box < kBoxesOfA; ++box) {
          load_operand<A>(ring.a() + box * kBoxBytes, a, job.row + box * kBox, k, ring.full(),
                          false);
        }
      }
    });
  });
  // The block must outlive its partner's arrivals.
  for (int stage = 0; stage < kStages; ++stage, ++ring.count) ring.empty().wait(ring.parity() ^ 1);
}

template <typename T, Depth A, Depth B>
__device__ __forceinline__ void multiply_tile(float (&sums)[kSums], int warpgroup,
                                              const Schedule& schedule, Ring& ring) {
  const int lane = threadIdx.x % kWarp;
  const bool releases = lane < schedule.plan.cluster_size;
  int step = 0;
  pin(sums);
#pragma unroll 1
  do {  // a loop that might not run would make ptxas serialise the wgmmas
    ring.full().wait(ring.parity());
    begin_wgmmas();
#pragma unroll
    for (int i = 0; i < kBox / 16; ++i) {
      wgmma<T, A, B>(sums, describe<A>(ring.a() + warpgroup * kBoxBytes, i),
                     describe<B>(ring.b(), i));
    }
    end_wgmmas();
    if (step > 0 && releases) ring.previous().empty().arrive_in(lane);
    ++ring.count;
  } while (++step < schedule.steps);
  await_sums(sums);
  if (releases) ring.previous().empty().arrive_in(lane);
}

// An epilogue has these members. Two neighbouring threads share each row.
//   prepare(sums, warp_row, rows, tile)  may prefetch, or load the accumulators, which are 0
//   begin(row)                           returns the thread's State for a job
//   take(state, slab)                    consumes the thread's half of its row of a slab
//   end(state, row, split)
struct PlainEpilogue {
  struct State {};
  __device__ void prepare(float (&)[kSums], int, int, int) const {}
  __device__ State begin(int) const { return {}; }
  template <typename AnyState>
  __device__ void end(AnyState&, int, int) const {}
};

template <typename T, Depth A, Depth B, typename Epilogue>
__device__ __forceinline__ void compute(const Schedule& schedule, const Epilogue& epilogue,
                                        char* shared, int warp, Ring ring) {
  schedule.for_each_job([&](Schedule::Job job) {
    const int warp_row = job.row + warp * kSlabRows;
    Slab slab{shared + kSlabsAt + warp * kSlabBytes, warp_row + Slab::own_row()};
    auto state = epilogue.begin(min(slab.row, schedule.rows - 1));
    schedule.for_each_tile(job, [&](int tile) {
      float sums[kSums] = {};
      epilogue.prepare(sums, warp_row, schedule.rows, tile);
      multiply_tile<T, A, B>(sums, warp / 4, schedule, ring);
      if (warp_row >= schedule.rows) return;
      slab.put<0>(sums);  // outside the loop, so that the epilogue may have these registers
#pragma unroll 1
      for (int index = 0; index < kTileColumns / kSlabColumns; ++index) {
        __syncwarp();
        slab.column = tile + index * kSlabColumns;
        if (slab.row < schedule.rows) epilogue.take(state, slab);
        __syncwarp();
        if (index == 0) slab.put<1>(sums);
        if (index == 1) slab.put<2>(sums);
        if (index == 2) slab.put<3>(sums);
      }
    });
    if (slab.row < schedule.rows) epilogue.end(state, slab.row, job.split);
    __syncwarp();
  });
}

// Grid: the plan's clusters, which stay for all their jobs.
template <typename T, Depth A, Depth B, typename Epilogue>
__global__ void __launch_bounds__(kProductThreads, 1)
    product_kernel(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,
                   const __grid_constant__ Schedule schedule,
                   const __grid_constant__ Epilogue epilogue) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{static_cast<uint32_t>(__cvta_generic_to_shared(shared))};
  if (threadIdx.x < kStages) {
    const Ring mine{ring.shared, threadIdx.x};
    mine.full().init(1);
    mine.empty().init(kMathWarps * schedule.plan.cluster_size);
  }
  publish_barriers();

  // The shuffle tells the compiler that this is the same across the warp.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (warp >= kMathWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == kMathWarps * kWarp) feed<A, B>(a, b, schedule, ring);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    compute<T, A, B>(schedule, epilogue, shared, warp, ring);
  }
}

// Calls `body(T{})` with the operands' type.
template <typename Body>
void with_operand_type(Dtype dtype, Body&& body) {
  if (dtype == Dtype::kBFloat16) return body(__nv_bfloat16{});
  if (dtype == Dtype::kFloat16) return body(__half{});
  throw std::invalid_argument("samebits: expected bfloat16 or float16");
}

// The tiles start `skew` columns before b's first.
template <typename T, Depth A, Depth B, typename Epilogue>
void launch_product(const Matrix& a, const Matrix& b, const Epilogue& epilogue, const Plan& plan,
                    Stream stream, int skew = 0) {
  const int64_t rows = A == Depth::kAlongRows ? a.rows : a.columns;
  const int64_t depth = A == Depth::kAlongRows ? a.columns : a.rows;
  const int64_t columns = B == Depth::kAlongRows ? b.rows : b.columns;
  if (std::max({rows, depth, columns}) > INT_MAX / 2) {
    throw std::length_error("samebits: a matrix has a size above 2^30");
  }
  const Schedule schedule{plan,
                          int(rows),
                          -skew,
                          int(columns),
                          int(ceil_div(depth, kBox)),
                          int(ceil_div(rows, kTileRows * plan.cluster_size))};
  check(cudaSetDevice(stream.device));  // tensor maps need a context
  const Grid grid{plan.clusters * plan.cluster_size, kProductThreads, kSharedBytes,
                  plan.cluster_size};
  launch(product_kernel<T, A, B, Epilogue>, grid, stream, box_map(a), box_map(b), schedule,
         epilogue);
}

}  // namespace samebits::logprob
