// A block finds the peak of one heatmap without resizing it. The pixel over the heatmap's own
// maximum gives a value to beat. A bicubic patch stays below its Bezier control points, which lie
// around the heatmap's values, so only pixels next to a value with a control point that high are
// interpolated.
#include <cfloat>
#include <climits>

#include "base/error.h"
#include "kernels/per_box/heatmap_keypoints.h"
#include "kernels/warp.cuh"

namespace onnx2trt_plugins {
namespace {

constexpr int kThreads = 128;  // small blocks, as there is one for each heatmap (heuristic)
constexpr int kWarp = 32;
constexpr float kCubic = -0.75f;  // ONNX's default cubic_coeff_a
// A control point is this much of the central difference from its value.
constexpr float kControl = -kCubic / 3;
constexpr int kMaxCandidates = 512;  // with more, every pixel is interpolated
// Of the largest magnitude: covers the rounding of weights and sums.
constexpr float kRounding = 2e-5f;

struct Peak {
  float value = -INFINITY;
  int index = INT_MAX;

  __device__ void offer(float other, int otherIndex) {
    if (isnan(other)) other = INFINITY;
    if (other > value || (other == value && otherIndex < index)) value = other, index = otherIndex;
  }
};

// Gives every thread the block's best.
__device__ Peak reduce(Peak peak) {
  __shared__ float values[kThreads / kWarp];
  __shared__ int indices[kThreads / kWarp];
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) {
    peak.offer(__shfl_xor_sync(kAllLanes, peak.value, lanes),
               __shfl_xor_sync(kAllLanes, peak.index, lanes));
  }
  __syncthreads();
  if (threadIdx.x % kWarp == 0)
    values[threadIdx.x / kWarp] = peak.value, indices[threadIdx.x / kWarp] = peak.index;
  __syncthreads();
  for (int warp = 0; warp < kThreads / kWarp; ++warp) peak.offer(values[warp], indices[warp]);
  return peak;
}

// Nothing below is fused into a multiply-add: neighbouring pixels of a smooth peak differ by little
// more than rounding, and rounding as ONNX Runtime does picks the same one.
__device__ float innerWeight(float d) {
  return __fmul_rn(__fmul_rn(__fmul_rn(kCubic + 2, d) - (kCubic + 3), d), d) + 1;
}

__device__ float outerWeight(float d) {
  return __fmul_rn(__fmul_rn(__fmul_rn(kCubic, d) - 5 * kCubic, d) + 8 * kCubic, d) - 4 * kCubic;
}

struct Cubic {
  int cell;  // the pixel lies between this value of the heatmap and the next
  float weights[4];
};

struct Axis {
  float origin, extent, scale;
  int size, pixels;
  bool pinned;  // the only pixel lies on the first value

  __device__ Axis(float low, float high, int heatmapSize, bool pytorchHalfPixel)
      : origin(low), size(heatmapSize) {
    extent = fmaxf(high - low, 1.0f);
    pixels = static_cast<int>(fminf(ceilf(extent), kMaxKeypointGrid));
    scale = static_cast<float>(pixels) / size;
    pinned = pytorchHalfPixel && pixels == 1;
  }

  __device__ int clamp(int index) const { return min(max(index, 0), size - 1); }

  __device__ Cubic at(int pixel) const {
    const float position = pinned ? 0.0f : (pixel + 0.5f) / scale - 0.5f;
    const float whole = floorf(position), d = position - whole;
    return {static_cast<int>(whole),
            {outerWeight(d + 1), innerWeight(d), innerWeight(1 - d), outerWeight(2 - d)}};
  }

  // The pixels from this one on lie past the value at `index`.
  __device__ int firstPixel(int index) const {
    if (pinned) return index > 0;
    return min(max(static_cast<int>(ceilf((index + 0.5f) * scale - 0.5f)), 0), pixels);
  }

  __device__ int pixelOver(int index) const {
    return min(static_cast<int>((index + 0.5f) * scale), pixels - 1);
  }

  __device__ float coordinate(int pixel) const {
    return __fmul_rn(pixel + 0.5f, extent / pixels) + origin;
  }
};

template <typename T>
struct Heatmap {
  const T* values;
  Axis y, x;

  __device__ float at(int row, int column) const {
    return __ldg(values + (y.clamp(row) * x.size + x.clamp(column)));
  }

  __device__ float line(const Cubic& across, int row) const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += __fmul_rn(across.weights[i], at(row, across.cell - 1 + i));
    return sum;
  }

  // Calls visit(value, row) for these rows of a column of pixels. Rows in one cell share their
  // horizontal sums.
  template <typename Visit>
  __device__ void walk(int column, int firstRow, int endRow, Visit visit) const {
    const Cubic across = x.at(column);
    float lines[4] = {};
    int cell = INT_MIN;
    for (int row = firstRow; row < endRow; ++row) {
      const Cubic down = y.at(row);
      if (down.cell != cell) {
        cell = down.cell;
#pragma unroll
        for (int i = 0; i < 4; ++i) lines[i] = line(across, cell - 1 + i);
      }
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < 4; ++i) sum += __fmul_rn(lines[i], down.weights[i]);
      visit(sum, row);
    }
  }

  __device__ float pixel(int row, int column) const {
    float result = 0.0f;
    walk(column, row, row + 1, [&](float value, int) { result = value; });
    return result;
  }

  __device__ void search(Peak& peak, int column, int firstRow, int endRow) const {
    walk(column, firstRow, endRow,
         [&](float value, int row) { peak.offer(value, row * x.pixels + column); });
  }
};

