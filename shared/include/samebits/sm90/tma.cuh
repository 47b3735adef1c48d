// TMA: one thread starts a copy between global and shared memory. A load's bytes complete an
// mbarrier.
#pragma once

#include <cuda.h>

#include "samebits/launch.cuh"
#include "samebits/sm90/mbarrier.cuh"

namespace samebits::sm90 {

// A kernel takes it as a `const __grid_constant__` parameter.
using TmaDescriptor = CUtensorMap;

// A box's rows are as wide as the 128-byte swizzle.
constexpr int kBoxColumns = 64;

// Row-major matrices of a 16-bit type. The address and the strides, which count elements, are
// multiples of 16 bytes.
struct TmaTensor {
  void* data;
  int64_t rows, columns, row_stride;
  int64_t batches = 1, batch_stride = 0;
};

// Sizes count elements, and strides bytes. Both start with the innermost dimension. A box spans
// kBoxColumns of it, `box_rows` of the second and `box_depth` of the third.
template <int kRank>
TmaDescriptor encode_tma_descriptor(void* data, const cuuint64_t (&sizes)[kRank],
                                    const cuuint64_t (&stride_bytes)[kRank - 1], int box_rows,
                                    int box_depth = 1) {
  // Fetched through the runtime, so that the extension imports where there is no driver.
  static const auto encode = [] {
    void* function = nullptr;
    const char* name = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#endif
    if (function == nullptr) throw std::runtime_error("samebits: the driver doesn't support TMA");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint32_t box[] = {kBoxColumns, cuuint32_t(box_rows), cuuint32_t(box_depth), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  TmaDescriptor descriptor;
  const CUresult status =
      encode(&descriptor, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, data, sizes, stride_bytes, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("samebits: no TMA descriptor, driver error " + std::to_string(status));
  }
  return descriptor;
}

// Describes copies of `box_rows` x kBoxColumns elements, which arrive with the 128-byte swizzle.
// Elements outside their matrix arrive as zeros. The calling thread must have set its device.
inline TmaDescriptor make_tma_descriptor(const TmaTensor& x, int box_rows) {
  const cuuint64_t row_bytes = x.row_stride * 2;
  const cuuint64_t batch_bytes = x.batches > 1 ? x.batch_stride * 2 : row_bytes;
  return encode_tma_descriptor<3>(
      x.data, {cuuint64_t(x.columns), cuuint64_t(x.rows), cuuint64_t(x.batches)},
      {row_bytes, batch_bytes}, box_rows);
}

constexpr int kMaxRaggedRows = 1 << 30;

// Describes one matrix for `tma_load_ragged`, whose rows end wherever each load says.
//
// A window of kMaxRaggedRows rows slides down the matrix, and TMA zeroes what lies past the window.
// The base address can't move back to the window's start, since TMA faults if it is unmapped. So a
// fourth dimension subtracts that distance, by wrapping around 64 bits.
inline TmaDescriptor make_ragged_tma_descriptor(const TmaTensor& x, int box_rows) {
  const cuuint64_t row_bytes = x.row_stride * 2, ample = 0x7fff0000;
  return encode_tma_descriptor<4>(x.data, {cuuint64_t(x.columns), kMaxRaggedRows, ample, ample},
                                  {row_bytes, row_bytes, (cuuint64_t{1} << 35) - row_bytes},
                                  box_rows);
}

// The same for a matrix at any offset from `data`, such as one head of one batch entry. Two
// dimensions, in steps of 16 and of 2^34 bytes, reach any address. `floating_coord` places a box.
inline TmaDescriptor make_floating_tma_descriptor(void* data, int columns, int64_t row_stride,
                                                  int box_rows) {
  return encode_tma_descriptor<4>(data, {cuuint64_t(columns), kMaxRaggedRows, 1 << 30, 1 << 30},
                                  {cuuint64_t(row_stride) * 2, 16, cuuint64_t{1} << 34}, box_rows);
}

// For `tma_load_4d`: column 0 of a row of the matrix that starts `offset` elements on. Rows from
// `end` on arrive as zeros.
__device__ __forceinline__ int4 floating_coord(int64_t offset, int64_t row_stride, int row,
                                               int end) {
  const uint64_t bytes = 2 * (offset + (end - kMaxRaggedRows) * row_stride);
  return {0, kMaxRaggedRows - end + row, int(bytes / 16 % (1 << 30)), int(bytes >> 34)};
}

// A box's first element. It may lie outside the tensor.
struct TmaCoord {
  int column, row, batch;
};

#define SAMEBITS_TMA_LOAD(suffix, mask, ...)                                               \
  asm volatile(                                                                            \
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" suffix \
      " [%0], [%1, {%2, %3, %4}], [%5]" mask ";" ::"r"(smem_address(target)),              \
      "l"(&descriptor), "r"(at.column), "r"(at.row), "r"(at.batch), __VA_ARGS__            \
      : "memory")

// `target` is aligned to 1024 bytes.
__device__ __forceinline__ void tma_load(void* target, const TmaDescriptor& descriptor, TmaCoord at,
                                         Mbarrier& barrier) {
  SAMEBITS_TMA_LOAD("", "", "r"(smem_address(&barrier)));
}

// The box arrives at the same offset, and counts on the same barrier, in each CTA of `cta_mask`.
__device__ __forceinline__ void tma_load_multicast(void* target, const TmaDescriptor& descriptor,
                                                   TmaCoord at, Mbarrier& barrier,
                                                   uint16_t cta_mask) {
  SAMEBITS_TMA_LOAD(".multicast::cluster", ", %6", "r"(smem_address(&barrier)), "h"(cta_mask));
}

#undef SAMEBITS_TMA_LOAD

// For a descriptor of four dimensions. `at.x` is the innermost coordinate.
__device__ __forceinline__ void tma_load_4d(void* target, const TmaDescriptor& descriptor, int4 at,
                                            Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(smem_address(target)),
      "l"(&descriptor), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(smem_address(&barrier))
      : "memory");
}

// The same for five dimensions, of which the last coordinate is `outermost`.
__device__ __forceinline__ void tma_load_5d(void* target, const TmaDescriptor& descriptor, int4 at,
                                            int outermost, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(smem_address(target)),
      "l"(&descriptor), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(outermost),
      "r"(smem_address(&barrier))
      : "memory");
}

// Rows from `end` on arrive as zeros. A `cta_mask` other than 0 multicasts.
__device__ __forceinline__ void tma_load_ragged(void* target, const TmaDescriptor& descriptor,
                                                int column, int row, int end, Mbarrier& barrier,
                                                uint16_t cta_mask) {
#define SAMEBITS_COPY "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
  asm volatile(
      "{.reg .pred p; setp.eq.u16 p, %7, 0;"
      "@p " SAMEBITS_COPY
      " [%0], [%1, {%2, %3, %4, %5}], [%6];"
      "@!p " SAMEBITS_COPY
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;}" ::"r"(smem_address(target)),
      "l"(&descriptor), "r"(column), "r"(kMaxRaggedRows - end + row), "r"(end), "r"(kMaxRaggedRows),
      "r"(smem_address(&barrier)), "h"(cta_mask)
      : "memory");
#undef SAMEBITS_COPY
}

// Fetches a descriptor ahead of its first copy.
__device__ __forceinline__ void tma_prefetch_descriptor(const TmaDescriptor& descriptor) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&descriptor) : "memory");
}

