// A thread copies one vector of a key, and the same one of its value.
#include "access.cuh"

namespace samebits::rotary {
namespace {

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) write_kernel(const Write w) {
  using Elements = Vector<T, N>;
  const Place place = thread_place(w.k.heads, w.k.first_heads.width / N);
  if (place.token >= w.k.first_heads.count) return;
  const auto load = [&](const Tokens& x) {
    const T* head = row_start<T>(x.first_heads, place.token) + place.head * x.head_stride;
    Elements elements;
    elements.load(head + place.column * N);
    return elements;
  };
  const Elements key = load(w.k), value = load(w.v);
  const int64_t slot = w.slots_dtype == Dtype::kInt32
                           ? static_cast<const int32_t*>(w.slots)[place.token]
                           : static_cast<const int64_t*>(w.slots)[place.token];
  if (slot < 0 || slot >= w.pages * w.page_size) return;
  const int64_t page = slot / w.page_size, row = slot - page * w.page_size;
  const auto store = [&](const Pool& pool, const Elements& elements) {
    T* head = static_cast<T*>(pool.data) + page * pool.page_stride + row * pool.row_stride +
              place.head * pool.head_stride;
    elements.store(head + place.column * N);
  };
  store(w.key_pages, key), store(w.value_pages, value);
}

template <typename T>
void launch_widest(const Write& w, Stream stream) {
  int64_t offsets = offsets_of(w.k) | offsets_of(w.v);
  for (const Pool& pool : {w.key_pages, w.value_pages}) {
    offsets |= reinterpret_cast<uintptr_t>(pool.data) / sizeof(T);
    offsets |= pool.page_stride | pool.row_stride | pool.head_stride;
  }
  with_flag(offsets % kPerVector<T> == 0, [&](auto aligned) {
    constexpr int N = decltype(aligned)::value ? kPerVector<T> : 1;
    const int64_t threads = w.k.first_heads.count * w.k.heads * (w.k.first_heads.width / N);
    launch(write_kernel<T, N>, {ceil_div(threads, kThreads), kThreads}, stream, w);
  });
}

}  // namespace

void write_kv(Write write, Stream stream) {
  item_size(write.k.first_heads) == 4 ? launch_widest<uint32_t>(write, stream)
                                      : launch_widest<uint16_t>(write, stream);
}

}  // namespace samebits::rotary
