// When one box suppresses another: ONNX Runtime's arithmetic, one rounding an operation.
#pragma once

#include <cuda_runtime.h>

#include "kernels/boxes/box.h"

namespace onnx2trt_plugins {

// A NaN stays in the box, which then suppresses nothing.
__device__ inline Box withOrderedCorners(Box box) {
  const bool flipX = box.x1 > box.x2, flipY = box.y1 > box.y2;
  return {flipX ? box.x2 : box.x1, flipY ? box.y2 : box.y1, flipX ? box.x1 : box.x2,
          flipY ? box.y1 : box.y2};
}

__device__ inline float area(Box box) { return __fmul_rn(box.x2 - box.x1, box.y2 - box.y1); }

// True of every pair that suppresses, and far cheaper to ask.
__device__ inline bool touch(Box a, Box b) {
  return (a.x1 < b.x2) & (b.x1 < a.x2) & (a.y1 < b.y2) & (b.y1 < a.y2);
}

// The threshold is in [0, 1].
__device__ inline bool suppresses(Box a, Box b, float threshold) {
  const float width = fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1);
  const float height = fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1);
  const float shared = __fmul_rn(width, height), areaA = area(a), areaB = area(b);
  const float joint = (areaA + areaB) - shared;
  return width > 0 && height > 0 && areaA > 0 && areaB > 0 && joint > 0 &&
         __fdiv_rn(shared, joint) > threshold;
}

}  // namespace onnx2trt_plugins
