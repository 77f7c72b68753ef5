// A head's whole post-processing: shortlist, tests, and one NMS an image in rank order, which
// stops when the output is full.
#include "kernels/boxes/candidates.cuh"
#include "kernels/boxes/nms.cuh"

namespace onnx2trt_plugins {
namespace {

// A Job (see nms.cuh) with a segment for each image.
struct SuppressImages {
  NmsScratch scratch;
  int64_t segments;
  Scores scores;  // of the first image
  Test test;      // that `scores` have yet to pass
  float threshold;
  bool filtered;
  unsigned limit, groupLimit;
  const float* largestCoordinates;
  int largestCoordinatesEach;
  PairList list;
  GroupedNms nms;
  Detections out;
  Decoder decoder;

  struct Segment {
    const SuppressImages& job;
    size_t image;
    Scores source;
    Range<unsigned> ordinals;
    bool filtered;
    unsigned limit, groupLimit;
    float threshold;
    float groupStep;

    __device__ Pair pair(unsigned index) const {
      return job.list.at(image, source.order.position(index), job.decoder.classes);
    }

    __device__ Candidate candidate(unsigned index) const {
      const ImageInfo info = job.decoder.imageInfo(image);
      const Pair pair = this->pair(index);
      const Site site = job.decoder.site(image, pair.row);
      Box box = job.decoder.box(site, pair.label, info);
      const int group = job.nms.groupsAreLevels ? site.level : pair.label;
      if (job.nms.grouping == Grouping::kOffsets) {
        const float offset = __fmul_rn(group, groupStep);
        box = {box.x1 + offset, box.y1 + offset, box.x2 + offset, box.y2 + offset};
      }
      box.x2 += job.nms.plusOne;
      box.y2 += job.nms.plusOne;
      return {withOrderedCorners(box), job.nms.grouping == Grouping::kSeparate ? group : 0};
    }

    __device__ void finish(const Team& team, const Key64* kept, unsigned count) const {
      const Detections& out = job.out;
      if (team.thread() == 0) out.counts[image] = count;
      const unsigned slots = job.nms.slots;
      for (unsigned slot = 32 * team.warp() + laneIndex(); slot < slots; slot += team.threads()) {
        Pair pair{};
        Box box{};
        float score = 0;
        if (slot < count) {
          const ImageInfo info = job.decoder.imageInfo(image);
          pair = this->pair(source.format.index(kept[slot]));
          box = job.decoder.box(job.decoder.site(image, pair.row), pair.label, info);
          score = valueOf(source.format.ordinal(kept[slot]));
        }
        const size_t at = image * slots + slot;
        storeBox(out.boxes, at, box);
        out.scores[at] = score;
        if (out.labels) out.labels[at] = pair.label, out.rows[at] = pair.row;
      }
    }
  };

  __device__ float groupStep(size_t image) const {
    if (!largestCoordinates) return nms.groupStep;
    float largest = -INFINITY;
#pragma unroll 8
    for (int i = laneIndex(); i < largestCoordinatesEach; i += 32)
      largest = fmaxf(largest, largestCoordinates[image * largestCoordinatesEach + i]);
    for (int distance = 16; distance > 0; distance /= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    return largest + 1;
  }

  __device__ Segment segment(size_t image) const {
    Scores source = scores.advanced(image * list.length);
    if (source.encoding != Encoding::kOrdinal)
      source.length = decoder.existingRows(image) * decoder.classes.value;
    return {*this, image, source, passingOrdinals(test, threshold), filtered, limit, groupLimit,
            nms.iouThreshold, groupStep(image)};
  }
};

class Detector {
 public:
  Detector(Workspace& workspace, const Head& head, const Shortlisting& shortlisting,
           const GroupedNms& nms)
      : head_(head), shortlisting_(shortlisting), nms_(nms), shortlist_(workspace, head, shortlisting) {
    const int64_t length = shortlist_.list().length;
    scratch_ = NmsScratch::carve(workspace, head.images, length, limit());
    if (readsInputs()) return;
    scores_.ordinals = workspace.take<unsigned>(head.images * length);
    if (measuresStep())
      scores_.largestCoordinates = workspace.take<float>(head.images * scoringBlocks(length));
    if (separate() && shortlisting.selects() && !shortlisting.wholeRows) {
      require(groups() * length <= int64_t{1} << 32, groups(), " groups of ", length,
              " selected candidates are too many; their product is limited to 2^32");
      scores_.groups = workspace.take<int>(head.images * length);
      scores_.groupsAreLevels = nms.groupsAreLevels;
    }
  }

