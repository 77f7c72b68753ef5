// Reads a segment four elements at a time, from any address.
//
// A Source is a segment that selection and sorting can read. It has
//   the types Ordinal and Key, `length`, and `KeyFormat<Key> format`;
//   `data` and isHalf(): the elements are as wide as an Ordinal, or else are fp16;
//   toOrdinals(Ordinal (&)[4]), which gets their bits, fp16 widened to fp32;
//   index(position), the number by which an element breaks ties.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

namespace onnx2trt_plugins {

// Quads count from the boundary at or before the first element, so that each is aligned.
template <class Source>
class QuadReader {
 public:
  using Ordinal = typename Source::Ordinal;

  __device__ explicit QuadReader(const Source& source)
      : source_(source),
        skew_(reinterpret_cast<uintptr_t>(source.data) / (source.isHalf() ? 2 : sizeof(Ordinal)) % 4),
        end_(source.length + skew_) {}

  // Calls visit(position, exists, ordinals) for the quads first, first + step, and so on; `exists`
  // has a bit for each element. A batch is loaded at once and then visited by one copy of the
  // code, because fetching more code costs more than moving registers does.
  template <class Visit>
  __device__ void forEach(unsigned first, unsigned step, Visit visit) const {
    constexpr int kBatch = 64 / sizeof(Quad);
    for (unsigned start = 4 * first; start < end_;) {
      Quad batch[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (isWhole(start + 4 * i * step)) batch[i] = loadWhole(start + 4 * i * step);
#pragma unroll 1
      for (int left = kBatch; left > 0 && start < end_; --left, start += 4 * step) {
        unsigned exists = 15;
        Quad quad = isWhole(start) ? batch[0] : loadEdge(start, exists);
        if (source_.isHalf()) quad = widened(quad.values[0], quad.values[1]);
        source_.toOrdinals(quad.values);
        visit(start - skew_, exists, quad.values);
#pragma unroll
        for (int i = 1; i < kBatch; ++i) batch[i - 1] = batch[i];
      }
    }
  }

 private:
  struct alignas(16) Quad {
    Ordinal values[4];
  };

  __device__ bool isWhole(unsigned start) const { return start >= skew_ && start + 4 <= end_; }
  __device__ const uint16_t* halves() const { return static_cast<const uint16_t*>(source_.data); }
  __device__ const Ordinal* words() const { return static_cast<const Ordinal*>(source_.data); }

  __device__ Quad loadWhole(unsigned start) const {
    if (!source_.isHalf()) return *reinterpret_cast<const Quad*>(words() + (start - skew_));
    const uint2 pairs = *reinterpret_cast<const uint2*>(halves() + (start - skew_));
    return {pairs.x, pairs.y};
  }

  __device__ Quad loadEdge(unsigned start, unsigned& exists) const {
    Quad quad{};
    exists = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned position = start - skew_ + i;
      if (position >= source_.length) continue;
      exists |= 1 << i;
      quad.values[i] = source_.isHalf() ? halves()[position] : words()[position];
    }
    const Ordinal* const each = quad.values;
    return source_.isHalf() ? Quad{each[0] | each[1] << 16, each[2] | each[3] << 16} : quad;
  }

  __device__ static Quad widened(unsigned low, unsigned high) {
    const auto widen = [](unsigned bits) { return __float_as_uint(__half2float(__ushort_as_half(bits))); };
    return {widen(low), widen(low >> 16), widen(high), widen(high >> 16)};
  }

  const Source& source_;
  const unsigned skew_;
  const unsigned end_;
};

}  // namespace onnx2trt_plugins
