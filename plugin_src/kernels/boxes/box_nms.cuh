// The inputs and outputs of BoxNms, for both of its methods.
#pragma once

#include "kernels/boxes/box_nms.h"
#include "kernels/boxes/overlap.cuh"
#include "kernels/boxes/scores.cuh"

namespace onnx2trt_plugins {

// For few and short lists; see box_nms_short.cu. The workspace covers every smaller problem.
size_t shortNmsWorkspaceBytes(const BoxNmsProblem& problem);
bool tryShortNms(const BoxNmsProblem& problem, void* workspace, cudaStream_t stream);

__device__ inline Box cornersOf(const BoxNmsProblem& problem, Box box) {
  if (!problem.centerAndSize) return withOrderedCorners(box);
  const float halfWidth = __fmul_rn(box.x2, 0.5f), halfHeight = __fmul_rn(box.y2, 0.5f);
  return {box.x1 - halfWidth, box.y1 - halfHeight, box.x1 + halfWidth, box.y1 + halfHeight};
}

__device__ inline unsigned keptLimit(const BoxNmsProblem& problem, int64_t bound) {
  return problem.maxPerClassInput ? min(max(*problem.maxPerClassInput, int64_t{0}), bound) : bound;
}

__device__ inline IouTest iouTestOf(const BoxNmsProblem& problem) {
  const float iou = problem.iouThresholdInput ? *problem.iouThresholdInput : problem.iouThreshold;
  return IouTest(iou < 0 ? 0 : iou);
}

__device__ inline float scoreThresholdOf(const BoxNmsProblem& problem) {
  return problem.scoreThresholdInput ? *problem.scoreThresholdInput : problem.scoreThreshold;
}

__device__ inline void storeRow(const BoxNmsProblem& problem, size_t row, unsigned image,
                                unsigned label, unsigned box) {
  const auto store = [&](auto* out) {
    out += row * (2 + problem.classColumn);
    *out++ = image;
    if (problem.classColumn) *out++ = label;
    *out = box;
  };
  if (problem.int32Indices)
    store(static_cast<int32_t*>(problem.indices));
  else
    store(static_cast<int64_t*>(problem.indices));
}

}  // namespace onnx2trt_plugins
