// The softmax of weights that are spread over `lanes` neighbouring lanes, a power of two.
#pragma once

#include "kernels/warp.cuh"

namespace onnx2trt_plugins {

__device__ inline float largestAcross(float value, int lanes) {
  return acrossLanes(value, lanes, [](float a, float b) { return fmaxf(a, b); });
}

__device__ inline float inverseOfSumAcross(float value, int lanes) {
  return __fdividef(1.0f, acrossLanes(value, lanes, [](float a, float b) { return a + b; }));
}

// A spare lane repeats the weights of another, and does not count.
template <int Count>
__device__ void softmaxAcross(float (&weights)[Count], int lanes, bool counts) {
  float largest = weights[0], total = 0.0f;
#pragma unroll
  for (int i = 1; i < Count; ++i) largest = fmaxf(largest, weights[i]);
  largest = largestAcross(largest, lanes);
#pragma unroll
  for (float& weight : weights) total += weight = __expf(weight - largest);
  const float scale = inverseOfSumAcross(counts ? total : 0.0f, lanes);
#pragma unroll
  for (float& weight : weights) weight *= scale;
}

}  // namespace onnx2trt_plugins
