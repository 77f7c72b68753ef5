#include <algorithm>

#include "kernels/chunks.cuh"
#include "kernels/launch.cuh"
#include "kernels/trim.h"

namespace onnx2trt_plugins {
namespace {

constexpr int kThreads = 256;  // fills a multiprocessor of every supported GPU with whole blocks
constexpr int kUnitsPerThread = 4;        // loads in flight, to hide their latency
constexpr int kMaxBlocks = 4096;          // those that the count leaves idle must cost little
constexpr size_t kTensorsPerLaunch = 16;  // they travel as kernel parameters

struct Batch {
  TrimTensor tensors[kTensorsPerLaunch];
};

// Packs `runs` runs of `length` units that lie `pitch` units apart.
template <typename Unit>
__device__ void pack(const TrimTensor& tensor, uint64_t runs, uint64_t length, uint64_t pitch) {
  const auto* input = static_cast<const Unit*>(tensor.input);
  const uint64_t total = runs * length, stride = gridDim.x * kThreads;
  uint64_t to = blockIdx.x * kThreads + threadIdx.x;
  if (to >= total) return;
  // Both fit in 32 bits, so the only divisions are short and come before the loop.
  const uint32_t shortLength = min(length, uint64_t{UINT32_MAX});
  const uint32_t run = uint32_t(to) / shortLength, runStride = uint32_t(stride) / shortLength;
  const uint64_t gap = pitch - length, withinStride = stride - runStride * length;
  uint64_t within = to - run * length, from = to + run * gap;
  for (; to < total; to += kUnitsPerThread * stride) {
    Unit units[kUnitsPerThread];
#pragma unroll
    for (int i = 0; i < kUnitsPerThread; ++i) {
      if (to + i * stride < total) units[i] = __ldg(input + from);
      from += stride + runStride * gap;
      within += withinStride;
      if (within >= length) within -= length, from += gap;
    }
#pragma unroll
    for (int i = 0; i < kUnitsPerThread; ++i) {
      if (to + i * stride < total) static_cast<Unit*>(tensor.output)[to + i * stride] = units[i];
    }
  }
}

// Copies one run of bytes in whole 16-byte stores, whatever the two addresses are.
__device__ void copyRun(const char* input, char* output, int64_t bytes) {
  // A chunk's margin at each end keeps the unaligned loads inside the input.
  const int64_t head = min(bytes, int64_t{2 * kChunkBytes - misalignment(output)});
  const int64_t chunks = max((bytes - head) / kChunkBytes - 1, int64_t{0});
  const int64_t stride = gridDim.x * kThreads, first = blockIdx.x * kThreads + threadIdx.x;
  const int64_t loose = first < head ? first : first + chunks * kChunkBytes;
  const char looseByte = loose < bytes ? input[loose] : 0;
  for (int64_t at = first; at < chunks; at += kUnitsPerThread * stride) {
    UnalignedChunk loaded[kUnitsPerThread];
#pragma unroll
    for (int i = 0; i < kUnitsPerThread; ++i) {
      if (at + i * stride < chunks) loaded[i].load(input + head + (at + i * stride) * kChunkBytes);
    }
#pragma unroll
    for (int i = 0; i < kUnitsPerThread; ++i) {
      if (at + i * stride >= chunks) break;
      reinterpret_cast<uint4*>(output + head)[at + i * stride] = loaded[i].value();
    }
  }
  if (loose < bytes) output[loose] = looseByte;
}

__global__ void __launch_bounds__(kThreads)
    trim(const __grid_constant__ Batch batch, int32_t rows, const int32_t* count, int32_t* size) {
  waitForPreviousKernel();
  const int32_t kept = min(max(*count, 0), rows);
  if (blockIdx.x + blockIdx.y + threadIdx.x == 0) *size = kept;
  const TrimTensor& tensor = batch.tensors[blockIdx.y];
  const uint64_t length = kept * tensor.sliceBytes, pitch = rows * tensor.sliceBytes;
  if (tensor.outer == 1 || kept == rows) {
    return copyRun(static_cast<const char*>(tensor.input), static_cast<char*>(tensor.output),
                   tensor.outer * length);
  }
  const uint32_t odd = length | pitch | misalignment(tensor.input) | misalignment(tensor.output);
  if (odd % 16 == 0) return pack<uint4>(tensor, tensor.outer, length / 16, pitch / 16);
  if (odd % 8 == 0) return pack<uint64_t>(tensor, tensor.outer, length / 8, pitch / 8);
  if (odd % 4 == 0) return pack<uint32_t>(tensor, tensor.outer, length / 4, pitch / 4);
  if (odd % 2 == 0) return pack<uint16_t>(tensor, tensor.outer, length / 2, pitch / 2);
  pack<uint8_t>(tensor, tensor.outer, length, pitch);
}

}  // namespace

void trimRows(const std::vector<TrimTensor>& tensors, int32_t rows, const int32_t* count,
              int32_t* size, cudaStream_t stream) {
  for (size_t first = 0; first < tensors.size(); first += kTensorsPerLaunch) {
    const size_t taken = std::min(tensors.size() - first, kTensorsPerLaunch);
    Batch batch{};
    int64_t bytes = 1;
    for (size_t i = 0; i < taken; ++i) {
      const TrimTensor& tensor = batch.tensors[i] = tensors[first + i];
      bytes = std::max(bytes, tensor.outer * rows * tensor.sliceBytes);
    }
    const int64_t blocks = std::min<int64_t>(ceilDiv(bytes, kThreads * kChunkBytes), kMaxBlocks);
    launchDependent(trim, dim3(blocks, taken), kThreads, 0, stream, batch, rows, count, size);
  }
}

}  // namespace onnx2trt_plugins
