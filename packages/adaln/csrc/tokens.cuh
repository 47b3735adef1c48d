// Eight consecutive columns are a thread's unit of work. Their dtype is a run-time value, so that
// mixed dtypes need no more kernels; where it is a constant, the branches fold away.
#pragma once

#include <algorithm>

#include "adaln.h"
#include "samebits/memory.cuh"
#include "samebits/numerics.cuh"

namespace samebits::adaln {

constexpr int kVector = 8;
using Floats = float[kVector];

template <typename T>
constexpr Dtype kDtype = std::is_same_v<T, float>    ? Dtype::kFloat32
                         : std::is_same_v<T, __half> ? Dtype::kFloat16
                                                     : Dtype::kBFloat16;

__host__ __device__ constexpr int size_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// Whether each of the views that is present has this dtype.
inline bool all_are(Dtype dtype, std::initializer_list<View> views) {
  return std::all_of(views.begin(), views.end(),
                     [dtype](const View& view) { return !view.data || view.dtype == dtype; });
}

// The smallest power of two, from `min_threads` on, that covers a row with `vectors` a thread.
inline int threads_for(int width, int vectors, int min_threads) {
  int threads = kWarp;
  while (threads < min_threads || threads * vectors * kVector < width) threads *= 2;
  return threads;
}

struct Row {
  char* data;
  Dtype dtype;

  __device__ __forceinline__ char* at(int column) const { return data + column * size_of(dtype); }
};

// The dtype that T names, or the run-time one if T is void.
template <typename T>
__device__ __forceinline__ Dtype dtype_or(Dtype run_time) {
  return std::is_void_v<T> ? run_time : kDtype<T>;
}

// Where a token's rows are.
struct Place {
  unsigned sample, position, bank;
};

__device__ __forceinline__ Place place_of(const Shape& shape, unsigned token, unsigned bank = 0) {
  const unsigned sample = token < shape.length ? 0 : token / shape.length;
  return {sample, token - sample * shape.length, bank};
}

// An absent tensor has strides of 0, and so gives a null row.
template <typename T = void>
__device__ __forceinline__ Row row_of(const View& view, Place place) {
  const int64_t offset = place.sample * view.sample_stride + place.position * view.position_stride +
                         place.bank * view.bank_stride;
  return {const_cast<char*>(static_cast<const char*>(view.data)) + offset, dtype_or<T>(view.dtype)};
}

template <typename T = void>
__device__ __forceinline__ Row row_of(const Output& output, unsigned row) {
  return {static_cast<char*>(output.data) + row * output.stride, dtype_or<T>(output.dtype)};
}

// Stored bits. Loading is apart from decoding, so that several loads can be in flight.
template <bool Aligned>
struct Vector {
  uint32_t words[kVector];  // 16-bit types fill the first half

  // `column` is inside the row. Columns past its end read as +0.
  __device__ __forceinline__ void load(Row row, int column, int width) {
    if constexpr (Aligned) {
      const uint4* source = reinterpret_cast<const uint4*>(row.at(column));
      set_half(0, source[0]);
      if (row.dtype == Dtype::kFloat32) set_half(1, source[1]);
    } else if (row.dtype == Dtype::kFloat32) {
      const uint32_t* source = reinterpret_cast<const uint32_t*>(row.at(column));
#pragma unroll
      for (int i = 0; i < kVector; ++i) words[i] = column + i < width ? source[i] : 0;
    } else {
      const uint16_t* source = reinterpret_cast<const uint16_t*>(row.at(column));
      const auto element = [&](int i) { return column + i < width ? uint32_t{source[i]} : 0; };
#pragma unroll
      for (int w = 0; w < kVector / 2; ++w) words[w] = element(2 * w) | element(2 * w + 1) << 16;
    }
  }

  __device__ __forceinline__ void store(Row row, int column, int width) const {
    if constexpr (Aligned) {
      uint4* target = reinterpret_cast<uint4*>(row.at(column));
      target[0] = make_uint4(words[0], words[1], words[2], words[3]);
      if (row.dtype == Dtype::kFloat32) {
        target[1] = make_uint4(words[4], words[5], words[6], words[7]);
      }
    } else if (row.dtype == Dtype::kFloat32) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (column + i < width) reinterpret_cast<uint32_t*>(row.at(column))[i] = words[i];
      }
    } else {
      uint16_t* target = reinterpret_cast<uint16_t*>(row.at(column));
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (column + i < width) target[i] = words[i / 2] >> 16 * (i % 2);
      }
    }
  }

  __device__ __forceinline__ void set_half(int half, uint4 bits) {
    words[4 * half] = bits.x, words[4 * half + 1] = bits.y;
    words[4 * half + 2] = bits.z, words[4 * half + 3] = bits.w;
  }

  __device__ __forceinline__ void decode(Dtype dtype, Floats& values) const {
    if (dtype == Dtype::kBFloat16) return decode_as<__nv_bfloat16>(values);
    dtype == Dtype::kFloat16 ? decode_as<__half>(values) : decode_as<float>(values);
  }

  __device__ __forceinline__ void encode(Dtype dtype, const Floats& values) {
    if (dtype == Dtype::kBFloat16) return encode_as<__nv_bfloat16>(values);
    dtype == Dtype::kFloat16 ? encode_as<__half>(values) : encode_as<float>(values);
  }

 private:
  template <typename T>
  __device__ __forceinline__ void decode_as(Floats& values) const {
#pragma unroll
    for (int w = 0; w < 2 * sizeof(T); ++w) unpack<T>(words[w], &values[w * 4 / sizeof(T)]);
  }

  template <typename T>
  __device__ __forceinline__ void encode_as(const Floats& values) {
#pragma unroll
    for (int w = 0; w < 2 * sizeof(T); ++w) words[w] = pack<T>(&values[w * 4 / sizeof(T)]);
  }
};

template <bool Aligned>
__device__ __forceinline__ void load(Row row, int column, int width, Floats& values) {
  Vector<Aligned> vector;
  vector.load(row, column, width);
  vector.decode(row.dtype, values);
}

template <bool Aligned>
__device__ __forceinline__ void store(Row row, int column, int width, const Floats& values) {
  Vector<Aligned> vector;
  vector.encode(row.dtype, values);
  vector.store(row, column, width);
}

__device__ __forceinline__ void round_to(Dtype dtype, Floats& values) {
  Vector<true> vector;
  vector.encode(dtype, values);
  vector.decode(dtype, values);
}

// Calls `body(i)` for each column of a vector.
template <typename Body>
__device__ __forceinline__ void each(Body&& body) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) body(i);
}

__device__ __forceinline__ void normalise(Floats& x, const TokenState& state) {
  each([&](int i) { x[i] = (x[i] - state.mean) * state.rstd; });
}

}  // namespace samebits::adaln
