// Grid sizes, and launching a kernel while the one before it is still running.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace onnx2trt_plugins {

__host__ __device__ constexpr int64_t ceilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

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

// Hides the launch latency of `kernel`, which must call waitForPreviousKernel before it touches
// global memory. An ordinary launch before compute capability 9.0, and before CUDA 12.3, whose
// graphs cannot hold such a dependency.
template <typename... Parameters, typename... Arguments>
cudaError_t launchEarly(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t sharedBytes,
                        cudaStream_t stream, Arguments const&... arguments) {
  // What the kernel was compiled for decides: older PTX lacks the wait, also on a newer GPU.
  cudaFuncAttributes compiled;
  if (cudaError_t const error = cudaFuncGetAttributes(&compiled, kernel)) return error;
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  unsigned const attributes = CUDART_VERSION >= 12030 && compiled.ptxVersion >= 90;
  cudaLaunchConfig_t const config{grid, block, sharedBytes, stream, &early, attributes};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace onnx2trt_plugins
