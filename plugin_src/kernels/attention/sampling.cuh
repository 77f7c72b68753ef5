// What the attention kernels share: the levels, and where on them a point lies.
#pragma once

#include <cuda_fp16.h>

#include "kernels/attention/attention.h"
#include "kernels/warp.cuh"

namespace onnx2trt_plugins {

constexpr int kMaxGridSide = 65535;

struct alignas(16) Level {
  int32_t height, width, firstCell, pointsEnd;
};

// The values of a FloatInput from some element on.
struct FloatRow {
  const void* first;
  bool half;

  __device__ FloatRow(FloatInput input, uint32_t row, uint32_t length)
      : first(static_cast<const char*>(input.data) +
              uint64_t{row} * (length * (input.half ? 2 : 4))),
        half(input.half) {}

  __device__ float operator[](uint32_t index) const {
    if (half) return __ldg(static_cast<const __half*>(first) + index);
    return __ldg(static_cast<const float*>(first) + index);
  }

  template <bool kAligned>
  __device__ float2 pair(uint32_t index) const {
    if (!kAligned) return {(*this)[2 * index], (*this)[2 * index + 1]};
    if (half) return __half22float2(__ldg(static_cast<const __half2*>(first) + index));
    return __ldg(static_cast<const float2*>(first) + index);
  }
};

__device__ inline int64_t side(const AttentionArgs& args, int index) {
  return args.levelSizes64 ? static_cast<const int64_t*>(args.levelSizes)[index]
                           : static_cast<const int32_t*>(args.levelSizes)[index];
}

// By the first warp.
__device__ inline void tabulateLevels(const AttentionArgs& args, Level* levels) {
  const int i = min(static_cast<int>(threadIdx.x), args.levelCount - 1);
  const int64_t height = args.levelSizes ? side(args, 2 * i) : args.levels[i].height;
  const int64_t width = args.levelSizes ? side(args, 2 * i + 1) : args.levels[i].width;
  const bool sane = min(height, width) > 0 && max(height, width) <= kMaxAttentionSide &&
                    height * width <= args.cells;
  const uint32_t cells = sane ? height * width : 0, end = warpInclusiveSum(cells);
  if (threadIdx.x >= args.levelCount) return;
  Level level{0, 0, 0, args.levels[i].pointsEnd};
  if (sane && end <= args.cells) {
    level.height = height;
    level.width = width;
    level.firstCell = end - cells;
  }
  levels[i] = level;
}

// Turns a location, or an offset from the reference, into cells of a level.
struct Frame {
  float2 origin, unit;

  // Counted from the first cell's centre. As in ONNX Runtime, NaN and what is too large for an
  // index stand for the map's first edge.
  __device__ float2 place(float2 given) const {
    const auto usable = [](float fromEdge) { return fabsf(fromEdge) < 0x1p62f ? fromEdge : 0.0f; };
    return {usable(origin.x + given.x * unit.x) - 0.5f, usable(origin.y + given.y * unit.y) - 0.5f};
  }
};

// For the image of this block, which is blockIdx.z.
template <bool kAligned>
__device__ Frame frameOf(const AttentionArgs& args, uint32_t query, int levelIndex,
                         const Level& level) {
  const float width = level.width, height = level.height;
  if (args.reference == Reference::kNone) return {{0.0f, 0.0f}, {width, height}};
  const bool box = args.reference == Reference::kBox;
  const uint32_t image = min(blockIdx.z, args.referenceImages - 1);
  const FloatRow row(args.references, image * args.queries + query,
                     args.referenceLevels * (box ? 4 : 2));
  const uint32_t own = min(levelIndex, args.referenceLevels - 1);
  const float2 centre = row.pair<kAligned>(box ? 2 * own : own);
  const float scale = args.levels[levelIndex].offsetScale;
  Frame frame{{centre.x * width, centre.y * height}, {scale, scale}};
  if (box) {
    const float2 size = row.pair<kAligned>(2 * own + 1);
    frame.unit = {size.x * width * scale, size.y * height * scale};
  }
  return frame;
}

}  // namespace onnx2trt_plugins
