// A thread's channels: their values in memory, their taps, and the choice of a kernel for them.
#pragma once

#include "samebits/launch.cuh"
#include "samebits/sigmoid.cuh"
#include "samebits/sm90/cp_async.cuh"
#include "sequences.cuh"

namespace samebits::conv {

constexpr int kThreads = 128;
constexpr int kStep = 4;  // tokens that are unrolled together, so that a window of them rotates

// N consecutive channels of one token, in one access.
template <typename T, int N>
struct alignas(N * sizeof(T)) Channels {
  using Word = std::conditional_t<N == 1, T, uint32_t>;
  Word words[N * sizeof(T) / sizeof(Word)];

  __device__ __forceinline__ void load(const T* source) {
    *this = *reinterpret_cast<const Channels*>(source);
  }

  __device__ __forceinline__ void to_floats(float (&values)[N]) const {
    if constexpr (N == 1) {
      values[0] = words[0];
    } else {
      unpack_all<T>(words, values);
    }
  }

  static __device__ __forceinline__ void store(const float (&values)[N], T* target) {
    Channels packed;
    if constexpr (N == 1) {
      packed.words[0] = values[0];
    } else {
      pack_all<T>(values, packed.words);
    }
    *reinterpret_cast<Channels*>(target) = packed;
  }
};

// A thread's channels of successive tokens. Those outside the row aren't read.
template <typename T, int N>
struct TokenReader {
  const T* next;
  int64_t stride;
  int token, end;

  __device__ __forceinline__ TokenReader(const Tokens& tokens, int64_t row, int first, int end,
                                         int channel)
      : next(static_cast<const T*>(tokens.data) + row * tokens.batch_stride +
             first * tokens.token_stride + channel),
        stride(tokens.token_stride),
        token(first),
        end(end) {}

  template <int Count>
  __device__ __forceinline__ void read(Channels<T, N> (&targets)[Count]) {
    unrolled<Count>([&](int i) {
      if (static_cast<unsigned>(token + i) < end) targets[i].load(next);
      next += stride;
    });
    token += Count;
  }

  // Starts to copy a step's tokens to the thread's column in shared memory.
  __device__ __forceinline__ void fetch(Channels<T, N> (&targets)[kStep][kThreads]) {
    unrolled<kStep>([&](int i) {
      Channels<T, N>& target = targets[i][threadIdx.x];
      if constexpr (N > 1) {
        sm90::cp_async_zfill<sizeof(target)>(&target, next, token + i < end);
      } else if (token + i < end) {
        target.load(next);
      }
      next += stride;
    });
    token += kStep;
  }
};

// One element in a register of its own. The compiler packs 16-bit values in pairs, which would wait
// for their loads.
template <typename T>
struct Element {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  uint32_t word = 0;

  __device__ __forceinline__ void load(const T* source) {
    if constexpr (sizeof(T) == 2) {
      asm volatile("ld.global.u16 %0, [%1];" : "=r"(word) : "l"(source) : "memory");
    } else {
      word = *reinterpret_cast<const Bits*>(source);
    }
  }

  __device__ __forceinline__ void store(T* target) const {
    *reinterpret_cast<Bits*>(target) = word;
  }

  __device__ __forceinline__ float to_float() const {
    float values[kPerWord<T>];
    unpack<T>(word, values);
    return values[0];
  }
};

// One channel's weights by lag, where lag 0 is the token's own. Those past the width are unused.
struct Taps {
  float by_lag[kMostTaps], bias;

  // The bias and the terms up to lag `reach`, oldest first. `input(lag)` is an earlier token's.
  template <typename Input>
  __device__ __forceinline__ float sum(int reach, Input&& input) const {
    float total = bias;
#pragma unroll
    for (int lag = kHistory; lag >= 0; --lag) {
      if (lag <= reach) total = fmaf(by_lag[lag], input(lag), total);
    }
    return total;
  }
};

// The taps of N channels as they are stored. Nothing waits for the loads until `to_floats`.
template <typename Weight, int N>
struct StoredTaps {
  Element<Weight> by_lag[N][kMostTaps], bias[N];

  // `channel(c)` names the c-th.
  template <typename Channel>
  __device__ __forceinline__ StoredTaps(const Problem& problem, Channel&& channel) {
    const Weight* own_taps =
        static_cast<const Weight*>(problem.weight) + (problem.width - 1) * problem.tap_stride;
    unrolled<N>([&](int c) {
      const Weight* tap = own_taps + channel(c) * problem.weight_stride;
      unrolled<kMostTaps>([&](int lag) {
        if (lag < 2 || lag < problem.width) by_lag[c][lag].load(tap);
        tap -= problem.tap_stride;
      });
    });
    if (problem.bias == nullptr) return;
    const Weight* biases = static_cast<const Weight*>(problem.bias);
    unrolled<N>([&](int c) { bias[c].load(biases + channel(c) * problem.bias_stride); });
  }

  __device__ __forceinline__ void to_floats(Taps (&taps)[N]) const {
    unrolled<N>([&](int c) {
      unrolled<kMostTaps>([&](int lag) { taps[c].by_lag[lag] = by_lag[c][lag].to_float(); });
      taps[c].bias = bias[c].to_float();
    });
  }
};

__device__ __forceinline__ Sigmoid sigmoid_of(float z) {
  Sigmoid sigmoid(max_nan(z, kLowestSigmoidArgument));
  // Else the compiler skips this work where z saturates, with a branch for each value.
  asm volatile("" : "+f"(sigmoid.reciprocal));
  return sigmoid;
}

__device__ __forceinline__ float silu(float z) {
  const Sigmoid sigmoid = sigmoid_of(z);
  return sigmoid.times(sigmoid.z);
}

// Calls `body(T{}, Weight{}, N)`. A thread has N = 4 channels if all tokens are aligned, else one.
template <typename Body>
void with_format(const Problem& problem, const Tokens& other, Body&& body) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    const auto is_whole = [&](const Tokens& tokens) {
      const int64_t steps = tokens.batch_stride | tokens.token_stride | problem.channels;
      return (reinterpret_cast<uintptr_t>(tokens.data) / sizeof(T) | steps) % 4 == 0;
    };
    with_flag(is_whole(problem.x) && is_whole(other), [&](auto whole) {
      const std::integral_constant<int, whole ? 4 : 1> channels;
      problem.float32_weight ? body(T{}, float{}, channels) : body(T{}, T{}, channels);
    });
  });
}

}  // namespace samebits::conv
