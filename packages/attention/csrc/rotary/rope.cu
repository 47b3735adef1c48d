// A thread moves two vectors in each of two heads of one token, which share its angles. The two
// lie half of the turned channels apart, or half of the copied ones, so a warp's accesses are
// dense.
#include "access.cuh"

namespace samebits::rotary {
namespace {

constexpr int kHeads = 2;

template <int N>
struct Angles {
  float cos[N], sin[N];
};

// Those of a thread's N pairs, in two runs that start at `first` and `second`.
template <typename T, int N>
__device__ __forceinline__ Angles<N> load_angles(const Rotation& r, int64_t token, int first,
                                                 int second) {
  constexpr int kRun = (N + 1) / 2, kRuns = N / kRun;
  const T *cos_row = row_start<T>(r.cos, token), *sin_row = row_start<T>(r.sin, token);
  Vector<T, kRun> cos[kRuns], sin[kRuns];
  unrolled<kRuns>([&](int run) {
    cos[run].load(cos_row + (run ? second : first));
    sin[run].load(sin_row + (run ? second : first));
  });
  Angles<N> angles;
  unrolled<kRuns>([&](int run) {
    cos[run].to_floats(angles.cos + run * kRun), sin[run].to_floats(angles.sin + run * kRun);
  });
  unrolled<N>([&](int i) { angles.sin[i] *= r.inverse ? -1.0f : 1.0f; });
  return angles;
}

// Pair i is the values 2i and 2i + 1 of both vectors if adjacent, and else value i of each.
template <bool kAdjacent, typename T, int N>
__device__ __forceinline__ void turn(Vector<T, N>& first, Vector<T, N>& second,
                                     const Angles<N>& angles) {
  float values[2 * N];
  first.to_floats(values), second.to_floats(values + N);
  unrolled<N>([&](int i) {
    const int at = kAdjacent ? 2 * i : i, other = kAdjacent ? 2 * i + 1 : N + i;
    const float a = values[at], b = values[other], cos = angles.cos[i], sin = angles.sin[i];
    values[at] = a * cos - b * sin, values[other] = b * cos + a * sin;
  });
  first.from_floats(values), second.from_floats(values + N);
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) rope_kernel(const Rotation r, int columns) {
  const int size = r.x.first_heads.width, pairs = r.cos.width, heads = r.x.heads;
  const Place place = thread_place((heads + kHeads - 1) / kHeads, columns);
  if (place.token >= r.x.first_heads.count) return;

  const int at = place.column * N, head = place.head * kHeads;
  const bool turned = at < pairs;
  int first = turned ? at : at + pairs, second = turned ? at + pairs : at + size / 2;
  if (N == 1 && r.interleaved && turned) first = 2 * at, second = 2 * at + 1;
  if (N == 1 && at == size / 2) first = second = size - 1;  // the last of an odd number

  const T* token = row_start<T>(r.x.first_heads, place.token);
  Vector<T, N> a[kHeads], b[kHeads];
  unrolled<kHeads>([&](int h) {
    const T* source = token + min(head + h, heads - 1) * r.x.head_stride;
    a[h].load(source + first), b[h].load(source + second);
  });

  if (turned) {
    const bool adjacent = N > 1 && r.interleaved;
    const int run = adjacent ? first / 2 : at, next = adjacent ? second / 2 : at + N / 2;
    const Angles<N> angles =
        r.cos.dtype == Dtype::kFloat32   ? load_angles<float, N>(r, place.token, run, next)
        : r.cos.dtype == Dtype::kFloat16 ? load_angles<__half, N>(r, place.token, run, next)
                                         : load_angles<__nv_bfloat16, N>(r, place.token, run, next);
    if (adjacent) {
      unrolled<kHeads>([&](int h) { turn<true>(a[h], b[h], angles); });
    } else {
      unrolled<kHeads>([&](int h) { turn<false>(a[h], b[h], angles); });
    }
  }

  T* target = static_cast<T*>(r.result) + (place.token * heads + head) * size;
  unrolled<kHeads>([&](int h) {
    if (head + h < heads)
      a[h].store(target + h * size + first), b[h].store(target + h * size + second);
  });
}

template <typename T, int N>
void launch_widest(const Rotation& r, Stream stream) {
  const int64_t size = r.x.first_heads.width;
  if constexpr (N > 1) {
    const int64_t tables = offsets_of(r.cos) | offsets_of(r.sin);
    if ((offsets_of(r.x) | r.cos.width | size / 2 | 2 * tables) % N != 0) {
      return launch_widest<T, N == kPerVector<T> ? N / 2 : 1>(r, stream);
    }
  }
  const int columns = ceil_div(size, 2 * N);
  const int64_t threads = r.x.first_heads.count * ceil_div(r.x.heads, kHeads) * columns;
  launch(rope_kernel<T, N>, {ceil_div(threads, kThreads), kThreads}, stream, r, columns);
}

}  // namespace

void rope(Rotation rotation, Stream stream) {
  with_float_type(rotation.x.first_heads.dtype, [&](auto type) {
    launch_widest<decltype(type), kPerVector<decltype(type)>>(rotation, stream);
  });
}

}  // namespace samebits::rotary
