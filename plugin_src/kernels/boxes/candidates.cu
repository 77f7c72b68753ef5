#include "kernels/boxes/candidates.cuh"

namespace onnx2trt_plugins {
namespace {

constexpr int kRowThreads = 256, kScoringThreads = 512;

// Writes each row's softmax scale, its best score's ordinal, or both. `lanes` threads share a row.
__global__ void __launch_bounds__(kRowThreads)
    summarizeRows(RowScale* scales, unsigned* best, Activation activation, size_t rows, int lanes,
                  const __grid_constant__ Decoder decoder) {
  const size_t at = (size_t{blockIdx.x} * kRowThreads + threadIdx.x) / lanes;
  const size_t image = min(at, rows - 1) / decoder.rows;
  const unsigned row = min(at, rows - 1) - image * decoder.rows, first = threadIdx.x % lanes;
  const Site site = decoder.site(image, row);

  float largest = -INFINITY;
  unsigned bestRaw = kAbsent;
#pragma unroll 4
  for (unsigned label = first; label < decoder.classes.value; label += lanes) {
    const float raw = decoder.rawScore(site, label);
    largest = fmaxf(largest, raw);
    if (label != decoder.background) bestRaw = max(bestRaw, ordinalOf(raw));
  }
  RowScale scale{};
  if (scales) {
    scale.largest = acrossLanes(largest, lanes, larger);
    float sum = 0;
    for (unsigned label = first; label < decoder.classes.value; label += lanes)
      sum += expf(decoder.rawScore(site, label) - scale.largest);
    scale.inverseSum = 1.0f / acrossLanes(sum, lanes, [](float a, float b) { return a + b; });
  }
  bestRaw = acrossLanes(bestRaw, lanes, [](unsigned a, unsigned b) { return max(a, b); });
  if (at >= rows || first != 0) return;
  if (scales) scales[at] = scale;
  if (!best) return;
  const bool exists = row < decoder.existingRows(image) && bestRaw != kAbsent;
  best[at] = exists ? ordinalOf(activate(valueOf(bestRaw), activation, scale)) : kAbsent;
}

struct Scoring {
  PairList list;
  ListScores out;
  const RowScale* rowScales;
  Activation activation;
  Test scoreTest;
  float scoreThreshold;
  bool testsSize;
  bool ranksRaw;
  unsigned blocksPerImage;
};

__device__ unsigned scorePair(const Scoring& scoring, const Decoder& decoder, size_t image,
                              Pair pair, const ImageInfo& info, float& largestCoordinate) {
  const Site site = decoder.site(image, pair.row);
  const float raw = decoder.rawScore(site, pair.label);
  const RowScale scale =
      scoring.rowScales ? scoring.rowScales[image * decoder.rows + pair.row] : RowScale{};
  const float score = activate(raw, scoring.activation, scale);
  if (!passes(score, scoring.scoreTest, scoring.scoreThreshold)) return kAbsent;
  if (scoring.testsSize || scoring.out.largestCoordinates) {
    const Box box = decoder.box(site, pair.label, info);
    if (scoring.testsSize && !passesSizeTest(decoder.form, box, info)) return kAbsent;
    largestCoordinate =
        fmaxf(largestCoordinate, fmaxf(fmaxf(box.x1, box.y1), fmaxf(box.x2, box.y2)));
  }
  return ordinalOf(scoring.ranksRaw ? raw : score);
}

__global__ void __launch_bounds__(kScoringThreads)
    scorePairs(const __grid_constant__ Scoring scoring, const __grid_constant__ Decoder decoder) {
  __shared__ float ofWarp[kScoringThreads / 32];
  const size_t image = blockIdx.x / scoring.blocksPerImage;
  const unsigned rows = decoder.existingRows(image), length = scoring.list.length;
  const ImageInfo info = decoder.imageInfo(image);
  float largest = -INFINITY;
  for (unsigned position = blockIdx.x % scoring.blocksPerImage * kScoringThreads + threadIdx.x;
       position < length; position += scoring.blocksPerImage * kScoringThreads) {
    const Pair pair = scoring.list.at(image, position, decoder.classes);
    const bool exists = pair.row < rows && pair.label != decoder.background;
    const size_t at = image * length + position;
    scoring.out.ordinals[at] =
        exists ? scorePair(scoring, decoder, image, pair, info, largest) : kAbsent;
    if (scoring.out.groups)
      scoring.out.groups[at] = scoring.out.groupsAreLevels ? decoder.levelOf(pair.row) : pair.label;
  }
  if (!scoring.out.largestCoordinates) return;
  largest = acrossLanes(largest, 32, larger);
  if (laneIndex() == 0) ofWarp[warpIndex()] = largest;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (const float other : ofWarp) largest = fmaxf(largest, other);
  scoring.out.largestCoordinates[blockIdx.x] = largest;
}

void launchScoring(Scoring scoring, const Decoder& decoder, int64_t images, cudaStream_t stream) {
  scoring.blocksPerImage = scoringBlocks(scoring.list.length);
  scorePairs<<<images * scoring.blocksPerImage, kScoringThreads, 0, stream>>>(scoring, decoder);
}

// A Job (see top_k.cuh) with a segment for each part of each image.
struct SelectParts {
  using Key = Key64;

