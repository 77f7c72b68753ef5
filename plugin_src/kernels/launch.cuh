// Grid sizes, and launching a kernel while the one before it is still running.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace onnx2trt_plugins {

__host__ __device__ constexpr int64_t ceilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline int deviceAttribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

// Lets a kernel started with launchEarly begin, once every block of this one has got here.
__device__ inline void releaseNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when the previous kernel has ended and its writes can be seen.
__device__ inline void waitForPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Whether the code that this GPU runs for `kernel` has the features of compute capability 9.0.
// The GPU's own does not tell: it may run PTX that was compiled for an older one.
template <typename Kernel>
bool compiledFor90(Kernel* kernel) {
  cudaFuncAttributes compiled;
  return cudaFuncGetAttributes(&compiled, kernel) == cudaSuccess && compiled.ptxVersion >= 90;
}

// Hides the launch latency of `kernel`, which must call waitForPreviousKernel before it touches
// global memory. An ordinary launch before compute capability 9.0, and before CUDA 12.3, whose
// graphs cannot hold such a dependency.
template <typename... Parameters, typename... Arguments>
cudaError_t launchEarly(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t sharedBytes,
                        cudaStream_t stream, Arguments const&... arguments) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  unsigned const attributes = CUDART_VERSION >= 12030 && compiledFor90(kernel);
  cudaLaunchConfig_t const config{grid, block, sharedBytes, stream, &early, attributes};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// A grid of `clusters` clusters of `blocks` blocks. Needs compiledFor90(kernel).
template <typename... Parameters, typename... Arguments>
cudaError_t launchClusters(void (*kernel)(Parameters...), unsigned clusters, unsigned blocks,
                           unsigned threads, cudaStream_t stream, Arguments const&... arguments) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {blocks, 1, 1};
  cudaLaunchConfig_t const config{clusters * blocks, threads, 0, stream, &cluster, 1};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace onnx2trt_plugins
