// A head's whole post-processing: shortlist, tests, and one NMS an image in rank order, which
// stops when the output is full.
#include "kernels/boxes/candidates.cuh"
#include "kernels/boxes/grouping.cuh"
#include "kernels/boxes/level_nms.cuh"
#include "kernels/boxes/nms.cuh"
#include "kernels/boxes/pair_nms.cuh"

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
  unsigned largestCoordinatesEach;
  const Box* boxes;  // of the list, if they have been decoded
  const int32_t* rowLabels;
  PairList list;
  GroupedNms nms;
  Detections out;
  Decoder decoder;

  struct Segment {
    const SuppressImages& job;
    size_t image;
    Scores source;
    Range<unsigned> radixKeys;
    bool filtered;
    unsigned limit, groupLimit;
    IouTest iouTest;
    float groupStep;

    __device__ Candidate candidate(Key64 key, Details& details) const {
      const unsigned position = source.order.position(source.format.index(key));
      const Pair pair = job.list.at(image, position, job.decoder.classes);
      const Decoder& decoder = job.decoder;
      const Box box = job.boxes ? job.boxes[image * job.list.length + position]
                                : decoder.box(decoder.site(image, pair.row), pair.label,
                                              decoder.imageInfo(image));
      const unsigned label =
          job.rowLabels ? job.rowLabels[image * decoder.rows + pair.row] : pair.label;
      details = {box, valueOf(source.format.radixKey(key)), pair.row, label};
      const int group = job.nms.groupsAreLevels ? decoder.levelOf(pair.row) : label;
      return {seenByNms(job.nms, box, group, groupStep),
              job.nms.grouping == Grouping::kSeparate ? group : 0};
    }

    __device__ void keep(unsigned slot, Details details) const {
      const Detections& out = job.out;
      const size_t at = image * job.nms.slots + slot;
      storeBox(out.boxes, at, details.box);
      out.scores[at] = details.score;
      if (out.labels) out.labels[at] = details.label, out.rows[at] = details.row;
    }

    __device__ void finish(const BlockGroup& blockGroup, unsigned count) const {
      if (blockGroup.thread() == 0) job.out.counts[image] = count;
#pragma unroll 1
      for (unsigned slot = count + blockGroup.thread(); slot < job.nms.slots;
           slot += blockGroup.threads())
        keep(slot, {});
    }
  };

  __device__ Segment segment(size_t image) const {
    Scores source = scores.advanced(image * list.length);
    if (source.encoding != Encoding::kRadixKey)
      source.length = decoder.existingRows(image) * decoder.classes.value;
    return {*this,
            image,
            source,
            passingRadixKeys(test, threshold),
            filtered,
            limit,
            groupLimit,
            IouTest(nms.iouThreshold),
            groupStep(nms, largestCoordinates, largestCoordinatesEach, image)};
  }
};

class Detector {
 public:
  Detector(Workspace& workspace, const Head& head, const Shortlisting& shortlisting,
           const GroupedNms& nms)
      : head_(head),
        shortlisting_(shortlisting),
        nms_(nms),
        shortlist_(workspace, head, shortlisting),
        byLevel_(workspace, head, shortlisting, nms) {
    const int64_t length = shortlist_.list().length;
    scratch_ = NmsScratch::carve(workspace, head.images, length, limit());
    if (readsInputs()) return;
    scores_.radixKeys = workspace.take<unsigned>(head.images * length);
    if (measuresStep())
      scores_.largestCoordinates =
          workspace.take<float>(head.images * shortlist_.largestCoordinates());
    // A short list that has to be decoded anyway is not decoded twice.
    if (measuresStep() || head.decoding.filtersSize() || byLevel_.applies()) {
      Box* const boxes = workspace.take<Box>(std::min(head.images * length, kMostDecoded));
      if (head.images * length <= kMostDecoded) scores_.boxes = boxes;
    }
    if (nms.tiesByGroup && shortlisting.selects() && !shortlisting.wholeRows) {
      require(groups() * length <= UINT32_MAX, groups(), " groups of ", length,
              " selected candidates are too many; their product is limited to 2^32 - 1");
      scores_.groups = workspace.take<int>(head.images * length);
      scores_.groupsAreLevels = nms.groupsAreLevels;
    }
  }

  void run(const Detections& out, cudaStream_t stream) const {
    const Decoder decoder(head_);
    const PairList& list = shortlist_.list();
    const unsigned groupLimit = separate() && nms_.maxPerGroup ? nms_.maxPerGroup : limit();
    if (byLevel_.tryRun(shortlist_, decoder, scores_, {unsigned(limit()), groupLimit}, out, stream))
      return;
    shortlist_.select(decoder, scores_, stream);
    SuppressImages job{scratch_,
                       head_.images,
                       rankedScores(),
                       readsInputs() ? shortlisting_.scoreTest : Test::kNone,
                       shortlisting_.scoreThreshold,
                       shortlisting_.scoreTest != Test::kNone && shortlisting_.scoreThreshold > 0,
                       unsigned(limit()),
                       groupLimit,
                       scores_.largestCoordinates,
                       unsigned(shortlist_.largestCoordinates()),
                       scores_.boxes,
                       head_.rowLabels,
                       list,
                       nms_,
                       out,
                       decoder};
    job.scratch.needed = head_.needsNms;
    launchNms(job, list.length, stream, head_.rowLabels && list.length > 0);
  }

 private:
  static constexpr int64_t kMostDecoded = 1 << 20;  // more than LevelNms ever takes

  bool separate() const { return nms_.grouping == Grouping::kSeparate; }
  bool measuresStep() const { return nms_.grouping == Grouping::kOffsets && nms_.groupStep == 0; }
  int64_t groups() const { return nms_.groupsAreLevels ? head_.levelCount : head_.classes; }
  int limit() const {
    return nms_.maxPerGroup && !separate() ? std::min(nms_.maxPerGroup, nms_.slots) : nms_.slots;
  }

  // Whether NMS can rank the score tensor as it is, and needs only the boxes that it reaches.
  bool readsInputs() const {
    return head_.levelCount == 1 && head_.decoding.layout == Layout::kRows && !head_.packedWidth &&
           head_.background < 0 && shortlisting_.activation == Activation::kNone &&
           !shortlisting_.selects() && !head_.decoding.filtersSize() && !measuresStep();
  }

  Scores rankedScores() const {
    const int64_t length = shortlist_.list().length;
    Scores scores = readsInputs()
                        ? scoresAt(head_.levels[0].scores, floatEncoding(head_.half), length)
                        : scoresAt(scores_.radixKeys, Encoding::kRadixKey, length);
    if (length == 0 || !nms_.tiesByGroup) return scores;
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
  LevelNms byLevel_;
  NmsScratch scratch_;
  ListScores scores_;
};

}  // namespace

size_t detectWorkspaceBytes(const Head& head, const Shortlisting& shortlisting,
                            const GroupedNms& nms) {
  return std::max(workspaceBytes<Detector>(head, shortlisting, nms),
                  workspaceBytes<PairNms>(head, shortlisting, nms));
}

void detect(const Head& head, const Shortlisting& shortlisting, const GroupedNms& nms,
            const Detections& detections, void* memory, cudaStream_t stream) {
  if (head.images == 0) return;
  Workspace workspace(memory);
  if (PairNms::applies(head, shortlisting, nms))
    return PairNms(workspace, head, shortlisting, nms).run(detections, stream);
  Detector(workspace, head, shortlisting, nms).run(detections, stream);
}

}  // namespace onnx2trt_plugins
