// Thin wrappers of Hopper's asynchronous instructions. Shared memory is named by 32-bit addresses.
#pragma once

#include <cuda.h>

#include "linear.h"
#include "samebits/launch.cuh"

namespace samebits::logprob {

// Every copy moves a square box, whose rows are the 128 bytes that the swizzle spans.
constexpr int kBox = 64, kBoxBytes = kBox * kBox * 2;

// Elements outside the matrix arrive as zeros.
inline CUtensorMap box_map(const Matrix& matrix) {
  // Fetched through the runtime, so that the extension imports where there is no driver.
  static const auto encode = [] {
    void* function = nullptr;
    const char* name = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#endif
    if (function == nullptr) throw std::runtime_error("samebits: the driver has no tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows)};
  const cuuint64_t row_bytes[] = {cuuint64_t(matrix.stride) * 2};
  const cuuint32_t box[] = {kBox, kBox}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, matrix.data, sizes, row_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("samebits: no tensor map, driver error " + std::to_string(status));
  }
  return map;
}

struct Barrier {
  uint32_t address;

  __device__ __forceinline__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }

  __device__ __forceinline__ void expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Arrives at this barrier's twin in a block of the cluster.
  __device__ __forceinline__ void arrive_in(int block) const {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }

  __device__ __forceinline__ void wait(int parity) const {
    int done;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          "  selp.b32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(address), "r"(parity)
          : "memory");
    } while (!done);
  }
};

// Makes the barriers of every block in the cluster ready for use.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// With `to_pair`, the box and its bytes arrive in both blocks of the cluster.
__device__ __forceinline__ void load_box(uint32_t target, const CUtensorMap& map, int column,
                                         int row, Barrier barrier, bool to_pair) {
#define SAMEBITS_LOAD "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
  if (to_pair) {
    asm volatile(SAMEBITS_LOAD ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
                 "l"(&map), "r"(column), "r"(row), "r"(barrier.address), "h"(uint16_t{3})
                 : "memory");
  } else {
    asm volatile(SAMEBITS_LOAD " [%0], [%1, {%2, %3}], [%4];" ::"r"(target), "l"(&map), "r"(column),
                 "r"(row), "r"(barrier.address)
                 : "memory");
  }
#undef SAMEBITS_LOAD
}

// Whether k runs along an operand's rows in memory, or from one row to the next.
enum class Depth { kAlongRows, kAcrossRows };

// Describes the `step`-th 16 values of k in consecutive boxes.
template <Depth D>
__device__ __forceinline__ uint64_t describe(uint32_t boxes, int step) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRows = uint64_t{1024 / 16} << 32;
  constexpr uint32_t kNextBox = (D == Depth::kAlongRows ? 1 : kBoxBytes / 16) << 16;
  constexpr int kStepBytes = D == Depth::kAlongRows ? 16 * 2 : 16 * kBox * 2;
  // In a cluster, the high bits of an address name the block.
  return kSwizzle128 | kEightRows | ((kNextBox | (boxes & 0x3ffff) / 16) + step * kStepBytes / 16);
}

// A warpgroup's 64 x 256 sums. For lane 4g + q of warp w, sums[4j + 2h + b] lies in row
// 16w + 8h + g and column 8j + 2q + b.
constexpr int kSums = 128;

#define SAMEBITS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SAMEBITS_16(i) SAMEBITS_4(i), SAMEBITS_4(i + 4), SAMEBITS_4(i + 8), SAMEBITS_4(i + 12)
#define SAMEBITS_64(i) SAMEBITS_16(i), SAMEBITS_16(i + 16), SAMEBITS_16(i + 32), SAMEBITS_16(i + 48)
#define SAMEBITS_TEN(t) \
  "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define SAMEBITS_WGMMA(type) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {"               \
               SAMEBITS_TEN() SAMEBITS_TEN(1) SAMEBITS_TEN(2) SAMEBITS_TEN(3) SAMEBITS_TEN(4)  \
               SAMEBITS_TEN(5) SAMEBITS_TEN(6) SAMEBITS_TEN(7) SAMEBITS_TEN(8) SAMEBITS_TEN(9) \
               SAMEBITS_TEN(10) SAMEBITS_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127},"   \
               "%128, %129, 1, 1, 1, %130, %131;"                                              \
               : SAMEBITS_64(0), SAMEBITS_64(64)                                               \
               : "l"(a), "l"(b), "n"(int(A)), "n"(int(B)))

// Starts `sums += a b`.
template <typename T, Depth A, Depth B>
__device__ __forceinline__ void wgmma(float (&sums)[kSums], uint64_t a, uint64_t b) {
  if constexpr (std::is_same_v<T, __half>) {
    SAMEBITS_WGMMA("f16");
  } else {
    SAMEBITS_WGMMA("bf16");
  }
}

// Keeps the compiler from moving the sums' first values in among the wgmmas.
__device__ __forceinline__ void pin(float (&sums)[kSums]) {
  asm volatile("" : SAMEBITS_64(0), SAMEBITS_64(64)::"memory");
}

__device__ __forceinline__ void begin_wgmmas() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Closes a batch, and waits for the one before it.
__device__ __forceinline__ void end_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// Naming the sums keeps the compiler from reading them earlier.
__device__ __forceinline__ void await_sums(float (&sums)[kSums]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : SAMEBITS_64(0), SAMEBITS_64(64)::"memory");
}

#undef SAMEBITS_WGMMA
#undef SAMEBITS_TEN
#undef SAMEBITS_64
#undef SAMEBITS_16
#undef SAMEBITS_4

}  // namespace samebits::logprob
