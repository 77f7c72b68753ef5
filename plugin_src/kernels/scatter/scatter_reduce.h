// Reduces rows of updates into the rows of a tensor that their indices name.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace onnx2trt_plugins {

enum class Reduction { kAdd, kMul, kMin, kMax };
enum class ScatterElement { kFloat32, kFloat16, kBFloat16, kInt32, kInt64 };

// How an update finds its target row, which has a coordinate on each of `rank` axes.
struct ScatterIndices {
  const void* values;
  bool int64;
  int rank;
  int32_t targetShape[8];
  // An update has one index, for this axis, and its own position in `updateShape` gives the other
  // coordinates. With -1, it has an index for each axis.
  int axis;
  int32_t updateShape[8];
  // On the device, or null. Update n is left out if n / countStride % countSize is *count or more.
  const int32_t* count;
  int32_t countStride, countSize;
  bool countsTargets;  // the indexed axis, or the first, has only *count slices
};

struct ScatterArgs {
  Reduction reduction;
  ScatterElement element;
  const void* data;     // [outer, targets, width]
  const void* updates;  // [outer, rows, width]
  void* output;
  int64_t outer;
  int32_t width, targets, rows;
  ScatterIndices indices;
};

size_t scatterWorkspaceBytes(const ScatterArgs& args);

// A negative index counts from the end, and an update whose index is out of range is left out.
// The workspace may hold anything. The result is the same on every run.
void scatterReduce(const ScatterArgs& args, void* workspace, cudaStream_t stream);

}  // namespace onnx2trt_plugins
