// Rounds that keep every offer which no better box that is alive would suppress. They cost more
// than those that keep only the best, but a crowded class needs far fewer.
#pragma once

#include "kernels/boxes/class_lists.cuh"

namespace onnx2trt_plugins::pair_rounds {

using namespace class_lists;

// The kept boxes of the image, by their scores. For one warp.
class Tally {
 public:
  __device__ explicit Tally(uint4* bins) : bins_(bins) {}

  // Each lane brings a key, or 0. It also asks for the counts, so that floor() need not wait.
  __device__ void add(Key64 key) {
    if (key) atomicAdd(reinterpret_cast<unsigned*>(bins_) + binOf(key), 1);
    __syncwarp();
    seen_ = latestCounts(bins_ + 31 - threadIdx.x);
  }

  // At least `slots` kept boxes are better than any key below this.
  __device__ Key64 floor(unsigned slots) const {
    const unsigned counts[] = {seen_.x, seen_.y, seen_.z, seen_.w};
    unsigned better = warpInclusiveSum(seen_.x + seen_.y + seen_.z + seen_.w), outranked = 0;
#pragma unroll
    for (const unsigned count : counts) {
      better -= count;
      outranked += better >= slots;
    }
    const unsigned bins = warpSum(outranked);
    return bins ? keyOf(radixKeyOf(bins * (1.0f / kScoreBins)), ~0u) : 0;
  }

 private:
  uint4* bins_;
  uint4 seen_{};
};

// What a warp has found out about a round's offers.
struct alignas(8) Findings {
  unsigned blocked;  // a bit for each offer that one of its better boxes would suppress
  unsigned ahead;    // the number of its kept boxes that are better than all offers
};

struct RoundMemory {
  Offer offers[kWarps];
  Findings findings[kWarps];
  Key64 floor;
};

// The warps that take a list. Each makes one offer a round, so even a short list has a few.
__device__ inline unsigned warpsFor(unsigned size) { return min((size + 15) / 16, kWarps); }

// The place in the list of one of this thread's members. Neighbours are often ranked alike, so they
// go to different warps.
__device__ inline unsigned slotOf(int member, unsigned warps) {
  return (32 * member + threadIdx.x % 32) * warps + threadIdx.x / 32;
}

// Gives each member the offers that would suppress it, and returns those that a member would.
__device__ inline unsigned compare(const Offer* offers, unsigned made,
                                   const Member (&members)[kMembersEach], IouTest test,
                                   unsigned (&threats)[kMembersEach]) {
  unsigned near[kMembersEach] = {}, blocked = 0;
#pragma unroll
  for (int first = 0; first < kWarps; first += 4) {
    if (made >> first == 0) break;
#pragma unroll
    for (int offer = first; offer < first + 4; ++offer) {
      const Box box = offers[offer].box;
#pragma unroll
      for (int i = 0; i < kMembersEach; ++i)
        if (touch(box, members[i].seen)) near[i] |= 1u << offer;
    }
  }
#pragma unroll
  for (int i = 0; i < kMembersEach; ++i) {
    const Member& member = members[i];
    threats[i] = 0;
#pragma unroll 1
    for (unsigned left = member.key ? near[i] & made : 0; left; left &= left - 1) {
      const Offer& offer = offers[__ffs(left) - 1];
      const bool meet = (offer.label == member.label) & test.suppresses(offer.box, member.seen);
      if (meet & (offer.key > member.key)) threats[i] |= left & -left;
      if (meet & (offer.key < member.key)) blocked |= left & -left;
    }
  }
  return blocked;
}

// Sets `keptKey` of all kept members that can be among the image's best, and of some others. Only
// the first `warps` warps call it.
__device__ inline void suppress(RoundMemory& memory, Member (&members)[kMembersEach],
                                unsigned warps, const GroupedNms& nms, Tally tally) {
  const IouTest test(nms.iouThreshold);
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll 1
  while (true) {
    const Key64 ofWarp = makeOffer(memory.offers[warp], members);
    syncFirstWarps(warps);
    const Key64 offered = lane < warps ? memory.offers[lane].key : 0, best = warpBest(offered);
    if (!best) return;
    unsigned threats[kMembersEach], ahead = 0;
    const unsigned blocks =
        compare(memory.offers, __ballot_sync(kAllLanes, offered != 0), members, test, threats);
#pragma unroll
    for (const Member& member : members) ahead += member.keptKey > best;
    const Findings ofThisWarp{warpUnion(blocks), warpSum(ahead)};
    if (lane == 0) memory.findings[warp] = ofThisWarp;
    if (warp == 0) {
      const Key64 floor = tally.floor(nms.slots);
      if (lane == 0) memory.floor = floor;
    }
    syncFirstWarps(warps);
    const Findings findings = lane < warps ? memory.findings[lane] : Findings{};
    if (warpSum(findings.ahead) >= unsigned(nms.slots)) return;
    const unsigned kept = ~warpUnion(findings.blocked);
    const Key64 floor = memory.floor;
    if (warp == 0) tally.add(kept >> lane & 1 ? offered : 0);
#pragma unroll
    for (int i = 0; i < kMembersEach; ++i) {
      Member& member = members[i];
      const bool wins = member.key && member.key == ofWarp && (kept >> warp & 1);
      if (wins) member.keptKey = member.key;
      if (wins || (threats[i] & kept) || member.key < floor) member.key = 0;
      if (member.keptKey < floor) member.keptKey = 0;
    }
  }
}

}  // namespace onnx2trt_plugins::pair_rounds
