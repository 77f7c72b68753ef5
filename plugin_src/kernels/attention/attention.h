// Multi-scale deformable attention: bilinear samples of every level, weighted and summed.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace onnx2trt_plugins {

constexpr int kMaxAttentionLevels = 8;
constexpr int kMaxAttentionPoints = 1024;    // on one level
constexpr int kMaxAttentionSide = 1 << 22;   // positions are floats
constexpr int kMaxAttentionCells = 1 << 28;  // those of all levels add up within 32 bits

enum class Reference { kNone, kPoint, kBox };

// A tensor of fp32 or fp16.
struct FloatInput {
  const void* data;
  bool half;
};

struct AttentionLevel {
  int32_t height, width;  // unless the sizes are on the device
  int32_t pointsEnd;      // the points of this level and of those before it
  float offsetScale;
};

struct AttentionArgs {
  int32_t images, cells, heads, headWidth, queries, points;
  int32_t cellHeads;     // from one cell of the values to the next; at least `heads`
  FloatInput values;     // [images, cells, cellHeads, headWidth], from the first head to read
  FloatInput locations;  // [images, queries, heads, points, 2]
  FloatInput weights;    // [images, queries, heads, points]
  bool softmax;

  Reference reference;
  FloatInput references;  // [images or 1, queries, levelCount or 1, 2 or 4]
  int32_t referenceImages, referenceLevels;

  AttentionLevel levels[kMaxAttentionLevels];
  int32_t levelCount;
  const void* levelSizes;  // on the device, [levelCount, 2] as height, width; or null
  bool levelSizes64;

  void* output;  // [images, queries, heads, headWidth], of the values' type
};

// A level whose size on the device does not fit in the values is taken as empty.
// One launch, no workspace; the result is the same on every run.
void deformableAttention(const AttentionArgs& args, cudaStream_t stream);

}  // namespace onnx2trt_plugins
