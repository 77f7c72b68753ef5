// Deformable attention of many queries with four points a level, as most detectors have it.
#pragma once

#include "kernels/attention/attention.h"

namespace onnx2trt_plugins {

// For aligned tensors whose heads are whole chunks.
bool suitsFourPoints(const AttentionArgs& args);

void attendFourPoints(const AttentionArgs& args, cudaStream_t stream);

}  // namespace onnx2trt_plugins