  struct Part {
    Scores scores;  // of the first image
    size_t imageStride;
    unsigned firstNumber, firstSlot, slots;
  };

  struct Segment {
    Scores source;
    Range<unsigned> ordinals;
    bool filtered;
    unsigned slots;
    unsigned firstNumber;
    const unsigned* givenNumbers;
    unsigned* outOrdinals;
    unsigned* outNumbers;

    __device__ void put(unsigned place, Key key) const {
      const unsigned index = source.format.index(key);
      outOrdinals[place] = source.format.ordinal(key);
      outNumbers[place] = givenNumbers ? givenNumbers[index] : firstNumber + index;
    }
    __device__ void pad(unsigned place) const {
      outOrdinals[place] = kAbsent;
      outNumbers[place] = kNoCandidate;
    }
  };

  TopKScratch<Key> scratch;
  int64_t segments;
  unsigned images;
  unsigned* ordinals;
  unsigned* numbers;
  size_t slots;
  const unsigned* givenNumbers = nullptr;  // the parts' own, if they are not consecutive
  Test test = Test::kNone;
  float threshold = 0;
  RowCounts rowCounts{};
  unsigned classes = 1;
  Part parts[kMaxLevels] = {};

  // The first level is the largest, so its segments start first.
  __device__ Segment segment(unsigned number) const {
    const Part& part = parts[number / images];
    const size_t image = number % images, out = image * slots + part.firstSlot;
    Scores source = part.scores.advanced(image * part.imageStride);
    if (rowCounts.given) source.length = existingRows(rowCounts, image, source.length / classes) * classes;
    return {source,
            passingOrdinals(test, threshold),
            test != Test::kNone,
            part.slots,
            part.firstNumber,
            givenNumbers ? givenNumbers + image * part.imageStride : nullptr,
            ordinals + out,
            numbers + out};
  }
};

}  // namespace

Shortlist::Shortlist(Workspace& workspace, const Head& head, const Shortlisting& settings)
    : head_(head), settings_(settings) {
  int64_t longest = 0, slots = 0;
  for (int i = 0; i < head.levelCount; ++i) {
    const int64_t length = entries(head.levels[i]);
    entries_ += length;
    longest = std::max(longest, length);
    slots += settings.perLevel ? std::min<int64_t>(settings.perLevel, length) : length;
  }
  if (settings.activation == Activation::kSoftmax)
    rowScales_ = workspace.take<RowScale>(head.images * head.rows());
  if (settings.selects() && !ranksInputs()) ranks_ = workspace.take<unsigned>(head.images * entries_);
  if (settings.perLevel)
    perLevel_ = carveStage(workspace, head.levelCount, longest, settings.perLevel, slots);
  if (settings.merged)
    merged_ = carveStage(workspace, 1, slots, settings.merged, std::min<int64_t>(settings.merged, slots));

  const Stage& last = settings.merged ? merged_ : perLevel_;
  const int64_t listed = settings.selects() ? last.slots : entries_;
  list_ = {last.numbers, settings.wholeRows, unsigned(listed),
           unsigned(settings.wholeRows ? listed * head.classes : listed)};
}

Shortlist::Stage Shortlist::carveStage(Workspace& workspace, int segments, int64_t longest, int k,
                                       int64_t slots) const {
  return {TopKScratch<Key64>::carve(workspace, head_.images * segments, longest, k),
          workspace.take<unsigned>(head_.images * slots),
          workspace.take<unsigned>(head_.images * slots), slots};
}

int64_t Shortlist::entries(const Level& level) const {
  return level.rows() * (settings_.wholeRows ? 1 : head_.classes);
}

// Whether selection can read the score tensors as they are, which saves a pass and a copy.
bool Shortlist::ranksInputs() const {
  const Decoding& decoding = head_.decoding;
  const bool testsScore = settings_.scoreTestFirst && settings_.scoreTest != Test::kNone;
  const bool ranksRaw = settings_.activation == Activation::kNone || (settings_.rankLogits && !testsScore);
  const bool oneTransposition = decoding.anchorOrder == AnchorOrder::kCellFirst || head_.classes == 1;
  const bool rowsAreContiguous = decoding.layout == Layout::kRows || !head_.shared.rowCounts.given;
  return settings_.perLevel && ranksRaw && oneTransposition && rowsAreContiguous &&
         !settings_.wholeRows && head_.background < 0 &&
         !(settings_.sizeTestFirst && decoding.filtersSize());
}

Scores Shortlist::levelInput(const Level& level) const {
  Scores scores = scoresAt(level.scores, floatEncoding(head_.half), entries(level));
  if (head_.decoding.layout != Layout::kRows && head_.decoding.anchorOrder == AnchorOrder::kCellFirst)
    scores.order = TieOrder::byColumns(level.anchorsPerCell * head_.classes, level.cells());
  return scores;
}

void Shortlist::select(const Decoder& decoder, cudaStream_t stream) const {
  const size_t rows = head_.images * head_.rows();
  unsigned* const bestOfRows = settings_.wholeRows ? ranks_ : nullptr;
  if (rows > 0 && (rowScales_ || bestOfRows)) {
    // In a map, it is the rows that lie side by side.
    const int lanes = head_.decoding.layout != Layout::kRows ? 1 : head_.classes > 32 ? 32 : 4;
    summarizeRows<<<(rows * lanes - 1) / kRowThreads + 1, kRowThreads, 0, stream>>>(
        rowScales_, bestOfRows, settings_.activation, rows, lanes, decoder);
  }
  if (ranks_ && !settings_.wholeRows) {
    const PairList all{nullptr, false, unsigned(entries_), unsigned(entries_)};
    launchScoring({all, {ranks_}, rowScales_, settings_.activation,
                   settings_.scoreTestFirst ? settings_.scoreTest : Test::kNone,
                   settings_.scoreThreshold, settings_.sizeTestFirst && head_.decoding.filtersSize(),
                   settings_.rankLogits},
                  decoder, head_.images, stream);
  }
  if (settings_.perLevel) selectPerLevel(stream);
  if (settings_.merged) selectMerged(stream);
}

void Shortlist::selectPerLevel(cudaStream_t stream) const {
  SelectParts job{perLevel_.scratch,  head_.images * head_.levelCount, unsigned(head_.images),
                  perLevel_.ordinals, perLevel_.numbers,               size_t(perLevel_.slots)};
  if (!ranks_) {
    job.test = settings_.scoreTestFirst ? settings_.scoreTest : Test::kNone;
    job.threshold = settings_.scoreThreshold;
    job.rowCounts = head_.shared.rowCounts;
    job.classes = std::max<int64_t>(head_.classes, 1);
  }
  unsigned firstNumber = 0, firstSlot = 0, longest = 0;
  for (int i = 0; i < head_.levelCount; ++i) {
    const Level& level = head_.levels[i];
    const unsigned length = entries(level), slots = std::min<unsigned>(settings_.perLevel, length);
    const Scores scores =
        ranks_ ? scoresAt(ranks_ + firstNumber, Encoding::kOrdinal, length) : levelInput(level);
    job.parts[i] = {scores, size_t(ranks_ ? entries_ : length), firstNumber, firstSlot, slots};
    firstNumber += length;
    firstSlot += slots;
    longest = std::max(longest, length);
  }
  launchTopK(job, longest, head_.images, stream);
}

void Shortlist::selectMerged(cudaStream_t stream) const {
  const int64_t length = settings_.perLevel ? perLevel_.slots : entries_;
  const unsigned* const ordinals = settings_.perLevel ? perLevel_.ordinals : ranks_;
  SelectParts job{merged_.scratch, head_.images,          unsigned(head_.images), merged_.ordinals,
                  merged_.numbers, size_t(merged_.slots), perLevel_.numbers};
  job.parts[0] = {scoresAt(ordinals, Encoding::kOrdinal, length), size_t(length), 0, 0,
                  unsigned(merged_.slots)};
  launchTopK(job, length, head_.images, stream);
}

void Shortlist::scoreList(const Decoder& decoder, const ListScores& scores,
                          cudaStream_t stream) const {
  launchScoring({list_, scores, rowScales_, settings_.activation, settings_.scoreTest,
                 settings_.scoreThreshold, head_.decoding.filtersSize(), false},
                decoder, head_.images, stream);
}

}  // namespace onnx2trt_plugins
