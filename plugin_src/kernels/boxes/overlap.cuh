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

// Asks whether the rounded quotient of intersection and union is above a threshold in [0, 1],
// without dividing. It is so if the true quotient lies past the midpoint to the next float. Near
// that point the remainder below is exact, unless it underflows, which takes areas below 1e-22.
class IouTest {
 public:
  __device__ explicit IouTest(float threshold) : threshold_(threshold) {
    halfStep_ = __uint_as_float(__float_as_uint(threshold) & 0x7f800000u) * 0x1p-24f;
  }

  __device__ bool suppresses(Box a, Box b) const { return int(sign(a, b)) < 0; }

  // The top bit is the answer; a GPU's arithmetic gives NaN without it. For boxes that do not meet,
  // `shared` is at most 0 and `joint` at least +0, even if their sizes are negative.
  __device__ unsigned sign(Box a, Box b) const {
    const float width = fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1);
    const float height = fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1);
    const float shared = __fmul_rn(fmaxf(width, 0), height);
    const float joint = (fabsf(area(a)) + fabsf(area(b))) - shared;
    return __float_as_uint(fmaf(halfStep_, joint, -fmaf(-threshold_, joint, shared)));
  }

 private:
  float threshold_;
  float halfStep_;
};

}  // namespace onnx2trt_plugins
