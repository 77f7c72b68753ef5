// In a [rank, K] result no row but the first has a place until K is known, so a large input takes
// two kernels: `mark` reads it once and leaves a bit an element and a count a warp; `expand` turns
// the bits into indices. No block waits for another, and nothing needs clearing between calls.
#include "kernels/nonzero.h"

#include <algorithm>

#include "base/workspace.h"
#include "kernels/divisor.cuh"
#include "kernels/launch.cuh"
#include "kernels/nonzero_bits.cuh"

namespace onnx2trt_plugins {
namespace {

constexpr uint32_t kAllLanes = ~0u;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * 32;
constexpr int kMaxBlocks = 1024;
constexpr uint32_t kStep = 32 * 32;  // elements that a warp takes at once: a word of bits a lane
constexpr uint32_t kStaged = kStep + 256;
constexpr uint32_t kStepsPerFlush = 65536 / kStep;  // staged positions have 16 bits

constexpr int kSmallThreads = 1024;
constexpr int64_t kSmallBytes = 128 << 10;

struct Output {
  void* indices;
  int32_t* count;
  uint32_t elements;
  int rank;
  bool transposed, padded, int32Indices;
  Divisor<uint32_t> byRank, strides[8], sizes[8];

  __device__ uint32_t slots(uint32_t total) const { return padded ? elements : total; }
};

__device__ uint32_t coordinate(uint32_t flat, Divisor<uint32_t> stride, Divisor<uint32_t> size) {
  const uint32_t above = stride.divide(flat);
  return above - size.divide(above) * size.value;
}

__device__ uint32_t warpSum(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
  for (int distance = 16; distance; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
#endif
}

__device__ uint32_t warpInclusiveSum(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const uint32_t below = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value += below;
  }
  return value;
}

// Non-zero elements before this warp's, and in the whole tensor.
struct Place {
  uint32_t before, total;
};

// Adds up the block's shares of both counts. `own` is the warp's count, which later warps add.
template <int Warps>
__device__ Place placeWarp(Place share, uint32_t own) {
  __shared__ uint32_t sums[3][Warps];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  share = {warpSum(share.before), warpSum(share.total)};
  if (lane == 0) sums[0][warp] = share.before, sums[1][warp] = share.total, sums[2][warp] = own;
  __syncthreads();
  share = lane < Warps ? Place{sums[0][lane], sums[1][lane]} : Place{};
  return {warpSum(share.before + (lane < warp ? sums[2][lane] : 0)), warpSum(share.total)};
}

__device__ void writeSlot(const Output& out, uint32_t slot, uint32_t slots, uint32_t flat) {
  uint32_t at = out.transposed ? slot * out.rank : slot;
#pragma unroll 1
  for (int axis = 0; axis < out.rank; ++axis, at += out.transposed ? 1 : slots) {
    const uint32_t value = coordinate(flat, out.strides[axis], out.sizes[axis]);
    if (out.int32Indices) {
      static_cast<int32_t*>(out.indices)[at] = value;
    } else {
      static_cast<int64_t*>(out.indices)[at] = value;
    }
  }
}

// One launch, a thread an element. The input is so small that each block counts all of it, out of
// the cache, sooner than it could hear from the others.
template <typename T>
__global__ void __launch_bounds__(kSmallThreads)
    nonZeroSmall(NonZeroBits<T> in, const __grid_constant__ Output out) {
  constexpr uint32_t kPerChunk = NonZeroBits<T>::kPerChunk;
  constexpr uint32_t kStride = kSmallThreads * kPerChunk;
  constexpr int kLoads = 4;
  const uint32_t start = blockIdx.x * kSmallThreads, position = start + threadIdx.x;
  const uint32_t wholeFirst = in.first ? kPerChunk : 0;
  const uint32_t wholeEnd = max(wholeFirst, in.end / kPerChunk * kPerChunk);
  // The first threads also take the elements before and after the whole chunks.
  const uint32_t loose = threadIdx.x < wholeFirst ? threadIdx.x : threadIdx.x - wholeFirst + wholeEnd;
  const bool mine = in.at(position), looseSet = in.at(loose);

  Place share{};
#pragma unroll 1
  for (uint32_t at = wholeFirst + threadIdx.x * kPerChunk; at < wholeEnd; at += kLoads * kStride) {
    uint4 chunks[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (at + i * kStride < wholeEnd) chunks[i] = __ldg(in.chunkAt(at + i * kStride));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint32_t count = __popc(in.bits(chunks[i]));
      share.total += count;
      if (at + i * kStride < start) share.before += count;
    }
  }
  share.total += looseSet;
  share.before += looseSet && loose < start;

  const uint32_t votes = __ballot_sync(kAllLanes, mine);
  const Place place = placeWarp<kSmallThreads / 32>(share, __popc(votes));
  const uint32_t slot = place.before + __popc(votes & ((1u << threadIdx.x % 32) - 1));
  if (position == 0) *out.count = place.total;
  if (mine) writeSlot(out, slot, out.slots(place.total), position - in.first);
  if (out.padded && position >= place.total && position < out.elements) {
    writeSlot(out, position, out.elements, 0);
  }
}

// What `mark` leaves for `expand`. Each warp owns `steps` consecutive steps.
struct Marks {
  uint32_t* blockCounts;
  uint32_t* warpCounts;
  uint32_t* words;
  uint32_t steps, totalSteps;

