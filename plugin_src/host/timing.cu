// The two kernels that timing needs. Each function returns null, or what went wrong.
#include <cuda_runtime.h>

#include <cstddef>

namespace {

constexpr int kThreads = 256;

__global__ void nothing() {}

// The memory is zero, so the store never happens; it only keeps the load from being removed.
__global__ void readZeros(uint4* memory) {
  const uint4 chunk = memory[size_t{blockIdx.x} * kThreads + threadIdx.x];
  if (chunk.x | chunk.y | chunk.z | chunk.w) *memory = chunk;
}

const char* lastError() {
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" const char* onnx2trtHostLaunchNothing(cudaStream_t stream) {
  nothing<<<1, 1, 0, stream>>>();
  return lastError();
}

extern "C" const char* onnx2trtHostReadZeros(void* memory, size_t bytes, cudaStream_t stream) {
  readZeros<<<bytes / sizeof(uint4) / kThreads, kThreads, 0, stream>>>(static_cast<uint4*>(memory));
  return lastError();
}

#pragma GCC visibility pop
