// Loads a warp's groups through shared memory, one step ahead of their use.
//
// Each lane needs a whole group, which is 64 or 128 bytes. Loading that directly would touch 16 or
// 32 cache lines in every instruction, so the lanes copy adjacent vectors, and then transpose.
#pragma once

#include "samebits/sm90/cp_async.cuh"
#include "summary.cuh"

namespace samebits::logprob {

constexpr int kWarpColumns = kWarp * kGroup;  // that a warp sums in one step

template <typename T>
class GroupLoader {
  using Group = Packed<T, kGroup>;
  static constexpr int N = kPerVector<T>, kVectors = kWarp * Group::kVectors;

  // One vector of padding after every 8 avoids bank conflicts.
  __host__ __device__ static constexpr unsigned slot(unsigned vector) {
    return vector + vector / 8;
  }

 public:
  // The aligned vectors that cover a step. An unaligned row needs one more.
  using Buffer = uint4[slot(kVectors) + 1];

  // The warp takes steps `first_step`, `first_step + stride` and so on, and starts on the first.
  __device__ GroupLoader(Buffer& buffer, const T* row, int width, int first_step, int stride)
      : buffer_(buffer),
        row_(row),
        width_(width),
        offset_(misalignment(row)),
        stride_(stride * kWarpColumns),
        left_(width - first_step * kWarpColumns),
        source_(row + (first_step * kWarpColumns - offset_ + lane() * N)) {
    first_step == 0 && offset_ != 0 ? copy_edge() : copy();
    sm90::cp_async_commit();
  }

  __device__ __forceinline__ bool has_step() const { return left_ > 0; }

  // Returns this lane's group, and starts on the next step. Columns past the row's end are -inf.
  __device__ __forceinline__ Group next() {
    const Group group = read();
    left_ -= stride_, source_ += stride_;
    copy();
    sm90::cp_async_commit();
    return group;
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarp; }

  // Through L1: on an H100, copies that bypass it make the whole kernel 5 to 9% slower.
  __device__ __forceinline__ static void copy_vector(uint4* target, const T* source) {
    sm90::cp_async<16, sm90::CacheOp::kAlways>(target, source);
  }

  __device__ __forceinline__ void copy() const {
    if (left_ < kWarpColumns + N) {
      if (has_step()) copy_edge();
      return;
    }
    uint4* target = buffer_ + slot(lane());
    unrolled<Group::kVectors>(
        [&](int v) { copy_vector(target + slot(v * kWarp), source_ + v * kWarp * N); });
    if (offset_ != 0 && lane() == 0) {
      copy_vector(target + slot(kVectors), source_ + kWarpColumns);
    }
  }

  __device__ __forceinline__ Group read() const {
    const unsigned first = lane() * Group::kVectors;
    sm90::cp_async_wait<0>();
    __syncwarp();
    Group group;
    if (offset_ == 0) {
      group.load(reinterpret_cast<const T*>(buffer_ + slot(first)));
    } else {
      // A branch for each shift, which the whole warp takes, is cheaper than selects.
      const int words = offset_ / kPerWord<T>;
      if (words < 2) {
        words == 0 ? read_shifted<0>(group, first) : read_shifted<1>(group, first);
      } else {
        words == 2 ? read_shifted<2>(group, first) : read_shifted<3>(group, first);
      }
    }
    __syncwarp();
    return group;
  }

  template <int Words>
  __device__ __forceinline__ void read_shifted(Group& group, unsigned first) const {
    Group low;
    Packed<T, N> high;
    low.load(reinterpret_cast<const T*>(buffer_ + slot(first)));
    high.load(reinterpret_cast<const T*>(buffer_ + slot(first + Group::kVectors)));
    const auto word = [&](int w) {
      return w < Group::kWords ? low.words[w] : high.words[w - Group::kWords];
    };
    unrolled<Group::kWords>([&](int w) {
      group.words[w] =
          __funnelshift_r(word(w + Words), word(w + Words + 1), offset_ % kPerWord<T> * 16);
    });
  }

  // A step at either end of the row. It reads nothing outside the row.
  __device__ __forceinline__ void copy_edge() const {
    const int first = width_ - left_ - offset_;
    float masks[N];
    unrolled<N>([&](int i) { masks[i] = -CUDART_INF_F; });
    Packed<T, N> masked;
    masked.from_floats(masks);
#pragma unroll 1
    for (int vector = lane(); vector <= kVectors; vector += kWarp) {
      const int column = first + vector * N;
      if (column >= 0 && column + N <= width_) {
        copy_vector(buffer_ + slot(vector), row_ + column);
      } else {
        masked.store(reinterpret_cast<T*>(buffer_ + slot(vector)));
      }
    }
    __syncwarp();
    // The columns before the row's first whole vector and after its last, one a lane.
    const int head = min(-offset_ & (N - 1), width_), tail = width_ - (width_ - head) % N;
    const int column = lane() < head ? lane() : tail + lane() - head;
    const unsigned at = column - first;
    if (column < width_ && at < kWarpColumns + N) {
      reinterpret_cast<T*>(buffer_ + slot(at / N))[at % N] = row_[column];
    }
  }

  uint4* buffer_;
  const T* row_;
  int width_, offset_, stride_;
  int left_;         // the row's columns from the step in flight on
  const T* source_;  // this lane's first vector of that step
};

}  // namespace samebits::logprob
