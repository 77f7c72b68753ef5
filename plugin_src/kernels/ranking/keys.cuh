// The one order that selection, sorting and NMS share.
//
// A value becomes an ordinal: an unsigned number that is larger for a better value. NaN is best,
// and -0 equals +0. A key is an ordinal followed by the inverted index of its element, so keys are
// all different, the lower index wins a tie, and no result depends on the order of execution.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

namespace onnx2trt_plugins {

using Key64 = unsigned long long;
using Key128 = unsigned __int128;

// No float has this ordinal, so it can mark an element that takes no part.
constexpr unsigned kAbsent = 0;
constexpr unsigned kInfinityOrdinal = 0xff800000u;

// For any IEEE format, with its bits and those of its infinity moved to the top of the word.
template <class Bits>
__host__ __device__ Bits floatBitsOrdinal(Bits bits, Bits infinity) {
  constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
  const Bits magnitude = bits & ~kSign;
  if (magnitude > infinity) return ~Bits{0};
  return bits & kSign ? kSign - magnitude : kSign + magnitude;
}

__host__ __device__ inline unsigned ordinalOf(float value) {
  unsigned bits;
  memcpy(&bits, &value, sizeof bits);
  return floatBitsOrdinal(bits, 0x7f800000u);
}

__device__ inline float valueOf(unsigned ordinal) {
  return __uint_as_float(ordinal >= 0x80000000u ? ordinal - 0x80000000u : 0u - ordinal);
}

__host__ __device__ inline int bitWidth(Key64 value) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(value);
#else
  return value ? 64 - __builtin_clzll(value) : 0;
#endif
}

__device__ inline int bitWidth(Key128 value) {
  return value >> 64 ? 64 + bitWidth(Key64(value >> 64)) : bitWidth(Key64(value));
}

// Both ends included.
template <class T>
struct Range {
  T low;
  T high;

  __host__ __device__ bool contains(T value) const { return low <= value && value <= high; }
};

// The index takes no more bits than it needs, which saves passes when many values tie.
template <class Key>
struct KeyFormat {
  int indexBits;

  __host__ __device__ static KeyFormat forIndicesBelow(uint64_t bound) {
    return {bound > 1 ? bitWidth(Key64(bound - 1)) : 0};
  }
  __device__ unsigned indexMask() const { return unsigned((Key64{1} << indexBits) - 1); }
  __device__ Key key(Key ordinal, unsigned index) const {
    return ordinal << indexBits | (indexMask() - index);
  }
  __device__ Key ordinal(Key key) const { return key >> indexBits; }
  __device__ unsigned index(Key key) const { return ~unsigned(key) & indexMask(); }

  template <class Ordinal>
  __device__ Range<Key> keys(Range<Ordinal> ordinals) const {
    return {key(ordinals.low, indexMask()), key(ordinals.high, 0)};
  }
};

}  // namespace onnx2trt_plugins