// Stores a box, but for the elements outside their matrix. `source` is aligned to 1024 bytes, and
// its writers have called fence_proxy_async.
__device__ __forceinline__ void tma_store(const void* source, const TmaDescriptor& descriptor,
                                          TmaCoord at) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
      "cp.async.bulk.commit_group;" ::"l"(&descriptor),
      "r"(smem_address(source)), "r"(at.column), "r"(at.row), "r"(at.batch)
      : "memory");
}

// Waits until all of this thread's stores but the latest kPending have read their source.
template <int kPending>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Copies contiguous bytes, with no descriptor. Addresses and size are multiples of 16.
__device__ __forceinline__ void tma_load_bulk(void* target, const void* source, int bytes,
                                              Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(smem_address(target)),
      "l"(source), "r"(bytes), "r"(smem_address(&barrier))
      : "memory");
}

// Stores contiguous bytes, like `tma_store`. Addresses and size are multiples of 16.
__device__ __forceinline__ void tma_store_bulk(void* target, const void* source, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(target),
      "r"(smem_address(source)), "r"(bytes)
      : "memory");
}

// The same, but adds to the target. The sum repeats only if a counter fixes the order of the adds.
__device__ __forceinline__ void tma_add_bulk(float* target, const float* source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(target),
      "r"(smem_address(source)), "r"(bytes)
      : "memory");
}

// Waits until all of this thread's stores have reached their target.
__device__ __forceinline__ void tma_store_wait_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

}  // namespace samebits::sm90
