// A row's options and random numbers.
#pragma once

#include "../rows.cuh"
#include "sampling.h"

namespace samebits::logprob::sampling {

__device__ __forceinline__ int64_t value_of(const IntegerOption& option, int64_t row) {
  if (option.values == nullptr) return option.number;
  return option.is_int64 ? static_cast<const int64_t*>(option.values)[row]
                         : static_cast<const int32_t*>(option.values)[row];
}

__device__ __forceinline__ float value_of(const FloatOption& option, int64_t row) {
  return option.values == nullptr ? option.number : option.values[row];
}

// A greedy row is scored at temperature 1, and an invalid one isn't scored.
__device__ __forceinline__ float scoring_temperature(float temperature) {
  return temperature >= kMinTemperature && temperature <= kMaxTemperature ? temperature : 1.0f;
}

struct Settings {
  bool valid, greedy;
  int top_k;  // 0 for none
  float temperature, top_p, min_p;

  __device__ __forceinline__ Settings(const Options& options, int64_t row, int width) {
    const float given = value_of(options.temperature, row);
    const int64_t k = value_of(options.top_k, row);
    top_k = k > 0 && k < width ? k : 0;
    top_p = value_of(options.top_p, row), min_p = value_of(options.min_p, row);
    temperature = scoring_temperature(given), greedy = given == 0.0f;
    valid = (greedy || temperature == given) && top_p >= 0.0f && top_p <= 1.0f && min_p >= 0.0f &&
            min_p <= 1.0f;
  }

  __device__ bool filters() const { return !greedy && (top_k > 0 || top_p < 1.0f || min_p > 0.0f); }
};

// Two numbers in [0, 1), from Philox4x32-10 with the seed as key and the position as counter.
__device__ __forceinline__ double2 uniforms(uint64_t seed, uint64_t position) {
  uint32_t c0 = position, c1 = position >> 32, c2 = 0, c3 = 0, k0 = seed, k1 = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{c0} * 0xD2511F53u, second = uint64_t{c2} * 0xCD9E8D57u;
    c0 = (second >> 32) ^ c1 ^ k0, c1 = second, c2 = (first >> 32) ^ c3 ^ k1, c3 = first;
    k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
  }
  const auto uniform = [](uint64_t high, uint32_t low) {
    return static_cast<double>(high << 21 | low >> 11) * 0x1p-53;
  };
  return {uniform(c0, c1), uniform(c2, c3)};
}

}  // namespace samebits::logprob::sampling