// Gives each thread columns to go down, or part of one where there are fewer columns than threads.
template <typename Work>
__device__ void shareColumns(int height, int width, Work work) {
  const int parts = max(kThreads / width, 1), rows = (height + parts - 1) / parts;
  for (int i = threadIdx.x; i < parts * width; i += kThreads) {
    const int firstRow = i / width * rows;
    work(i % width, firstRow, min(firstRow + rows, height));
  }
}

struct Candidates {
  int count;
  int2 places[kMaxCandidates];  // in no particular order, on which the result does not depend
};

// Lists the values that have a control point at `bar` or above.
template <typename T>
__device__ void collect(const Heatmap<T>& map, float bar, Candidates& candidates) {
  shareColumns(map.y.size, map.x.size, [&](int column, int firstRow, int endRow) {
    const auto valueAndSlope = [&](int row) {
      return make_float2(map.at(row, column),
                         kControl * (map.at(row, column + 1) - map.at(row, column - 1)));
    };
    float2 above = valueAndSlope(firstRow - 1), here = valueAndSlope(firstRow);
#pragma unroll 4
    for (int row = firstRow; row < endRow; ++row) {
      const float2 below = valueAndSlope(row + 1);
      if (here.x + fabsf(here.y) +
              kControl * (fabsf(below.x - above.x) + fabsf(below.y - above.y)) >=
          bar) {
        const int slot = atomicAdd(&candidates.count, 1);
        if (slot < kMaxCandidates) candidates.places[slot] = make_int2(column, row);
      }
      above = here, here = below;
    }
  });
}

template <typename T>
__device__ Peak findPeak(const Heatmap<T>& map) {
  __shared__ Candidates candidates;
  const Axis &y = map.y, &x = map.x;
  if (threadIdx.x == 0) candidates.count = 0;
  Peak highest, largest, peak;
#pragma unroll 8
  for (int i = threadIdx.x; i < y.size * x.size; i += kThreads) {
    const float value = __ldg(map.values + i);
    if (value > highest.value) highest = {value, i};
    largest.value = fmaxf(largest.value, fminf(fabsf(value), INFINITY));  // NaN becomes infinity
  }
  highest = reduce(highest);
  const float magnitude = reduce(largest).value;
  const bool bounded = magnitude < 1e37f;  // bounds mean nothing where sums can overflow
  if (bounded) {
    const float toBeat =
        map.pixel(y.pixelOver(highest.index / x.size), x.pixelOver(highest.index % x.size));
    collect(map, toBeat - kRounding * magnitude - FLT_MIN, candidates);
  }
  __syncthreads();

  if (!bounded || candidates.count > kMaxCandidates) {
    shareColumns(y.pixels, x.pixels, [&](int column, int firstRow, int endRow) {
      map.search(peak, column, firstRow, endRow);
    });
    return reduce(peak);
  }
  // The most that lie within one cell of a value.
  const int columns = static_cast<int>(2.0f * x.scale) + 2;
  for (int i = threadIdx.x; i < candidates.count * columns; i += kThreads) {
    const int2 place = candidates.places[i / columns];
    const int column = x.firstPixel(place.x - 1) + i % columns;
    if (column < x.firstPixel(place.x + 1))
      map.search(peak, column, y.firstPixel(place.y - 1), y.firstPixel(place.y + 1));
  }
  return reduce(peak);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    heatmapKeypointsKernel(const HeatmapKeypointsArgs args) {
  const int64_t plane = blockIdx.x;
  const float4 box = args.rois[blockIdx.x / args.keypoints];
  const Heatmap<T> map{static_cast<const T*>(args.heatmaps) + plane * args.height * args.width,
                       Axis(box.y, box.w, args.height, args.pytorchHalfPixel),
                       Axis(box.x, box.z, args.width, args.pytorchHalfPixel)};
  const Peak peak = findPeak(map);
  if (threadIdx.x != 0) return;

  const int row = peak.index / map.x.pixels, column = peak.index % map.x.pixels;
  // Ranking turned NaN into infinity; the score tells them apart.
  static_cast<T*>(args.scores)[plane] =
      peak.value == INFINITY ? map.pixel(row, column) : peak.value;
  const float point[3] = {map.x.coordinate(column), map.y.coordinate(row), 1.0f};
  for (int i = 0; i < 3; ++i) {
    if (args.rois.half) {
      static_cast<__half*>(args.points)[plane * 3 + i] = point[i];
    } else {
      static_cast<float*>(args.points)[plane * 3 + i] = point[i];
    }
  }
}

}  // namespace

void heatmapKeypoints(const HeatmapKeypointsArgs& args, cudaStream_t stream) {
  const int64_t blocks = int64_t{args.rois.rows} * args.keypoints;
  if (blocks == 0) return;
  require(blocks <= INT_MAX, "there are ", blocks, " heatmaps; the limit is 2^31 - 1");
  const auto kernel = args.half ? heatmapKeypointsKernel<__half> : heatmapKeypointsKernel<float>;
  kernel<<<static_cast<unsigned>(blocks), kThreads, 0, stream>>>(args);
}

}  // namespace onnx2trt_plugins
