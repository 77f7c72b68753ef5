// Division by a number that is fixed for a launch, as a multiply and a shift.
#pragma once

#include <cstdint>

namespace onnx2trt_plugins {

template <typename Index>
struct Divisor;

// Exact for dividends below 2^31 and divisors from 1 to 2^31 (Granlund and Montgomery).
template <>
struct Divisor<uint32_t> {
  uint32_t value = 1;
  uint32_t magic = 1;
  uint32_t shift = 0;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(static_cast<uint32_t>(divisor)) {
    while ((uint64_t{1} << shift) < value) ++shift;
    magic = static_cast<uint32_t>((((uint64_t{1} << shift) - value) << 32) / value + 1);
  }

  __device__ uint32_t divide(uint32_t n) const { return (__umulhi(n, magic) + n) >> shift; }
};

// Exact for dividends below 2^63.
template <>
struct Divisor<uint64_t> {
  uint64_t value = 1;
  uint64_t magic = 1;
  uint32_t shift = 0;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(divisor) {
    while ((uint64_t{1} << shift) < value) ++shift;
    const unsigned __int128 excess = (uint64_t{1} << shift) - value;
    magic = static_cast<uint64_t>((excess << 64) / value + 1);
  }

  __device__ uint64_t divide(uint64_t n) const { return (__umul64hi(n, magic) + n) >> shift; }
};

}  // namespace onnx2trt_plugins
