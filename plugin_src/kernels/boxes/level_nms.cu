#include "kernels/boxes/grouping.cuh"
#include "kernels/boxes/level_nms.cuh"
#include "kernels/boxes/nms.cuh"
#include "kernels/boxes/select_parts.cuh"
#include "kernels/ranking/group_launch.cuh"

namespace onnx2trt_plugins {
namespace {

constexpr int kLeastBlocksOfLevel = 2;  // with fewer, the largest level holds all up (heuristic)

// Which of an image's blocks work on which level.
struct Crews {
  uint16_t ends[kMaxLevels] = {};

  // Gives each level `least` blocks, and the rest to those with the most work for each block.
  template <class Work>
  Crews(int blocks, int levels, int least, Work work) {
    int sizes[kMaxLevels];
    std::fill_n(sizes, levels, least);
    for (int spare = blocks - least * levels; spare > 0; --spare) {
      int busiest = 0;
      for (int level = 1; level < levels; ++level)
        if (work(level) * sizes[busiest] > work(busiest) * sizes[level]) busiest = level;
      ++sizes[busiest];
    }
    for (int level = 0, end = 0; level < kMaxLevels; ++level)
      ends[level] = end += level < levels ? sizes[level] : 0;
  }

  __device__ int level() const {
    int level = 0;
#pragma unroll
    for (const unsigned end : ends) level += end <= blockIdx.x;
    return level;
  }

  __device__ BlockGroup blockGroup(int levels, GroupState* states, bool started) const {
    const int own = level(), first = own > 0 ? ends[own - 1] : 0;
    return BlockGroup(blockIdx.y * levels + own, ends[own] - first, blockIdx.x - first, states,
                      started);
  }
};

struct SuppressLevels {
  SelectParts selection;
  LevelScratch scratch;
  Crews selectors, suppressors;
  int levels;
  NmsLimits limits;
  GroupedNms nms;
  Detections out;
};

struct MergeMemory {
  unsigned scores[kMaxLevels][kMaxThreads + 1];  // padded against bank conflicts
  unsigned places[kMaxThreads];                  // in the level's list, of the boxes kept here
};

// This block's part in the NMS of one level. Each thread stands for one place in its sorted list.
class LevelSuppression {
 public:
  __device__ LevelSuppression(const SuppressLevels& job, const BlockGroup& blockGroup)
      : job_(job),
        blockGroup_(blockGroup),
        level_(job.suppressors.level()),
        size_(job.selection.parts[level_].slots),
        first_(blockIdx.y * job.selection.slots + job.selection.parts[level_].firstSlot) {}

  __device__ void compare() {
    TileMemory& tile = sharedMemory<TileMemory>();
    const ListScores& list = job_.selection.scoring.out;
    const size_t at = first_ + threadIdx.x;
    score_ = threadIdx.x < size_ ? list.radixKeys[at] : kAbsent;
    const Box box = score_ != kAbsent ? list.boxes[at] : Box{};
    const float step =
        groupStep(job_.nms, list.largestCoordinates, job_.selection.slots, blockIdx.y);
    // A candidate that failed a test stays in the list, as a box that overlaps nothing.
    tile.set(threadIdx.x, {score_ == kAbsent ? Box{} : seenByNms(job_.nms, box, level_, step), 0});
    if (size_ == 0) return;
    findOverlaps(blockGroup_, tile, size_, IouTest(job_.nms.iouThreshold), overlaps(),
                 job_.scratch.tile);
  }

