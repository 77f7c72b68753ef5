// Teams: the blocks that work on one segment together.
//
// Selection and NMS need as many steps as the data demands. A team loops over those steps inside
// one launch, with a barrier between them, so the host never has to know how many there are.
#pragma once

#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/error.h"
#include "kernels/launch.cuh"
#include "kernels/warp.cuh"

namespace onnx2trt_plugins {

constexpr int kMaxThreads = 1024;
constexpr int kMaxTeams = 1024;
constexpr int kMaxCooperatingBlocks = 256;
constexpr int kBinBits = 11;
constexpr int kBins = 1 << kBinBits;

// What the blocks of a team add up in one pass over their segment.
struct Tally {
  unsigned bins[kBins + 1];  // the last means nothing
  unsigned gathered;
};

// The global memory through which a team of several blocks talks.
struct alignas(128) TeamBoard {
  unsigned arrivals;
  // While one tally is filled, the last may still be read and the next is cleared.
  alignas(128) Tally tallies[3];
};

struct TeamPlan {
  int teams;
  int blocks;  // of each team
  int threads;
  TeamBoard* boards;
  int64_t firstSegment = 0;
};

inline int64_t boardsFor(int64_t segments) {
  return std::min<int64_t>(segments, kMaxCooperatingBlocks / 2);
}

inline int usableProcessors() {
  return std::clamp(deviceAttribute(cudaDevAttrMultiProcessorCount), 1, kMaxCooperatingBlocks);
}

// Shares the GPU among the segments. A team gets at most `usefulBlocks`, and at least
// `neededBlocks` even if teams must then take several segments in turn.
inline TeamPlan planTeams(int64_t segments, int64_t usefulBlocks, int64_t neededBlocks,
                          int64_t usefulThreads, TeamBoard* boards) {
  const int processors = usableProcessors();
  const bool cooperative = deviceAttribute(cudaDevAttrCooperativeLaunch);
  const int64_t blocks =
      std::min({std::max(processors / segments, neededBlocks), usefulBlocks, int64_t{processors}});
  if (blocks > 1 && cooperative)
    return {int(std::min(segments, processors / blocks)), int(blocks), kMaxThreads, boards};
  int threads = kMaxThreads;
  while (threads > 256 &&
         (threads / 2 >= usefulThreads || segments * threads > processors * kMaxThreads))
    threads /= 2;
  return {int(std::min<int64_t>(segments, kMaxTeams)), 1, threads, boards};
}

// A barrier among blocks is only safe if all are resident, which a cooperative launch guarantees.
// False if that is refused, as the stream has only a part of the GPU, as in a green context.
template <class Job>
bool tryLaunch(void (*kernel)(TeamPlan, Job), const TeamPlan& plan, const Job& job,
               size_t sharedBytes, cudaStream_t stream) {
  cudaLaunchAttribute cooperative{};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  const dim3 grid(plan.blocks, plan.teams), block(plan.threads);
  const unsigned attributes = plan.blocks > 1;
  const cudaLaunchConfig_t config{grid, block, sharedBytes, stream, &cooperative, attributes};
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, plan, job);
  const bool refused = status == cudaErrorCooperativeLaunchTooLarge && plan.blocks > 1;
  if (refused)
    cudaGetLastError();
  else
    checkCuda(status);
  return !refused;
}

// A team takes one segment a launch. With a loop over segments in the kernel, what all threads
// share no longer fits the uniform registers, and is spilled and reloaded at every barrier.
template <class Job>
void launchTeams(void (*kernel)(TeamPlan, Job), TeamPlan plan, const Job& job, size_t sharedBytes,
                 cudaStream_t stream) {
  for (; plan.firstSegment < job.segments; plan.firstSegment += plan.teams) {
    plan.teams = std::min<int64_t>(plan.teams, job.segments - plan.firstSegment);
    while (!tryLaunch(kernel, plan, job, sharedBytes, stream)) plan.blocks = 1;
  }
}

template <class Memory>
__device__ Memory& sharedMemory() {
  extern __shared__ uint4 dynamicMemory[];
  return *reinterpret_cast<Memory*>(dynamicMemory);
}

// The compiler cannot move what follows from this out of a loop, which would spill registers.
__device__ inline unsigned threadIndex() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < kMaxThreads);
  return index;
}

__device__ inline int laneIndex() { return threadIndex() % 32; }
__device__ inline int warpIndex() { return threadIndex() / 32; }
__device__ inline int blockBits() { return 31 - __clz(blockDim.x); }
__device__ inline int blockWarps() { return blockDim.x / 32; }

class Team {
 public:
  const int index;
  const int blocks;
  const int rank;  // of this block

