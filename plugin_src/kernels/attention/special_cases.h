// Kernels for the sizes that most detectors have, on aligned tensors whose heads are whole chunks.
#pragma once

#include "kernels/attention/attention.h"

namespace onnx2trt_plugins {

// Many queries with four points a level: an encoder, or a decoder with a batch.
bool suitsFourPoints(const AttentionArgs& args);
void attendFourPoints(const AttentionArgs& args, cudaStream_t stream);

// Few queries with heads of 32 channels: a decoder with one image.
bool suitsFewQueries(const AttentionArgs& args);
void attendFewQueries(const AttentionArgs& args, cudaStream_t stream);

}  // namespace onnx2trt_plugins