  __device__ uint32_t warp() const { return blockIdx.x * kWarps + threadIdx.x / 32; }
  __device__ uint32_t firstStep() const { return min(warp() * steps, totalSteps); }
  __device__ uint32_t endStep() const { return min(warp() * steps + steps, totalSteps); }
};

// One word of bits for each lane, of the step that starts at `position`; sets `index` to its number.
template <typename T>
__device__ uint32_t markWholeStep(const NonZeroBits<T>& in, uint32_t position, uint32_t& index) {
  constexpr uint32_t kPerChunk = NonZeroBits<T>::kPerChunk;
  constexpr uint32_t kLoads = 32 / kPerChunk;  // also the lanes that share a word
  const uint32_t lane = threadIdx.x % 32;
  const uint4* chunks = in.chunkAt(position) + lane;
  uint32_t word = 0;
#pragma unroll
  for (uint32_t i = 0; i < kLoads; ++i) word |= in.bits(__ldcs(chunks + i * 32)) << i * kPerChunk;
  // A lane holds one piece of kLoads words. Transposing among kLoads lanes gives each one whole word.
#pragma unroll
  for (uint32_t distance = 1; distance < kLoads; distance *= 2) {
    const uint32_t width = distance * kPerChunk;
    const uint32_t even = 0xffffffffu / ((1u << width) + 1);
    const uint32_t other = __shfl_xor_sync(kAllLanes, word, distance);
    word = lane & distance ? (word & ~even) | (other >> width & even)
                           : (word & even) | (other << width & ~even);
  }
  index = lane % kLoads * kPerChunk + lane / kLoads;
  return word;
}

// The same for the first and last step, which may stick out of the tensor.
template <typename T>
__device__ uint32_t markPartStep(const NonZeroBits<T>& in, uint32_t position, uint32_t& index) {
  index = threadIdx.x % 32;
  uint32_t word = 0;
#pragma unroll 16
  for (uint32_t bit = 0; bit < 32; ++bit) word |= in.at(position + index * 32 + bit) << bit;
  return word;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) nonZeroMark(NonZeroBits<T> in, Marks marks) {
  releaseNextKernel();
  uint32_t count = 0;
  for (uint32_t step = marks.firstStep(); step < marks.endStep(); ++step) {
    uint32_t index;
    const uint32_t word = in.covers(step * kStep, kStep) ? markWholeStep(in, step * kStep, index)
                                                         : markPartStep(in, step * kStep, index);
    marks.words[step * 32 + index] = word;
    count += __popc(word);
  }
  __shared__ uint32_t counts[kWarps];
  count = warpSum(count);
  if (threadIdx.x % 32 == 0) marks.warpCounts[marks.warp()] = counts[threadIdx.x / 32] = count;
  __syncthreads();
  if (threadIdx.x < 32) {
    count = warpSum(threadIdx.x < kWarps ? counts[threadIdx.x] : 0);
    if (threadIdx.x == 0) marks.blockCounts[blockIdx.x] = count;
  }
}

// A warp's found elements, as 16-bit offsets from `base`, so that their indices can be written by
// consecutive lanes whatever the density.
struct Stage {
  uint16_t* offsets;
  uint32_t base, size;

