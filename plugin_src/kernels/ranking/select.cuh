// Finds the best keys of a segment without sorting it: histograms narrow a range of keys down
// until few enough lie above its low end, and one more pass gathers those.
#pragma once

#include "kernels/ranking/keys.cuh"
#include "kernels/ranking/source.cuh"
#include "kernels/ranking/team.cuh"

namespace onnx2trt_plugins {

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

namespace selection {

// What one pass over the segment does with the keys in `range`.
template <class Key>
struct Pass {
  Range<Key> range;
  bool counts;
  bool gathers;

  // Whether the range holds several ordinals, each with all its keys. Then counting needs no keys.
  __device__ bool byOrdinal(KeyFormat<Key> format) const {
    const unsigned mask = format.indexMask();
    return (unsigned(range.low) & mask) == 0 && (unsigned(range.high) & mask) == mask &&
           range.high - range.low > mask;
  }

  // A bin holds 2^shift keys, and bin 0 the best.
  __device__ int shift(KeyFormat<Key> format) const {
    return max(bitWidth(range.high - range.low) - kBinBits,
               byOrdinal(format) ? format.indexBits : 0);
  }
};

// This block's share of a pass. Calls gather(key) until that returns false.
//
// Most elements are dealt with by their ordinals, in a few instructions. Those that need a key
// are noted in a mask and read again, so that the longer code exists only once.
template <class Source, class Key, class Gather>
__device__ void scan(const Team& team, const Source& source, const Pass<Key>& pass, unsigned* bins,
                     Gather gather) {
  using Ordinal = typename Source::Ordinal;
  constexpr int kBatch = 16 / sizeof(Ordinal), kLeftOverBit = 4 * kBatch;
  const KeyFormat<Key> format = source.format;
  const Ordinal highest = format.ordinal(pass.range.high);
  const Ordinal span = highest - Ordinal(format.ordinal(pass.range.low));
  const int shift = pass.shift(format), ordinalShift = shift - format.indexBits;
  const bool countsOrdinals = pass.counts && pass.byOrdinal(format);
  const bool countsKeys = pass.counts && !countsOrdinals;
  bool gathers = pass.gathers;

  const Quads<Source> quads(source);
  const unsigned self = 32 * team.warp() + laneIndex(), step = team.threads();
  // Past this position the lowest ordinal is out of range, which spares ties their keys.
  const unsigned lastTied = source.inOrder() ? format.index(pass.range.low) : ~0u;
  const unsigned end = span == 0 ? min(quads.count(), lastTied / 4 + 1) : quads.count();
  bool hasLeftOver = step - 1 - self < quads.leftOver();
  for (unsigned first = self; first < end || hasLeftOver; first += kBatch * step) {
    typename Quads<Source>::Quad batch[kBatch];
    quads.load(first, step, batch);
    unsigned inside = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * step >= end) break;
      const Ordinal reach = span - (span > 0 && quads.position(first + i * step) > lastTied);
      const auto quad = quads.ordinals(batch[i]);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const Ordinal distance = highest - quad.values[k];
        if (distance <= reach) inside |= 1u << (4 * i + k);
        if (distance <= reach && countsOrdinals) atomicAdd(bins + (distance >> ordinalShift), 1);
      }
    }
    if (!gathers && !countsKeys) inside = 0;
    if (hasLeftOver) inside |= 1u << kLeftOverBit;
    hasLeftOver = false;
    for (; inside; inside &= inside - 1) {
      const unsigned bit = __ffs(inside) - 1;
      const unsigned position = bit == kLeftOverBit
                                    ? quads.leftOverPosition(step - 1 - self)
                                    : quads.position(first + bit / 4 * step) + bit % 4;
      Ordinal ordinal[1];
      readOrdinals(source, position, 0, ordinal);
      const Key key = format.key(ordinal[0], source.index(position));
      if (!pass.range.contains(key)) continue;
      if (bit == kLeftOverBit ? pass.counts : countsKeys)
        atomicAdd(bins + unsigned((pass.range.high - key) >> shift), 1);
      if (gathers) gathers = gather(key);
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
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < staged && first + i < request.capacity; i += blockDim.x)
    request.keys[first + i] = memory.staged[i];
}

// Returns the team's sums.
template <class Source, class Key>
const __device__ Tally& runPass(Team& team, SelectMemory<Key>& memory, const Source& source,
                                const SelectRequest<Key>& request, const Pass<Key>& pass) {
  Tally& own = memory.tally;
  Tally* const total = team.alone() ? nullptr : &team.nextTally();
  __syncthreads();
  if (pass.counts)
#pragma unroll 1
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) own.bins[bin] = 0;
  if (threadIdx.x == 0) own.gathered = 0;
  __syncthreads();

  // A pass that also counts is a trial, which gives up when its keys do not fit.
  const unsigned room = team.alone() ? request.capacity : kStagedKeys;
  Key* const list = team.alone() ? request.keys : memory.staged;
  team.startWhile([&] {
    scan(team, source, pass, own.bins, [&](Key key) {
      const unsigned slot = atomicAdd(&own.gathered, 1);
      if (slot < room)
        list[slot] = key;
      else if (pass.counts)
        return false;
      else
        request.keys[atomicAdd(&total->gathered, 1)] = key;
      return true;
    });
  });
  __syncthreads();
  if (team.alone()) return own;

  if (pass.counts)
#pragma unroll 1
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
  // A first pass cannot use the team's board while it scans, so its keys must fit the staging area.
  const bool fits = source.length <= request.capacity &&
                    (team.alone() || source.length < (kStagedKeys - 256) * team.blocks);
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
      const Key width = Key{1} << pass.shift(source.format);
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
