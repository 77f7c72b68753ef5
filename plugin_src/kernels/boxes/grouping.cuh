// How a head's boxes look to NMS.
#pragma once

#include "kernels/boxes/box_maths.cuh"
#include "kernels/boxes/overlap.cuh"
#include "kernels/ranking/block_group.cuh"

namespace onnx2trt_plugins {

// How far apart offsets move the groups. The whole block calls it, with the image's largest
// coordinates, or with null if the step is not measured.
__device__ inline float groupStep(const GroupedNms& nms, const float* largestCoordinates,
                                  unsigned count, size_t image) {
  if (!largestCoordinates) return nms.groupStep;
  float largest = -INFINITY;
#pragma unroll 5
  for (unsigned i = threadIndex(); i < count; i += blockDim.x)
    largest = fmaxf(largest, largestCoordinates[image * count + i]);
  return blockLargest(largest) + 1;
}

// Whether no box can suppress one of another group. Offsets by a measured step part the groups if
// no coordinate is negative. They leave a gap of 1, which rounding cannot close while the number of
// groups times the image's side is under four million.
inline bool groupsAreApart(const Decoding& decoding, const GroupedNms& nms) {
  if (nms.grouping == Grouping::kSeparate) return true;
  return nms.grouping == Grouping::kOffsets && nms.groupStep == 0 && !nms.plusOne &&
         decoding.clip != Clip::kNone;
}

__device__ inline Box seenByNms(const GroupedNms& nms, Box box, int group, float step) {
  if (nms.grouping == Grouping::kOffsets) {
    const float offset = __fmul_rn(group, step);
    box = {box.x1 + offset, box.y1 + offset, box.x2 + offset, box.y2 + offset};
  }
  box.x2 += oneIf(nms.plusOne);
  box.y2 += oneIf(nms.plusOne);
  return withOrderedCorners(box);
}

}  // namespace onnx2trt_plugins
