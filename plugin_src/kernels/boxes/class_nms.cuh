// NMS of rows that have one class each, with a block for each class (see class_lists.cuh). Where
// the data has too many candidates for that, the kernels set a flag, and the general NMS does the
// work.
#pragma once

#include "base/workspace.h"
#include "kernels/boxes/class_lists.cuh"

namespace onnx2trt_plugins {

constexpr unsigned kNoList = 255;
constexpr int kListPadding = 32;
using class_lists::kScoreBins;

// Which block takes each row. Whoever finds the rows' classes fills it.
struct ClassLists {
  uint8_t* ofRows;       // kNoList for a row that fails the score test, and in the padding
  unsigned rowsEach;     // of an image, a multiple of kListPadding
  unsigned count;        // a row goes to list `label % count`; 0 if ClassNms does not apply
  unsigned* overflowed;  // to be cleared
  unsigned* keptCounts;  // to be cleared, one for each image
  uint4* keptByScore;    // to be cleared, kScoreBins counts for each image
};

class ClassNms {
 public:
  // Constructing it only lays out the workspace.
  ClassNms(Workspace& workspace, const Head& head, const Shortlisting& shortlisting,
           const GroupedNms& nms, unsigned classes);

  const ClassLists& lists() const { return lists_; }
  // Both of its kernels are dependent ones.
  void run(const Head& head, const Detections& out, cudaStream_t stream) const;

  struct Kept {
    unsigned long long* keys;
    Box* boxes;
    unsigned capacity;  // of an image
  };

 private:
  const GroupedNms& nms_;
  ClassLists lists_;
  Kept kept_;
};

}  // namespace onnx2trt_plugins
