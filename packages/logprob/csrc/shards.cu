// Vocabulary shards. Each shard reduces a row to a message (see message.cuh). After an all-gather,
// merging the messages gives the unsharded bits.
#include "accumulator.cuh"
#include "group_loader.cuh"
#include "message.cuh"
#include "rows.cuh"
#include "samebits/launch.cuh"
#include "samebits/sm90/warpgroup.cuh"

namespace samebits::logprob {
namespace {

constexpr int kSumThreads = 128;

// Caps the usual kernels at 64 registers, which the compiler would just exceed. The others get 96,
// since nvcc 12.8 spills at the 80 that it would choose.
template <typename T, bool Capped>
constexpr int kSumBlocks = kPackedMinMax<T, Capped> ? 8 : 5;

// Grid: one warp for each row and split. The warps of a row stride over the groups that lie wholly
// in the shard, and each stores its sums. Split 0 also copies the boundary groups and the targets'
// logits into the message.
template <typename T, bool Stats, bool Capped>
__global__ void __launch_bounds__(kSumThreads, kSumBlocks<T, Capped>)
    sum_shard_kernel(Logits logits, Targets targets, RowOptions options, Shard shard) {
  const int warp = sm90::warp_uniform(threadIdx.x / kWarp);
  const int64_t part = int64_t{blockIdx.x} * (kSumThreads / kWarp) + warp;
  const int64_t row = part / shard.splits;
  if (row >= logits.rows.count) return;
  const RowStatus status = row_status(targets, options, row);
  if (!status.active || status.invalid) return;
  const int split = part % shard.splits, lane = threadIdx.x % kWarp;
  const int width = shard.stop - shard.start, head = min(-shard.start & (kGroup - 1), width);
  const int body_end = width - (width - head) % kGroup;
  const T* start = row_start<const T>(logits.rows, row);
  const SoftCap<Capped> cap(logits.cap);
  const float scale = status.scale();

  __shared__ typename GroupLoader<T>::Buffer buffers[kSumThreads / kWarp];
  __shared__ typename Accumulator<Stats>::Rings rings[kSumThreads / kWarp];
  __shared__ Summary<Stats> summaries[kSumThreads / kWarp];
  GroupLoader<T> loader(buffers[warp], start + head, body_end - head, split, shard.splits);
  Accumulator<Stats> accumulator(rings[warp]);
  while (loader.has_step()) accumulator.add(loader.next(), cap, scale);
  accumulator.store_summary(summaries[warp]);
  __syncwarp();
  if (lane == 0) store_part(shard.parts + part * kPartWords, summaries[warp]);
  if (split != 0) return;

  const auto logit = [&](int column) { return cap(static_cast<float>(start[column])); };
  int64_t* message = message_of(shard.messages, row, targets);
#pragma unroll 1
  for (int i = lane; i < head + width - body_end; i += kWarp) {
    const int column = i < head ? i : body_end + i - head;
    *edge_of(message, shard, shard.start + column) = logit(column);
  }
#pragma unroll 1
  for (int64_t k = lane; k < targets.per_row; k += kWarp) {
    const int64_t id = target_id(targets, row, k);
    if (id == targets.ignore_index || id < shard.start || id >= shard.stop) continue;
    message[kPicked + k] = __float_as_int(logit(id - shard.start));
  }
}

// Each lane merges every 32nd of `count` parts, which lie `stride` words apart.
template <bool Stats>
__device__ __forceinline__ Summary<Stats> load_parts(const int64_t* parts, int count,
                                                     int64_t stride, float scale) {
  auto summary = Summary<Stats>::empty();
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += kWarp) {
    summary.merge(load_part<Stats>(parts + i * stride, scale));
  }
  return summary;
}

// Grid: one warp a row. It merges the splits' sums, and lane 0 stores them in the message.
__global__ void __launch_bounds__(kWarp)
    finalize_messages_kernel(Targets targets, RowOptions options, Shard shard) {
  const int64_t row = blockIdx.x;
  const RowStatus status = row_status(targets, options, row);
  const int count = status.active && !status.invalid ? shard.splits : 0;
  const int64_t* parts = shard.parts + row * shard.splits * kPartWords;
  Summary<true> summary = load_parts<true>(parts, count, kPartWords, status.scale());
  summary.merge_warp(status.scale());
  if (threadIdx.x != 0) return;
  int64_t* message = message_of(shard.messages, row, targets);
  store_part(message, summary);
  message[kStart] = shard.start, message[kStop] = shard.stop;
}

// One row's messages, from every shard.
struct Messages {
  const int64_t* first;
  int64_t stride;
  int count;

