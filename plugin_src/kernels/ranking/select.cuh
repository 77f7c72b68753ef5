// Finds the best keys of a segment without sorting it: histograms narrow a range of keys down
// until few enough lie above its low end, and one more pass gathers those.
//
// A Source is one segment:
//   types Ordinal and Key; `unsigned length`; `KeyFormat<Key> format`;
//   load(first, step, Ordinal (&)[kLoadsInFlight]), which skips positions at or past `length`;
//   `unsigned index(position)`, the number by which an element breaks ties.
#pragma once

#include "kernels/ranking/keys.cuh"
#include "kernels/ranking/team.cuh"

namespace onnx2trt_plugins {

constexpr int kLoadsInFlight = 8;
constexpr unsigned kStagedKeys = 2048;

template <class Key>
struct SelectMemory {
  Tally tally;
  Key staged[kStagedKeys];
  unsigned firstSlot;
  unsigned bin, beforeBin, inBin;
};

template <class Key>
struct Gathered {
  unsigned count;
  Key low;  // every key of the range from here up was gathered
};

template <class Key>
struct SelectRequest {
  Range<Key> range;
  unsigned wanted;    // gather at least this many, if the range holds them
  unsigned capacity;  // and at most this many
  bool likelyFits;    // whether to try first to gather the whole range
  Key* keys;
};

// The loads of a Source whose elements lie side by side.
template <class Stored, class Bits>
__device__ void loadStrided(const void* data, unsigned first, unsigned step, unsigned length,
                            Bits (&bits)[kLoadsInFlight]) {
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i)
    if (first + i * step < length) bits[i] = __ldg(static_cast<const Stored*>(data) + first + i * step);
}

namespace selection {

// What one pass over the segment does with the keys in `range`.
template <class Key>
struct Pass {
  Range<Key> range;
  bool counts;
  bool gathers;

  // Bin 0 holds the best keys.
  __device__ int shift() const { return max(bitWidth(range.high - range.low) - kBinBits, 0); }
};

template <class Source, class Visit>
__device__ void forEachKey(const Team& team, const Source& source,
                           Range<typename Source::Key> range, Visit visit) {
  using Ordinal = typename Source::Ordinal;
  const Ordinal lowest = source.format.ordinal(range.low);
  const Ordinal span = Ordinal(source.format.ordinal(range.high)) - lowest;
  const unsigned step = team.threads();
  for (unsigned first = team.thread(); first < source.length; first += kLoadsInFlight * step) {
    Ordinal ordinals[kLoadsInFlight] = {};
    source.load(first, step, ordinals);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const unsigned position = first + i * step;
      if (ordinals[i] - lowest > span || position >= source.length) continue;
      const auto key = source.format.key(ordinals[i], source.index(position));
      if (range.contains(key)) visit(key);
    }
  }
}

// Moves the block's staged keys to the team's list, with one global atomic.
template <class Key>
__device__ void flushStaged(SelectMemory<Key>& memory, const SelectRequest<Key>& request,
                            bool isTrial, Tally& total) {
  const unsigned found = memory.tally.gathered, staged = min(found, kStagedKeys);
  if (found == 0) return;
  // A trial that had to drop keys must read as one that did not fit.
  const unsigned claimed = isTrial && found > staged ? request.capacity + 1 : staged;
  if (threadIdx.x == 0) memory.firstSlot = atomicAdd(&total.gathered, claimed);
  __syncthreads();
  const unsigned first = memory.firstSlot;
  for (unsigned i = threadIdx.x; i < staged && first + i < request.capacity; i += blockDim.x)
    request.keys[first + i] = memory.staged[i];
}

// Returns the team's sums.
template <class Source, class Key>
__device__ const Tally& runPass(Team& team, SelectMemory<Key>& memory, const Source& source,
                                const SelectRequest<Key>& request, const Pass<Key>& pass) {
  Tally& own = memory.tally;
  Tally* const total = team.alone() ? nullptr : &team.nextTally();
  __syncthreads();
  if (pass.counts)
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) own.bins[bin] = 0;
  if (threadIdx.x == 0) own.gathered = 0;
  __syncthreads();

  const int shift = pass.shift();
  forEachKey(team, source, pass.range, [&](Key key) {
    if (pass.counts) atomicAdd(&own.bins[unsigned((pass.range.high - key) >> shift)], 1);
    if (!pass.gathers) return;
    const unsigned slot = atomicAdd(&own.gathered, 1);
    if (team.alone()) {
      if (slot < request.capacity) request.keys[slot] = key;
    } else if (slot < kStagedKeys) {
      memory.staged[slot] = key;
    } else if (!pass.counts) {
      request.keys[atomicAdd(&total->gathered, 1)] = key;
    }
  });
  __syncthreads();
  if (team.alone()) return own;

  if (pass.counts)
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x)
      if (own.bins[bin]) atomicAdd(&total->bins[bin], own.bins[bin]);
  if (pass.gathers) flushStaged(memory, request, pass.counts, *total);
  team.sync();
  return *total;
}

// Finds the bin that holds the `wanted`-th best key. False if there are not that many.
template <class Key>
__device__ bool findBin(SelectMemory<Key>& memory, const Tally& tally, unsigned wanted) {
  const int each = kBins / blockDim.x, first = threadIdx.x * each;
  unsigned sum = 0;
  for (int bin = first; bin < first + each; ++bin) sum += tally.bins[bin];
  const Prefix prefix = blockPrefix(sum);
  if (prefix.before < wanted && wanted <= prefix.before + sum) {
    unsigned bin = first, before = prefix.before;
    while (before + tally.bins[bin] < wanted) before += tally.bins[bin++];
    memory.bin = bin;
    memory.beforeBin = before;
    memory.inBin = tally.bins[bin];
  }
  __syncthreads();
  return prefix.total >= wanted;
}

}  // namespace selection

// Writes the best keys of the range to request.keys, in no order. The whole team calls it, and
// may read the keys and reuse `memory` when it returns.
template <class Source, class Key>
__device__ Gathered<Key> gatherBest(Team& team, SelectMemory<Key>& memory, const Source& source,
                                    const SelectRequest<Key>& request) {
  const bool fits = source.length <= request.capacity;
  selection::Pass<Key> pass{request.range, !fits, fits || request.likelyFits};
  unsigned above = 0;  // keys of the request that are better than the pass's range
  while (true) {
    const Tally& tally = selection::runPass(team, memory, source, request, pass);
    const unsigned gathered = tally.gathered;
    if (pass.gathers && gathered <= request.capacity) {
      __syncthreads();
      return {gathered, pass.range.low};
    }
    Range<Key> range = pass.range;
    bool settled = true;
    if (selection::findBin(memory, tally, request.wanted - above)) {
      const Key width = Key{1} << pass.shift();
      range.high -= width * memory.bin;
      if (range.high - range.low >= width) range.low = range.high - (width - 1);
      above += memory.beforeBin;
      settled = above + memory.inBin <= request.capacity;
    }
    if (settled) range.high = request.range.high;
    pass = {range, !settled, settled};
  }
}

}  // namespace onnx2trt_plugins