  // In a full step lanes write 32 entries apart; the swizzle spreads them over the banks.
  __device__ uint16_t& operator[](uint32_t i) const { return offsets[i ^ (i >> 5 & 30)]; }
};

template <typename Index>
__device__ void flush(const Stage& stage, const Output& out, uint32_t slot, uint32_t slots) {
  const uint32_t lane = threadIdx.x % 32;
  Index* indices = static_cast<Index*>(out.indices);
  __syncwarp();
  if (out.transposed) {
    // A lane keeps one axis, so consecutive lanes write consecutive addresses.
    const uint32_t rows = out.byRank.divide(32), row = out.byRank.divide(lane);
    const uint32_t axis = lane - row * out.rank;
    const Divisor<uint32_t> stride = out.strides[axis], size = out.sizes[axis];
    Index* to = indices + size_t{slot} * out.rank + axis;
    for (uint32_t i = row < rows ? row : stage.size; i < stage.size; i += rows) {
      to[i * out.rank] = coordinate(stage.base + stage[i], stride, size);
    }
  } else {
#pragma unroll 1
    for (uint32_t i = lane; i < stage.size; i += 32) {
      uint32_t flat = stage.base + stage[i];
      Index* to = indices + size_t{slots} * (out.rank - 1) + slot + i;
#pragma unroll 1
      for (int axis = out.rank - 1; axis > 0; --axis, to -= slots) {
        const uint32_t above = out.sizes[axis].divide(flat);
        *to = flat - above * out.sizes[axis].value;
        flat = above;
      }
      *to = flat;
    }
  }
  __syncwarp();
}

template <typename Index>
__device__ void clearUnused(const Output& out, uint32_t total) {
  const size_t perSlot = out.transposed ? out.rank : 1, length = out.elements * perSlot;
  for (int row = 0; row < (out.transposed ? 1 : out.rank); ++row) {
    Index* to = static_cast<Index*>(out.indices) + row * length;
#pragma unroll 1
    for (size_t i = total * perSlot + blockIdx.x * kThreads + threadIdx.x; i < length;
         i += gridDim.x * kThreads) {
      to[i] = 0;
    }
  }
}

template <typename Index>
__global__ void __launch_bounds__(kThreads)
    nonZeroExpand(Marks marks, uint32_t first, const __grid_constant__ Output out) {
  __shared__ uint16_t offsets[kWarps][kStaged];
  const uint32_t* words = marks.words + threadIdx.x % 32;
  const uint32_t firstStep = marks.firstStep(), endStep = marks.endStep();
  waitForPreviousKernel();

  uint32_t next = firstStep < endStep ? words[firstStep * 32] : 0;
  uint32_t left = marks.warpCounts[marks.warp()];
  Place share{};
#pragma unroll
  for (uint32_t i = 0; i < kMaxBlocks; i += kThreads) {
    const uint32_t block = i + threadIdx.x;
    const uint32_t count = block < gridDim.x ? marks.blockCounts[block] : 0;
    share.total += count;
    if (block < blockIdx.x) share.before += count;
  }
  const Place place = placeWarp<kWarps>(share, left);
  if (blockIdx.x == 0 && threadIdx.x == 0) *out.count = place.total;

  uint32_t slot = place.before, step = firstStep;
  while (left > 0) {
    Stage stage{offsets[threadIdx.x / 32], step * kStep - first, 0};
#pragma unroll 1
    for (uint32_t taken = 0; taken < kStepsPerFlush && stage.size < left; ++taken) {
      uint32_t word = next;
      const uint32_t count = __popc(word), upTo = warpInclusiveSum(count);
      const uint32_t found = __shfl_sync(kAllLanes, upTo, 31);
      if (stage.size + found > kStaged) break;
      if (++step < endStep) next = words[step * 32];
      const uint32_t offset = taken * kStep + threadIdx.x % 32 * 32;
      for (uint32_t i = stage.size + upTo; word != 0;) {
        const uint32_t bit = 31 - __clz(word);
        stage[--i] = offset + bit;
        word ^= 1u << bit;
      }
      stage.size += found;
    }
    flush<Index>(stage, out, slot, out.slots(place.total));
    slot += stage.size;
    left -= stage.size;
  }
  if (out.padded) clearUnused<Index>(out, place.total);
}

Marks splitWorkspace(Workspace& workspace, int64_t positions) {
  Marks marks;
  marks.totalSteps = ceilDiv(positions, kStep);
  marks.steps = ceilDiv(marks.totalSteps, kMaxBlocks * kWarps);
  marks.blockCounts = workspace.take<uint32_t>(kMaxBlocks);
  marks.warpCounts = workspace.take<uint32_t>(kMaxBlocks * kWarps);
  marks.words = workspace.take<uint32_t>(marks.totalSteps * 32);
  return marks;
}

Output describeOutput(const NonZeroProblem& problem, int64_t elements) {
  Output out{problem.indices,    problem.count,  static_cast<uint32_t>(elements), problem.rank,
             problem.transposed, problem.padded, problem.int32Indices};
  out.byRank = Divisor<uint32_t>(problem.rank);
  int64_t stride = 1;
  for (int axis = problem.rank - 1; axis >= 0 && elements > 0; --axis) {
    out.strides[axis] = Divisor<uint32_t>(stride);
    out.sizes[axis] = Divisor<uint32_t>(problem.shape[axis]);
    stride *= problem.shape[axis];
  }
  return out;
}

}  // namespace

size_t nonZeroWorkspaceBytes(int64_t elements) {
  Workspace counter;
  splitWorkspace(counter, elements + kChunkBytes);
  return counter.bytes();
}

cudaError_t nonZero(const NonZeroProblem& problem, void* workspace, cudaStream_t stream) {
  int64_t elements = 1;
  for (int axis = 0; axis < problem.rank; ++axis) elements *= problem.shape[axis];
  if (elements > kNonZeroMaxElements) return cudaErrorInvalidValue;
  const Output out = describeOutput(problem, elements);

  return withWidth(problem.elementBytes, [&](auto zero) {
    using T = decltype(zero);
    const NonZeroBits<T> in(problem.input, elements, problem.floating);
    if (elements * sizeof(T) <= kSmallBytes) {
      const uint32_t blocks = std::max<uint32_t>(ceilDiv(in.end, kSmallThreads), 1);
      nonZeroSmall<<<blocks, kSmallThreads, 0, stream>>>(in, out);
      return cudaGetLastError();
    }
    Workspace memory(workspace);
    const Marks marks = splitWorkspace(memory, in.end);
    const uint32_t blocks = ceilDiv(marks.totalSteps, marks.steps * kWarps);
    nonZeroMark<<<blocks, kThreads, 0, stream>>>(in, marks);
    if (const cudaError_t error = cudaGetLastError()) return error;
    const auto expand = problem.int32Indices ? nonZeroExpand<int32_t> : nonZeroExpand<int64_t>;
    return launchEarly(expand, blocks, kThreads, 0, stream, marks, in.first, out);
  });
}

}  // namespace onnx2trt_plugins