  __device__ const int64_t* words(int shard) const { return first + shard * stride; }
  __device__ int start(int shard) const { return words(shard)[kStart]; }
  __device__ int stop(int shard) const { return words(shard)[kStop]; }

  // Whether a group starts in the shard and ends after it.
  __device__ bool has_tail(int shard) const {
    return stop(shard) % kGroup != 0 && stop(shard) / kGroup * kGroup >= start(shard);
  }

  // That group: the shard's tail, completed by the heads of the shards after it.
  __device__ __forceinline__ void load_split_group(float (&z)[kGroup], int shard) const {
    const int first_id = stop(shard) / kGroup * kGroup;
#pragma unroll
    for (float& value : z) value = -CUDART_INF_F;
#pragma unroll 1
    for (int at = shard; at < count && start(at) < first_id + kGroup; ++at) {
      const float* edge =
          reinterpret_cast<const float*>(words(at) + kEdges) + (at == shard) * kGroup;
      const int from = start(at) - first_id, to = stop(at) - first_id;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) z[i] = i >= from && i < to ? edge[i] : z[i];
    }
  }
};

// Grid: one warp a row. Its lanes stride over the shards, adding each one's sums and the group that
// its upper boundary splits. The warp then merges them and stores the row's outputs.
template <bool Stats>
__global__ void __launch_bounds__(kWarp)
    merge_messages_kernel(Messages messages, int vocab_size, Targets targets, RowOptions options,
                          Scores out) {
  const int64_t row = blockIdx.x;
  messages.first = message_of(messages.first, row, targets);
  const int end = messages.stop(messages.count - 1);
  RowStatus status = row_status(targets, options, row, max(end, 0));
  bool not_contiguous = vocab_size != 0 && vocab_size != end;
#pragma unroll 1
  for (int shard = threadIdx.x; shard < messages.count; shard += kWarp) {
    not_contiguous |= messages.start(shard) != (shard == 0 ? 0 : messages.stop(shard - 1));
  }
  status.invalid |= __any_sync(kAllLanes, not_contiguous);

  const float scale = status.scale();
  const int count = status.active && !status.invalid ? messages.count : 0;
  Summary<Stats> summary = load_parts<Stats>(messages.first, count, messages.stride, scale);
#pragma unroll 1
  for (int shard = threadIdx.x; shard < count; shard += kWarp) {
    if (!messages.has_tail(shard)) continue;
    float z[kGroup];
    messages.load_split_group(z, shard);
    add_group(summary, z, scale);
  }
  summary.merge_warp(scale);
  write_scores(summary, status, status.scale(), targets, out, row, [&](int64_t k, int64_t id) {
    int shard = 0;
    while (id >= messages.stop(shard)) ++shard;
    return __int_as_float(static_cast<int>(messages.words(shard)[kPicked + k]));
  });
}

}  // namespace

void sum_shard(const Logits& logits, const Targets& targets, const RowOptions& options,
               bool with_stats, const Shard& shard, Stream stream) {
  const Grid grid{ceil_div(logits.rows.count * shard.splits * kWarp, kSumThreads), kSumThreads};
  with_float_type(logits.rows.dtype, [&](auto element) {
    with_flag(logits.cap != 0.0f, [&](auto capped) {
      with_flag(with_stats, [&](auto stats) {
        launch(sum_shard_kernel<decltype(element), decltype(stats)::value, decltype(capped)::value>,
               grid, stream, logits, targets, options, shard);
      });
    });
  });
}

void finalize_messages(int64_t rows, const Targets& targets, const RowOptions& options,
                       const Shard& shard, Stream stream) {
  launch(finalize_messages_kernel, {rows, kWarp}, stream, targets, options, shard);
}

void merge_messages(const int64_t* messages, int shards, int64_t rows, int vocab_size,
                    const Targets& targets, const RowOptions& options, const Scores& out,
                    Stream stream) {
  const Messages all{messages, rows * (kPicked + targets.per_row), shards};
  with_flag(out.entropy != nullptr, [&](auto stats) {
    launch(merge_messages_kernel<decltype(stats)::value>, {rows, kWarp}, stream, all, vocab_size,
           targets, options, out);
  });
}

}  // namespace samebits::logprob
