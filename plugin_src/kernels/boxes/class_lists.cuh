// NMS with a block for each list of boxes, and no sort: what class_nms.cu and pair_nms.cu share.
//
// In each round, every warp offers its best box that is alive. The block keeps one or more of the
// offers, drops the boxes that they suppress, and repeats until the image has enough better ones. A
// second kernel ranks what all blocks kept.
#pragma once

#include "kernels/boxes/decode.cuh"
#include "kernels/boxes/grouping.cuh"
#include "kernels/ranking/group_launch.cuh"

namespace onnx2trt_plugins::class_lists {

constexpr int kThreads = 512, kMembersEach = 2, kLongestList = kThreads * kMembersEach;
constexpr unsigned kWarps = kThreads / 32;
constexpr int kScoreBins = 4 * 32;  // a warp reads them with one load
constexpr int kRankedAtOnce = 8 * 32;
// Their keys fit the 48 KB of shared memory that need no opt-in.
constexpr int kStagedKept = 23 * kRankedAtOnce;
constexpr int kMostRankingBlocks = 64;  // of an image (heuristic)

// A box's rank: by its score, then by a number that breaks ties. No key is 0.
__device__ inline Key64 keyOf(unsigned radixKey, unsigned number) {
  return KeyFormat<Key64>{32}.key(radixKey, number);
}

__device__ inline Key64 warpBest(Key64 key) {
  const unsigned high = warpLargest(key >> 32);
  return Key64{high} << 32 | warpLargest(key >> 32 == high ? unsigned(key) : 0);
}

// The best box of a warp that is alive.
struct Offer {
  Box box;
  Key64 key;
  int label;
};

struct Member {
  Key64 key = 0;  // 0 once it is decided
  Key64 keptKey = 0;
  Box seen{};
  int label = 0;
};

// Fills in this warp's offer, and returns its key: 0 if no member is alive.
__device__ inline Key64 makeOffer(Offer& offer, const Member (&members)[kMembersEach]) {
  Key64 own = 0;
#pragma unroll
  for (const Member& member : members) own = max(own, member.key);
  own = warpBest(own);
  if (threadIdx.x % 32 == 0) offer.key = own;
#pragma unroll
  for (const Member& member : members) {
    if (member.key != own || !own) continue;
    offer.box = member.seen;
    offer.label = member.label;
  }
  return own;
}

__device__ inline void syncFirstWarps(unsigned warps) {
  asm volatile("bar.sync 1, %0;" ::"r"(32 * warps) : "memory");
}

// All lists of an image count their kept boxes into bins of scores. What a list sees of the others
// depends on timing, but that only decides how much needless work it does.
__device__ inline int binOf(Key64 key) {
  const unsigned radixKey = key >> 32;
  const float score = radixKey > kInfinityRadixKey ? 1 : __saturatef(valueOf(radixKey));
  return min(int(score * kScoreBins), kScoreBins - 1);
}

__device__ inline uint4 latestCounts(const uint4* bins) {
  uint4 counts;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(counts.x), "=r"(counts.y), "=r"(counts.z), "=r"(counts.w)
               : "l"(bins));
  return counts;
}

__device__ inline unsigned countKept(const Member (&members)[kMembersEach]) {
  // Written out: nvcc does not unroll a loop here, which moves the members to local memory.
  const auto& [first, second] = members;
  return (first.keptKey != 0) + (second.keptKey != 0);
}

// The number of better keys, or one that is at least `limit`. The whole warp calls it. keyAt must
// give 0 from `count` to the next multiple of kRankedAtOnce.
template <class KeyAt>
__device__ unsigned rankOf(Key64 key, KeyAt keyAt, unsigned count, unsigned limit) {
  unsigned rank = 0;
#pragma unroll 1
  for (unsigned first = 0; first < count && rank < limit; first += kRankedAtOnce) {
    unsigned better = 0;
#pragma unroll
    for (int i = 0; i < kRankedAtOnce; i += 32) better += keyAt(first + i + threadIdx.x % 32) > key;
    rank += warpSum(better);
  }
  return rank;
}

struct Detection {
  Box box;
  int label, row;
};

__device__ inline void store(const Detections& out, size_t at, const Detection& detection,
                             float score) {
  storeBox(out.boxes, at, detection.box);
  out.scores[at] = score;
  out.labels[at] = detection.label;
  out.rows[at] = detection.row;
}

// Ranks an image's kept keys, of which this block's warps take a share, and writes the best. There
// are at most kThreads slots. find(place in `kept`, its number) gives the Detection.
template <class Find>
__device__ void writeBest(const Key64* kept, unsigned count, unsigned slots, const Detections& out,
                          Find find) {
  __shared__ Key64 staged[kStagedKept];
  const size_t image = blockIdx.y;
  const auto global = [&](unsigned at) { return at < count ? kept[at] : 0; };
  const unsigned padded = min(count + -count % kRankedAtOnce, kStagedKept);
#pragma unroll 4
  for (unsigned at = threadIdx.x; at < padded; at += kThreads) staged[at] = global(at);
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) out.counts[image] = min(count, slots);
    if (count + threadIdx.x < slots) store(out, image * slots + count + threadIdx.x, {}, 0);
  }
  __syncthreads();
  const auto rankShare = [&](auto keyAt) {
    const KeyFormat<Key64> format{32};
    const unsigned warps = gridDim.x * kWarps, lane = threadIdx.x % 32;
    // A lane looks after each of the warp's keys, so that all their loads are in flight together.
#pragma unroll 1
    for (unsigned first = threadIdx.x / 32 * gridDim.x + blockIdx.x; first < count;
         first += 32 * warps) {
      const unsigned own = min(first + lane * warps, count - 1);
      const Key64 key = keyAt(own);
      const Detection detection = find(own, format.index(key));
      unsigned place = slots;
#pragma unroll 1
      for (unsigned i = 0; i < 32 && first + i * warps < count; ++i) {
        const unsigned rank = rankOf(keyAt(first + i * warps), keyAt, count, slots);
        if (lane == i) place = rank;
      }
      if (place < slots)
        store(out, image * slots + place, detection, valueOf(format.radixKey(key)));
    }
  };
  if (count <= kStagedKept) return rankShare([&](unsigned at) { return staged[at]; });
  rankShare(global);
}

// Of a kernel that calls writeBest.
inline dim3 rankingGrid(int64_t images) {
  return dim3(std::clamp<int>(2 * usableProcessors() / images, 1, kMostRankingBlocks), images);
}

}  // namespace onnx2trt_plugins::class_lists
