// What the attention kernels share: the levels, and where on them a point lies.
#pragma once

#include <cuda_fp16.h>

#include "kernels/attention/attention.h"
#include "kernels/channels.cuh"
#include "kernels/warp.cuh"

namespace onnx2trt_plugins {

constexpr int kMaxGridSide = 65535;

struct alignas(16) ValueLevel {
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

  // Loading and converting are apart so that several loads can be in flight.
  __device__ uint2 bits(uint32_t index) const {
    if (half) return {__ldg(static_cast<const uint16_t*>(first) + index), 0};
    return {__ldg(static_cast<const uint32_t*>(first) + index), 0};
  }

  __device__ uint2 alignedPairBits(uint32_t index) const {
    if (half) return {__ldg(static_cast<const uint32_t*>(first) + index), 0};
    return __ldg(static_cast<const uint2*>(first) + index);
  }

  __device__ float2 convert(uint2 bits) const {
    if (half) return __half22float2(reinterpret_cast<const __half2&>(bits.x));
    return {__uint_as_float(bits.x), __uint_as_float(bits.y)};
  }

  __device__ float operator[](uint32_t index) const { return convert(bits(index)).x; }

  template <bool kAligned>
  __device__ float2 pair(uint32_t index) const {
    if (!kAligned) return {(*this)[2 * index], (*this)[2 * index + 1]};
    return convert(alignedPairBits(index));
  }
};

__device__ inline int64_t side(const AttentionArgs& args, int index) {
  return args.levelSizes64 ? static_cast<const int64_t*>(args.levelSizes)[index]
                           : static_cast<const int32_t*>(args.levelSizes)[index];
}

// By the first warp.
__device__ inline void tabulateLevels(const AttentionArgs& args, ValueLevel* levels) {
  const int i = min(static_cast<int>(threadIdx.x), args.levelCount - 1);
  const int64_t height = args.levelSizes ? side(args, 2 * i) : args.levels[i].height;
  const int64_t width = args.levelSizes ? side(args, 2 * i + 1) : args.levels[i].width;
  const bool sane = min(height, width) > 0 && max(height, width) <= kMaxAttentionSide &&
                    height * width <= args.cells;
  const uint32_t cells = sane ? height * width : 0, end = warpInclusiveSum(cells);
  if (threadIdx.x >= args.levelCount) return;
  ValueLevel level{0, 0, 0, args.levels[i].pointsEnd};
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

// In the image of this block, which is blockIdx.z.
__device__ inline FloatRow referencesOf(const AttentionArgs& args, uint32_t query) {
  const uint32_t image = min(blockIdx.z, args.referenceImages - 1);
  return FloatRow(args.references, image * args.queries + query,
                  args.referenceLevels * (args.reference == Reference::kBox ? 4 : 2));
}

template <bool kAligned>
__device__ Frame frameOf(const AttentionArgs& args, uint32_t query, int levelIndex,
                         const ValueLevel& level) {
  const float width = level.width, height = level.height;
  if (args.reference == Reference::kNone) return {{0.0f, 0.0f}, {width, height}};
  const bool box = args.reference == Reference::kBox;
  const FloatRow row = referencesOf(args, query);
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

// The corners of a sample. A cell is counted in a thread's pieces of the values, and is negative if
// it is outside the level.
struct Corners {
  int4 cells;
  float4 weights;

  __device__ static Corners none() { return {{-1, -1, -1, -1}, {}}; }
};

__device__ inline Corners locate(const ValueLevel& level, float2 at, float weight,
                                 uint32_t pieces) {
  const float x = fminf(fmaxf(at.x, -2.0f), level.width),
              y = fminf(fmaxf(at.y, -2.0f), level.height);
  const float across = x - floorf(x), down = y - floorf(y);
  const uint32_t column = __float2int_rd(x), row = __float2int_rd(y);
  const bool left = column < level.width, right = column + 1 < level.width;
  const bool top = row < level.height, bottom = row + 1 < level.height;
  const int above = (level.firstCell + row * level.width + column) * pieces,
            below = above + level.width * pieces;
  const float upper = weight * (top ? 1.0f - down : 0.0f), lower = weight * (bottom ? down : 0.0f);
  const float before = left ? 1.0f - across : 0.0f, after = right ? across : 0.0f;
  return {{top && left ? above : -1, top && right ? int(above + pieces) : -1,
           bottom && left ? below : -1, bottom && right ? int(below + pieces) : -1},
          {upper * before, upper * after, lower * before, lower * after}};
}

// A thread's channels of the four corners; zeros for those outside.
template <typename T, int Count>
struct CornerValues {
  Channels<T, Count> corners[4];

  __device__ void load(const T* values, int4 cells) {
    const int each[] = {cells.x, cells.y, cells.z, cells.w};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (each[k] >= 0) corners[k].load(values, each[k]);
    }
  }

  __device__ void addTo(ChannelSums<T, Count>& sums, float4 weights) const {
    sums.add(weights.x, corners[0]);
    sums.add(weights.y, corners[1]);
    sums.add(weights.z, corners[2]);
    sums.add(weights.w, corners[3]);
  }
};

}  // namespace onnx2trt_plugins
