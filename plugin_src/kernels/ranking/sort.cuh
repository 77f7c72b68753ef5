// Sorts distinct keys, best first. Each block sorts short runs; then every key finds its place by
// counting the better keys of the other runs. The time does not depend on the data.
#pragma once

#include "kernels/ranking/keys.cuh"
#include "kernels/ranking/team.cuh"

namespace onnx2trt_plugins {

template <class Key>
union SortMemory {
  Key exchange[2][kMaxThreads];
  unsigned places[kMaxThreads];
};

namespace sorting {

constexpr unsigned kShortestRun = 256;
constexpr int kSearchesInFlight = 2;

__device__ inline Key64 fromLane(Key64 key, int distance) {
  return __shfl_xor_sync(kAllLanes, key, distance);
}

__device__ inline Key128 fromLane(Key128 key, int distance) {
  return Key128{fromLane(Key64(key >> 64), distance)} << 64 | fromLane(Key64(key), distance);
}

// A bitonic network over the first `length` threads, a power of two of at least 32.
template <class Key>
__device__ Key sortRun(SortMemory<Key>& memory, Key key, unsigned length) {
  const unsigned self = threadIdx.x;
  const bool active = self < length;
  int turn = 0;
  for (unsigned span = 2; span <= length; span *= 2) {
    const auto meet = [&](Key other, unsigned distance) {
      const bool takesBetter = !(self & span) == !(self & distance);
      if ((other > key) == takesBetter) key = other;
    };
    for (unsigned distance = span / 2; distance >= 32; distance /= 2, turn ^= 1) {
      if (active) memory.exchange[turn][self] = key;
      __syncthreads();
      if (active) meet(memory.exchange[turn][self ^ distance], distance);
    }
    if (!active) continue;
#pragma unroll
    for (unsigned distance = 16; distance > 0; distance /= 2)
      if (distance < span) meet(fromLane(key, distance), distance);
  }
  __syncthreads();
  return key;
}

// How many keys are better than `key` in the runs that start at first, first + stride, ... < end.
template <class Key>
__device__ unsigned countBetter(const Key* keys, Key key, unsigned run, uint64_t first,
                                uint64_t stride, unsigned end) {
  unsigned better = 0;
  for (; first < end; first += kSearchesInFlight * stride) {
    unsigned at[kSearchesInFlight], stop[kSearchesInFlight];
#pragma unroll
    for (int i = 0; i < kSearchesInFlight; ++i) {
      at[i] = first + i * stride < end ? first + i * stride : end;
      stop[i] = min(at[i] + run, end);
      better -= at[i];
    }
    for (unsigned step = run; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < kSearchesInFlight; ++i) {
        const unsigned probe = min(at[i] + step, stop[i]);
        if (keys[probe - 1] > key) at[i] = probe;
      }
    }
#pragma unroll
    for (int i = 0; i < kSearchesInFlight; ++i) better += at[i];
  }
  return better;
}

// Merges every `ways` runs into one. A warp holds 32 neighbouring keys, whose searches touch the
// same cache lines; with warps to spare, several share those keys and split the runs.
template <class Key, class Emit>
__device__ void mergeRuns(const Team& team, SortMemory<Key>& memory, const Key* keys,
                          unsigned count, unsigned run, unsigned ways, Emit emit) {
  const unsigned groups = min((count - 1) / (32 * team.blocks) + 1, unsigned(blockWarps()));
  const unsigned sharers = blockWarps() / groups, sharer = warpIndex() / groups;
  const unsigned own = warpIndex() % groups * 32 + laneIndex();
  const uint64_t merged = uint64_t{run} * ways;
  for (unsigned base = team.rank * groups * 32; base < count; base += team.blocks * groups * 32) {
    const bool active = base + own < count && sharer < sharers;
    const Key key = active ? keys[base + own] : 0;
    const unsigned start = merged < count ? (base + own) / unsigned(merged) * merged : 0;
    const unsigned end = start + merged < count ? start + merged : count;
    if (sharer == 0) memory.places[own] = start;
    __syncthreads();
    if (active)
      atomicAdd(&memory.places[own], countBetter(keys, key, run, start + uint64_t{sharer} * run,
                                                 uint64_t{sharers} * run, end));
    __syncthreads();
    if (active && sharer == 0) emit(memory.places[own], key);
  }
}

}  // namespace sorting

// Calls emit(place, key) once for each of `count` keys, somewhere in the team. Overwrites `keys`
// and `spare`. The caller syncs the team before it uses what was emitted, or the memory.
template <class Key, class Emit>
__device__ void sortKeys(Team& team, SortMemory<Key>& memory, Key* keys, Key* spare,
                         unsigned count, Emit emit) {
  unsigned run = 32;
  while (run < count && run < blockDim.x &&
         (run < sorting::kShortestRun || run * team.blocks < count))
    run *= 2;

  for (unsigned first = team.rank * run; first < count; first += team.blocks * run) {
    const unsigned position = first + threadIdx.x;
    const bool present = threadIdx.x < run && position < count;
    // Padding with the lowest key is right even if a real key equals it.
    const Key key = sorting::sortRun(memory, present ? keys[position] : 0, run);
    if (!present) continue;
    if (run >= count) emit(position, key);
    else keys[position] = key;
  }

  while (run < count) {
    team.sync();
    const unsigned runs = (count - 1) / run + 1;
    // Merging all at once searches more but waits less; it pays while threads are idle.
    const bool last = runs <= 8 || uint64_t{count} * runs <= 16ull * team.threads();
    sorting::mergeRuns(team, memory, keys, count, run, last ? runs : 4, [&](unsigned place, Key key) {
      if (last) emit(place, key);
      else spare[place] = key;
    });
    if (last) return;
    Key* const sorted = spare;
    spare = keys;
    keys = sorted;
    run *= 4;
  }
}

}  // namespace onnx2trt_plugins
