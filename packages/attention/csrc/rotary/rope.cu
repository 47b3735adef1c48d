// A thread moves two vectors in each of a few heads of one token, which share its angles. The two
// lie half of the turned channels apart, or half of the copied ones, so a warp's accesses are
// dense.
#include "access.cuh"

namespace samebits::rotary {
namespace {

constexpr int kHeads = 4;

// The angles of a thread's N pairs, in two runs that start at `first` and `second`.
template <typename T, int N>
__device__ __forceinline__ void load_table(const Rows& table, int64_t token, int first, int second,
                                           float (&values)[N]) {
  constexpr int kRun = (N + 1) / 2;
  const T* row = row_start<T>(table, token);
  unrolled<N / kRun>([&](int run) {
    const auto loaded = *reinterpret_cast<const Vector<T, kRun>*>(row + (run ? second : first));
    unrolled<kRun>([&](int i) { values[run * kRun + i] = loaded.elements[i]; });
  });
}

template <int N>
__device__ __forceinline__ void load_angles(const Rows& table, int64_t token, int first, int second,
                                            float (&values)[N]) {
  if (table.dtype == Dtype::kFloat32) return load_table<float>(table, token, first, second, values);
  table.dtype == Dtype::kFloat16 ? load_table<__half>(table, token, first, second, values)
                                 : load_table<__nv_bfloat16>(table, token, first, second, values);
}

template <typename T>
__device__ __forceinline__ void turn(T& first, T& second, float cos, float sin) {
  const float a = first, b = second;
  first = a * cos - b * sin, second = b * cos + a * sin;
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) rope_kernel(const Rotation r, int columns) {
  using Elements = Vector<T, N>;
  const int size = r.x.first_heads.width, pairs = r.cos.width, heads = r.x.heads;
  const auto [token, group, column] = thread_place((heads + kHeads - 1) / kHeads, columns);
  if (token >= r.x.first_heads.count) return;

  const int at = column * N;
  const bool turned = at < pairs;
  int first = turned ? at : at + pairs, second = turned ? at + pairs : at + size / 2;
  if (N == 1 && r.interleaved && turned) first = 2 * at, second = 2 * at + 1;
  if (N == 1 && at == size / 2) first = second = size - 1;  // the last of an odd number

  const T* source = row_start<T>(r.x.first_heads, token) + group * kHeads * r.x.head_stride;
  const int present = heads - group * kHeads;
  Elements a[kHeads], b[kHeads];
  unrolled<kHeads>([&](int h) {
    if (h >= present) return;
    a[h] = *reinterpret_cast<const Elements*>(source + h * r.x.head_stride + first);
    b[h] = *reinterpret_cast<const Elements*>(source + h * r.x.head_stride + second);
  });

  if (turned) {
    const bool within_vectors = N > 1 && r.interleaved;
    const int run = within_vectors ? first / 2 : at,
              next = within_vectors ? second / 2 : at + N / 2;
    float cos[N], sin[N];
    load_angles(r.cos, token, run, next, cos), load_angles(r.sin, token, run, next, sin);
    unrolled<N>([&](int i) { sin[i] = r.inverse ? -sin[i] : sin[i]; });
    if (within_vectors) {
      unrolled<kHeads>([&](int h) {
        unrolled<N / 2>([&](int i) {
          turn(a[h].elements[2 * i], a[h].elements[2 * i + 1], cos[i], sin[i]);
          turn(b[h].elements[2 * i], b[h].elements[2 * i + 1], cos[N / 2 + i], sin[N / 2 + i]);
        });
      });
    } else {
      unrolled<kHeads>([&](int h) {
        unrolled<N>([&](int i) { turn(a[h].elements[i], b[h].elements[i], cos[i], sin[i]); });
      });
    }
  }

  T* target = static_cast<T*>(r.result) + (token * heads + group * kHeads) * size;
  unrolled<kHeads>([&](int h) {
    if (h >= present) return;
    *reinterpret_cast<Elements*>(target + h * size + first) = a[h];
    *reinterpret_cast<Elements*>(target + h * size + second) = b[h];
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