  // The board arrives dirty, so it is cleared here, and the first barrier is one of the whole
  // grid, which needs no board. So if one team starts, all must.
  __device__ explicit Team(const TeamPlan& plan)
      : Team(blockIdx.y, plan.blocks, blockIdx.x, plan.boards, plan.blocks == 1) {}

  // Any blocks of a cooperative grid. A block may be in several teams, all made before its first
  // barrier; all but the one that takes that barrier count as `started`. One that never
  // syncs needs no boards.
  __device__ Team(int index, int blocks, int rank, TeamBoard* boards, bool started)
      : index(index), blocks(blocks), rank(rank), board_(boards + index), started_(started) {
    if (alone() || !boards) return;
    if (thread() == 0) board_->arrivals = 0;
    clear(board_->tallies[0]);
  }

  __device__ bool alone() const { return blocks == 1; }
  __device__ int threads() const { return blocks * blockDim.x; }
  __device__ int thread() const { return rank * blockDim.x + threadIndex(); }
  __device__ int warps() const { return blocks * blockWarps(); }
  // Neighbouring numbers are in different blocks, so that a little work spreads over all of them.
  __device__ int warp() const { return warpIndex() * blocks + rank; }

  // Of up to a million items, rounded up. The half makes up for a quick division's error.
  __device__ unsigned shareOf(unsigned count) const {
    return __fdividef(count + blocks - 0.5f, blocks);
  }

  // Makes every write of the team, which has started, visible to all of it.
  __device__ void sync() {
    __syncthreads();
    if (alone()) return;
    expected_ += blocks;
    if (threadIndex() == 0) arriveAndWait(&board_->arrivals, expected_);
    __syncthreads();
  }

  __device__ void startOrSync() {
    started_ ? sync() : startWhile([] {});
  }

  // Runs `work`, which must not use the board, and hides the first barrier behind it if that is
  // due.
  template <class Work>
  __device__ void startWhile(Work work) {
    const bool due = !started_;
    const auto grid = cooperative_groups::this_grid();
    started_ = true;
#if CUDART_VERSION >= 12020
    cooperative_groups::grid_group::arrival_token token{};
    if (due) token = grid.barrier_arrive();
    work();
    if (due) grid.barrier_wait(std::move(token));
#else
    work();
    if (due) grid.sync();
#endif
  }

  // A tally that is zero once the team has started. A sync() must separate any two calls.
  __device__ Tally& nextTally() {
    Tally& tally = board_->tallies[turn_];
    turn_ = turn_ == 2 ? 0 : turn_ + 1;
    clear(board_->tallies[turn_]);
    return tally;
  }

 private:
  __device__ void clear(Tally& tally) const {
#pragma unroll 1
    for (int bin = thread(); bin < kBins; bin += threads()) tally.bins[bin] = 0;
    if (thread() == 0) tally.gathered = 0;
  }

  __device__ static void arriveAndWait(unsigned* arrivals, unsigned expected) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(arrivals) : "memory");
    unsigned seen;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals) : "memory");
    } while (int(seen - expected) < 0);
  }

  TeamBoard* const board_;
  unsigned expected_ = 0;
  int turn_ = 0;
  bool started_;
};

struct Prefix {
  unsigned before;
  unsigned total;
};

// Combines the values of each `lanes` neighbouring lanes, a power of two.
template <class T, class Combine>
__device__ T acrossLanes(T value, int lanes, Combine combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

__device__ inline unsigned warpLargest(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  return acrossLanes(value, 32, [](unsigned a, unsigned b) { return max(a, b); });
#endif
}

// From the sum of each warp, which lane n holds for warp n.
__device__ inline Prefix prefixOfWarp(unsigned ofWarp) {
  return {warpSum(laneIndex() < warpIndex() ? ofWarp : 0), warpSum(ofWarp)};
}

// The sum of `value` over the block's earlier threads, and over all. Also a block barrier.
__device__ inline Prefix blockPrefix(unsigned value) {
  __shared__ unsigned warpSums[32];
  const unsigned inWarp = warpInclusiveSum(value);
  __syncthreads();
  if (laneIndex() == 31) warpSums[warpIndex()] = inWarp;
  __syncthreads();
  const Prefix warps = prefixOfWarp(laneIndex() < blockWarps() ? warpSums[laneIndex()] : 0);
  return {warps.before + inWarp - value, warps.total};
}

__device__ inline float larger(float a, float b) { return fmaxf(a, b); }

// The largest `value` of the block, leaving out NaN. A barrier must separate any two calls.
__device__ inline float blockLargest(float value) {
  __shared__ float ofWarp[32];
  value = acrossLanes(value, 32, larger);
  if (laneIndex() == 0) ofWarp[warpIndex()] = value;
  __syncthreads();
  return acrossLanes(ofWarp[laneIndex() & (blockWarps() - 1)], 32, larger);
}

}  // namespace onnx2trt_plugins
