// The usual Pad: its amounts and value are known on the host, and no amount reaches past one copy
// of the input. Small and image-sized tensors end in a few µs, so the instructions and the lines
// of parameters that come before the first load count, and these kernels have few of either.
#pragma once

#include <algorithm>

#include "kernels/chunks.cuh"
#include "kernels/launch.cuh"
#include "kernels/pad_layout.cuh"

namespace onnx2trt_plugins::plain_pad {

constexpr int kThreads = 256;
constexpr int kMaxAxes = 4;
constexpr int kMaxChunkAxes = 2;
constexpr int kMaxSteps = 3;
constexpr int kFillSlope = 2;

template <typename T, int Axes>
struct Pad {
  const T* input;
  T* output;
  uint32_t elements;
  int16_t slope;   // as in AxisMap, or kFillSlope
  uint16_t steps;  // chunks that a thread writes
  T fill;
  PlainAxis axes[Axes];

  // Sets each axis's position in the input, which may lie outside it; gives the leading position.
  __device__ uint32_t locate(uint32_t element, uint32_t (&at)[Axes]) const {
#pragma unroll
    for (int a = 0; a < Axes; ++a) {
      const uint32_t above = axes[a].outputSize.divide(element);
      at[a] = element - above * axes[a].outputSize.value - axes[a].begin;
      element = above;
    }
    return element;
  }

  template <bool kFills>
  __device__ T read(uint32_t element) const {
    uint32_t at[Axes], offset = locate(element, at);
    bool inside = true;
#pragma unroll
    for (int a = Axes - 1; a >= 0; --a) {
      const uint32_t size = axes[a].inputSize;
      inside &= at[a] < size;
      if (!kFills && at[a] >= size) at[a] = AxisMap<uint32_t>(slope, size).foldOnce(at[a]);
      offset = offset * size + at[a];
    }
    return element < elements && (inside || !kFills) ? __ldg(input + offset) : fill;
  }
};

template <typename T, int Axes, int PerThread>
__global__ void __launch_bounds__(kThreads) byElements(const Pad<T, Axes> pad) {
  const uint32_t first = blockIdx.x * (kThreads * PerThread) + threadIdx.x;
  T values[PerThread];
  if (pad.slope == kFillSlope) {
#pragma unroll
    for (int i = 0; i < PerThread; ++i) values[i] = pad.template read<true>(first + i * kThreads);
  } else {
#pragma unroll
    for (int i = 0; i < PerThread; ++i) values[i] = pad.template read<false>(first + i * kThreads);
  }
#pragma unroll
  for (int i = 0; i < PerThread; ++i) {
    if (first + i * kThreads < pad.elements) pad.output[first + i * kThreads] = values[i];
  }
}

// For wide elements, constant mode and rows of whole chunks, as when an image is padded to a
// multiple of a stride. No chunk crosses a row, so each element's load only needs a condition.
template <typename T, int Axes>
__global__ void __launch_bounds__(kThreads) byChunks(const Pad<T, Axes> pad) {
  constexpr uint32_t kPerChunk = kChunkBytes / sizeof(T), kStep = kThreads * kPerChunk;
  struct alignas(kChunkBytes) Chunk {
    T elements[kPerChunk];
  };
  const uint32_t start = blockIdx.x * pad.steps * kStep;
  const uint32_t end = min(start + pad.steps * kStep, pad.elements);
#pragma unroll 1
  for (uint32_t element = start + threadIdx.x * kPerChunk; element < end; element += kStep) {
    uint32_t at[Axes], offset = pad.locate(element, at), length = pad.axes[0].inputSize;
#pragma unroll
    for (int a = Axes - 1; a >= 0; --a) {
      offset = offset * pad.axes[a].inputSize + at[a];
      if (a > 0 && at[a] >= pad.axes[a].inputSize) length = 0;
    }
    const T* input = pad.input + static_cast<int32_t>(offset);
    Chunk chunk;
#pragma unroll
    for (uint32_t k = 0; k < kPerChunk; ++k) {
      chunk.elements[k] = at[0] + k < length ? __ldg(input + k) : pad.fill;
    }
    *reinterpret_cast<Chunk*>(pad.output + element) = chunk;
  }
}

// A few steps a block, if that makes the grid one wave. More blocks start too slowly.
inline int stepsFor(int64_t blocks) {
  int device = 0, processors = 1, threads = kThreads;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
  cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, device);
  const int64_t waves = ceilDiv(blocks, processors * (threads / kThreads));
  return waves <= kMaxSteps ? waves : 1;
}

// False if another kernel suits better. `mostElements` is where that kernel overtakes byElements.
template <typename T, int Axes = 1>
bool launch(const PadProblem& problem, const PlainAxes& plain, int64_t outputs,
            int64_t mostElements, cudaStream_t stream) {
  if constexpr (Axes < kMaxAxes) {
    if (plain.count > Axes) {
      return launch<T, Axes + 1>(problem, plain, outputs, mostElements, stream);
    }
  }
  if (plain.count != Axes || problem.value) return false;
  const bool constant = problem.mode == PadMode::Constant;
  Pad<T, Axes> pad{static_cast<const T*>(problem.input),
                   static_cast<T*>(problem.output),
                   static_cast<uint32_t>(outputs),
                   static_cast<int16_t>(constant ? kFillSlope : slopeOf(problem.mode)),
                   1,
                   static_cast<T>(problem.valueBits)};
  std::copy_n(plain.of, Axes, pad.axes);
  if (outputs <= kFewElements) {
    byElements<T, Axes, 1><<<ceilDiv(outputs, kThreads), kThreads, 0, stream>>>(pad);
    return true;
  }
  if constexpr (sizeof(T) >= 4 && Axes <= kMaxChunkAxes) {
    const int64_t rowBytes = pad.axes[0].outputSize.value * sizeof(T);
    if (constant && misalignment(pad.output) == 0 && rowBytes % kChunkBytes == 0) {
      const int64_t blocks = ceilDiv(outputs * sizeof(T), kThreads * kChunkBytes);
      pad.steps = stepsFor(blocks);
      byChunks<<<ceilDiv(blocks, pad.steps), kThreads, 0, stream>>>(pad);
      return true;
    }
  }
  if (outputs > mostElements) return false;
  byElements<T, Axes, 4><<<ceilDiv(outputs, 4 * kThreads), kThreads, 0, stream>>>(pad);
  return true;
}

}  // namespace onnx2trt_plugins::plain_pad
