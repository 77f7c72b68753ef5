// Reads a Head on the device.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/boxes/box_maths.cuh"
#include "kernels/chunks.cuh"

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

// How a head is stored and decoded.
struct HeadForm : Decoding {
  bool half, halfDeltas;
  bool onGrid;  // the anchors come from base anchors

  // Most models have these settings.
  bool isUsual() const {
    return (layout == Layout::kPlanar || layout == Layout::kChannelsLast) &&
           coding == Coding::kCenterSize && clip != Clip::kUnit && onGrid && !weighted &&
           half == halfDeltas;
  }

  // The same form, if it is usual, but with those settings known to the compiler.
  template <Layout kLayout, bool kHalf>
  __device__ HeadForm asUsual() const {
    HeadForm form = *this;
    form.layout = kLayout;
    form.coding = Coding::kCenterSize;
    form.clip = clip == Clip::kNone ? Clip::kNone : Clip::kImage;
    form.half = form.halfDeltas = kHalf;
    form.onGrid = true;
    form.weighted = false;
    return form;
  }

  // Likewise for the rows layout.
  template <bool kHalf>
  __device__ HeadForm asRows() const {
    HeadForm form = *this;
    form.layout = Layout::kRows;
    form.half = form.halfDeltas = kHalf;
    form.onGrid = false;
    return form;
  }
};

// Kernels take it as a __grid_constant__ parameter. From 2 KB of those on, a launch takes longer.
template <int Levels, int BaseAnchors>
class SizedDecoder {
 public:
  explicit SizedDecoder(const Head& head)
      : classes(std::max<int64_t>(head.classes, 1)),
        background(head.background),
        rows(head.rows()),
        form{head.decoding, head.half, head.halfDeltas, head.baseAnchors != nullptr},
        shared_(head.shared),
        deltaGroups_(head.deltaGroups),
        scorePitch_(head.packedWidth ? head.packedWidth : classes.value),
        deltaPitch_(head.packedWidth ? head.packedWidth : 4 * head.deltaGroups),
        levelCount_(head.levelCount) {
    const auto divisor = [](int64_t value) {
      return Divisor<uint32_t>(std::max<int64_t>(value, 1));
    };
    unsigned firstRow = 0;
    for (int i = 0; i < levelCount_; ++i) {
      const Level& level = head.levels[i];
      levels_[i] = {level.scores,
                    level.deltas,
                    level.anchors,
                    firstRow,
                    divisor(level.anchorsPerCell),
                    divisor(level.cells()),
                    divisor(level.width),
                    level.strideY,
                    level.strideX,
                    level.anchorsPerImage};
      firstRow += level.rows();
    }
    if (form.onGrid)
      memcpy(baseAnchors_, head.baseAnchors,
             levelCount_ * head.levels[0].anchorsPerCell * sizeof(Box));
  }

  Divisor<uint32_t> classes;
  unsigned background;
  unsigned rows;  // of all levels
  HeadForm form;

  __device__ unsigned existingRows(size_t image) const {
    return onnx2trt_plugins::existingRows(shared_.rowCounts, image, rows);
  }

  __device__ int levelOf(unsigned row) const {
    int level = 0;
    while (Levels > 1 && level + 1 < levelCount_ && row >= levels_[level + 1].firstRow) ++level;
    return level;
  }

  // `row` counts through the levels.
  __device__ Site site(size_t image, unsigned row) const {
    const int number = levelOf(row);
    const DeviceLevel& level = levels_[number];
    row -= level.firstRow;
    if (form.anchorOrder == AnchorOrder::kCellFirst) {
      const unsigned cell = level.anchorsPerCell.divide(row);
      return {image, number, row, row - cell * level.anchorsPerCell.value, cell};
    }
    const unsigned anchor = level.cells.divide(row);
    return {image, number, row, anchor, row - anchor * level.cells.value};
  }

  __device__ float rawScore(const Site& site, unsigned label) const {
    return rawScore(form, site, label);
  }

  __device__ float rawScore(const HeadForm& form, const Site& site, unsigned label) const {
    const DeviceLevel& level = levels_[site.level];
    const size_t plane = site.image * level.anchorsPerCell.value + site.anchor;
    const size_t at = form.cellsAreWhole()
                          ? storedRow(form, site) * scorePitch_ + label
                          : (plane * classes.value + label) * level.cells.value + site.cell;
    return loadFloat(level.scores, form.half, at);
  }

