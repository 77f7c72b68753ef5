#include "kernels/boxes/candidates.cuh"
#include "kernels/boxes/pair_nms.cuh"
#include "kernels/boxes/pair_rounds.cuh"

namespace onnx2trt_plugins {
namespace {

using namespace pair_rounds;

constexpr int kRowWarps = 4;       // small blocks spread few rows over the GPU
constexpr int kMostClasses = 256;  // a warp holds a row's scores in registers
// Past this, one crowded class takes longer than the general NMS (heuristic).
constexpr int kMostSlots = 128;
constexpr int64_t kMostPairs = 1 << 20, kMostImages = 1024;  // bound the workspace

struct Job {
  PairNms::Scratch scratch;
  Activation activation;
  Test scoreTest;
  float scoreThreshold;
  bool testsSize;
  GroupedNms nms;
  Detections out;
  // Ties go by a pair's number, which counts `inner` rows of a class, or classes of a row.
  Divisor<uint32_t> inner;
  SizedDecoder<1, 1> decoder;

  __device__ size_t firstPair(size_t image) const {
    return image * (decoder.rows * decoder.classes.value);
  }
  __device__ unsigned numberOf(Pair pair) const {
    return nms.tiesByGroup ? pair.label * inner.value + pair.row
                           : pair.row * inner.value + pair.label;
  }
  __device__ Pair pairOf(unsigned number) const {
    const Pair pair = Pair::of(number, inner);
    return nms.tiesByGroup ? Pair{pair.label, pair.row} : pair;
  }
};

struct Passed {
  float score;
  unsigned label;
};

// Lane n holds the classes n, n + 32 and so on, and -inf past the last.
template <int kEach>
__device__ void activateRow(float (&scores)[kEach], Activation activation) {
  if (activation == Activation::kSigmoid) {
#pragma unroll
    for (float& score : scores) score = activate(score, Activation::kSigmoid);
  }
  if (activation != Activation::kSoftmax) return;
  float largest = -INFINITY, sum = 0;
#pragma unroll
  for (const float score : scores) largest = fmaxf(largest, score);
  largest = acrossLanes(largest, 32, larger);
#pragma unroll
  for (float& score : scores) sum += score = expf(score - largest);
  const float inverse = 1.0f / acrossLanes(sum, 32, [](float a, float b) { return a + b; });
#pragma unroll
  for (float& score : scores) score *= inverse;
}

// A warp for each row, of up to 32 * kEach classes.
template <int kEach, bool kHalf>
__global__ void __launch_bounds__(32 * kRowWarps) scoreRows(const __grid_constant__ Job job) {
  __shared__ Passed passedOfWarps[kRowWarps][32 * kEach];
  const auto& decoder = job.decoder;
  const PairNms::Scratch& scratch = job.scratch;
  const HeadForm form = decoder.form.asRows<kHalf>();
  const size_t image = blockIdx.y;
  const unsigned row = blockIdx.x * kRowWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  const unsigned classes = decoder.classes.value;
  waitForPreviousKernel();
  triggerDependentLaunch();
  if (row >= decoder.rows) return;
  if (row == 0) scratch.keptByScore[image * kScoreBins / 4 + lane] = {};
  if (row == 0 && lane == 0) scratch.keptCounts[image] = 0;

  const Site site{image, 0, row, 0, row};
  float scores[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    scores[i] = 32 * i + lane < classes ? decoder.rawScore(form, site, 32 * i + lane) : -INFINITY;
  decoder.prefetchDeltas(form, site);
  const Box anchor = decoder.loadAnchor(form, site);
  const ImageInfo info = decoder.imageInfo(image);
  const bool exists = row < decoder.existingRows(image);
  activateRow(scores, job.activation);

  // The few that pass are listed, so that one turn decodes them all.
  Passed* const passed = passedOfWarps[threadIdx.x / 32];
  const size_t first = job.firstPair(image) + row * classes;
  unsigned count = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const unsigned label = 32 * i + lane;
    const bool isHigh = exists && label < classes && label != decoder.background &&
                        passes(scores[i], job.scoreTest, job.scoreThreshold);
    const unsigned lanes = __ballot_sync(kAllLanes, isHigh);
    if (isHigh) passed[count + __popc(lanes & lanesBelow())] = {scores[i], label};
    if (!isHigh && label < classes) scratch.radixKeys[first + label] = kAbsent;
    count += __popc(lanes);
  }
  __syncwarp();
  float largest = -INFINITY;
#pragma unroll 1
  for (unsigned i = lane; i < count; i += 32) {
    const auto [score, label] = passed[i];
    float deltas[4];
    decoder.loadDeltas(form, site, label, deltas);
    const Box box = decodeBox(form, anchor, deltas, info);
    const bool stays = !job.testsSize || passesSizeTest(form, box, info);
    scratch.radixKeys[first + label] = stays ? radixKeyOf(score) : kAbsent;
    scratch.boxes[first + label] = box;
    if (stays) largest = fmaxf(largest, fmaxf(fmaxf(box.x1, box.y1), fmaxf(box.x2, box.y2)));
  }
  largest = acrossLanes(largest, 32, larger);
  if (lane == 0) scratch.largestCoordinates[image * decoder.rows + row] = largest;
}

struct ClassMemory {
  Box boxes[kLongestList];
  Key64 keys[kLongestList];
  unsigned size;
  RoundMemory rounds;
};

// A block for each class of each image.
__global__ void __launch_bounds__(kThreads, 2) suppressClasses(const __grid_constant__ Job job) {
  __shared__ ClassMemory memory;
  const PairNms::Scratch& scratch = job.scratch;
  const size_t image = blockIdx.y, first = job.firstPair(image);
  const unsigned label = blockIdx.x, rows = job.decoder.rows, classes = job.decoder.classes.value;
  triggerDependentLaunch();
  if (threadIdx.x == 0) memory.size = 0;
  __syncthreads();
  waitForPreviousKernel();

  unsigned radixKeys[kMembersEach];
  float largest = -INFINITY;
#pragma unroll
  for (int i = 0; i < kMembersEach; ++i) {
    const unsigned row = i * kThreads + threadIdx.x;
    radixKeys[i] = row < rows ? scratch.radixKeys[first + row * classes + label] : kAbsent;
    if (row < rows) largest = fmaxf(largest, scratch.largestCoordinates[image * rows + row]);
  }
  Box boxes[kMembersEach];
#pragma unroll
  for (int i = 0; i < kMembersEach; ++i) {
    const unsigned row = i * kThreads + threadIdx.x;
    if (radixKeys[i] != kAbsent) boxes[i] = scratch.boxes[first + row * classes + label];
  }
#pragma unroll
  for (int i = 0; i < kMembersEach; ++i) {
    if (radixKeys[i] == kAbsent) continue;
    const unsigned slot = atomicAdd(&memory.size, 1);
    memory.keys[slot] = keyOf(radixKeys[i], job.numberOf({i * kThreads + threadIdx.x, label}));
    memory.boxes[slot] = boxes[i];
  }
  const float step = blockLargest(largest) + 1;  // also a barrier

  const unsigned size = memory.size, warps = warpsFor(size);
  if (threadIdx.x >= 32 * warps) return;
  Member members[kMembersEach];
#pragma unroll
  for (int i = 0; i < kMembersEach; ++i) {
    const unsigned slot = slotOf(i, warps);
    if (slot < size)
      members[i] = {memory.keys[slot], 0, seenByNms(job.nms, memory.boxes[slot], label, step)};
  }
  suppress(memory.rounds, members, warps, job.nms,
           Tally(scratch.keptByScore + image * kScoreBins / 4));

  const unsigned count = countKept(members);
  if (count == 0) return;
  Key64* kept = scratch.kept + first + atomicAdd(scratch.keptCounts + image, count);
#pragma unroll
  for (int i = 0; i < kMembersEach; ++i)
    if (members[i].keptKey) *kept++ = members[i].keptKey;
}

__global__ void __launch_bounds__(kThreads) rankPairs(const __grid_constant__ Job job) {
  const size_t image = blockIdx.y, first = job.firstPair(image);
  // In this order: the next kernel may be another library's, and count on all earlier ones having
  // ended.
  waitForPreviousKernel();
  triggerDependentLaunch();
  const auto find = [&](unsigned, unsigned number) {
    const auto [row, label] = job.pairOf(number);
    return Detection{job.scratch.boxes[first + row * job.decoder.classes.value + label], int(label),
                     int(row)};
  };
  writeBest(job.scratch.kept + first, job.scratch.keptCounts[image], job.nms.slots, job.out, find);
}

static_assert(kMostSlots <= kThreads, "writeBest has a thread for each unused slot");

// What does not depend on the sizes of the head.
bool settingsAllow(const Head& head, const Shortlisting& shortlisting, const GroupedNms& nms) {
  return head.decoding.layout == Layout::kRows && head.levelCount == 1 && !head.rowLabels &&
         !shortlisting.selects() && !nms.groupsAreLevels && groupsAreApart(head.decoding, nms) &&
         !nms.maxPerGroup && nms.slots <= kMostSlots;
}

}  // namespace

bool PairNms::applies(const Head& head, const Shortlisting& shortlisting, const GroupedNms& nms) {
  const int64_t pairs = head.images * head.rows() * head.classes;
  return settingsAllow(head, shortlisting, nms) && head.rows() <= kLongestList &&
         head.classes <= kMostClasses && head.images <= kMostImages && pairs > 0 &&
         pairs <= kMostPairs;
}

PairNms::PairNms(Workspace& workspace, const Head& head, const Shortlisting& shortlisting,
                 const GroupedNms& nms)
    : head_(head), shortlisting_(shortlisting), nms_(nms) {
  if (!settingsAllow(head, shortlisting, nms)) return;
  const int64_t images = std::min(head.images, kMostImages);
  const int64_t rows = images * std::min<int64_t>(head.rows(), kLongestList);
  const int64_t pairs = std::min(rows * std::min<int64_t>(head.classes, kMostClasses), kMostPairs);
  scratch_ = {workspace.take<unsigned>(pairs),  workspace.take<Box>(pairs),
              workspace.take<float>(rows),      workspace.take<Key64>(pairs),
              workspace.take<unsigned>(images), workspace.take<uint4>(images * kScoreBins / 4)};
}

void PairNms::run(const Detections& out, cudaStream_t stream) const {
  const Job job{scratch_,
                shortlisting_.activation,
                shortlisting_.scoreTest,
                shortlisting_.scoreThreshold,
                head_.decoding.filtersSize(),
                nms_,
                out,
                Divisor<uint32_t>(nms_.tiesByGroup ? head_.rows() : head_.classes),
                SizedDecoder<1, 1>(head_)};
  constexpr int kFew = 3, kMany = kMostClasses / 32;  // COCO's classes take three
  const auto few = head_.half ? scoreRows<kFew, true> : scoreRows<kFew, false>;
  const auto many = head_.half ? scoreRows<kMany, true> : scoreRows<kMany, false>;
  const dim3 rowGrid(ceilDiv(head_.rows(), kRowWarps), head_.images);
  launchDependent(head_.classes <= 32 * kFew ? few : many, rowGrid, 32 * kRowWarps, 0, stream, job);
  launchDependent(suppressClasses, dim3(head_.classes, head_.images), kThreads, 0, stream, job);
  launchDependent(rankPairs, rankingGrid(head_.images), kThreads, 0, stream, job);
}

}  // namespace onnx2trt_plugins
