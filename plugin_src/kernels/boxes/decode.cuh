// Reads a Head on the device. All maths is fp32 with one rounding an operation, as in ONNX: the
// __fmul_rn calls keep the compiler from fusing a product into the sum that follows.
#pragma once

#include <algorithm>

#include "kernels/boxes/head.h"
#include "kernels/boxes/scores.cuh"

namespace onnx2trt_plugins {

// One anchor of one image.
struct Site {
  size_t image;
  int level;
  unsigned row;  // within the level
  unsigned anchor;
  unsigned cell;
};

__device__ inline void storeBox(float* boxes, size_t at, Box box) {
  float* const out = boxes + 4 * at;
  if (reinterpret_cast<uintptr_t>(boxes) % sizeof(Box) == 0) {
    *reinterpret_cast<Box*>(out) = box;
  } else {
    out[0] = box.x1, out[1] = box.y1, out[2] = box.x2, out[3] = box.y2;
  }
}

// Unlike fminf and fmaxf, this lets NaN through.
__device__ inline float clamped(float value, float low, float high) {
  value = value < low ? low : value;
  return value > high ? high : value;
}

// Kernels take it as a __grid_constant__ parameter.
class Decoder {
 public:
  explicit Decoder(const Head& head)
      : classes(std::max<int64_t>(head.classes, 1)),
        background(head.background),
        rows(head.rows()),
        decoding_(head.decoding),
        shared_(head.shared),
        deltaGroups_(head.deltaGroups),
        levelCount_(head.levelCount),
        half_(head.half),
        onGrid_(head.baseAnchors) {
    const auto divisor = [](int64_t value) { return Divisor<uint32_t>(std::max<int64_t>(value, 1)); };
    unsigned firstRow = 0;
    for (int i = 0; i < levelCount_; ++i) {
      const Level& level = head.levels[i];
      levels_[i] = {level.scores,  level.deltas,          level.anchors,
                    firstRow,      divisor(level.anchorsPerCell), divisor(level.cells()),
                    divisor(level.width), level.strideY,  level.strideX,
                    level.anchorsPerImage};
      firstRow += level.rows();
    }
    weighted_ = std::count(decoding_.weights, decoding_.weights + 4, 1.0f) < 4;
    if (onGrid_)
      memcpy(baseAnchors_, head.baseAnchors, levelCount_ * head.levels[0].anchorsPerCell * sizeof(Box));
  }

  Divisor<uint32_t> classes;
  unsigned background;
  unsigned rows;  // of all levels

  __device__ bool isMap() const { return decoding_.layout != Layout::kRows; }

  __device__ unsigned existingRows(size_t image) const {
    return onnx2trt_plugins::existingRows(shared_.rowCounts, image, rows);
  }

  __device__ int levelOf(unsigned row) const {
    int level = 0;
    while (level + 1 < levelCount_ && row >= levels_[level + 1].firstRow) ++level;
    return level;
  }

  // `row` counts through the levels.
  __device__ Site site(size_t image, unsigned row) const {
    const int number = levelOf(row);
    const DeviceLevel& level = levels_[number];
    row -= level.firstRow;
    if (decoding_.anchorOrder == AnchorOrder::kCellFirst) {
      const unsigned cell = level.anchorsPerCell.divide(row);
      return {image, number, row, row - cell * level.anchorsPerCell.value, cell};
    }
    const unsigned anchor = level.cells.divide(row);
    return {image, number, row, anchor, row - anchor * level.cells.value};
  }

  __device__ float rawScore(const Site& site, unsigned label) const {
    const DeviceLevel& level = levels_[site.level];
    const size_t plane = site.image * level.anchorsPerCell.value + site.anchor;
    const size_t at = isMap() ? (plane * classes.value + label) * level.cells.value + site.cell
                              : (plane * level.cells.value + site.cell) * classes.value + label;
    return loadFloat(level.scores, half_, at);
  }

  __device__ ImageInfo imageInfo(size_t image) const {
    if (!shared_.imageInfo) return shared_.image;
    const float* const info =
        shared_.imageInfo + (shared_.imageInfoPerImage ? image * shared_.imageInfoColumns : 0);
    return {__ldg(info), __ldg(info + 1), shared_.imageInfoColumns > 2 ? __ldg(info + 2) : 1.0f};
  }

  __device__ Box box(const Site& site, unsigned label, const ImageInfo& image) const {
    float d[4];
    loadDeltas(site, label, d);
    const Box anchor = decoding_.coding == Coding::kNone ? Box{} : loadAnchor(site);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (weighted_) d[k] = __fdiv_rn(d[k], decoding_.weights[k]);
      d[k] = __fmul_rn(d[k], decoding_.stds[k]) + decoding_.means[k];
    }
    const Interval x = clip(decode({anchor.x1, anchor.x2}, d[0], d[2]), image.width);
    const Interval y = clip(decode({anchor.y1, anchor.y2}, d[1], d[3]), image.height);
    return {x.from, y.from, x.to, y.to};
  }

