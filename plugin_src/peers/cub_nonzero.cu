// A peer for the benchmarks, not part of the library: cub::DeviceSelect, then an unravel step.
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <algorithm>
#include <cub/device/device_select.cuh>

#include "kernels/chunks.cuh"
#include "kernels/divisor.cuh"
#include "kernels/launch.cuh"

using namespace onnx2trt_plugins;

namespace {

template <typename T>
struct IsSet {
  T significant;
  __host__ __device__ bool operator()(T element) const { return element & significant; }
};

struct Sizes {
  int rank;
  Divisor<uint32_t> of[8];
};

__global__ void unravel(const uint32_t* flat, const int32_t* count,
                        const __grid_constant__ Sizes sizes, int64_t* indices) {
  const size_t total = *count;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < total; i += gridDim.x * blockDim.x) {
    uint32_t rest = flat[i];
    for (int axis = sizes.rank - 1; axis >= 0; --axis) {
      const uint32_t above = sizes.of[axis].divide(rest);
      indices[axis * total + i] = rest - above * sizes.of[axis].value;
      rest = above;
    }
  }
}

}  // namespace

// Writes [rank, K] indices. With a null `scratch` it only sets `scratchBytes`.
extern "C" int cubNonZero(const void* input, int elementBytes, int floating, int rank,
                          const int64_t* shape, void* scratch, size_t* scratchBytes, uint32_t* flat,
                          int32_t* count, int64_t* indices, cudaStream_t stream) {
  Sizes sizes{rank};
  int elements = 1;
  for (int axis = 0; axis < rank; ++axis) {
    sizes.of[axis] = Divisor<uint32_t>(shape[axis]);
    elements *= shape[axis];
  }
  const cudaError_t error = withWidth(elementBytes, [&](auto zero) {
    using T = decltype(zero);
    const IsSet<T> isSet{T(T(~zero) >> floating)};
    const auto flags = thrust::make_transform_iterator(static_cast<const T*>(input), isSet);
    return cub::DeviceSelect::Flagged(scratch, *scratchBytes,
                                      thrust::counting_iterator<uint32_t>(0), flags, flat, count,
                                      elements, stream);
  });
  if (error != cudaSuccess || !scratch) return error;
  const int blocks = std::min<int64_t>(ceilDiv(elements, 256), 1024);
  unravel<<<blocks, 256, 0, stream>>>(flat, count, sizes, indices);
  return cudaGetLastError();
}
