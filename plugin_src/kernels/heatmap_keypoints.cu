// A block finds the peak of one heatmap without resizing it. The pixel at the heatmap's own maximum gives a value to
// beat; the sixteen values around each cell bound every pixel inside it; and only cells that can win are interpolated.
#include "kernels/heatmap_keypoints.h"

#include <climits>

#ifndef KEYPOINT_THREADS
#define KEYPOINT_THREADS 128
#endif

namespace onnx2trt_plugins {
namespace {

constexpr int kThreads = KEYPOINT_THREADS;
constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr float kCubic = -0.75f;
constexpr float kOvershoot = 0.1875f;  // the most that an axis's two negative weights add up to
constexpr float kOvershoot2d = 2.0f * kOvershoot * (1.0f + kOvershoot);
constexpr float kRounding = 2e-5f;  // of the largest magnitude: covers the rounding of weights and positions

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
    peak.offer(__shfl_xor_sync(kAllLanes, peak.value, lanes), __shfl_xor_sync(kAllLanes, peak.index, lanes));
  }
  __syncthreads();
  if (threadIdx.x % kWarp == 0) values[threadIdx.x / kWarp] = peak.value, indices[threadIdx.x / kWarp] = peak.index;
  __syncthreads();
  for (int warp = 0; warp < kThreads / kWarp; ++warp) peak.offer(values[warp], indices[warp]);
  return peak;
}

// Nothing below is fused into a multiply-add: neighbouring pixels of a smooth peak differ by little more than
// rounding, and rounding as ONNX Runtime does picks the same one.
__device__ float innerWeight(float d) { return __fmul_rn(__fmul_rn(__fmul_rn(kCubic + 2, d) - (kCubic + 3), d), d) + 1; }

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

  __device__ Axis(float low, float high, int heatmapSize, bool pytorchHalfPixel) : origin(low), size(heatmapSize) {
    extent = fmaxf(high - low, 1.0f);
    pixels = static_cast<int>(fminf(ceilf(extent), kMaxKeypointGrid));
    scale = static_cast<float>(pixels) / size;
    pinned = pytorchHalfPixel && pixels == 1;
  }

  __device__ int clamp(int index) const { return min(max(index, 0), size - 1); }

  __device__ Cubic at(int pixel) const {
    const float position = pinned ? 0.0f : (pixel + 0.5f) / scale - 0.5f;
    const float whole = floorf(position), d = position - whole;
    return {static_cast<int>(whole), {outerWeight(d + 1), innerWeight(d), innerWeight(1 - d), outerWeight(2 - d)}};
  }

  // Cells run from -1 to size - 1, and these bounds split the pixels among them.
  __device__ int firstPixel(int cell) const {
    if (pinned) return cell > 0;
    return min(max(static_cast<int>(ceilf((cell + 0.5f) * scale - 0.5f)), 0), pixels);
  }

  __device__ int pixelOver(int index) const { return min(static_cast<int>((index + 0.5f) * scale), pixels - 1); }

  __device__ float coordinate(int pixel) const { return __fmul_rn(pixel + 0.5f, extent / pixels) + origin; }
};

template <typename T>
struct Heatmap {
  const T* values;
  Axis y, x;

  __device__ float at(int row, int column) const { return __ldg(values + (y.clamp(row) * x.size + x.clamp(column))); }

  __device__ float pixel(int row, int column) const {
    const Cubic down = y.at(row), across = x.at(column);
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float line = 0.0f;
#pragma unroll
      for (int j = 0; j < 4; ++j) line += __fmul_rn(across.weights[j], at(down.cell - 1 + i, across.cell - 1 + j));
      sum += __fmul_rn(line, down.weights[i]);
    }
    return sum;
  }

  // Offers a rectangle of pixels, shared among `workers` threads.
  __device__ void search(Peak& peak, int2 rows, int2 columns, int worker, int workers) const {
    const int width = columns.y - columns.x;
    for (int i = worker; i < (rows.y - rows.x) * width; i += workers) {
      const int row = rows.x + i / width, column = columns.x + i % width;
      peak.offer(pixel(row, column), row * x.pixels + column);
    }
  }

  // Whether a pixel of the cell can reach `bar`: a rough bound first, which is enough for most, then a tight one.
  __device__ bool canReach(int row, int column, float bar, float lowest) const {
    const float inner = fmaxf(fmaxf(at(row, column), at(row, column + 1)), fmaxf(at(row + 1, column), at(row + 1, column + 1)));
    if (inner + kOvershoot2d * (inner - lowest) < bar) return false;
    const auto ceiling = [](float middle, float ends) { return middle + kOvershoot * fmaxf(middle - ends, 0.0f); };
    const auto lineCeiling = [&](int line, float sign) {
      return ceiling(fmaxf(sign * at(line, column), sign * at(line, column + 1)),
                     fminf(sign * at(line, column - 1), sign * at(line, column + 2)));
    };
    const float middle = fmaxf(lineCeiling(row, 1.0f), lineCeiling(row + 1, 1.0f));
    return ceiling(middle, -fmaxf(lineCeiling(row - 1, -1.0f), lineCeiling(row + 2, -1.0f))) >= bar;
  }
};

