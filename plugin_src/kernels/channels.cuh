// Neighbouring channels that one thread loads, sums in fp32 and stores.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace onnx2trt_plugins {

// `Count` values that fill 16 bytes, or a single one.
template <typename T, int Count>
struct Channels {
  using Bits = std::conditional_t<Count == 1, T, uint4>;
  static_assert(sizeof(Bits) == Count * sizeof(T));
  Bits bits{};

  // `index` counts pieces of this size, so that an address costs one instruction.
  __device__ void load(const T* first, uint32_t index) {
    bits = __ldg(reinterpret_cast<const Bits*>(first) + index);
  }

  __device__ float operator[](int i) const {
    if constexpr (Count == 1) {
      return bits;
    } else {
      const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
      if constexpr (sizeof(T) == 4) return __uint_as_float(words[i]);
      const __half2 pair = reinterpret_cast<const __half2&>(words[i / 2]);
      return i % 2 ? __high2float(pair) : __low2float(pair);
    }
  }
};

template <typename T, int Count>
struct ChannelSums {
  float sums[Count] = {};

  __device__ void add(float weight, const Channels<T, Count>& channels) {
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] += weight * channels[i];
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (float& sum : sums) sum *= factor;
  }

  __device__ bool finite() const {
    float total = 0.0f;
#pragma unroll
    for (const float sum : sums) total += sum;
    return isfinite(total);
  }

  // Past the caches, which the inputs need.
  __device__ void store(T* address) const {
    using Bits = typename Channels<T, Count>::Bits;
    alignas(Bits) T values[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = static_cast<T>(sums[i]);
    __stcs(reinterpret_cast<Bits*>(address), reinterpret_cast<const Bits&>(values));
  }
};

}  // namespace onnx2trt_plugins