  // Every block works the answer out for itself; the first tells the other levels.
  __device__ void resolve() {
    const bool survives =
        size_ > 0 && decide(sharedMemory<TileMemory>(), size_, overlaps(), job_.scratch.tile).kept;
    const bool kept = survives && score_ != kAbsent;
    const Prefix prefix = blockPrefix(kept);
    count_ = min(prefix.total, job_.limits.ofGroup);
    MergeMemory& memory = sharedMemory<MergeMemory>();
    if (kept) memory.places[prefix.before] = threadIdx.x;
    if (blockGroup_.rank > 0) return;
    if (kept) memory.scores[0][prefix.before] = score_;
    const unsigned score = descending(memory.scores[0]);
    if (threadIdx.x < job_.scratch.tile)
      job_.scratch.keptScores[blockGroup_.index * job_.scratch.tile + threadIdx.x] = score;
    if (threadIdx.x == 0) job_.scratch.keptCounts[blockGroup_.index] = count_;
  }

  // Each kept box finds its slot by searching the other levels' lists, with a lane for each.
  __device__ void merge(const BlockGroup& image) const {
    MergeMemory& memory = sharedMemory<MergeMemory>();
    const unsigned total = min(loadKept(memory), job_.limits.ofImage);
    const int other = threadIdx.x % kMaxLevels;
    const unsigned atOnce = blockGroup_.threads() / kMaxLevels, end = min(count_, total);
#pragma unroll 1
    for (unsigned base = blockGroup_.warp() * (32 / kMaxLevels); base < end; base += atOnce) {
      const unsigned own = min(base + laneIndex() / kMaxLevels, end - 1);
      const Box box = job_.selection.scoring.out.boxes[first_ + memory.places[own]];
      const unsigned score = memory.scores[level_][own];
      unsigned ahead = other == level_ ? own : 0;
      // The earlier level wins a tie.
      if (other != level_ && other < job_.levels)
        ahead = countAbove(memory.scores[other], score - (other < level_));
      const unsigned slot =
          acrossLanes(ahead, kMaxLevels, [](unsigned a, unsigned b) { return a + b; });
      if (other == 0 && own == base + laneIndex() / kMaxLevels && slot < total)
        write(slot, box, valueOf(score));
    }
    if (image.thread() == 0) job_.out.counts[blockIdx.y] = total;
#pragma unroll 1
    for (unsigned slot = total + image.thread(); slot < job_.nms.slots; slot += image.threads())
      write(slot, {}, 0);
  }

 private:
  __device__ uint4* overlaps() const {
    return job_.scratch.overlaps + NmsScratch::overlapQuads(job_.scratch.tile) * blockGroup_.index;
  }

  // This thread's score of the kept ones. They may be in the order of their logits, and a rounded
  // sigmoid need not keep that order to the last bit, so any that is out of it is lowered.
  __device__ unsigned descending(unsigned* scores) const {
    while (true) {
      __syncthreads();
      const unsigned own = threadIdx.x < count_ ? scores[threadIdx.x] : kAbsent;
      const unsigned earlier = scores[max(threadIdx.x, 1) - 1];
      const bool rises = threadIdx.x < count_ && own > earlier;
      if (!__syncthreads_or(rises)) return own;
      if (rises) scores[threadIdx.x] = earlier;
    }
  }

  // Returns how many all levels have kept.
  __device__ unsigned loadKept(MergeMemory& memory) const {
    const unsigned firstList = blockIdx.y * job_.levels, tile = job_.scratch.tile;
    const unsigned count =
        laneIndex() < job_.levels ? job_.scratch.keptCounts[firstList + laneIndex()] : 0;
    const unsigned* const lists = job_.scratch.keptScores + firstList * tile + threadIdx.x;
    unsigned scores[kMaxLevels];
#pragma unroll
    for (int level = 0; level < kMaxLevels; ++level)
      scores[level] = level < job_.levels && threadIdx.x < tile ? lists[level * tile] : kAbsent;
#pragma unroll
    for (int level = 0; level < kMaxLevels; ++level)
      memory.scores[level][threadIdx.x] = scores[level];
    __syncthreads();
    return warpSum(count);
  }

  __device__ static unsigned countAbove(const unsigned* scores, unsigned score) {
    unsigned count = 0;
#pragma unroll
    for (unsigned step = kMaxThreads / 2; step > 0; step /= 2)
      if (scores[count + step - 1] > score) count += step;
    return count + (scores[count] > score);
  }

