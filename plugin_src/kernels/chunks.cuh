// 16-byte accesses to tensors that may start at any address.
#pragma once

#include <cstdint>

namespace onnx2trt_plugins {

constexpr int kChunkBytes = 16;

// How far `pointer` lies past a 16-byte boundary.
__host__ __device__ inline uint32_t misalignment(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % kChunkBytes;
}

// Starts bringing `address` into the L2 cache.
__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The same for whole, aligned chunks, from compute capability 9.0.
__device__ inline void prefetchRange(const void* first, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#endif
}

// A chunk that holds copies of `value`.
template <typename T>
__host__ __device__ uint4 repeated(T value) {
  const uint64_t pattern = value * (~uint64_t{0} / T(~T{0}));
  const uint32_t low = pattern, high = pattern >> 32;
  return {low, high, low, high};
}

// 16 bytes from any address. Loading and realigning are apart so that several loads can be in
// flight. It reads the whole of each aligned chunk that it touches: the caller keeps those in
// bounds.
struct UnalignedChunk {
  uint4 low, high;
  uint32_t skip;

  __device__ void load(const void* address) {
    skip = misalignment(address);
    const auto* aligned = reinterpret_cast<const uint4*>(static_cast<const char*>(address) - skip);
    low = __ldg(aligned);
    if (skip != 0) high = __ldg(aligned + 1);
  }

  __device__ uint4 value() const {
    uint32_t w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; ++i) w[i] = skip & 8 ? w[i + 2] : w[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) w[i] = skip & 4 ? w[i + 1] : w[i];
    const uint32_t bits = skip * 8;  // the funnel shift takes this modulo 32
    return {__funnelshift_r(w[0], w[1], bits), __funnelshift_r(w[1], w[2], bits),
            __funnelshift_r(w[2], w[3], bits), __funnelshift_r(w[3], w[4], bits)};
  }
};

// Calls `body` with a zero of the unsigned type that is `bytes` wide: 1, 2, 4 or 8.
template <typename Body>
auto withWidth(int bytes, Body body) {
  switch (bytes) {
    case 1: return body(uint8_t{});
    case 2: return body(uint16_t{});
    case 4: return body(uint32_t{});
    default: return body(uint64_t{});
  }
}

}  // namespace onnx2trt_plugins
