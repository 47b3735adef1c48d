// A stable sort of the choices by bucket, and the copy of each token to its choices' rows. A
// choice's bucket is its expert, or `num_experts` if that is out of range. A sort key is the
// bucket above the choice's index, so a choice's place is the number of smaller keys.
#include "elements.cuh"
#include "moe.h"

namespace samebits::moe {
namespace {

constexpr int kIndexBits = 12;
static_assert(kMostChoicesInOneKernel <= 1 << kIndexBits && kChunk == kThreads);

struct Choices {
  Rows experts;
  int num_experts, count;

  __device__ __forceinline__ int token(int choice) const {
    return unsigned(choice) / unsigned(experts.width);
  }

  __device__ __forceinline__ int bucket(int choice) const {
    const int row = token(choice);
    const int64_t id = load_integer(experts, row, choice - row * int(experts.width));
    return id >= 0 && id < num_experts ? id : num_experts;
  }
};

// A warp's copy of a row. The first vectors are loaded before their target is known. `Streaming`
// stores leave L2 first, which suits more rows than it holds.
template <typename T, bool Aligned, bool Streaming>
struct RowCopy {
  static constexpr int kVectors = sizeof(T) == 2 && Aligned ? 8 : 4;
  Row source;
  int width;
  RowVector<Aligned> vectors[kVectors];

  __device__ __forceinline__ RowCopy(const Rows& x, int token)
      : source(row_at(row_start<T>(x, token))), width(x.width) {
    load(0);
  }

  template <typename Body>
  __device__ __forceinline__ void each_vector(int first, Body&& body) {
    unrolled<kVectors>([&](int v) {
      const int column = first + v * kWarpColumns + lane_index() * kRowVector;
      if (column < width) body(vectors[v], column);
    });
  }

  __device__ __forceinline__ void load(int first) {
    each_vector(first, [&](auto& vector, int column) { vector.load(source, column, width); });
  }

  __device__ __forceinline__ void finish(const Dispatched& out, int choice, int row, bool dropped) {
    if (lane_index() == 0) out.order[choice] = dropped ? ~row : row;
    const Row target = row_at(static_cast<T*>(out.rows) + int64_t{row} * width);
    for (int first = 0; first < width; first += kVectors * kWarpColumns) {
      if (first > 0 && !dropped) load(first);
      each_vector(first, [&](auto& vector, int column) {
        if (dropped) vector = {};
        if constexpr (Streaming && Aligned && sizeof(T) == 2) {
          const uint32_t* words = vector.words;
          __stcs(reinterpret_cast<uint4*>(target.at(column)),
                 {words[0], words[1], words[2], words[3]});
        } else {
          vector.store(target, column, width);
        }
      });
    }
  }
};

// Grid: a warp for each choice, then one for each offset. Every block reads all the keys.
template <typename T, bool Aligned>
__global__ void __launch_bounds__(kThreads)
    dispatch_few_kernel(Rows x, Choices choices, Dispatched out) {
  __shared__ int keys[kMostChoicesInOneKernel];
  const int choice = warp_index(), offset = choice - choices.count;
  RowCopy<T, Aligned, false> copy(x, offset < 0 ? choices.token(choice) : 0);
#pragma unroll 4
  for (int i = threadIdx.x; i < choices.count; i += kThreads) {
    keys[i] = choices.bucket(i) << kIndexBits | i;
  }
  __syncthreads();
  if (offset > choices.num_experts) return;

  const int key = offset < 0 ? keys[choice] : offset << kIndexBits;
  int smaller = 0;
#pragma unroll 8
  for (int i = lane_index(); i < choices.count; i += kWarp) smaller += keys[i] < key;
  smaller = __reduce_add_sync(kAllLanes, smaller);
  if (offset < 0) {
    copy.finish(out, choice, smaller, key >> kIndexBits == choices.num_experts);
  } else if (lane_index() == 0) {
    out.offsets[offset] = smaller;
  }
}

// A bitonic sort of one key a thread. Thread i gets the i-th smallest.
__device__ __forceinline__ int block_sort(int key) {
  __shared__ int exchanged[kChunk];
#pragma unroll
  for (int run = 2; run <= kChunk; run *= 2) {
#pragma unroll
    for (int distance = run / 2; distance > 0; distance /= 2) {
      int other;
      if (distance < kWarp) {
        other = __shfl_xor_sync(kAllLanes, key, distance);
      } else {
        __syncthreads();
        exchanged[threadIdx.x] = key;
        __syncthreads();
        other = exchanged[threadIdx.x ^ distance];
      }
      key = !(threadIdx.x & run) == !(threadIdx.x & distance) ? min(key, other) : max(key, other);
    }
  }
  return key;
}

// Device memory is idle during the sort, so the copy's first rows can be on their way to L2.
template <typename T>
__device__ __forceinline__ void prefetch_first_rows(const Rows& x) {
  constexpr int kLines = 1 << 16, kPerLine = 128 / sizeof(T);
  const unsigned line = blockIdx.x * blockDim.x + threadIdx.x,
                 per_row = ceil_div(x.width, kPerLine);
  if (line >= kLines || line / per_row >= x.count) return;
  prefetch_to_l2(row_start<T>(x, line / per_row) + line % per_row * kPerLine);
}

// Grid: a block for each chunk, with a thread for each choice. It leaves each choice's place in
// the sorted chunk in `places`, and fills the chunk's column of `below`.
template <typename T>
__global__ void __launch_bounds__(kChunk)
    sort_chunks_kernel(Rows x, Choices choices, int* places, int* below) {
  __shared__ int sorted[kChunk];
  const int first = blockIdx.x * kChunk, choice = first + threadIdx.x;
  const int bucket = choice < choices.count ? choices.bucket(choice) : choices.num_experts + 1;
  prefetch_first_rows<T>(x);
  const int key = block_sort(bucket << kIndexBits | threadIdx.x), source = first + key % kChunk;
  sorted[threadIdx.x] = key >> kIndexBits;
  if (source < choices.count) places[source] = threadIdx.x;
  __syncthreads();
  for (int bound = threadIdx.x; bound < choices.num_experts + 2; bound += kChunk) {
    int lower = 0;
#pragma unroll
    for (int step = kChunk / 2; step > 0; step /= 2) {
      if (sorted[lower + step - 1] < bound) lower += step;
    }
    below[int64_t{bound} * gridDim.x + blockIdx.x] = lower + (sorted[lower] < bound);
  }
}

// Grid: a block for each bucket. A thread takes a run of chunks.
__global__ void __launch_bounds__(kThreads)
    scan_chunks_kernel(SortTables tables, int chunks, int* offsets) {
  __shared__ int warp_lower[kWarps], warp_own[kWarps];
  const int* below = tables.below + int64_t{blockIdx.x} * chunks;
  const int* through = below + chunks;
  const int run = ceil_div(chunks, kThreads), warp = threadIdx.x / kWarp;
  const int first = threadIdx.x * run, end = min(first + run, chunks);
  int lower = 0, own = 0;
  for (int c = first; c < end; ++c) lower += below[c], own += through[c] - below[c];

  int own_so_far = own;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, own_so_far, distance);
    if (lane_index() >= distance) own_so_far += earlier;
  }
  lower = __reduce_add_sync(kAllLanes, lower);
  if (lane_index() == kWarp - 1) warp_lower[warp] = lower, warp_own[warp] = own_so_far;
  __syncthreads();