  __device__ void write(unsigned slot, Box box, float score) const {
    const size_t at = size_t{blockIdx.y} * job_.nms.slots + slot;
    storeBox(job_.out.boxes, at, box);
    job_.out.scores[at] = score;
  }

  const SuppressLevels& job_;
  const BlockGroup& blockGroup_;
  const int level_;
  const unsigned size_;
  const size_t first_;  // of the level's list
  unsigned score_;
  unsigned count_;  // of the level's kept boxes
};

__global__ void __launch_bounds__(kMaxThreads)
    suppressLevels(const __grid_constant__ GroupPlan plan,
                   const __grid_constant__ SuppressLevels job) {
  const SelectParts& selection = job.selection;
  BlockGroup image(blockIdx.y, plan.blocks, blockIdx.x, plan.states, true);
  BlockGroup selectors = job.selectors.blockGroup(job.levels, selection.scratch.states, false);
  putBest(selectors, selection.scratch,
          selection.segment(selection.parts[job.selectors.level()], blockIdx.y));
  image.sync();
  const BlockGroup suppressors = job.suppressors.blockGroup(job.levels, nullptr, true);
  LevelSuppression level(job, suppressors);
  level.compare();
  image.sync();
  level.resolve();
  image.sync();
  level.merge(image);
}

}  // namespace

LevelNms::LevelNms(Workspace& workspace, const Head& head, const Shortlisting& shortlisting,
                   const GroupedNms& nms)
    : head_(head),
      nms_(nms),
      applies_(nms.groupsAreLevels &&
               (head.levelCount == 1 || groupsAreApart(head.decoding, nms)) &&
               !shortlisting.merged && shortlisting.perLevel > 0 &&
               shortlisting.perLevel <= kMaxThreads) {
  if (!applies_) return;
  const int64_t lists = statesFor(head.images * head.levelCount);
  const unsigned tile = 32 * wordsFor(shortlisting.perLevel);
  scratch_ = {workspace.take<GroupState>(statesFor(head.images)),
              workspace.take<uint4>(lists * NmsScratch::overlapQuads(tile)),
              workspace.take<unsigned>(lists * tile), workspace.take<unsigned>(lists), tile};
}

bool LevelNms::tryRun(const Shortlist& shortlist, const Decoder& decoder, const ListScores& scores,
                      NmsLimits limits, const Detections& out, cudaStream_t stream) const {
  if (!applies_) return false;
  const int levels = head_.levelCount;
  const GroupPlan plan =
      planBlockGroups(head_.images, kMaxCooperatingBlocks, 1, kMaxThreads, scratch_.states);
  if (plan.blocks < kLeastBlocksOfLevel * levels) return false;
  const SelectParts selection = shortlist.perLevelJob(decoder, shortlist.scoring(scores));
  const auto length = [&](int level) { return int64_t{selection.parts[level].scores.length}; };
  const auto pairs = [&](int level) {
    return selection.parts[level].slots * selection.parts[level].slots;
  };
  // All pairs are tested here, while one NMS in rank order would stop when the output is full. The
  // limit below is that NMS's fixed cost and its cost for each kept box, in pairs (heuristic).
  int64_t allPairs = 0;
  for (int level = 0; level < levels; ++level) allPairs += pairs(level);
  if (allPairs > plan.blocks * (100'000 + int64_t{800} * limits.ofImage)) return false;
  const SuppressLevels job{selection,
                           scratch_,
                           Crews(plan.blocks, levels, plan.blocks / (levels + 1), length),
                           Crews(plan.blocks, levels, 1, pairs),
                           levels,
                           limits,
                           nms_,
                           out};
  shortlist.rankEntries(decoder, stream);
  const size_t shared = std::max(sizeof(NmsMemory), sizeof(MergeMemory));
  return tryLaunch(suppressLevels, plan, job, shared, stream);
}

}  // namespace onnx2trt_plugins
