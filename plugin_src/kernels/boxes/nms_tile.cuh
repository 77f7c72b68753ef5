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

// Whether greedy NMS keeps this thread's candidate: it does if no kept earlier one suppresses it.
// That equation has one solution, which iteration reaches. Each round settles at least one more
// warp, and real data takes a few rounds in all.
__device__ inline Verdict decide(TileMemory& tile, unsigned size, const uint4* overlaps,
                                 unsigned stride) {
  const int warp = warpIndex(), lastQuad = warp / 4;
  const bool present = threadIdx.x < size, warpPresent = 32 * warp < size;
  uint4 earlier[7], last{};
#pragma unroll
  for (int quad = 0; quad < 7; ++quad)
    earlier[quad] = present && quad < lastQuad ? overlaps[quad * stride + threadIdx.x] : uint4{};
  if (present) last = overlaps[lastQuad * stride + threadIdx.x];
  const auto takeIf = [](bool own, unsigned& word) {
    const unsigned taken = own ? word : 0;
    word ^= taken;
    return taken;
  };
  const unsigned inWarp = takeIf(warp % 4 == 0, last.x) | takeIf(warp % 4 == 1, last.y) |
                          takeIf(warp % 4 == 2, last.z) | takeIf(warp % 4 == 3, last.w);
  const auto common = [](uint4 a, uint4 b) {
    return (a.x & b.x) | (a.y & b.y) | (a.z & b.z) | (a.w & b.w);
  };

  unsigned kept = __ballot_sync(kAllLanes, present);
  bool changed = true;
  for (int turn = 0;; turn ^= 1) {
    unsigned* const words = &tile.keptWords[turn][0].x;
    if (laneIndex() == 0) words[warp] = kept;
    if (!__syncthreads_or(changed)) {
      const Prefix warps =
          prefixOfWarp(laneIndex() < blockWarps() ? __popc(words[laneIndex()]) : 0);
      return {bool(kept >> laneIndex() & 1),
              {warps.before + __popc(kept & lanesBelow()), warps.total}};
    }
    changed = false;
    if (!warpPresent) continue;
    unsigned hits = common(last, tile.keptWords[turn][lastQuad]);
#pragma unroll
    for (int quad = 0; quad < 7; ++quad)
      if (quad < lastQuad) hits |= common(earlier[quad], tile.keptWords[turn][quad]);
    while (true) {
      const unsigned next = __ballot_sync(kAllLanes, present && !(hits | (inWarp & kept)));
      if (next == kept) break;
      kept = next;
      changed = true;
    }
  }
}

}  // namespace onnx2trt_plugins
