// Lists each target's updates in their own order, by a stable sort.
#pragma once

#include <algorithm>
#include <cub/block/block_radix_sort.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/thread/thread_search.cuh>

#include "base/workspace.h"
#include "kernels/launch.cuh"
#include "kernels/scatter/scatter_reduce.h"

namespace onnx2trt_plugins {
namespace {

constexpr int kThreads = 256;  // fills a multiprocessor of every supported GPU with whole blocks
// Up to this many are sorted in two launches, as runs that are then merged. CUB takes five or more.
constexpr int64_t kFewRows = 1 << 16;
constexpr int kRunThreads = 512, kRunItems = 4, kRun = kRunThreads * kRunItems;

// The updates, sorted by target. Those that are left out come last, with the key `targets`.
struct Lists {
  const uint32_t* keys;
  const uint32_t* rows;
  uint2* spans;  // of each target: where its list begins and ends
};

struct SortScratch {
  cub::DoubleBuffer<uint32_t> keys, rows;
  uint2* spans;
  size_t sortBytes;
  void* sort;

  SortScratch(Workspace& workspace, const ScatterArgs& args) {
    for (uint32_t** buffers : {keys.d_buffers, rows.d_buffers}) {
      for (int i = 0; i < 2; ++i) buffers[i] = workspace.take<uint32_t>(args.rows);
    }
    spans = workspace.take<uint2>(args.targets);
    // CUB needs a GPU to tell its size, and a builder may have none. It takes 1 KB for each tile of
    // over a thousand keys, and a few histograms; with too little it fails.
    sortBytes = size_t(args.rows) + (256 << 10);
    sort = workspace.take<char>(sortBytes);
  }
};

// The target of an update, or `targets` if it is left out.
__device__ uint32_t targetOf(const ScatterIndices& indices, uint32_t row, uint32_t targets) {
  const int32_t count = indices.count ? max(*indices.count, 0) : INT32_MAX;
  if (indices.count && int32_t(row / indices.countStride % indices.countSize) >= count)
    return targets;
  uint32_t target = 0, stride = 1, rest = row;
  for (int axis = indices.rank - 1; axis >= 0; --axis) {
    int32_t size = indices.targetShape[axis];
    if (indices.countsTargets && axis == max(indices.axis, 0)) size = min(size, count);
    int64_t at = 0;
    if (indices.axis >= 0) {
      at = rest % indices.updateShape[axis];
      rest /= indices.updateShape[axis];
    }
    if (indices.axis < 0 || indices.axis == axis) {
      const size_t place = indices.axis < 0 ? size_t{row} * indices.rank + axis : row;
      at = indices.int64 ? static_cast<const int64_t*>(indices.values)[place]
                         : static_cast<const int32_t*>(indices.values)[place];
    }
    if (at < 0) at += size;
    if (at < 0 || at >= size) return targets;
    target += at * stride;
    stride *= indices.targetShape[axis];
  }
  return target;
}

__global__ void __launch_bounds__(kThreads)
    makeKeys(const __grid_constant__ ScatterArgs args, uint32_t* keys, uint32_t* rows, uint2* spans,
             uint32_t cleared) {
  const uint32_t i = blockIdx.x * kThreads + threadIdx.x;
  if (i < cleared) spans[i] = {};
  if (i >= args.rows) return;
  keys[i] = targetOf(args.indices, i, args.targets);
  rows[i] = i;
}

// Each block sorts a run of the updates; those past the last run only clear spans.
__global__ void __launch_bounds__(kRunThreads)
    sortRuns(const __grid_constant__ ScatterArgs args, int bits, uint32_t* keys, uint32_t* rows,
             uint2* spans, uint32_t cleared) {
  using Sort = cub::BlockRadixSort<uint32_t, kRunThreads, kRunItems, uint32_t>;
  __shared__ Sort::TempStorage storage;
  triggerDependentLaunch();
  const uint32_t first = blockIdx.x * kRun;
  for (uint32_t i = first + threadIdx.x; i < min(first + kRun, cleared); i += kRunThreads)
    spans[i] = {};
  if (first >= args.rows) return;
  uint32_t ownKeys[kRunItems], ownRows[kRunItems];
#pragma unroll
  for (int i = 0; i < kRunItems; ++i) {
    const uint32_t row = ownRows[i] = first + threadIdx.x * kRunItems + i;
    ownKeys[i] = row < args.rows ? targetOf(args.indices, row, args.targets) : args.targets;
  }
  Sort(storage).SortBlockedToStriped(ownKeys, ownRows, 0, bits);
#pragma unroll
  for (int i = 0; i < kRunItems; ++i) {
    const uint32_t place = first + i * kRunThreads + threadIdx.x;
    if (place >= args.rows) break;
    keys[place] = ownKeys[i];
    rows[place] = ownRows[i];
  }
}

// An update's place is the number that come before it in all runs. A block takes 32 updates, and
// each of its warps searches some of the runs.
__global__ void __launch_bounds__(kThreads)
    mergeRuns(Lists runs, uint32_t count, uint32_t* keys, uint32_t* rows) {
  __shared__ uint32_t counts[kThreads / 32][32];
  triggerDependentLaunch();
  waitForPreviousKernel();
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, i = blockIdx.x * 32 + lane;
  const uint32_t key = runs.keys[min(i, count - 1)], ownRun = i / kRun * kRun;
  uint32_t before = 0;
  for (uint32_t run = warp * kRun; run < count; run += kThreads / 32 * kRun) {
    const uint32_t limit = key + (run < ownRun);  // an earlier run wins a tie
    before +=
        run == ownRun ? i - run : cub::LowerBound(runs.keys + run, min(count - run, kRun), limit);
  }
  counts[warp][lane] = before;
  __syncthreads();
  if (warp > 0 || i >= count) return;
  for (int other = 1; other < kThreads / 32; ++other) before += counts[other][lane];
  keys[before] = key;
  rows[before] = runs.rows[i];
}

__global__ void __launch_bounds__(kThreads)
    findSpans(Lists lists, uint32_t rows, uint32_t targets) {
  const uint32_t i = blockIdx.x * kThreads + threadIdx.x;
  triggerDependentLaunch();
  waitForPreviousKernel();
  if (i >= rows) return;
  const uint32_t key = lists.keys[i];
  if (key == targets) return;
  if (i == 0 || lists.keys[i - 1] != key) lists.spans[key].x = i;
  if (i == rows - 1 || lists.keys[i + 1] != key) lists.spans[key].y = i + 1;
}

unsigned blocksFor(int64_t threads) {
  const int64_t blocks = ceilDiv(threads, kThreads);
  require(blocks <= INT32_MAX, "the tensors are too large for one launch");
  return blocks;
}

void sortFew(const ScatterArgs& args, int bits, int32_t cleared, SortScratch& scratch,
             cudaStream_t stream) {
  const Lists runs{scratch.keys.Current(), scratch.rows.Current(), scratch.spans};
  sortRuns<<<ceilDiv(std::max(args.rows, cleared), kRun), kRunThreads, 0, stream>>>(
      args, bits, scratch.keys.Current(), scratch.rows.Current(), scratch.spans, cleared);
  if (args.rows <= kRun) return;
  scratch.keys.selector = scratch.rows.selector = 1;
  launchDependent(mergeRuns, ceilDiv(args.rows, 32), kThreads, 0, stream, runs, args.rows,
                  scratch.keys.Current(), scratch.rows.Current());
}

void sortMany(const ScatterArgs& args, int bits, int32_t cleared, SortScratch& scratch,
              cudaStream_t stream) {
  makeKeys<<<blocksFor(std::max(args.rows, cleared)), kThreads, 0, stream>>>(
      args, scratch.keys.Current(), scratch.rows.Current(), scratch.spans, cleared);
  checkCuda(cub::DeviceRadixSort::SortPairs(scratch.sort, scratch.sortBytes, scratch.keys,
                                            scratch.rows, args.rows, 0, bits, stream));
}

// Of the targets with no update, only the first `cleared` get a span.
Lists sortUpdates(const ScatterArgs& args, int32_t cleared, SortScratch& scratch,
                  cudaStream_t stream) {
  const int bits = 32 - __builtin_clz(args.targets);
  (args.rows <= kFewRows ? sortFew : sortMany)(args, bits, cleared, scratch, stream);
  const Lists lists{scratch.keys.Current(), scratch.rows.Current(), scratch.spans};
  launchDependent(findSpans, blocksFor(args.rows), kThreads, 0, stream, lists, args.rows,
                  args.targets);
  return lists;
}

}  // namespace
}  // namespace onnx2trt_plugins
