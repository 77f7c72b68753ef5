// The best k elements of many segments, sorted, in one launch.
//
// A Job has `segments`, `scratch`, and
//   Segment segment(number), with members `source`, `ordinals` (the range that takes part),
//   `filtered` (whether few are likely to), `slots`, put(place, key) and pad(place).
#pragma once

#include "kernels/ranking/sample.cuh"
#include "kernels/ranking/sort.cuh"
#include "base/workspace.h"

namespace onnx2trt_plugins {

// Room to spare lets selection stop a pass or two before it has found the k-th key itself.
__host__ __device__ inline unsigned roomFor(unsigned k) {
  return k + std::max(k / 2, std::min(k, 4096u)) + 512;
}

template <class Key>
struct TopKScratch {
  static constexpr int64_t kAmpleKeys = 4096;

  TeamBoard* boards;
  Key* keys;
  int64_t teams;      // how many the keys suffice for
  unsigned capacity;  // of each team

  // Never takes more for a smaller problem, as the workspace is sized for the largest shapes.
  static TopKScratch carve(Workspace& workspace, int64_t segments, int64_t length, int64_t k) {
    constexpr int64_t kPoolKeys = 2 << 20;
    const int64_t capacity = std::clamp<int64_t>(length, 1, roomFor(k));
    const int64_t pool =
        std::min(std::min<int64_t>(segments, kMaxTeams) * capacity, std::max(capacity, kPoolKeys));
    // Teams of several blocks are few, and each may gather more.
    const int64_t ample = std::min<int64_t>(length, kAmpleKeys), boards = boardsFor(segments);
    const int64_t keys = std::max(pool, boards * ample);
    const int64_t each = segments <= boards ? std::max(capacity, ample) : capacity;
    return {workspace.take<TeamBoard>(boards), workspace.take<Key>(2 * keys), keys / each,
            unsigned(each)};
  }
};

// The whole team calls it, and must sync before it uses what was put, or its shared memory.
template <class Key, class Segment>
__device__ void putBest(Team& team, const TopKScratch<Key>& scratch, const Segment& segment) {
  auto& sortMemory = sharedMemory<SortMemory<Key>>();
  Key* const keys = scratch.keys + size_t{2} * scratch.capacity * team.index;
  const unsigned capacity = min(max(roomFor(segment.slots), 2048u * team.blocks), scratch.capacity);
  const SelectRequest<Key> request{segment.source.format.keys(segment.ordinals), segment.slots,
                                   capacity, segment.filtered, keys};
  unsigned count = segment.source.length;
  const bool whole = sortsInBlocks<Key>(team, count);
  if (whole)
    team.startWhile([&] { stageKeys(sortMemory, segment.source, request.range); });
  else
    count = guessAndGather(team, segment.source, request);
  count = sortKeys(team, sortMemory, segment.source.format, whole ? nullptr : keys, keys + capacity,
                   count, [&](unsigned place, Key key) {
                     if (place < segment.slots) segment.put(place, key);
                   });
#pragma unroll 1
  for (unsigned place = count + team.thread(); place < segment.slots; place += team.threads())
    segment.pad(place);
}

template <class Job>
__global__ void __launch_bounds__(kMaxThreads)
    topKKernel(const __grid_constant__ TeamPlan plan, const __grid_constant__ Job job) {
  Team team(plan);
  putBest(team, job.scratch, job.segment(plan.firstSegment + team.index));
}

// `longest` is the length of the longest segments, of which there are `longSegments`.
template <class Job>
void launchTopK(const Job& job, int64_t longest, int64_t longSegments, int64_t k,
                cudaStream_t stream) {
  constexpr int64_t kScanOfOneBlock = 1 << 17;
  const int64_t capacity = std::min<int64_t>(longest, roomFor(k));
  const bool few = longest <= 160 || (longest > 5120 && longest <= 16384 && capacity < 770);
  const int64_t useful =
      few ? 1 : std::max(longest / 2048, (longest <= 5120 ? longest : capacity) / 16);
  const int64_t needed = longSegments < job.segments ? (longest - 1) / kScanOfOneBlock + 1 : 1;
  const int64_t atOnce = std::min(job.segments, job.scratch.teams);
  const TeamPlan plan = planTeams(atOnce, useful, needed, longest, job.scratch.boards);
  using Key = typename Job::Key;
  const size_t shared = std::max(sizeof(SelectMemory<Key>), SortMemory<Key>::bytes(plan.threads));
  launchTeams(topKKernel<Job>, plan, job, shared, stream);
}

}  // namespace onnx2trt_plugins