  int row = own_so_far - own;
  unrolled<kWarps>([&](int w) { row += warp_lower[w] + (w < warp ? warp_own[w] : 0); });
  if (threadIdx.x == 0) offsets[blockIdx.x] = row;
  for (int c = first; c < end; ++c) {
    tables.shifts[int64_t{blockIdx.x} * chunks + c] = row - below[c];
    row += through[c] - below[c];
  }
}

// Grid: a warp for each choice. `out.order` comes holding the places in the sorted chunks.
template <typename T, bool Aligned>
__global__ void __launch_bounds__(kThreads)
    copy_rows_kernel(Rows x, Choices choices, const int* shifts, int chunks, Dispatched out) {
  if (warp_index() >= choices.count) return;
  const int choice = warp_index();
  const int place = lane_index() == 0 ? out.order[choice] : 0;  // by the lane that overwrites it
  const int bucket = choices.bucket(choice);
  RowCopy<T, Aligned, true> copy(x, choices.token(choice));
  const int shift = shifts[int64_t{bucket} * chunks + choice / kChunk];
  copy.finish(out, choice, shift + __shfl_sync(kAllLanes, place, 0), bucket == choices.num_experts);
}

}  // namespace

void dispatch(const Rows& x, const Rows& experts, int num_experts, const SortTables& tables,
              const Dispatched& out, Stream stream) {
  const Choices choices{experts, num_experts, static_cast<int>(experts.count * experts.width)};
  const int chunks = ceil_div(choices.count, kChunk);
  with_row_format(x, Rows{}, [&](auto element, auto aligned) {
    using T = decltype(element);
    if (tables.below == nullptr) {
      const Grid grid{ceil_div(choices.count + num_experts + 1, kWarps), kThreads};
      return launch(dispatch_few_kernel<T, aligned>, grid, stream, x, choices, out);
    }
    launch(sort_chunks_kernel<T>, {chunks, kChunk}, stream, x, choices, out.order, tables.below);
    launch(scan_chunks_kernel, {num_experts + 1, kThreads}, stream, tables, chunks, out.offsets);
    launch(copy_rows_kernel<T, aligned>, {ceil_div(choices.count, kWarps), kThreads}, stream, x,
           choices, tables.shifts, chunks, out);
  });
}

}  // namespace samebits::moe
