#include "kernels/boxes/candidates.cuh"
#include "kernels/boxes/select_parts.cuh"
#include "kernels/launch.cuh"

namespace onnx2trt_plugins {
namespace {

// Heuristic. Scoring blocks are larger as each leaves a maximum that NMS must read.
constexpr int kRowThreads = 256, kScoringThreads = 512;

// Writes each row's softmax scale, its best score's radix key, or both. `lanes` threads share a
// row.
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
    if (label != decoder.background) bestRaw = max(bestRaw, radixKeyOf(raw));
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
  best[at] = exists ? radixKeyOf(activate(valueOf(bestRaw), activation, scale)) : kAbsent;
}

__global__ void __launch_bounds__(kScoringThreads)
    scorePairs(const __grid_constant__ Scoring scoring, const __grid_constant__ Decoder decoder) {
  const size_t image = blockIdx.x / scoring.blocksPerImage;
  const unsigned length = scoring.list.length;
  float largest = -INFINITY;
  for (unsigned position = blockIdx.x % scoring.blocksPerImage * kScoringThreads + threadIdx.x;
       position < length; position += scoring.blocksPerImage * kScoringThreads) {
    const Pair pair = scoring.list.at(image, position, decoder.classes);
    largest =
        fmaxf(largest, scorePosition(scoring, decoder, image, image * length + position, pair));
  }
  if (!scoring.out.largestCoordinates) return;
  largest = blockLargest(largest);
  if (threadIdx.x == 0) scoring.out.largestCoordinates[blockIdx.x] = largest;
}

int scoringBlocks(int64_t length) {
  // The limit bounds the maxima that NMS reads.
  return std::clamp<int64_t>(ceilDiv(length, kScoringThreads), 1, 1024);
}

void launchScoring(Scoring scoring, const Decoder& decoder, int64_t images, cudaStream_t stream) {
  scoring.blocksPerImage = scoringBlocks(scoring.list.length);
  scorePairs<<<images * scoring.blocksPerImage, kScoringThreads, 0, stream>>>(scoring, decoder);
}

}  // namespace

Shortlist::Shortlist(Workspace& workspace, const Head& head, const Shortlisting& settings)
    : head_(head), settings_(settings) {
  int64_t slots = 0;
  for (int i = 0; i < head.levelCount; ++i) {
    const int64_t length = entries(head.levels[i]);
    entries_ += length;
    longest_ = std::max(longest_, length);
    slots += settings.perLevel ? std::min<int64_t>(settings.keptOf(i), length) : length;
  }
  if (settings.activation == Activation::kSoftmax)
    rowScales_ = workspace.take<RowScale>(head.images * head.rows());
  if (settings.selects() && !ranksInputs())
    ranks_ = workspace.take<unsigned>(head.images * entries_);
  if (settings.perLevel)
    perLevel_ = carveStage(workspace, head.levelCount, longest_, settings.perLevel, slots);
  if (settings.merged)
    merged_ =
        carveStage(workspace, 1, slots, settings.merged, std::min<int64_t>(settings.merged, slots));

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
  const bool ranksRaw =
      settings_.activation == Activation::kNone || (settings_.rankLogits && !testsScore);
  const bool oneTransposition =
      decoding.anchorOrder == AnchorOrder::kCellFirst || head_.classes == 1;
  const bool rowsAreContiguous =
      decoding.layout == Layout::kRows ? !head_.packedWidth : !head_.shared.rowCounts.given;
  return settings_.perLevel && ranksRaw && oneTransposition && rowsAreContiguous &&
         !settings_.wholeRows && head_.background < 0 &&
         !(settings_.sizeTestFirst && decoding.filtersSize());
}

Scores Shortlist::levelInput(const Level& level) const {
  Scores scores = scoresAt(level.scores, floatEncoding(head_.half), entries(level));
  const int64_t channels = level.anchorsPerCell * head_.classes;
  const bool cellFirst = head_.decoding.anchorOrder == AnchorOrder::kCellFirst;
  if (cellFirst && !head_.decoding.cellsAreWhole())
    scores.order = TieOrder::byColumns(channels, level.cells());
  if (!cellFirst && head_.decoding.layout == Layout::kChannelsLast)
    scores.order = TieOrder::byColumns(level.cells(), channels);
  return scores;
}

