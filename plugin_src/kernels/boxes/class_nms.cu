#include "kernels/boxes/class_nms.cuh"

namespace onnx2trt_plugins {
namespace {

using namespace class_lists;

// A list takes a round for each box that it keeps, and every list reads all rows' numbers. Past
// these, the general NMS is likely to be quicker (heuristic).
constexpr int kMostSlots = 300, kMostRows = 1 << 17, kMostImages = 1024;

struct Job {
  ClassLists lists;
  ClassNms::Kept kept;
  const float* scores;
  const int32_t* labels;
  GroupedNms nms;
  Detections out;
  SizedDecoder<1, 1> decoder;
};

// The kept boxes of the image, by their scores. For one warp.
class Tally {
 public:
  __device__ explicit Tally(uint4* bins) : bins_(bins) {}

  __device__ void add(Key64 key) {
    bin_ = binOf(key);
    if (threadIdx.x == 0) atomicAdd(reinterpret_cast<unsigned*>(bins_) + bin_, 1);
  }

  // At least this many kept boxes are better than the last that was added. It answers from the
  // counts that the call before asked for, so that no round waits for memory.
  __device__ unsigned better() {
    const unsigned counts[] = {seen_.x, seen_.y, seen_.z, seen_.w};
    unsigned sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += int(4 * threadIdx.x + i) > bin_ ? counts[i] : 0;
    seen_ = latestCounts(bins_ + threadIdx.x);
    return warpSum(sum);
  }

