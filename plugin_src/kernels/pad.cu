// Both kernels walk the output, so every store is aligned and whole whatever the amounts are.
#include "kernels/pad.h"

#include <algorithm>

#include "kernels/chunks.cuh"
#include "kernels/launch.cuh"
#include "kernels/pad_layout.cuh"

namespace onnx2trt_plugins {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * 32;
constexpr int kChunksPerThread = 4;
constexpr int kElementsPerThread = 4;
constexpr int kEdgesPerThread = 2;
constexpr int64_t kShortRowBytes = 64;  // shorter rows leave too few whole chunks
constexpr int64_t kFewElements = 1 << 18;  // too few chunks to fill the GPU

template <typename T, typename Index>
struct Tensors {
  const T* input;
  T* output;
  const T* valueOnDevice;
  T valueOnHost;
  Index elements;
  Index lead;                   // output elements between the last 16-byte boundary and the first
  Index firstSafe, safeStarts;  // input offsets whose unaligned chunk is read without overrun

  __device__ T value() const { return valueOnDevice ? __ldg(valueOnDevice) : valueOnHost; }
};

// Reads the values of N output elements; those past the end get the fill value.
template <int N, typename T, typename Index>
__device__ void gather(const Tensors<T, Index>& tensors, const PadLayout<Index>& layout,
                       const Index (&elements)[N], T fill, T (&values)[N]) {
  typename PadLayout<Index>::Source sources[N];
  layout.locate(elements, sources);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const bool copied = elements[i] < tensors.elements && sources[i].offset != layout.kFill;
    values[i] = copied ? __ldg(tensors.input + sources[i].offset) : fill;
  }
}

template <typename T, typename Index>
__global__ void __launch_bounds__(kThreads)
    padElements(Tensors<T, Index> tensors, const __grid_constant__ PadLayout<Index> layout) {
  Index elements[kElementsPerThread];
  T values[kElementsPerThread];
#pragma unroll
  for (int i = 0; i < kElementsPerThread; ++i) {
    elements[i] = (Index{blockIdx.x} * kElementsPerThread + i) * kThreads + threadIdx.x;
  }
  gather(tensors, layout, elements, tensors.value(), values);
#pragma unroll
  for (int i = 0; i < kElementsPerThread; ++i) {
    if (elements[i] < tensors.elements) tensors.output[elements[i]] = values[i];
  }
}

template <typename T>
__device__ uint4 repeated(T value) {
  const uint64_t pattern = value * (~uint64_t{0} / T(~T{0}));
  const uint32_t low = pattern, high = pattern >> 32;
  return {low, high, low, high};
}

// A thread writes 16-byte chunks. Most are one run of the input or all fill. The few that cross an
// edge are listed, and the whole warp shares out their elements, so that no lane waits on another.
template <typename T, typename Index>
__global__ void __launch_bounds__(kThreads)
    padChunks(Tensors<T, Index> tensors, const __grid_constant__ PadLayout<Index> layout) {
  constexpr uint32_t kPerChunk = kChunkBytes / sizeof(T), kWarpChunks = 32 * kChunksPerThread;
  __shared__ uint8_t edgeLists[kWarps][kWarpChunks];
  __shared__ uint4 edgeChunks[kWarps][kWarpChunks];
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  // Wraps below zero for a chunk that starts before the output.
  const Index start = (Index{blockIdx.x} * kWarps + warp) * kWarpChunks * kPerChunk - tensors.lead;
  const T fill = tensors.value();

  Index elements[kChunksPerThread];
  typename PadLayout<Index>::Source sources[kChunksPerThread];
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) elements[i] = start + (i * 32 + lane) * kPerChunk;
  layout.locate(elements, sources);

  UnalignedChunk chunks[kChunksPerThread];
  bool edge[kChunksPerThread];
  uint32_t edges = 0;
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    const bool whole = elements[i] < tensors.elements && sources[i].run >= kPerChunk;
    const bool copied = whole && sources[i].offset - tensors.firstSafe < tensors.safeStarts;
    chunks[i].low = repeated(fill);
    chunks[i].skip = 0;
    if (copied) chunks[i].load(tensors.input + sources[i].offset);
    edge[i] = whole ? !copied && sources[i].offset != layout.kFill
                    : elements[i] + tensors.lead < tensors.elements + tensors.lead;
    const uint32_t votes = __ballot_sync(~0u, edge[i]);
    if (edge[i]) edgeLists[warp][edges + __popc(votes & ((1u << lane) - 1))] = i * 32 + lane;
    edges += __popc(votes);
  }
  __syncwarp();

