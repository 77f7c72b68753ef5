// A warp computes one head of one query, with no loop: each lane locates a point, and then loads 16
// bytes of every corner of a few. So little work is two trips to memory and the instructions around
// them, of which this has half as many as the kernel for any sizes.
#include "kernels/attention/sampling.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/special_cases.h"
#include "kernels/channels.cuh"
#include "kernels/chunks.cuh"
#include "kernels/divisor.cuh"
#include "kernels/launch.cuh"

namespace onnx2trt_plugins {
namespace {

constexpr int kWarps = 4;
constexpr int kBlocksPerSm = 5;  // leaves registers for every load to be under way at once
constexpr int kHeadWidth = 32;
constexpr int kMaxPoints = 16;
constexpr int kMaxWarps = 1 << 12;  // about one wave

// Leaves each lane with the warp's sum of one channel. A step halves the channels that a lane has.
template <int Count>
__device__ float sumAcrossSlices(float (&sums)[Count]) {
#pragma unroll
  for (int half = Count / 2, distance = 16; half > 0; half /= 2, distance /= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float kept = upper ? sums[half + i] : sums[i], sent = upper ? sums[i] : sums[half + i];
      sums[i] = kept + __shfl_xor_sync(kAllLanes, sent, distance);
    }
  }
  return sums[0];
}

// The grid is heads of queries by one by images.
template <typename T>
__global__ void __launch_bounds__(32 * kWarps, kBlocksPerSm)
    attend(const Divisor<uint32_t> heads, const __grid_constant__ AttentionArgs args) {
  // A slice of the warp takes one point at a time, and there are as many as a lane has channels.
  constexpr int kCount = kChunkBytes / sizeof(T), kLanes = kHeadWidth / kCount;
  constexpr int kTurns = kMaxPoints / kCount;
  __shared__ ValueLevel levels[kMaxAttentionLevels];
  __shared__ Corners located[kWarps][kMaxPoints];
  const uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const uint32_t items = args.queries * heads.value, wanted = blockIdx.x * kWarps + warp;
  const uint32_t inImage = min(wanted, items - 1), item = blockIdx.z * items + inImage;
  const int point = min(lane, args.points - 1);
  const uint32_t query = heads.divide(inImage), head = inImage - query * heads.value;
  const FloatRow locations(args.locations, item, 2 * args.points),
      weights(args.weights, item, args.points);
  const uint2 locationBits = locations.alignedPairBits(point), weightBits = weights.bits(point);
  if (args.reference != Reference::kNone) prefetch(referencesOf(args, query).first);
  if (warp == 0) tabulateLevels(args, levels);
  __syncthreads();
  if (wanted >= items) return;

  int levelIndex = 0;
  ValueLevel level = levels[0];
  while (point >= level.pointsEnd) level = levels[++levelIndex];
  const Frame frame = frameOf<true>(args, query, levelIndex, level);
  const float2 at = frame.place(locations.convert(locationBits));
  float weight[] = {weights.convert(weightBits).x};
  if (args.softmax) softmaxAcross(weight, kMaxPoints, lane == point);
  const Corners own = locate(level, at, weight[0], args.cellHeads * kLanes);
  if (lane < kMaxPoints) located[warp][lane] = lane == point ? own : Corners::none();
  __syncwarp();

  const uint32_t slice = lane / kLanes, channel = lane % kLanes * kCount;
  const T* values = static_cast<const T*>(args.values.data) +
                    (uint64_t{blockIdx.z} * args.cells * args.cellHeads + head) * kHeadWidth +
                    channel;
  asm("" : "+l"(values));  // or the compiler redoes this sum for every load
  CornerValues<T, kCount> samples[kTurns];
#pragma unroll
  for (int i = 0; i < kTurns; ++i) samples[i].load(values, located[warp][i * kCount + slice].cells);
  ChannelSums<T, kCount> sums;
#pragma unroll
  for (int i = 0; i < kTurns; ++i)
    samples[i].addTo(sums, located[warp][i * kCount + slice].weights);
  static_cast<T*>(args.output)[item * kHeadWidth + channel + slice] = sumAcrossSlices(sums.sums);
}

}  // namespace

bool suitsFewQueries(const AttentionArgs& args) {
  const bool fillsLanes = args.points > kMaxPoints / 2 && args.points <= kMaxPoints;
  return args.headWidth == kHeadWidth && fillsLanes &&
         int64_t{args.images} * args.queries * args.heads <= kMaxWarps;
}

void attendFewQueries(const AttentionArgs& args, cudaStream_t stream) {
  const dim3 grid(ceilDiv(args.queries * args.heads, kWarps), 1, args.images);
  const auto kernel = args.values.half ? attend<__half> : attend<float>;
  kernel<<<grid, 32 * kWarps, 0, stream>>>(Divisor<uint32_t>(args.heads), args);
}

}  // namespace onnx2trt_plugins
