// From an anchor and its deltas to a clipped box. All maths is fp32 with one rounding an operation,
// as in ONNX: __fmul_rn keeps the compiler from fusing a product into the sum that follows.
#pragma once

#include "kernels/boxes/head.h"
#include "kernels/boxes/scores.cuh"

namespace onnx2trt_plugins {

// A box along one axis.
struct Interval {
  float from, to;
};

__device__ inline float oneIf(bool condition) { return __uint_as_float(condition * 0x3f800000u); }

// Unlike fminf and fmaxf, this lets NaN through.
__device__ inline float clamped(float value, float low, float high) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1; min.NaN.f32 %0, %0, %2;" : "+f"(value) : "f"(low), "f"(high));
  return value;
#else
  value = value < low ? low : value;
  return value > high ? high : value;
#endif
}

// An anchor along one axis.
struct Span {
  float center, size;
};

// A centre-and-size anchor has those two in `anchor`.
__device__ inline Span spanOf(const Decoding& how, Interval anchor) {
  const float size = (anchor.to - anchor.from) + oneIf(how.anchorPlusOne);
  const float middle = __fmul_rn(anchor.from + anchor.to, 0.5f);
  const float center =
      how.anchorFormat == AnchorFormat::kMidpoint ? middle : anchor.from + __fmul_rn(size, 0.5f);
  const bool given = how.anchorFormat == AnchorFormat::kCenterSize;
  return {given ? anchor.from : center, given ? anchor.to : size};
}

__device__ inline Interval decodeAxis(const Decoding& how, Span anchor, float first, float second) {
  if (how.coding == Coding::kNone) return {first, second};
  auto [center, size] = anchor;
  if (how.coding == Coding::kDistances)
    return {center - __fmul_rn(first, size), center + __fmul_rn(second, size)};
  center += __fmul_rn(first, size);
  const float growth = expf(clamped(second, how.clampLow, how.clampHigh));
  const float half = __fmul_rn(__fmul_rn(growth, size), 0.5f);
  return {center - half, center + half};
}

// Division is long and seldom asked for, so it stays out of the way of the usual path.
__device__ __noinline__ inline float quotient(float a, float b) { return __fdiv_rn(a, b); }

__device__ inline Interval clipAxis(const Decoding& how, Interval side, float extent) {
  side.to -= oneIf(how.cornerMinusOne);
  const float last = extent - oneIf(how.clipMinusOne);
  if (how.clip != Clip::kUnit) {
    const float limit = how.clipLimitFirst && last < 0 ? 0 : last;
    const float low = how.clip == Clip::kNone ? -INFINITY : 0,
                high = how.clip == Clip::kNone ? INFINITY : limit;
    return {clamped(side.from, low, high), clamped(side.to, low, high)};
  }
  return {__fmul_rn(clamped(quotient(side.from, last), 0, 1), last),
          __fmul_rn(clamped(quotient(side.to, last), 0, 1), last)};
}

__device__ inline Box decodeBox(const Decoding& how, Box anchor, float (&deltas)[4],
                                const ImageInfo& image) {
  const Span across = spanOf(how, {anchor.x1, anchor.x2});
  const Span down = spanOf(how, {anchor.y1, anchor.y2});
  if (how.weighted) {
#pragma unroll
    for (int k = 0; k < 4; ++k) deltas[k] = quotient(deltas[k], how.weights[k]);
  }
#pragma unroll
  for (int k = 0; k < 4; ++k) deltas[k] = __fmul_rn(deltas[k], how.stds[k]) + how.means[k];
  const Interval x = clipAxis(how, decodeAxis(how, across, deltas[0], deltas[2]), image.width);
  const Interval y = clipAxis(how, decodeAxis(how, down, deltas[1], deltas[3]), image.height);
  return {x.from, y.from, x.to, y.to};
}

__device__ inline bool passesSizeTest(const Decoding& how, Box box, const ImageInfo& image) {
  const float least = how.scaleMinSize ? __fmul_rn(how.minSize, image.scale) : how.minSize;
  const bool sideIsNan = how.testsShorterSide && (isnan(box.x2 - box.x1) || isnan(box.y2 - box.y1));
  const auto passesOn = [&](float from, float to, float extent) {
    const float size = (to - from) + oneIf(how.sizePlusOne);
    return passes(sideIsNan ? NAN : size, how.sizeTest, least) &&
           (!how.centerInside || from + __fmul_rn(size, 0.5f) < extent);
  };
  return passesOn(box.x1, box.x2, image.width) && passesOn(box.y1, box.y2, image.height);
}

}  // namespace onnx2trt_plugins