  __device__ bool passesSizeTest(Box box, const ImageInfo& image) const {
    const float least = decoding_.scaleMinSize ? __fmul_rn(decoding_.minSize, image.scale) : decoding_.minSize;
    const auto passesOn = [&](float from, float to, float extent) {
      const float size = (to - from) + decoding_.sizePlusOne;
      return passes(size, decoding_.sizeTest, least) &&
             (!decoding_.centerInside || from + __fmul_rn(size, 0.5f) < extent);
    };
    return passesOn(box.x1, box.x2, image.width) && passesOn(box.y1, box.y2, image.height);
  }

 private:
  struct DeviceLevel {
    const void* scores;
    const void* deltas;
    const float* anchors;
    unsigned firstRow;
    Divisor<uint32_t> anchorsPerCell, cells, width;
    float strideY, strideX;
    bool anchorsPerImage;
  };

  struct Interval {
    float from, to;
  };

  __device__ void loadDeltas(const Site& site, unsigned label, float (&deltas)[4]) const {
    const DeviceLevel& level = levels_[site.level];
    const size_t cells = level.cells.value;
    const size_t plane = (site.image * level.anchorsPerCell.value + site.anchor) * cells;
    const unsigned group =
        deltaGroups_ == 1 ? 0 : label - (deltaGroups_ < classes.value && label > background);
    const bool planar = decoding_.layout == Layout::kPlanar;
    const size_t first =
        planar ? 4 * plane + site.cell : 4 * ((plane + site.cell) * deltaGroups_ + group);
    loadFour(level.deltas, half_, first, planar ? cells : 1, deltas);
  }

  __device__ Box loadAnchor(const Site& site) const {
    const DeviceLevel& level = levels_[site.level];
    if (!onGrid_) {
      const size_t perImage = size_t{level.cells.value} * level.anchorsPerCell.value;
      const size_t row = (level.anchorsPerImage ? site.image * perImage : 0) + site.row;
      return loadBox(level.anchors, false, row);
    }
    const float* const strides = shared_.strides;
    const float strideY = strides ? __ldg(strides + 2 * site.level) : level.strideY;
    const float strideX = strides ? __ldg(strides + 2 * site.level + 1) : level.strideX;
    const unsigned line = level.width.divide(site.cell);
    const float y = __fmul_rn(line + decoding_.gridOffset, strideY);
    const float x = __fmul_rn((site.cell - line * level.width.value) + decoding_.gridOffset, strideX);
    const Box base = baseAnchors_[site.level * level.anchorsPerCell.value + site.anchor];
    if (decoding_.anchorFormat == AnchorFormat::kCenterSize)
      return {base.x1 + x, base.y1 + y, base.x2, base.y2};
    return {base.x1 + x, base.y1 + y, base.x2 + x, base.y2 + y};
  }

  // One axis. A centre-and-size anchor has those two in `anchor`.
  __device__ Interval decode(Interval anchor, float first, float second) const {
    if (decoding_.coding == Coding::kNone) return {first, second};
    float center = anchor.from, size = anchor.to;
    if (decoding_.anchorFormat != AnchorFormat::kCenterSize) {
      size = (anchor.to - anchor.from) + decoding_.anchorPlusOne;
      center = decoding_.anchorFormat == AnchorFormat::kMidpoint
                   ? __fmul_rn(anchor.from + anchor.to, 0.5f)
                   : anchor.from + __fmul_rn(size, 0.5f);
    }
    if (decoding_.coding == Coding::kDistances)
      return {center - __fmul_rn(first, size), center + __fmul_rn(second, size)};
    center += __fmul_rn(first, size);
    const float growth = expf(clamped(second, decoding_.clampLow, decoding_.clampHigh));
    const float half = __fmul_rn(__fmul_rn(growth, size), 0.5f);
    return {center - half, center + half};
  }

  __device__ Interval clip(Interval side, float extent) const {
    side.to -= decoding_.cornerMinusOne;
    const float last = extent - decoding_.clipMinusOne;
    if (decoding_.clip == Clip::kNone) return side;
    if (decoding_.clip == Clip::kImage) return {clamped(side.from, 0, last), clamped(side.to, 0, last)};
    return {__fmul_rn(clamped(__fdiv_rn(side.from, last), 0, 1), last),
            __fmul_rn(clamped(__fdiv_rn(side.to, last), 0, 1), last)};
  }

  Decoding decoding_;
  SharedInputs shared_;
  unsigned deltaGroups_;
  int levelCount_;
  bool half_, onGrid_, weighted_;
  DeviceLevel levels_[kMaxLevels] = {};
  Box baseAnchors_[kMaxBaseAnchors] = {};
};

}  // namespace onnx2trt_plugins
