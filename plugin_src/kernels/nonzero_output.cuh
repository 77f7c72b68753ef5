// What NonZero's kernels share: the form of the result.
#pragma once

#include "kernels/divisor.cuh"
#include "kernels/nonzero.h"

namespace onnx2trt_plugins::nonzero {

struct Output {
  void* indices;
  int32_t* count;
  // A coordinate lies at slot * slotStride + axis * (axisStride + count * strideForEachFound).
  uint32_t slotStride, axisStride, strideForEachFound;
  uint32_t elements;
  int rank;
  bool transposed, padded, int32Indices;
  Divisor<uint32_t> sizes[8];  // from the last axis to the first

  Output(const NonZeroProblem& problem, int64_t elementCount)
      : indices(problem.indices),
        count(problem.count),
        slotStride(problem.transposed ? problem.rank : 1),
        axisStride(problem.transposed ? 1 : problem.padded * elementCount),
        strideForEachFound(!problem.transposed && !problem.padded),
        elements(elementCount),
        rank(problem.rank),
        transposed(problem.transposed),
        padded(problem.padded),
        int32Indices(problem.int32Indices) {
    for (int i = 0; i < rank && elements > 0; ++i) {
      sizes[i] = Divisor<uint32_t>(problem.shape[rank - 1 - i]);
    }
  }

  __device__ uint32_t axisStep(uint32_t total) const {
    return axisStride + total * strideForEachFound;
  }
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
  __device__ void writeAs(const Output& out, uint32_t slot, uint32_t step) const {
    Index* to = static_cast<Index*>(out.indices) +
                (size_t{slot} * out.slotStride + size_t{step} * (out.rank - 1u));
#pragma unroll
    for (int i = 0; i < 8; ++i, to -= step) {
      *to = of[i];
      if (i + 1 == out.rank) break;
    }
  }

  __device__ void write(const Output& out, uint32_t slot, uint32_t total) const {
    const uint32_t step = out.axisStep(total);
    out.int32Indices ? writeAs<int32_t>(out, slot, step) : writeAs<int64_t>(out, slot, step);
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

// Non-zero elements before this warp's, and in the whole tensor.
struct Place {
  uint32_t before, total;
};

}  // namespace onnx2trt_plugins::nonzero