 private:
  uint4* bins_;
  uint4 seen_{};
  int bin_ = kScoreBins;
};

struct ListMemory {
  unsigned rows[kLongestList];
  unsigned size;
  // Rounds take turns with these, so that one barrier is enough for each.
  Offer offers[2][kThreads / 32];
  bool enough[2];
};

// Leaves the list's rows in memory, in no order, and returns how many it has.
__device__ unsigned collect(ListMemory& memory, const ClassLists& lists, size_t image) {
  const uint4* const numbers =
      reinterpret_cast<const uint4*>(lists.ofRows + image * lists.rowsEach);
  const unsigned own = blockIdx.x * 0x01010101u;
#pragma unroll 2
  for (unsigned at = threadIdx.x; at < lists.rowsEach / 16; at += kThreads) {
    const uint4 loaded = numbers[at];
    const unsigned words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
    unsigned found = 0;  // bit 8 * byte + word
#pragma unroll
    for (int i = 0; i < 4; ++i) found |= __vseteq4(words[i], own) << i;
    if (!found) continue;
    unsigned slot = atomicAdd(&memory.size, __popc(found));
#pragma unroll 1
    for (; found && slot < kLongestList; found &= found - 1) {
      const unsigned bit = __ffs(found) - 1;
      memory.rows[slot++] = 16 * at + 4 * (bit % 8) + bit / 8;
    }
  }
  __syncthreads();
  return memory.size;
}

__device__ Member load(const Job& job, size_t image, unsigned row, Box& box) {
  const size_t at = image * job.decoder.rows + row;
  const float score = job.scores[at];
  const int label = job.nms.grouping == Grouping::kSeparate ? job.labels[at] : 0;
  box = job.decoder.box({image, 0, row, 0, row}, 0, job.decoder.imageInfo(image));
  return {keyOf(radixKeyOf(score), row), 0, seenByNms(job.nms, box, 0, 0), label};
}

// Keeps the best offer of each round. Only the first `warps` warps call it.
__device__ void suppress(ListMemory& memory, Member (&members)[kMembersEach], unsigned warps,
                         const GroupedNms& nms, Tally tally) {
  const IouTest test(nms.iouThreshold);
  const unsigned lane = threadIdx.x % 32;
#pragma unroll 1
  for (int round = 0; round < nms.slots; ++round) {
    Offer* const offers = memory.offers[round % 2];
    makeOffer(offers[threadIdx.x / 32], members);
    if (threadIdx.x < 32) {
      const bool enough = tally.better() >= unsigned(nms.slots);
      if (lane == 0) memory.enough[round % 2] = enough;
    }
    syncFirstWarps(warps);
    const Key64 offered = lane < warps ? offers[lane].key : 0, best = warpBest(offered);
    if (!best || memory.enough[round % 2]) return;
    if (threadIdx.x < 32) tally.add(best);
    const Offer& winner = offers[__ffs(__ballot_sync(kAllLanes, offered == best)) - 1];
    const Box box = winner.box;
    const int label = winner.label;
#pragma unroll
    for (Member& member : members) {
      if (member.key == best) member.keptKey = best;
      if ((member.key == best) | ((member.label == label) & test.suppresses(box, member.seen)))
        member.key = 0;
    }
  }
}

// A block for each list of each image.
__global__ void __launch_bounds__(kThreads) suppressLists(const __grid_constant__ Job job) {
  __shared__ ListMemory memory;
  const size_t image = blockIdx.y;
  triggerDependentLaunch();
  if (threadIdx.x == 0) memory.size = 0;
  __syncthreads();
  waitForPreviousKernel();
  const unsigned size = collect(memory, job.lists, image);
  if (size > kLongestList) {
    if (threadIdx.x == 0) *job.lists.overflowed = 1;
    return;
  }
  const unsigned warps = ceilDiv(size, 32 * kMembersEach);
  if (threadIdx.x >= 32 * warps) return;
  Member members[kMembersEach];
  Box boxes[kMembersEach];
#pragma unroll
  for (int i = 0; i < kMembersEach; ++i) {
    const unsigned slot = kMembersEach * threadIdx.x + i;
    members[i] = load(job, image, memory.rows[min(slot, size - 1)], boxes[i]);
    if (slot >= size) members[i].key = 0;
  }
  suppress(memory, members, warps, job.nms, Tally(job.lists.keptByScore + image * kScoreBins / 4));

  const unsigned count = countKept(members);
  if (count == 0) return;
  unsigned slot = atomicAdd(job.lists.keptCounts + image, count);
  if (slot + count > job.kept.capacity) {
    *job.lists.overflowed = 1;
    return;
  }
#pragma unroll
  for (int i = 0; i < kMembersEach; ++i) {
    if (!members[i].keptKey) continue;
    const size_t at = image * job.kept.capacity + slot++;
    job.kept.keys[at] = members[i].keptKey;
    job.kept.boxes[at] = boxes[i];
  }
}

__global__ void __launch_bounds__(kThreads) rankKept(const __grid_constant__ Job job) {
  const size_t image = blockIdx.y, first = image * job.kept.capacity;
  triggerDependentLaunch();
  waitForPreviousKernel();
  const unsigned count = job.lists.keptCounts[image];
  if (*job.lists.overflowed) return;
  writeBest(job.kept.keys + first, count, job.nms.slots, job.out, [&](unsigned place, int row) {
    return Detection{job.kept.boxes[first + place], job.labels[image * job.decoder.rows + row],
                     row};
  });
}

static_assert(kMostSlots <= kThreads, "writeBest has a thread for each unused slot");

}  // namespace

ClassNms::ClassNms(Workspace& workspace, const Head& head, const Shortlisting& shortlisting,
                   const GroupedNms& nms, unsigned classes)
    : nms_(nms) {
  const int64_t rows = std::min<int64_t>(head.rows(), kMostRows);
  const int64_t images = std::min<int64_t>(head.images, kMostImages);
  const bool applies = rows > 0 && rows == head.rows() && images == head.images &&
                       nms.slots <= kMostSlots && nms.grouping != Grouping::kOffsets &&
                       !nms.maxPerGroup && !shortlisting.selects() &&
                       !head.decoding.filtersSize() && !head.shared.rowCounts.given;
  const unsigned padded = kListPadding * ceilDiv(rows, kListPadding);
  const unsigned count = nms.grouping == Grouping::kNone ? 1 : std::min(classes, kNoList);
  lists_ = {workspace.take<uint8_t>(images * padded),
            padded,
            applies ? count : 0,
            workspace.take<unsigned>(1),
            workspace.take<unsigned>(images),
            workspace.take<uint4>(images * kScoreBins / 4)};
  const unsigned capacity = std::min<int64_t>(rows, kStagedKept);
  kept_ = {workspace.take<Key64>(images * capacity), workspace.take<Box>(images * capacity),
           capacity};
}

void ClassNms::run(const Head& head, const Detections& out, cudaStream_t stream) const {
  const Job job{lists_,
                kept_,
                static_cast<const float*>(head.levels[0].scores),
                head.rowLabels,
                nms_,
                out,
                SizedDecoder<1, 1>(head)};
  launchDependent(suppressLists, dim3(lists_.count, head.images), kThreads, 0, stream, job);
  launchDependent(rankKept, rankingGrid(head.images), kThreads, 0, stream, job);
}

}  // namespace onnx2trt_plugins
