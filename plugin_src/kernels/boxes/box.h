// What the box kernels' callers need to name.
#pragma once

#include <cstdint>

namespace onnx2trt_plugins {

struct alignas(16) Box {
  float x1, y1, x2, y2;
};

// The last two are the two before them, except that they pass NaN.
enum class Test { kNone, kGreaterOrEqual, kGreater, kNotLess, kNotLessOrEqual };

// How many rows of each image exist.
struct RowCounts {
  bool given = false;  // else all
  const int32_t* counts = nullptr;
  bool perImage = false;
};

}  // namespace onnx2trt_plugins