  __device__ ImageInfo imageInfo(size_t image) const {
    if (!shared_.imageInfo) return shared_.image;
    const float* const info =
        shared_.imageInfo + (shared_.imageInfoPerImage ? image * shared_.imageInfoColumns : 0);
    return {__ldg(info), __ldg(info + 1), shared_.imageInfoColumns > 2 ? __ldg(info + 2) : 1.0f};
  }

  __device__ Box box(const Site& site, unsigned label, const ImageInfo& image) const {
    float deltas[4];
    loadDeltas(form, site, label, deltas);
    return decodeBox(form, loadAnchor(form, site), deltas, image);
  }

  __device__ void loadDeltas(const HeadForm& form, const Site& site, unsigned label,
                             float (&deltas)[4]) const {
    const DeviceLevel& level = levels_[site.level];
    const size_t cells = level.cells.value;
    const size_t plane = (site.image * level.anchorsPerCell.value + site.anchor) * cells;
    const unsigned group =
        deltaGroups_ == 1 ? 0 : label - (deltaGroups_ < classes.value && label > background);
    const bool planar = form.layout == Layout::kPlanar;
    const size_t first =
        planar ? 4 * plane + site.cell : storedRow(form, site) * deltaPitch_ + 4 * group;
    loadFour(level.deltas, form.halfDeltas, first, planar ? cells : 1, deltas);
  }

  // The whole warp starts fetching the deltas of a row that is not planar.
  __device__ void prefetchDeltas(const HeadForm& form, const Site& site) const {
    const unsigned size = form.halfDeltas ? 2 : 4;
    const char* const row = static_cast<const char*>(levels_[site.level].deltas) +
                            storedRow(form, site) * deltaPitch_ * size;
    const unsigned at = threadIdx.x % 32 * 64;
    if (at < 4 * deltaGroups_ * size) prefetch(row + at);
  }

  __device__ Box loadAnchor(const HeadForm& form, const Site& site) const {
    const DeviceLevel& level = levels_[site.level];
    if (form.coding == Coding::kNone) return {};
    if (!form.onGrid) {
      const size_t perImage = size_t{level.cells.value} * level.anchorsPerCell.value;
      const size_t row = (level.anchorsPerImage ? site.image * perImage : 0) + site.row;
      return loadBox(level.anchors, false, row);
    }
    const float* const strides = shared_.strides;
    const float strideY = strides ? __ldg(strides + 2 * site.level) : level.strideY;
    const float strideX = strides ? __ldg(strides + 2 * site.level + 1) : level.strideX;
    const unsigned line = level.width.divide(site.cell);
    const float y = __fmul_rn(line + form.gridOffset, strideY);
    const float x = __fmul_rn((site.cell - line * level.width.value) + form.gridOffset, strideX);
    const Box base = baseAnchors_[site.level * level.anchorsPerCell.value + site.anchor];
    if (form.anchorFormat == AnchorFormat::kCenterSize)
      return {base.x1 + x, base.y1 + y, base.x2, base.y2};
    return {base.x1 + x, base.y1 + y, base.x2 + x, base.y2 + y};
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

  // The place of a site among the rows of its level's tensor, which is not planar.
  __device__ size_t storedRow(const HeadForm& form, const Site& site) const {
    const DeviceLevel& level = levels_[site.level];
    const unsigned anchors = level.anchorsPerCell.value, cells = level.cells.value;
    const unsigned row = form.layout == Layout::kChannelsLast ? site.cell * anchors + site.anchor
                                                              : site.anchor * cells + site.cell;
    return site.image * (anchors * cells) + row;
  }

  SharedInputs shared_;
  unsigned deltaGroups_;
  unsigned scorePitch_, deltaPitch_;  // from one row to the next
  int levelCount_;
  DeviceLevel levels_[Levels] = {};
  Box baseAnchors_[BaseAnchors] = {};
};

using Decoder = SizedDecoder<kMaxLevels, kMaxBaseAnchors>;

}  // namespace onnx2trt_plugins
