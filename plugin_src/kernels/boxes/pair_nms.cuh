// The last stage of a two-stage detector: few rows, each with a score for every class. A warp
// scores and decodes each row, and a block suppresses each class (see class_lists.cuh).
#pragma once

#include "base/workspace.h"
#include "kernels/boxes/head.h"
#include "kernels/ranking/keys.cuh"

namespace onnx2trt_plugins {

class PairNms {
 public:
  static bool applies(const Head& head, const Shortlisting& shortlisting, const GroupedNms& nms);

  // Constructing it only lays out the workspace, which then does for any smaller head too.
  PairNms(Workspace& workspace, const Head& head, const Shortlisting& shortlisting,
          const GroupedNms& nms);

  void run(const Detections& out, cudaStream_t stream) const;

  struct Scratch {
    unsigned* radixKeys;        // of each pair of a row and a class; kAbsent if it fails a test
    Box* boxes;                 // of those that pass
    float* largestCoordinates;  // of each row
    Key64* kept;                // room for each pair
    unsigned* keptCounts;       // of each image
    uint4* keptByScore;         // kScoreBins counts for each image
  };

 private:
  const Head& head_;
  const Shortlisting& shortlisting_;
  const GroupedNms& nms_;
  Scratch scratch_{};
};

}  // namespace onnx2trt_plugins