template <typename T>
__device__ Peak findPeak(const Heatmap<T>& map) {
  const Axis &y = map.y, &x = map.x;
  Peak highest, negatedLowest, peak;
#pragma unroll 8
  for (int i = threadIdx.x; i < y.size * x.size; i += kThreads) {
    const float value = __ldg(map.values + i);
    highest.offer(value, i);
    negatedLowest.value = fmaxf(negatedLowest.value, -value);
  }
  highest = reduce(highest);
  const float lowest = -reduce(negatedLowest).value;
  const float magnitude = fmaxf(fabsf(highest.value), fabsf(lowest));
  // Bounds mean nothing where sums can overflow, and save nothing on a few pixels.
  if (!(magnitude < 1e37f) || y.pixels * x.pixels <= 2 * kThreads) {
    map.search(peak, make_int2(0, y.pixels), make_int2(0, x.pixels), threadIdx.x, kThreads);
    return reduce(peak);
  }

  const float toBeat = map.pixel(y.pixelOver(highest.index / x.size), x.pixelOver(highest.index % x.size));
  const float bar = toBeat - kRounding * magnitude;
  const int lane = threadIdx.x % kWarp, cellsAcross = x.size + 1, cells = (y.size + 1) * cellsAcross;
  for (int first = threadIdx.x - lane; first < cells; first += kThreads) {
    const int row = (first + lane) / cellsAcross - 1, column = (first + lane) % cellsAcross - 1;
    const bool open = row < y.size && map.canReach(row, column, bar, lowest);
    for (unsigned lanes = __ballot_sync(kAllLanes, open); lanes != 0; lanes &= lanes - 1) {
      const int owner = __ffs(lanes) - 1;
      const int r = __shfl_sync(kAllLanes, row, owner), c = __shfl_sync(kAllLanes, column, owner);
      map.search(peak, make_int2(y.firstPixel(r), y.firstPixel(r + 1)), make_int2(x.firstPixel(c), x.firstPixel(c + 1)),
                 lane, kWarp);
    }
  }
  return reduce(peak);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) heatmapKeypointsKernel(const HeatmapKeypointsArgs args) {
  const int64_t plane = blockIdx.x;
  const float4 box = args.rois[blockIdx.x / args.keypoints];
  const Heatmap<T> map{static_cast<const T*>(args.heatmaps) + plane * args.height * args.width,
                       Axis(box.y, box.w, args.height, args.pytorchHalfPixel),
                       Axis(box.x, box.z, args.width, args.pytorchHalfPixel)};
  const Peak peak = findPeak(map);
  if (threadIdx.x != 0) return;

  const int row = peak.index / map.x.pixels, column = peak.index % map.x.pixels;
  // Ranking turned NaN into infinity; the score tells them apart.
  static_cast<T*>(args.scores)[plane] = peak.value == INFINITY ? map.pixel(row, column) : peak.value;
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

cudaError_t heatmapKeypoints(const HeatmapKeypointsArgs& args, cudaStream_t stream) {
  const int64_t blocks = int64_t{args.rois.rows} * args.keypoints;
  if (blocks == 0) return cudaSuccess;
  if (blocks > INT_MAX) return cudaErrorInvalidValue;
  const auto kernel = args.half ? heatmapKeypointsKernel<__half> : heatmapKeypointsKernel<float>;
  kernel<<<static_cast<unsigned>(blocks), kThreads, 0, stream>>>(args);
  return cudaGetLastError();
}

}  // namespace onnx2trt_plugins
