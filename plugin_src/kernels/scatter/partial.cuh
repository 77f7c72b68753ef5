// One element of a target after some of its updates.
#pragma once

#include <type_traits>

#include "kernels/scatter/scatter_reduce.h"
#include "kernels/warp.cuh"

namespace onnx2trt_plugins {

template <typename T, Reduction kReduction, bool kInteger = std::is_integral_v<T>>
struct Partial {
  T value;

  Partial() = default;
  __device__ explicit Partial(T given) : value(given) {}

  __device__ void append(const Partial& later) {
    const std::make_unsigned_t<T> x = value, y = later.value;  // these wrap around
    if constexpr (kReduction == Reduction::kAdd) value = x + y;
    if constexpr (kReduction == Reduction::kMul) value = x * y;
    if constexpr (kReduction == Reduction::kMin) value = min(value, later.value);
    if constexpr (kReduction == Reduction::kMax) value = max(value, later.value);
  }

  __device__ Partial ofLane(int lane) const { return Partial(__shfl_sync(kAllLanes, value, lane)); }
};

// Half precision is rounded once, at the end.
template <typename T, Reduction kReduction>
struct alignas(8) Partial<T, kReduction, false> {
  static constexpr bool kCompares = kReduction == Reduction::kMin || kReduction == Reduction::kMax;

  float value;
  // A minimum or maximum is ONNX Runtime's: a NaN replaces what came before, and the next update
  // replaces the NaN. So a partial result that has met one replaces what came before too.
  int32_t metNan;

  Partial() = default;
  __device__ explicit Partial(T given) : value(given), metNan(kCompares && isnan(value)) {}

  __device__ void append(const Partial& later) {
    if constexpr (kCompares) {
      const bool wins = kReduction == Reduction::kMin ? value < later.value : value > later.value;
      value = wins && !later.metNan ? value : later.value;
      metNan |= later.metNan;
    } else {
      value = kReduction == Reduction::kAdd ? value + later.value : value * later.value;
    }
  }

  __device__ Partial ofLane(int lane) const {
    Partial theirs{};
    theirs.value = __shfl_sync(kAllLanes, value, lane);
    if constexpr (kCompares) theirs.metNan = __shfl_sync(kAllLanes, metNan, lane);
    return theirs;
  }
};

}  // namespace onnx2trt_plugins
