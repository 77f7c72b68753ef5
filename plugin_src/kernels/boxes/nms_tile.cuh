// The steps of NMS on one tile: up to 1024 candidates in rank order, in shared memory.
#pragma once

#include "kernels/boxes/overlap.cuh"
#include "kernels/ranking/team.cuh"

namespace onnx2trt_plugins {

// Candidates of different groups never suppress each other.
struct Candidate {
  Box box;
  int group;
};

struct TileMemory {
  Box boxes[kMaxThreads];
  int groups[kMaxThreads];
  unsigned places[kMaxThreads + kMaxThreads / 32];  // padded against bank conflicts
  uint4 keptWords[2][8];
  unsigned counter;

  __device__ Candidate get(unsigned slot) const { return {boxes[slot], groups[slot]}; }
  __device__ void set(unsigned slot, const Candidate& candidate) {
    boxes[slot] = candidate.box;
    groups[slot] = candidate.group;
  }
  __device__ unsigned& place(unsigned slot) { return places[slot + slot / 32]; }
};

__host__ __device__ inline unsigned wordsFor(unsigned bits) { return (bits + 31) / 32; }

// The bits of a word that stand for the first `count` items, which may be below 0 or above 32.
__device__ inline unsigned lowBits(int count) {
  return count >= 32 ? kAllLanes : (1u << max(count, 0)) - 1;
}

__device__ inline bool suppresses(const Candidate& a, const Candidate& b, IouTest test) {
  return (a.group == b.group) & test.suppresses(a.box, b.box);
}

// Whether a live candidate survives the tile's first `count` boxes. Looks only at the words
// first, first + step, and so on. The whole warp calls it.
__device__ inline bool survives(const TileMemory& tile, unsigned count, unsigned first,
                                unsigned step, bool alive, const Candidate& candidate,
                                IouTest test) {
  for (unsigned base = 32 * first; base < count && __any_sync(kAllLanes, alive);
       base += 32 * step) {
    unsigned near = 0;
#pragma unroll 1
    for (int eight = 24; eight >= 0; eight -= 8) {
      near <<= 8;
#pragma unroll
      for (int bit = 0; bit < 8; ++bit)
        if (touch(candidate.box, tile.boxes[base + eight + bit])) near |= 1u << bit;
    }
    for (near &= lowBits(count - base); near && alive; near &= near - 1)
      alive = !suppresses(candidate, tile.get(base + __ffs(near) - 1), test);
  }
  return alive;
}

// For every candidate, the earlier ones that would suppress it; four words are together, at
// overlaps[word / 4 * stride + slot]. A warp takes eight candidates and one word, and four lanes
// share each candidate.
__device__ inline void findOverlaps(const Team& team, const TileMemory& tile, unsigned size,
                                    IouTest test, uint4* overlaps, unsigned stride) {
  const unsigned words = wordsFor(size), quarter = laneIndex() % 4;
#pragma unroll 1
  for (unsigned item = team.warp(); item < 2 * words * (words + 1); item += team.warps()) {
    const unsigned square = item / 4;  // of the lower triangle
    const unsigned row = (__fsqrt_rn(8.0f * square + 2.0f) - 1.0f) * 0.5f;
    const unsigned word = square - row * (row + 1) / 2;
    const unsigned slot = 32 * row + item % 4 * 8 + laneIndex() / 4;
    const Candidate candidate = tile.get(slot);
    unsigned found = 0;
#pragma unroll
    for (int bit = 0; bit < 32; bit += 4)
      if (suppresses(candidate, tile.get(32 * word + bit + quarter), test)) found |= 1u << bit;
    found = acrossLanes(found << quarter, 4, [](unsigned a, unsigned b) { return a | b; });
    // On the diagonal, the other lanes clear the words that follow.
    if (quarter == word % 4 || (word == row && quarter > word % 4))
      (&overlaps[word / 4 * stride + slot].x)[quarter] =
          quarter == word % 4 ? found & lowBits(slot - 32 * word) : 0;
  }
}

struct Verdict {
  bool kept;
  Prefix prefix;  // of the kept
};

// A tile is decided in bands of this many quads of words. Every block has a band's threads.
constexpr int kBandQuads = 2, kBandWarps = 4 * kBandQuads, kBandThreads = 32 * kBandWarps;

// Which candidates of one band would suppress this thread's.
struct BandOverlaps {
  uint4 quads[kBandQuads];

