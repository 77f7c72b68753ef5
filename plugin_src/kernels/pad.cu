// A warp takes a stretch of the output, so its stores are aligned whatever the amounts are. Its
// lanes first find the input row of each row in the stretch; the outer axes then cost nothing more.
#include "kernels/pad.h"

#include <algorithm>

#include "kernels/chunks.cuh"
#include "kernels/launch.cuh"
#include "kernels/pad_layout.cuh"
#include "kernels/warp.cuh"

namespace onnx2trt_plugins {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * 32;
constexpr int kChunksPerThread = 4;
constexpr int kElementsPerThread = 16;
constexpr int kEdgesPerThread = 2;
constexpr int64_t kShortRowBytes = 128;  // shorter rows leave too few whole chunks
constexpr int64_t kFewElements = 1 << 18;  // about as many as a large GPU has threads

template <typename T, typename Index>
struct Tensors {
  const T* input;
  T* output;
  const T* valueOnDevice;
  T valueOnHost;
  Index elements;
  Index lead;                   // elements from the 16-byte boundary before the output to its start
  Index firstSafe, safeStarts;  // input offsets whose unaligned chunk is read without overrun

  __device__ T value() const { return valueOnDevice ? __ldg(valueOnDevice) : valueOnHost; }

  __device__ T read(Index rowStart, Index offset, T fill) const {
    const bool filled = rowStart == kFill<Index> || offset == kFill<Index>;
    return filled ? fill : __ldg(input + (rowStart + offset));
  }
};

template <int N, typename T, typename Index>
__global__ void __launch_bounds__(kThreads)
    padElements(Tensors<T, Index> tensors, const __grid_constant__ PadLayout<Index> layout) {
  __shared__ Index rowStarts[kWarps][32 * N];
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Index start = (Index{blockIdx.x} * kWarps + warp) * 32 * N;
  const Index end = min(start + 32 * N, tensors.elements);
  const Index firstRow = layout.rowLength.divide(start);
  const T fill = tensors.value();
  const AxisMap<Index> map = layout.rowMap();
  if constexpr (N > 1) {
    const Index lastRow = layout.rowLength.divide(end - 1);
    for (Index row = firstRow + lane; row <= lastRow; row += 32) {
      rowStarts[warp][row - firstRow] = layout.rowStart(row);
    }
    __syncwarp();
  }
  if (start >= end) return;
  T values[N];
  const auto gather = [&](auto column) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Index element = min(start + i * 32 + lane, end - 1);
      const Index row = layout.rowLength.divide(element);
      values[i] = tensors.read(N > 1 ? rowStarts[warp][row - firstRow] : layout.rowStart(row),
                               column(element - row * layout.rowLength.value), fill);
    }
  };
  // Apart, constant mode has no branch between its loads.
  if (N > 1 && map.kept == 0) {
    gather([&](Index column) { return layout.interiorColumn(map, column); });
  } else {
    gather([&](Index column) { return layout.column(map, column); });
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (start + i * 32 + lane < end) (tensors.output + (start + lane))[i * 32] = values[i];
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
  static_assert(kWarpChunks * kChunkBytes / kShortRowBytes < 32, "a lane holds one row's start");
  __shared__ uint8_t edgeLists[kWarps][kWarpChunks];
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  // Wraps below zero if the first chunk starts before the output.
  const Index start = (Index{blockIdx.x} * kWarps + warp) * kWarpChunks * kPerChunk - tensors.lead;
  const Index firstRow = start < tensors.elements ? layout.rowLength.divide(start) : 0;
  const T fill = tensors.value();
  const AxisMap<Index> map = layout.rowMap();
  const Index lastRow = layout.rowLength.divide(start + kWarpChunks * kPerChunk - 1);
  const Index rowStart = layout.rowStart(min(firstRow + lane, lastRow));

  UnalignedChunk chunks[kChunksPerThread];
  bool stored[kChunksPerThread];
  uint32_t edges = 0;
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    const Index element = start + (i * 32 + lane) * kPerChunk;
    const Index row = layout.rowLength.divide(element);
    const Index from = __shfl_sync(kAllLanes, rowStart, row - firstRow);
    const auto run = layout.run(map, element - row * layout.rowLength.value, kPerChunk);
    const bool whole = element < tensors.elements && run.length >= kPerChunk;
    const bool filled = from == kFill<Index> || run.offset == kFill<Index>;
    stored[i] = whole && (filled || from + run.offset - tensors.firstSafe < tensors.safeStarts);
    chunks[i].low = repeated(fill);
    chunks[i].skip = 0;
    if (stored[i] && !filled) chunks[i].load(tensors.input + (from + run.offset));
    const bool edge = !stored[i] && element + tensors.lead < tensors.elements + tensors.lead;
    const uint32_t votes = __ballot_sync(kAllLanes, edge);
    if (edge) edgeLists[warp][edges + __popc(votes & lanesBelow())] = i * 32 + lane;
    edges += __popc(votes);
  }
  __syncwarp();

