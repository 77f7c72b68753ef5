// A detection head: scores and box deltas on one or more levels, and how to read them.
// The Python ops' function bodies define what each setting means.
#pragma once

#include <cuda_runtime_api.h>

#include <cmath>
#include <cstddef>

#include "kernels/boxes/box.h"

namespace onnx2trt_plugins {

constexpr int kMaxLevels = 8;
constexpr int kMaxBaseAnchors = 128;  // over all levels; they travel as kernel parameters

enum class Layout { kPlanar, kInterleaved, kRows, kChannelsLast };
enum class AnchorOrder { kCellFirst, kAnchorFirst };
enum class AnchorFormat { kCorners, kMidpoint, kCenterSize };
enum class Coding { kCenterSize, kDistances, kNone };
enum class Clip { kNone, kImage, kUnit };

struct ImageInfo {
  float height = 0, width = 0, scale = 1;
};

// From deltas to a clipped box, and the test of its size.
struct Decoding {
  Layout layout = Layout::kPlanar;
  AnchorOrder anchorOrder = AnchorOrder::kCellFirst;
  AnchorFormat anchorFormat = AnchorFormat::kCorners;
  Coding coding = Coding::kCenterSize;
  Clip clip = Clip::kNone;
  Test sizeTest = Test::kNone;
  float gridOffset = 0;
  float weights[4] = {1, 1, 1, 1}, stds[4] = {1, 1, 1, 1}, means[4] = {};
  float clampLow = -INFINITY, clampHigh = INFINITY;
  float minSize = 0;
  bool weighted = false;  // a weight is not 1
  bool anchorPlusOne = false, cornerMinusOne = false, clipMinusOne = false, clipLimitFirst = false;
  bool scaleMinSize = false, sizePlusOne = false, centerInside = false, testsShorterSide = false;

  // Whether the scores of a cell lie side by side, and not in planes.
  __host__ __device__ bool cellsAreWhole() const { return layout >= Layout::kRows; }
  bool filtersSize() const { return sizeTest != Test::kNone || centerInside; }
};

// In the rows layout a level is one line of cells with one anchor each.
struct Level {
  const void* scores = nullptr;
  const void* deltas = nullptr;
  const float* anchors = nullptr;  // a box for each row, if there are no base anchors
  bool anchorsPerImage = false;
  int64_t anchorsPerCell = 1, height = 1, width = 0;
  float strideY = 0, strideX = 0;

  int64_t cells() const { return height * width; }
  int64_t rows() const { return anchorsPerCell * cells(); }
};

// The tensors that all levels share. Each may be null.
struct SharedInputs {
  const float* strides = nullptr;    // in place of the levels' own
  const float* imageInfo = nullptr;  // in place of `image`
  int imageInfoColumns = 0;
  bool imageInfoPerImage = false;
  ImageInfo image;
  RowCounts rowCounts;
};

struct Head {
  Decoding decoding;
  SharedInputs shared;
  int64_t images = 0;
  int64_t classes = 1;
  int64_t deltaGroups = 1;  // 1, classes, or classes without the background
  int64_t background = -1;  // the class that is never a candidate
  // If scores and deltas share a tensor: the length of its rows.
  int64_t packedWidth = 0;
  bool half = false;
  bool halfDeltas = false;  // differs from `half` only with channels last
  int levelCount = 1;
  Level levels[kMaxLevels];
  const float* baseAnchors = nullptr;  // on the host; `anchorsPerCell` boxes for each level
  // Where a row has one score, its class; an earlier kernel of the same call has written it.
  const int32_t* rowLabels = nullptr;
  // With `rowLabels`, optional: a flag on the device that is 0 if the detections are there already.
  const unsigned* needsNms = nullptr;

  int64_t rows() const {
    int64_t total = 0;
    for (int level = 0; level < levelCount; ++level) total += levels[level].rows();
    return total;
  }
};

enum class Activation { kNone, kSigmoid, kSoftmax };

// Which candidates go on to NMS, and in which order.
struct Shortlisting {
  Activation activation = Activation::kNone;
  Test scoreTest = Test::kNone;
  float scoreThreshold = 0;
  int perLevel = 0, merged = 0;    // how many each selection keeps; 0 skips it
  int levelCaps[kMaxLevels] = {};  // at most `perLevel`; 0 for that itself
  bool rankLogits = false;
  bool wholeRows = false;  // selects rows by their best class, not pairs of a row and a class
  bool scoreTestFirst = false, sizeTestFirst = false;  // before selecting, and not only after

  int keptOf(int level) const { return levelCaps[level] ? levelCaps[level] : perLevel; }
  bool selects() const { return perLevel > 0 || merged > 0; }
};

enum class Grouping { kNone, kOffsets, kSeparate };

struct GroupedNms {
  float iouThreshold = 0.5f;
  Grouping grouping = Grouping::kOffsets;
  bool groupsAreLevels = false;  // else classes
  bool tiesByGroup = false;      // equal scores go group by group; always so if they are separate
  float groupStep = 0;           // 0: the largest coordinate plus one
  int maxPerGroup = 0;           // 0: no limit
  bool plusOne = false;
  int slots = 0;  // of each image
};

struct Detections {
  float* boxes;
  float* scores;
  int32_t* counts;
  int32_t* labels = nullptr;  // with `rows`, or neither
  int32_t* rows = nullptr;
};

// None of these allocates or synchronizes, and a workspace may hold anything.

// `scores` may be null.
void decodeAnchors(const Head& head, float* boxes, float* scores, cudaStream_t stream);

size_t topKDecodeWorkspaceBytes(const Head& head, const Shortlisting& shortlisting);
void topKDecode(const Head& head, const Shortlisting& shortlisting, float* scores, float* boxes,
                void* workspace, cudaStream_t stream);

size_t detectWorkspaceBytes(const Head& head, const Shortlisting& shortlisting,
                            const GroupedNms& nms);
void detect(const Head& head, const Shortlisting& shortlisting, const GroupedNms& nms,
            const Detections& detections, void* workspace, cudaStream_t stream);

}  // namespace onnx2trt_plugins