  void run(const Detections& out, cudaStream_t stream) const {
    const Decoder decoder(head_);
    const PairList& list = shortlist_.list();
    shortlist_.select(decoder, stream);
    if (!readsInputs()) shortlist_.scoreList(decoder, scores_, stream);
    const unsigned groupLimit = separate() && nms_.maxPerGroup ? nms_.maxPerGroup : limit();
    const SuppressImages job{scratch_,
                             head_.images,
                             rankedScores(),
                             readsInputs() ? shortlisting_.scoreTest : Test::kNone,
                             shortlisting_.scoreThreshold,
                             shortlisting_.scoreTest != Test::kNone && shortlisting_.scoreThreshold > 0,
                             unsigned(limit()),
                             groupLimit,
                             scores_.largestCoordinates,
                             scoringBlocks(list.length),
                             list,
                             nms_,
                             out,
                             decoder};
    launchNms(job, list.length, stream);
  }

 private:
  bool separate() const { return nms_.grouping == Grouping::kSeparate; }
  bool measuresStep() const { return nms_.grouping == Grouping::kOffsets && nms_.groupStep == 0; }
  int64_t groups() const { return nms_.groupsAreLevels ? head_.levelCount : head_.classes; }
  int limit() const {
    return nms_.maxPerGroup && !separate() ? std::min(nms_.maxPerGroup, nms_.slots) : nms_.slots;
  }

  // Whether NMS can rank the score tensor as it is, and needs only the boxes that it reaches.
  bool readsInputs() const {
    return head_.levelCount == 1 && head_.decoding.layout == Layout::kRows && head_.background < 0 &&
           shortlisting_.activation == Activation::kNone && !shortlisting_.selects() &&
           !head_.decoding.filtersSize() && !measuresStep();
  }

  // Separate groups break ties by group first.
  Scores rankedScores() const {
    const int64_t length = shortlist_.list().length;
    Scores scores = readsInputs()
                        ? scoresAt(head_.levels[0].scores, floatEncoding(head_.half), length)
                        : scoresAt(scores_.ordinals, Encoding::kOrdinal, length);
    if (length == 0 || !separate()) return scores;
    if (scores_.groups) {
      scores.order = {0, Divisor<uint32_t>(length), scores_.groups};
      scores.format = KeyFormat<Key64>::forIndicesBelow(groups() * length);
    } else {
      scores.order = TieOrder::byColumns(length / head_.classes, head_.classes);
    }
    return scores;
  }

  const Head& head_;
  const Shortlisting& shortlisting_;
  const GroupedNms& nms_;
  Shortlist shortlist_;
  NmsScratch scratch_;
  ListScores scores_;
};

}  // namespace

size_t detectWorkspaceBytes(const Head& head, const Shortlisting& shortlisting,
                            const GroupedNms& nms) {
  return workspaceBytes<Detector>(head, shortlisting, nms);
}

void detect(const Head& head, const Shortlisting& shortlisting, const GroupedNms& nms,
            const Detections& detections, void* memory, cudaStream_t stream) {
  if (head.images == 0) return;
  Workspace workspace(memory);
  Detector(workspace, head, shortlisting, nms).run(detections, stream);
}

}  // namespace onnx2trt_plugins
