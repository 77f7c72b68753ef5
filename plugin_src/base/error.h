// Errors for ops and kernel launchers. The plugin base catches them at TensorRT's boundary.
#pragma once

#include <cuda_runtime_api.h>

#include <sstream>
#include <stdexcept>

namespace onnx2trt_plugins {

template <typename... Parts>
[[noreturn]] void fail(Parts const&... message) {
  std::ostringstream text;
  (text << ... << message);
  throw std::runtime_error(text.str());
}

// require(topN > 0, "top_n must be positive, not ", topN)
template <typename... Parts>
void require(bool condition, Parts const&... message) {
  if (!condition) fail(message...);
}

inline void checkCuda(cudaError_t status) {
  if (status != cudaSuccess) fail("CUDA error: ", cudaGetErrorString(status));
}

}  // namespace onnx2trt_plugins
