#include "plugins/box_head.h"

#include <algorithm>

namespace onnx2trt_plugins {
namespace {

void requireLength(const char* field, const std::vector<float>& values, size_t least, size_t most) {
  if (values.empty() || (values.size() >= least && values.size() <= most)) return;
  fail(field, " must hold ", least, least < most ? " or " + std::to_string(most) : "", " values");
}

}  // namespace

void DecodingOp::fields(Fields& fields) {
  fields.optional("layout", layout);
  fields.optional("anchor_order", anchorOrder);
  fields.optional("base_anchors", baseAnchors);
  fields.optional("strides", strides);
  fields.optional("grid_offset", plain.gridOffset);
  fields.optional("anchor_format", anchorFormat);
  fields.optional("anchor_plus_one", plain.anchorPlusOne);
  fields.optional("coding", coding);
  fields.optional("weights", weights);
  fields.optional("stds", stds);
  fields.optional("means", means);
  fields.optional("size_clamp", sizeClamp);
  fields.optional("corner_minus_one", plain.cornerMinusOne);
  fields.optional("clip", clip);
  fields.optional("clip_minus_one", plain.clipMinusOne);
  fields.optional("clip_limit_first", plain.clipLimitFirst);
  fields.optional("image_size", imageSize);
  fields.optional("size_test", sizeTest);
  fields.optional("min_size", plain.minSize);
  fields.optional("scale_min_size", plain.scaleMinSize);
  fields.optional("size_plus_one", plain.sizePlusOne);
  fields.optional("center_inside", plain.centerInside);
}

void DecodingOp::check() const {
  require(levels >= 1 && levels <= kMaxLevels, "levels must be from 1 to ", kMaxLevels, ", not ",
          levels);
  requireLength("weights", weights, 4, 4);
  requireLength("stds", stds, 4, 4);
  requireLength("means", means, 4, 4);
  requireLength("size_clamp", sizeClamp, 1, 2);
  requireLength("strides", strides, 2 * levels, 2 * levels);
  requireLength("image_size", imageSize, plain.scaleMinSize ? 3 : 2, 3);
  const Decoding settings = decoding();
  if (baseAnchors.empty()) return require(strides.empty(), "strides needs base_anchors");
  require(settings.layout != Layout::kRows, "the rows layout takes its anchors as a tensor");
  require(settings.coding != Coding::kNone, "coding 'none' takes no anchors");
  require(baseAnchors.size() % (4 * levels) == 0,
          "base_anchors must hold four values an anchor, and equally many for each level");
  require(baseAnchors.size() <= 4 * kMaxBaseAnchors, "base_anchors holds at most ", kMaxBaseAnchors,
          " anchors; give more as a tensor");
}

Decoding DecodingOp::decoding() const {
  Decoding settings = plain;
  settings.layout =
      choose<Layout>("layout", layout, {"planar", "interleaved", "rows", "channels_last"});
  settings.anchorOrder = choose<AnchorOrder>("anchor_order", anchorOrder, {"hwa", "ahw"});
  settings.anchorFormat =
      choose<AnchorFormat>("anchor_format", anchorFormat, {"corners", "midpoint", "center_size"});
  settings.coding = choose<Coding>("coding", coding, {"center_size", "distances", "none"});
  settings.clip = choose<Clip>("clip", clip, {"none", "image", "unit"});
  settings.testsShorterSide = sizeTest == "min_not_lt" || sizeTest == "min_not_le";
  settings.sizeTest = chooseTest("size_test", sizeTest.substr(settings.testsShorterSide ? 4 : 0));
  std::copy(weights.begin(), weights.end(), settings.weights);
  settings.weighted = std::count(settings.weights, settings.weights + 4, 1.0f) < 4;
  std::copy(stds.begin(), stds.end(), settings.stds);
  std::copy(means.begin(), means.end(), settings.means);
  if (!sizeClamp.empty()) settings.clampHigh = sizeClamp.back();
  if (sizeClamp.size() == 2) settings.clampLow = sizeClamp.front();
  return settings;
}

bool DecodingOp::takesImageInfo() const {
  return imageSize.empty() && (clip != "none" || plain.centerInside || plain.scaleMinSize);
}

void DecodingOp::headInputs(Signature& signature) const {
  const Layout kind = decoding().layout;
  const int rank = kind == Layout::kRows ? 3 : 4;
  for (int i = 0; i < firstDeltas() + levels; ++i) {
    const bool isScores = i < firstDeltas();
    const int leader = !isScores && kind == Layout::kChannelsLast ? firstDeltas() : 0;
    signature.input(isScores ? "scores" : "deltas", i > leader ? sameAs(leader) : kFloats,
                    !isScores && kind == Layout::kInterleaved ? 5 : rank);
  }
  inputsAfterDeltas(signature);
}

void DecodingOp::inputsAfterDeltas(Signature& signature) const {
  for (int i = 0; i < levels && takesAnchors(); ++i) signature.input("anchors", kFloat32);
  if (takesStrides()) signature.input("strides", kFloat32, 2);
  if (takesImageInfo()) signature.input("image_info", kFloat32, 2);
}

Dim DecodingOp::rowCount(const ShapeCall& call) const {
  const Shape& deltas = call.in[firstDeltas()];
  const Layout kind = decoding().layout;
  if (kind == Layout::kRows) return deltas[1];
  if (kind == Layout::kChannelsLast) return deltas[1] * deltas[2] * (deltas[3] / 4);
  return (kind == Layout::kPlanar ? deltas[1] / 4 : deltas[1]) * deltas[2] * deltas[3];
}

Head DecodingOp::measure(const Call& call) const {
  Head head;
  head.decoding = decoding();
  head.images = call.in[0].dim32(0);
  head.half = call.in[0].isHalf();
  head.halfDeltas = call.in[firstDeltas()].isHalf();
  head.levelCount = levels;
  if (hasClasses()) head.classes = 0;
  const Layout kind = head.decoding.layout;
  const bool last = kind == Layout::kChannelsLast;
  const int channelAxis = last ? 3 : kind == Layout::kRows ? 2 : 1, heightAxis = last ? 1 : 2;
  for (int i = 0; i < levels; ++i) {
    const Tensor& deltas = call.in[firstDeltas() + i];
    Level& level = head.levels[i];
    toInt(deltas.size(1) / 4, "the number of boxes of a level");
    level.width = deltas.dim32(kind == Layout::kRows ? 1 : heightAxis + 1);
    if (kind != Layout::kRows) {
      level.anchorsPerCell = deltas.dim32(channelAxis) / (kind == Layout::kInterleaved ? 1 : 4);
      level.height = deltas.dim32(heightAxis);
    }
    if (!hasClasses()) continue;
    const int64_t channels = call.in[i].dim32(channelAxis);
    head.classes = std::max(head.classes, channels / std::max<int64_t>(level.anchorsPerCell, 1));
  }
  const int64_t rows = toInt(head.rows(), "the number of anchors of an image");
  toInt(rows * head.classes, "the number of scores of an image");
  toInt(head.images * levels, "images times levels");
  return head;
}

Head DecodingOp::bind(const Call& call) const {
  Head head = measure(call);
  if (hasClasses() && head.decoding.layout == Layout::kRows)
    head.deltaGroups = call.in[levels].dim(2) / 4;
  for (int i = 0; i < levels; ++i) bindLevel(call, head, i);
  bindShared(call, head);
  return head;
}

void DecodingOp::bindLevel(const Call& call, Head& head, int number) const {
  Level& level = head.levels[number];
  const Tensor &scores = call.in[number], &deltas = call.in[firstDeltas() + number];
  const int64_t images = head.images, anchors = level.anchorsPerCell;
  if (head.decoding.layout == Layout::kRows) {
    deltas.expect("deltas", {images, level.width, 4 * head.deltaGroups});
    if (hasScores) scores.expect("scores", {images, level.width, head.classes});
  } else if (head.decoding.layout == Layout::kChannelsLast) {
    deltas.expect("deltas", {images, -1, -1, 4 * anchors});
    if (hasScores)
      scores.expect("scores", {images, level.height, level.width, anchors * head.classes});
  } else {
    if (head.decoding.layout == Layout::kPlanar)
      deltas.expect("deltas", {images, 4 * anchors, -1, -1});
    else
      deltas.expect("deltas", {images, anchors, -1, -1, 4});
    if (hasScores)
      scores.expect("scores", {images, anchors * head.classes, level.height, level.width});
  }
  level.scores = hasScores ? scores.data : nullptr;
  level.deltas = deltas.data;

  if (takesAnchors()) {
    const Tensor& boxes = call.in[firstDeltas() + levels + number];
    level.anchorsPerImage = boxes.rank() == 3 && boxes.dim(0) != 1;
    if (boxes.rank() == 2)
      boxes.expect("anchors", {level.rows(), 4});
    else
      boxes.expect("anchors", {level.anchorsPerImage ? images : 1, level.rows(), 4});
    level.anchors = boxes.as<const float>();
  } else if (!baseAnchors.empty()) {
    const int64_t given = baseAnchors.size() / 4 / levels;
    require(anchors == given, "the deltas are for ", anchors,
            " anchors a cell, and base_anchors has ", given);
  }
  if (strides.empty()) return;
  level.strideY = strides[2 * number];
  level.strideX = strides[2 * number + 1];
}

void DecodingOp::bindShared(const Call& call, Head& head) const {
  SharedInputs& shared = head.shared;
  size_t next = firstDeltas() + levels * (1 + takesAnchors());
  if (!baseAnchors.empty()) head.baseAnchors = baseAnchors.data();
  if (takesStrides()) {
    call.in[next].expect("strides", {levels, 2});
    shared.strides = call.in[next++].as<const float>();
  }
  if (!imageSize.empty())
    shared.image = {imageSize[0], imageSize[1], imageSize.size() > 2 ? imageSize[2] : 1};
  if (!takesImageInfo()) return;
  const Tensor& info = call.in[next];
  shared.imageInfo = info.as<const float>();
  shared.imageInfoPerImage = info.dim(0) != 1;
  shared.imageInfoColumns = info.dim(1) == 2 && !plain.scaleMinSize ? 2 : 3;
  info.expect("image_info", {shared.imageInfoPerImage ? head.images : 1, shared.imageInfoColumns});
}

void SuppressingOp::fields(Fields& fields) {
  DecodingOp::fields(fields);
  fields.optional("levels", levels);
  fields.optional("activation", activation);
  fields.optional("score_test", scoreTest);
  fields.optional("score_threshold", plainShortlisting.scoreThreshold);
  fields.optional("pre_n", plainShortlisting.perLevel);
  fields.optional("level_pre_n", levelPreN);
  fields.optional("merged_n", plainShortlisting.merged);
  fields.optional("iou_threshold", plainNms.iouThreshold);
  fields.optional("nms_groups", nmsGroups);
  fields.optional("group_step", plainNms.groupStep);
  fields.optional("max_per_group", plainNms.maxPerGroup);
  fields.optional("nms_plus_one", plainNms.plusOne);
}

void SuppressingOp::check() const {
  DecodingOp::check();
  require(levelPreN.empty() || int(levelPreN.size()) == levels, "level_pre_n must hold ", levels,
          " values");
  for (int count : levelPreN) requireAtLeast("level_pre_n", count, 0);
  requireAtLeast("pre_n", shortlisting().perLevel, 0);
  requireAtLeast("merged_n", shortlisting().merged, 0);
  requireAtLeast("max_per_group", nms().maxPerGroup, 0);
  requireIouThreshold(nms().iouThreshold);
  require(shortlisting().activation != Activation::kSoftmax ||
              (hasClasses() && decoding().layout == Layout::kRows),
          "softmax needs BoxDetections with layout rows");
}

Shortlisting SuppressingOp::shortlisting() const {
  Shortlisting settings = plainShortlisting;
  settings.activation =
      choose<Activation>("activation", activation, {"none", "sigmoid", "softmax"});
  settings.scoreTest = chooseTest("score_test", scoreTest);
  for (size_t i = 0; i < levelPreN.size(); ++i)
    settings.levelCaps[i] = std::min(levelPreN[i], settings.perLevel);
  return settings;
}

GroupedNms SuppressingOp::nms() const {
  GroupedNms settings = plainNms;
  const bool ordered = nmsGroups == "ordered_offsets";
  settings.grouping = ordered
                          ? Grouping::kOffsets
                          : choose<Grouping>("nms_groups", nmsGroups,
                                             {"none", "offsets", "separate", "ordered_offsets"});
  settings.tiesByGroup = ordered || settings.grouping == Grouping::kSeparate;
  settings.groupsAreLevels = !hasClasses();
  return settings;
}

}  // namespace onnx2trt_plugins