int64_t Shortlist::largestCoordinates() const {
  return scoresAsItSelects() ? list_.length : scoringBlocks(list_.length);
}

Scoring Shortlist::scoring(const ListScores& scores) const {
  return {list_,
          scores,
          rowScales_,
          settings_.activation,
          settings_.scoreTest,
          settings_.scoreThreshold,
          head_.decoding.filtersSize()};
}

void Shortlist::select(const Decoder& decoder, const ListScores& scores,
                       cudaStream_t stream) const {
  const Scoring ofLast = scoresAsItSelects() ? scoring(scores) : Scoring{};
  rankEntries(decoder, stream);
  if (settings_.perLevel)
    launchTopK(perLevelJob(decoder, settings_.merged ? Scoring{} : ofLast), longest_, head_.images,
               settings_.perLevel, stream);
  if (settings_.merged) selectMerged(decoder, ofLast, stream);
  if (scores.radixKeys && !scoresAsItSelects())
    launchScoring(scoring(scores), decoder, head_.images, stream);
}

void Shortlist::rankEntries(const Decoder& decoder, cudaStream_t stream) const {
  const size_t rows = head_.images * head_.rows();
  unsigned* const bestOfRows = settings_.wholeRows ? ranks_ : nullptr;
  if (rows > 0 && (rowScales_ || bestOfRows)) {
    // In planes, it is the rows that lie side by side.
    const int lanes = !head_.decoding.cellsAreWhole() ? 1 : head_.classes > 32 ? 32 : 4;
    summarizeRows<<<(rows * lanes - 1) / kRowThreads + 1, kRowThreads, 0, stream>>>(
        rowScales_, bestOfRows, settings_.activation, rows, lanes, decoder);
  }
  if (ranks_ && !settings_.wholeRows) {
    const PairList all{nullptr, false, unsigned(entries_), unsigned(entries_)};
    launchScoring({all,
                   {ranks_},
                   rowScales_,
                   settings_.activation,
                   settings_.scoreTestFirst ? settings_.scoreTest : Test::kNone,
                   settings_.scoreThreshold,
                   settings_.sizeTestFirst && head_.decoding.filtersSize(),
                   settings_.rankLogits},
                  decoder, head_.images, stream);
  }
}

SelectParts Shortlist::perLevelJob(const Decoder& decoder, const Scoring& scoring) const {
  SelectParts job{decoder,
                  scoring,
                  perLevel_.scratch,
                  head_.images * head_.levelCount,
                  unsigned(head_.images),
                  perLevel_.radixKeys,
                  perLevel_.numbers,
                  size_t(perLevel_.slots)};
  if (!ranks_) {
    job.test = settings_.scoreTestFirst ? settings_.scoreTest : Test::kNone;
    job.threshold = settings_.scoreThreshold;
  }
  unsigned firstNumber = 0, firstSlot = 0;
  for (int i = 0; i < head_.levelCount; ++i) {
    const Level& level = head_.levels[i];
    const unsigned length = entries(level), slots = std::min<unsigned>(settings_.keptOf(i), length);
    const Scores scores =
        ranks_ ? scoresAt(ranks_ + firstNumber, Encoding::kRadixKey, length) : levelInput(level);
    job.parts[i] = {scores, size_t(ranks_ ? entries_ : length), firstNumber, firstSlot, slots};
    firstNumber += length;
    firstSlot += slots;
  }
  return job;
}

void Shortlist::selectMerged(const Decoder& decoder, const Scoring& scoring,
                             cudaStream_t stream) const {
  const int64_t length = settings_.perLevel ? perLevel_.slots : entries_;
  const unsigned* const radixKeys = settings_.perLevel ? perLevel_.radixKeys : ranks_;
  SelectParts job{decoder,
                  scoring,
                  merged_.scratch,
                  head_.images,
                  unsigned(head_.images),
                  merged_.radixKeys,
                  merged_.numbers,
                  size_t(merged_.slots),
                  perLevel_.numbers};
  job.parts[0] = {scoresAt(radixKeys, Encoding::kRadixKey, length), size_t(length), 0, 0,
                  unsigned(merged_.slots)};
  launchTopK(job, length, head_.images, settings_.merged, stream);
}

}  // namespace onnx2trt_plugins