#pragma unroll 1
  for (uint32_t done = 0; done < edges * kPerChunk; done += 32 * kEdgesPerThread) {
    Index edgeElements[kEdgesPerThread];
    T values[kEdgesPerThread];
#pragma unroll
    for (int i = 0; i < kEdgesPerThread; ++i) {
      const uint32_t listed = (done + i * 32 + lane) / kPerChunk;
      edgeElements[i] = listed < edges
                            ? start + edgeLists[warp][listed] * kPerChunk + lane % kPerChunk
                            : tensors.elements;
    }
    gather(tensors, layout, edgeElements, fill, values);
#pragma unroll
    for (int i = 0; i < kEdgesPerThread; ++i) {
      if (edgeElements[i] >= tensors.elements) continue;
#ifdef DIRECT
      tensors.output[edgeElements[i]] = values[i];
#else
      reinterpret_cast<T*>(edgeChunks[warp])[edgeElements[i] - start] = values[i];
      const Index chunk = edgeElements[i] - lane % kPerChunk;
      if (chunk >= tensors.elements || chunk + kPerChunk > tensors.elements) tensors.output[edgeElements[i]] = values[i];
#endif
    }
  }
  __syncwarp();

#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
#ifdef DIRECT
    if (elements[i] < tensors.elements && !edge[i]) *reinterpret_cast<uint4*>(tensors.output + elements[i]) = chunks[i].value();
#else
    if (elements[i] < tensors.elements && elements[i] + kPerChunk <= tensors.elements) {
      *reinterpret_cast<uint4*>(tensors.output + elements[i]) =
          edge[i] ? edgeChunks[warp][i * 32 + lane] : chunks[i].value();
    }
#endif
  }
}

template <typename T, typename Index>
Tensors<T, Index> describeTensors(const PadProblem& problem, int64_t inputs, int64_t outputs) {
  constexpr int64_t kPerChunk = kChunkBytes / sizeof(T);
  const auto* input = static_cast<const T*>(problem.input);
  const int64_t firstSafe = (kChunkBytes - misalignment(input)) % kChunkBytes / sizeof(T);
  const int64_t endSafe = inputs - misalignment(input + inputs) / sizeof(T);
  return {input,
          static_cast<T*>(problem.output),
          static_cast<const T*>(problem.value),
          static_cast<T>(problem.valueBits),
          static_cast<Index>(outputs),
          static_cast<Index>(misalignment(problem.output) / sizeof(T)),
          static_cast<Index>(firstSafe),
          static_cast<Index>(std::max<int64_t>(endSafe - firstSafe - kPerChunk + 1, 0))};
}

template <typename T, typename Index>
cudaError_t launchPad(const PadProblem& problem, int64_t inputs, int64_t outputs,
                      cudaStream_t stream) {
  const auto tensors = describeTensors<T, Index>(problem, inputs, outputs);
  const PadLayout<Index> layout(problem);
  if constexpr (sizeof(Index) == 4) {
    if (outputs < kFewElements || layout.interior() * sizeof(T) < kShortRowBytes) {
      const uint32_t blocks = ceilDiv(outputs, kThreads * kElementsPerThread);
      padElements<<<blocks, kThreads, 0, stream>>>(tensors, layout);
      return cudaGetLastError();
    }
  }
  const int64_t bytes = (outputs + tensors.lead) * sizeof(T);
  const uint32_t blocks = ceilDiv(bytes, kThreads * kChunksPerThread * kChunkBytes);
  padChunks<<<blocks, kThreads, 0, stream>>>(tensors, layout);
  return cudaGetLastError();
}

}  // namespace

cudaError_t pad(const PadProblem& given, cudaStream_t stream) {
  PadProblem problem = given;
  int64_t inputs = 1, outputs = 1;
  for (int a = 0; a < problem.rank; ++a) {
    PadAxis& axis = problem.axes[a];
    inputs *= axis.inputSize;
    outputs *= axis.outputSize;
    axis.begin = std::clamp(axis.begin, -axis.inputSize, axis.outputSize);
  }
  if (outputs == 0) return cudaSuccess;
  return withWidth(problem.elementBytes, [&](auto zero) {
    using T = decltype(zero);
    return inputs + outputs <= INT32_MAX ? launchPad<T, uint32_t>(problem, inputs, outputs, stream)
                                         : launchPad<T, uint64_t>(problem, inputs, outputs, stream);
  });
}

}  // namespace onnx2trt_plugins