  // `first` is this thread's quad at the start of the band, and `count` how many it has from there.
  __device__ static BandOverlaps load(const uint4* first, unsigned stride, int count) {
    BandOverlaps loaded{};
#pragma unroll
    for (int i = 0; i < kBandQuads; ++i)
      if (i < count) loaded.quads[i] = first[i * stride];
    return loaded;
  }

  __device__ bool anyOf(const uint4* kept) const {
    unsigned hits = 0;
#pragma unroll
    for (int i = 0; i < kBandQuads; ++i) {
      const uint4 a = quads[i], b = kept[i];
      hits |= (a.x & b.x) | (a.y & b.y) | (a.z & b.z) | (a.w & b.w);
    }
    return hits;
  }

  // Returns one word, and clears it.
  __device__ unsigned take(int word) {
    unsigned taken = 0;
    const auto takeIf = [&](bool wanted, unsigned& bits) {
      if (wanted) taken = bits, bits = 0;
    };
#pragma unroll
    for (int i = 0; i < kBandQuads; ++i) {
      takeIf(word == 4 * i, quads[i].x), takeIf(word == 4 * i + 1, quads[i].y);
      takeIf(word == 4 * i + 2, quads[i].z), takeIf(word == 4 * i + 3, quads[i].w);
    }
    return taken;
  }
};

// Greedy NMS keeps a live candidate if no kept earlier one suppresses it. That equation has one
// solution, which iteration reaches: each round settles at least one more warp, and real data
// takes a few. The whole block calls it; it leaves the band's answer in tile.keptWords[0].
__device__ inline void decideBand(TileMemory& tile, int band, bool alive, BandOverlaps earlier) {
  const bool inBand = warpIndex() / kBandWarps == band;
  unsigned kept = 0, inWarp = 0;
  for (int round = 0;; ++round) {
    const unsigned before = kept;
    if (inBand) {
      bool free = alive;
      if (round == 0)
        inWarp = earlier.take(warpIndex() % kBandWarps);
      else
        free &= !earlier.anyOf(tile.keptWords[~round & 1] + band * kBandQuads);
      kept = __ballot_sync(kAllLanes, free);
      for (unsigned last = 0; kept != last;) {
        last = kept;
        kept = __ballot_sync(kAllLanes, free && !(inWarp & last));
      }
      if (laneIndex() == 0) (&tile.keptWords[round & 1][0].x)[warpIndex()] = kept;
    }
    if (!__syncthreads_or(kept != before)) return;
  }
}

// Whether this thread's candidate is kept. Only one band iterates at a time, which keeps rounds
// short, and the candidates that it suppresses need not load the rest of their overlaps.
__device__ inline Verdict decide(TileMemory& tile, unsigned size, const uint4* overlaps,
                                 unsigned stride) {
  const int ownBand = warpIndex() / kBandWarps, bands = (size - 1) / kBandThreads + 1;
  bool alive = threadIdx.x < size;
  int quadsLeft = warpIndex() / 4 + 1;
  overlaps += threadIdx.x;
  BandOverlaps earlier = BandOverlaps::load(overlaps, stride, alive ? quadsLeft : 0);
#pragma unroll 1
  for (int band = 0; band < bands; ++band) {
    overlaps += kBandQuads * stride;
    quadsLeft -= kBandQuads;
    const BandOverlaps next = BandOverlaps::load(overlaps, stride, alive ? quadsLeft : 0);
    decideBand(tile, band, alive, earlier);
    if (band < ownBand) alive &= !earlier.anyOf(tile.keptWords[0] + band * kBandQuads);
    earlier = next;
  }
  const unsigned* const words = &tile.keptWords[0][0].x;
  const unsigned kept = ownBand < bands ? words[warpIndex()] : 0;
  const Prefix warps =
      prefixOfWarp(laneIndex() < bands * kBandWarps ? __popc(words[laneIndex()]) : 0);
  return {bool(kept >> laneIndex() & 1), {warps.before + __popc(kept & lanesBelow()), warps.total}};
}

}  // namespace onnx2trt_plugins
