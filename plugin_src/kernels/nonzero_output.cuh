// What NonZero's kernels share: the form of the result, and counting within a block.
#pragma once

#include "kernels/divisor.cuh"
#include "kernels/nonzero.h"
#include "kernels/warp.cuh"

namespace onnx2trt_plugins::nonzero {

struct Output {
  void* indices;
  int32_t* count;
  uint32_t elements;
  int rank;
  bool transposed, padded, int32Indices;
  Divisor<uint32_t> sizes[8];  // from the last axis to the first

  Output(const NonZeroProblem& problem, int64_t elementCount)
      : indices(problem.indices),
        count(problem.count),
        elements(elementCount),
        rank(problem.rank),
        transposed(problem.transposed),
        padded(problem.padded),
        int32Indices(problem.int32Indices) {
    for (int i = 0; i < rank && elements > 0; ++i) {
      sizes[i] = Divisor<uint32_t>(problem.shape[rank - 1 - i]);
    }
  }

  __device__ uint32_t slots(uint32_t total) const { return padded ? elements : total; }
};

// An element's position on each axis, from the last to the first, in registers.
struct Coordinates {
  uint32_t of[8] = {};

  Coordinates() = default;
  __device__ Coordinates(const Output& out, uint32_t flat) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      of[i] = flat;
      if (i + 1 == out.rank) break;
      flat = out.sizes[i].divide(flat);
      of[i] -= flat * out.sizes[i].value;
    }
  }

  template <typename Index>
  __device__ void writeAs(const Output& out, size_t slot, size_t slots) const {
    const size_t step = out.transposed ? 1 : slots;
    Index* to = static_cast<Index*>(out.indices) + (out.transposed ? slot * out.rank : slot) +
                (out.rank - 1) * step;
#pragma unroll
    for (int i = 0; i < 8; ++i, to -= step) {
      *to = of[i];
      if (i + 1 == out.rank) break;
    }
  }

  __device__ void write(const Output& out, uint32_t slot, uint32_t slots) const {
    out.int32Indices ? writeAs<int32_t>(out, slot, slots) : writeAs<int64_t>(out, slot, slots);
  }
};

// The whole grid sets the slots from `total` on to 0.
__device__ inline void clearUnused(const Output& out, uint32_t total) {
  const size_t words = (out.transposed ? out.rank : 1) * (out.int32Indices ? 1 : 2);
  const size_t length = out.elements * words;
#pragma unroll 1
  for (int row = 0; row < (out.transposed ? 1 : out.rank); ++row) {
#pragma unroll 1
    for (size_t i = total * words + blockIdx.x * blockDim.x + threadIdx.x; i < length;
         i += gridDim.x * blockDim.x) {
      static_cast<uint32_t*>(out.indices)[row * length + i] = 0;
    }
  }
}

// Lists `offset` plus the position of each set bit, in order, so that the list ends at `end`.
__device__ inline void listBits(uint32_t bits, uint32_t offset, uint16_t* end) {
  while (bits != 0) {
    const uint32_t bit = 31 - __clz(bits);
    *--end = offset + bit;
    bits ^= 1u << bit;
  }
}

// Non-zero elements before this warp's, and in the whole tensor.
struct Place {
  uint32_t before, total;
};

// Adds up the threads' shares of both counts. `own` is the warp's count, which later warps add.
__device__ inline Place placeWarp(Place share, uint32_t own) {
  __shared__ uint4 sums[32];
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  share = {warpSum(share.before), warpSum(share.total)};
  if (lane == 0) sums[warp] = {share.before, share.total, own};
  __syncthreads();
  const uint4 other = lane < blockDim.x / 32 ? sums[lane] : uint4{};
  return {warpSum(other.x + (lane < warp ? other.z : 0)), warpSum(other.y)};
}

}  // namespace onnx2trt_plugins::nonzero
