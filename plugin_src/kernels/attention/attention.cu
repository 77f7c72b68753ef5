// The kernel for any sizes. A team of neighbouring lanes computes one head of one query. Each lane
// locates a point for the whole team, and each sums 16 bytes of channels. When queries are few, a
// team has several slices that share out the points, so that more loads are under way at once.
#include <algorithm>

#include "kernels/attention/attention.h"
#include "kernels/attention/sampling.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/special_cases.h"
#include "kernels/channels.cuh"
#include "kernels/chunks.cuh"
#include "kernels/divisor.cuh"
#include "kernels/launch.cuh"
#include "kernels/warp.cuh"

namespace onnx2trt_plugins {
namespace {

constexpr int kThreads = 128;    // larger blocks hit more in L1, but are no faster
constexpr int kBlocksPerSm = 8;  // leaves 64 registers, for kBatch
constexpr int kBatch = 2;        // points that a thread loads at once; 1 and 4 are slower
constexpr int kRounds = 2;       // points that a lane locates at once; 1 is 5% slower
constexpr int kEnoughThreads =
    1 << 16;  // half a wave; from here on, slices cost more than they gain

// How the work is dealt out. A column is as many channels of a head as a slice has room for.
struct Plan {
  int sliceBits;   // the slices of a team, as a power of two
  int columnBits;  // the columns of a block
  Divisor<uint32_t> columnsPerHead;
};

// The corners that a block has located in one round. The gaps keep slices in different banks.
struct Round {
  static constexpr int kSlots = kThreads + kThreads / 8;
  int4 cells[kSlots];
  float4 weights[kSlots];

  __device__ static int slot(uint32_t thread) { return thread + thread / 8; }
};

// Adds the first `count` of the points that a slice has located, rounded up to whole batches.
template <int Lanes, typename T, int Count>
__device__ __forceinline__ void addPoints(ChannelSums<T, Count>& sums, const Round& round, int slot,
                                          int count, const T* values) {
  constexpr int kAtOnce = std::min(kBatch, Lanes);
#pragma unroll
  for (int first = 0; first < Lanes; first += kAtOnce) {
    if (first > 0 && first >= count) break;
    CornerValues<T, Count> samples[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) samples[i].load(values, round.cells[slot + first + i]);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) samples[i].addTo(sums, round.weights[slot + first + i]);
  }
}

// The grid is tiles of queries by groups of columns by images.
template <typename T, int Count, int Lanes>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    attend(const Plan plan, const __grid_constant__ AttentionArgs args) {
  constexpr bool kAligned = Count > 1;
  __shared__ ValueLevel levels[kMaxAttentionLevels];
  __shared__ Round rounds[kRounds];
  const int team = Lanes << plan.sliceBits, lane = threadIdx.x % Lanes;
  const int slice = threadIdx.x / Lanes & ((1 << plan.sliceBits) - 1);
  const uint32_t inBlock =
      (blockIdx.x * (kThreads / Lanes) + threadIdx.x / Lanes) >> plan.sliceBits;
  const uint32_t column =
      (blockIdx.y << plan.columnBits) + (inBlock & ((1 << plan.columnBits) - 1));
  const uint32_t head = plan.columnsPerHead.divide(column);
  const uint32_t wantedChannel =
      ((column - head * plan.columnsPerHead.value) * Lanes + lane) * Count;
  const uint32_t wantedQuery = inBlock >> plan.columnBits;
  // Spare lanes repeat the work of others, as they must still locate their points.
  const uint32_t channel = min(wantedChannel, args.headWidth - Count);
  const uint32_t query = min(wantedQuery, args.queries - 1);
  const bool stores = slice == 0 && wantedChannel == channel && wantedQuery == query;
  const uint32_t item = (blockIdx.z * args.queries + query) * args.heads + head;
  const FloatRow locations(args.locations, item, 2 * args.points),
      weights(args.weights, item, args.points);
  prefetch(locations.first);
  prefetch(weights.first);
  if (threadIdx.x < 32) tabulateLevels(args, levels);
  __syncthreads();

  const uint32_t cellValues = args.cellHeads * args.headWidth;
  const T* values = static_cast<const T*>(args.values.data) +
                    uint64_t{blockIdx.z} * args.cells * cellValues +
                    (head * args.headWidth + channel);
  asm("" : "+l"(values));  // or the compiler redoes this sum for every load
  const int ownPoint = (lane << plan.sliceBits) + slice;  // in each round
  // There may be more points than a team can hold, so the softmax divides the sums at the end.
  float largest = -INFINITY, total = 0.0f;
  if (args.softmax) {
#pragma unroll 1
    for (int point = ownPoint; point < args.points; point += team)
      largest = fmaxf(largest, weights[point]);
    largest = largestAcross(largest, team);
  }

  ChannelSums<T, Count> sums;
  int levelIndex = 0;
  const int ownSlot = Round::slot(threadIdx.x);
  int done = 0;
#pragma unroll 1
  do {
    float2 given[kRounds];
    float shares[kRounds];
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      const int point = min(done + r * team + ownPoint, args.points - 1);
      given[r] = locations.pair<kAligned>(point);
      shares[r] = weights[point];
    }
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      if (r > 0 && done + r * team >= args.points) break;
      Corners own = Corners::none();
      if (const int point = done + r * team + ownPoint; point < args.points) {
        ValueLevel level = levels[levelIndex];
        while (point >= level.pointsEnd) level = levels[++levelIndex];
        if (args.softmax) total += shares[r] = __expf(shares[r] - largest);
        const Frame frame = frameOf<kAligned>(args, query, levelIndex, level);
        own = locate(level, frame.place(given[r]), shares[r], cellValues / Count);
      }
      rounds[r].cells[ownSlot] = own.cells;
      rounds[r].weights[ownSlot] = own.weights;
    }
    __syncwarp();
#pragma unroll 1
    for (int r = 0; r < kRounds; ++r) {
      addPoints<Lanes>(sums, rounds[r], ownSlot - lane,
                       ((args.points - done - 1) >> plan.sliceBits) + 1, values);
      if ((done += team) >= args.points) break;
    }
    __syncwarp();
  } while (done < args.points);

