// Where in the input each element of a padded tensor comes from.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/divisor.cuh"
#include "kernels/pad.h"

namespace onnx2trt_plugins {

// The tensor as rows. A row is the last padded axis with all that follows it, so its interior is
// one contiguous run in both tensors; the axes before it are merged wherever they are not padded.
template <typename Index>
class PadLayout {
 public:
  using Signed = std::make_signed_t<Index>;
  static constexpr Index kFill = ~Index{0};

  struct Source {
    Index offset;  // in the input, or kFill
    Index run;     // this many elements from here on are consecutive in the input, or all filled
  };

  explicit PadLayout(const PadProblem& problem) : begins_(problem.begins), mode_(problem.mode) {
    int axis = problem.rank - 1;
    int64_t inner = 1;
    for (; axis >= 0 && !isPadded(problem.axes[axis]); --axis) inner *= problem.axes[axis].inputSize;
    const PadAxis last = axis >= 0 ? problem.axes[axis--] : PadAxis{};
    inner_ = Divisor<Index>(inner);
    row_ = Axis(last, inner);
    row_.outputSize = Divisor<Index>(last.outputSize * inner);

    int64_t stride = last.inputSize * inner;
    while (axis >= 0) {
      PadAxis merged = problem.axes[axis--];
      while (!isPadded(merged) && axis >= 0 && !isPadded(problem.axes[axis])) {
        merged.outputSize = merged.inputSize *= problem.axes[axis--].inputSize;
      }
      if (axis < 0 && !isPadded(merged)) break;
      outer_[outerAxes_++] = Axis(merged, stride);
      stride *= merged.inputSize;
    }
    leadingStride_ = stride;
  }

  // The length of a row's interior, or near it.
  int64_t interior() const { return std::min(row_.inputSize * row_.stride, row_.outputSize.value); }

  // Several elements at once, so that each axis is read once for all of them.
  template <int N>
  __device__ void locate(const Index (&elements)[N], Source (&sources)[N]) const {
    Index rest[N];
    bool filled[N];
    const Signed rowBegin = begin(row_);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      rest[i] = row_.outputSize.divide(elements[i]);
      sources[i] = inRow(elements[i] - rest[i] * row_.outputSize.value, rowBegin);
      filled[i] = sources[i].offset == kFill;
    }
#pragma unroll 1
    for (int a = 0; a < outerAxes_; ++a) {
      const Axis& axis = outer_[a];
      const Signed axisBegin = begin(axis);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Index above = axis.outputSize.divide(rest[i]);
        Index at = rest[i] - above * axis.outputSize.value - axisBegin;
        if (at >= axis.inputSize) {
          at = mode_ == PadMode::Constant ? kFill : fold(at, axis, axisBegin);
          filled[i] |= at == kFill;
        }
        sources[i].offset += at * axis.stride;
        rest[i] = above;
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sources[i].offset = filled[i] ? kFill : sources[i].offset + rest[i] * leadingStride_;
    }
  }

 private:
  struct Axis {
    Divisor<Index> outputSize;
    Index inputSize, stride;
    Signed begin, growth;
    int beginIndex;

    Axis() = default;
    Axis(const PadAxis& axis, int64_t inputStride)
        : outputSize(axis.outputSize),
          inputSize(axis.inputSize),
          stride(inputStride),
          begin(axis.begin),
          growth(axis.outputSize - axis.inputSize),
          beginIndex(axis.beginIndex) {}
  };

  static bool isPadded(const PadAxis& axis) {
    return axis.begin != 0 || axis.beginIndex >= 0 || axis.inputSize != axis.outputSize;
  }

  // Clamped to where the input lies just outside the output, so that no product overflows.
  __device__ Signed begin(const Axis& axis) const {
    if (axis.beginIndex < 0) return axis.begin;
    const int64_t size = axis.inputSize, amount = __ldg(begins_ + axis.beginIndex);
    return min(max(amount, -size), size + axis.growth);
  }

  __device__ Source inRow(Index column, Signed rowBegin) const {
    const Index inner = inner_.value, toRowEnd = row_.outputSize.value - column;
    const Index at = column - rowBegin * inner, length = row_.inputSize * inner;
    if (at < length) return {at, min(length - at, toRowEnd)};
    if (mode_ == PadMode::Constant) return {kFill, min(Index{0} - at, toRowEnd)};
    const Index slice = inner_.divide(column), within = column - slice * inner;
    const Index from = fold(slice - rowBegin, row_, rowBegin);
    return {from == kFill ? kFill : from * inner + within, inner - within};
  }

  // The input position for a position outside the input, in any mode but constant.
  __device__ Index fold(Signed at, const Axis& axis, Signed axisBegin) const {
    const Signed first = max(-axisBegin, Signed{0});
    const Signed size = axis.inputSize - first + min(axis.growth - axisBegin, Signed{0});
    if (size <= 0) return kFill;
    const Index period = mode_ == PadMode::Wrap ? size : 2 * Index(size - 1);
    at -= first;
    if (mode_ == PadMode::Edge || period == 0) return first + (at < 0 ? 0 : size - 1);
    Index phase = at < 0 ? -at : at;
    if (phase >= period) phase = phase - period < period ? phase - period : remainder(phase, period);
    if (mode_ == PadMode::Wrap) return first + (at < 0 && phase != 0 ? period - phase : phase);
    return first + min(phase, period - phase);
  }

  // Rare and long: kept out of line.
  static __device__ __noinline__ Index remainder(Index a, Index b) { return a % b; }

  const int64_t* begins_;
  PadMode mode_;
  int outerAxes_ = 0;
  Index leadingStride_;
  Divisor<Index> inner_;
  Axis row_;
  Axis outer_[7];
};

}  // namespace onnx2trt_plugins
