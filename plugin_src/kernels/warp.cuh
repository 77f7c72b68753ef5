// Sums and maxima over the lanes of a warp, all of which must take part.
#pragma once

#include <cstdint>

namespace onnx2trt_plugins {

constexpr uint32_t kAllLanes = ~0u;

__device__ inline uint32_t lanesBelow() { return (1u << threadIdx.x % 32) - 1; }

// Combines the values of each `lanes` neighbouring lanes, a power of two.
template <class T, class Combine>
__device__ T acrossLanes(T value, int lanes, Combine combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

__device__ inline unsigned warpLargest(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  return acrossLanes(value, 32, [](unsigned a, unsigned b) { return max(a, b); });
#endif
}

__device__ inline uint32_t warpUnion(uint32_t bits) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(kAllLanes, bits);
#else
  return acrossLanes(bits, 32, [](uint32_t a, uint32_t b) { return a | b; });
#endif
}

__device__ inline uint32_t warpSum(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
  return acrossLanes(value, 32, [](uint32_t a, uint32_t b) { return a + b; });
#endif
}

__device__ inline uint32_t warpInclusiveSum(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const uint32_t below = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value += below;
  }
  return value;
}

}  // namespace onnx2trt_plugins