#pragma unroll 1
  for (int distance = Lanes; distance < team; distance *= 2) {
#pragma unroll
    for (float& sum : sums.sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  if (args.softmax) sums.scale(inverseOfSumAcross(total, team));
  if (stores) sums.store(static_cast<T*>(args.output) + uint64_t{item} * args.headWidth + channel);
}

template <typename T, int Count, int Lanes>
void launchAttend(const AttentionArgs& args, cudaStream_t stream) {
  Plan plan{};
  plan.columnsPerHead = Divisor<uint32_t>(ceilDiv(args.headWidth, Count * Lanes));
  const int columns = args.heads * plan.columnsPerHead.value;
  require(std::max(args.images, columns) <= kMaxGridSide, "there are too many images or channels");
  const int64_t slices = int64_t{args.images} * args.queries * columns;
  require(slices <= INT32_MAX, "there are too many queries");
  const auto team = [&] { return Lanes << plan.sliceBits; };
  while (team() < 32 && slices * team() < kEnoughThreads &&
         (kBatch << plan.sliceBits) < args.points)
    ++plan.sliceBits;
  // Heads that share a cache line lie in different banks of it, so they are best read together.
  while ((Lanes << plan.columnBits) < 8 && columns % (2 << plan.columnBits) == 0) ++plan.columnBits;
  const dim3 grid(ceilDiv(args.queries, kThreads / team() >> plan.columnBits),
                  columns >> plan.columnBits, args.images);
  attend<T, Count, Lanes><<<grid, kThreads, 0, stream>>>(plan, args);
}

template <typename T>
void launchFor(const AttentionArgs& args, cudaStream_t stream) {
  constexpr int kCount = kChunkBytes / sizeof(T);
  const bool whole = args.headWidth % kCount == 0 &&
                     (misalignment(args.values.data) | misalignment(args.output) |
                      misalignment(args.locations.data) | misalignment(args.references.data)) == 0;
  if (!whole) return launchAttend<T, 1, 8>(args, stream);
  if (suitsFewQueries(args)) return attendFewQueries(args, stream);
  if (suitsFourPoints(args)) return attendFourPoints(args, stream);
  if (args.headWidth <= 2 * kCount) return launchAttend<T, kCount, 2>(args, stream);
  if (args.headWidth <= 4 * kCount) return launchAttend<T, kCount, 4>(args, stream);
  launchAttend<T, kCount, 8>(args, stream);
}

}  // namespace

void deformableAttention(const AttentionArgs& args, cudaStream_t stream) {
  if (std::min({args.images, args.queries, args.heads, args.headWidth}) == 0) return;
  (args.values.half ? launchFor<__half> : launchFor<float>)(args, stream);
}

}  // namespace onnx2trt_plugins
