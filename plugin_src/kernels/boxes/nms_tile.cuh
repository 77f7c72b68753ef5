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
  alignas(16) unsigned keptWords[2][32];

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

// Which of the 32 boxes in the tile's `word`, among those `asked`, suppress the candidate.
// With kAnyWillDo, at most one.
template <bool kAnyWillDo>
__device__ unsigned suppressors(const TileMemory& tile, unsigned word, unsigned asked,
                                const Candidate& candidate, float threshold) {
  const Box* const boxes = tile.boxes + 32 * word;
  unsigned near = 0;
#pragma unroll
  for (int bit = 0; bit < 32; ++bit)
    if (touch(candidate.box, boxes[bit])) near |= 1u << bit;
  unsigned found = 0;
  for (near &= asked; near && !(kAnyWillDo && found); near &= near - 1) {
    const int bit = __ffs(near) - 1;
    if (tile.groups[32 * word + bit] == candidate.group &&
        suppresses(candidate.box, boxes[bit], threshold))
      found |= 1u << bit;
  }
  return found;
}

// For every candidate, the earlier ones that would suppress it: overlaps[word * stride + slot].
__device__ inline void findOverlaps(const Team& team, const TileMemory& tile, unsigned size,
                                    float threshold, unsigned* overlaps, unsigned stride) {
  const unsigned words = wordsFor(size);
  for (unsigned item = team.warp(); item < words * (words + 1) / 2; item += team.warps()) {
    const unsigned row = (sqrtf(8.0f * item + 2.0f) - 1.0f) * 0.5f;  // of the lower triangle
    const unsigned word = item - row * (row + 1) / 2, slot = 32 * row + laneIndex();
    const unsigned earlier = slot < size ? lowBits(slot - 32 * word) : 0;
    overlaps[word * stride + slot] =
        suppressors<false>(tile, word, earlier, tile.get(slot), threshold);
  }
}

// Whether greedy NMS keeps this thread's candidate: it does if no kept earlier one suppresses it.
// That equation has one solution, which iteration reaches. Each round settles at least one more
// warp, and real data takes a few rounds in all.
__device__ inline bool isKept(TileMemory& tile, unsigned size, const unsigned* overlaps,
                              unsigned stride) {
  const int warp = warpIndex();
  const bool present = threadIdx.x < size;
  const unsigned* const own = overlaps + threadIdx.x;
  const unsigned inWarp = present ? own[warp * stride] : 0;
  unsigned earlier[32];
#pragma unroll
  for (int word = 0; word < 32; ++word)
    earlier[word] = present && word < warp ? own[word * stride] : 0;

  unsigned kept = __ballot_sync(kAllLanes, present);
  bool changed = true;
  for (int turn = 0;; turn ^= 1) {
    if (laneIndex() == 0) tile.keptWords[turn][warp] = kept;
    if (!__syncthreads_or(changed)) return kept >> laneIndex() & 1;
    unsigned hits = 0;
#pragma unroll
    for (int word = 0; word < 32; word += 4) {
      if (word >= warp) break;
      const uint4 others = *reinterpret_cast<const uint4*>(&tile.keptWords[turn][word]);
      hits |= (earlier[word] & others.x) | (earlier[word + 1] & others.y) |
              (earlier[word + 2] & others.z) | (earlier[word + 3] & others.w);
    }
    const unsigned before = kept;
    unsigned guess;
    do {
      guess = kept;
      kept = __ballot_sync(kAllLanes, present && !hits && !(inWarp & guess));
    } while (kept != guess);
    changed = kept != before;
  }
}

}  // namespace onnx2trt_plugins