#pragma unroll 1
  for (uint32_t done = 0; done < edges * kPerChunk; done += 32 * kEdgesPerThread) {
    Index elements[kEdgesPerThread];
    T values[kEdgesPerThread];
#pragma unroll
    for (int i = 0; i < kEdgesPerThread; ++i) {
      elements[i] = tensors.elements;
      if (i > 0 && done + i * 32 >= edges * kPerChunk) continue;
      const uint32_t listed = (done + i * 32 + lane) / kPerChunk;
      if (listed < edges) {
        elements[i] = start + edgeLists[warp][listed] * kPerChunk + lane % kPerChunk;
      }
      const Index row = layout.rowLength.divide(elements[i]);
      const Index from = __shfl_sync(kAllLanes, rowStart, row - firstRow);
      if (elements[i] >= tensors.elements) continue;
      values[i] = tensors.read(
          from, layout.column(map, elements[i] - row * layout.rowLength.value), fill);
    }
#pragma unroll
    for (int i = 0; i < kEdgesPerThread; ++i) {
      if (elements[i] < tensors.elements) tensors.output[elements[i]] = values[i];
    }
  }

  auto* output = reinterpret_cast<uint4*>(tensors.output - tensors.lead) +
                 (start + tensors.lead) / kPerChunk + lane;
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    if (stored[i]) output[i * 32] = chunks[i].value();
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
    if (outputs <= kFewElements) {
      padElements<1><<<ceilDiv(outputs, kThreads), kThreads, 0, stream>>>(tensors, layout);
      return cudaGetLastError();
    }
  }
  if (layout.rowLength.value * sizeof(T) < kShortRowBytes) {
    const uint32_t blocks = ceilDiv(outputs, kThreads * kElementsPerThread);
    padElements<kElementsPerThread><<<blocks, kThreads, 0, stream>>>(tensors, layout);
    return cudaGetLastError();
  }
  const int64_t bytes = (outputs + tensors.lead) * sizeof(T);
  const uint32_t blocks = ceilDiv(bytes, kThreads * kChunksPerThread * kChunkBytes);
  padChunks<<<blocks, kThreads, 0, stream>>>(tensors, layout);
  return cudaGetLastError();
}

}  // namespace

cudaError_t pad(const PadProblem& problem, cudaStream_t stream) {
  int64_t inputs = 1, outputs = 1;
  for (int a = 0; a < problem.rank; ++a) {
    inputs *= problem.axes[a].inputSize;
    outputs *= problem.axes[a].outputSize;
  }
  if (outputs == 0) return cudaSuccess;
  return withWidth(problem.elementBytes, [&](auto zero) {
    using T = decltype(zero);
    return inputs + outputs <= INT32_MAX - 65536 ? launchPad<T, uint32_t>(problem, inputs, outputs, stream)
                                         : launchPad<T, uint64_t>(problem, inputs, outputs, stream);
  });
}

}  // namespace onnx2trt_plugins
