#include <cmath>

#include "base/op.h"
#include "kernels/attention/attention.h"

namespace onnx2trt_plugins {
namespace {

FloatInput floats(const Tensor& tensor) { return {tensor.data, tensor.isHalf()}; }

struct DeformableAttention : Op {
  std::vector<int> points, levelSizes, heads;
  bool softmax = false;
  std::string reference = "none";
  std::vector<float> offsetScales;

  int levels() const { return static_cast<int>(points.size()); }

  Reference chosenReference() const {
    return choose<Reference>("reference", reference, {"none", "point", "box"});
  }

  void fields(Fields& fields) override {
    fields.required("points", points);
    fields.optional("level_sizes", levelSizes);
    fields.optional("softmax", softmax);
    fields.optional("reference", reference);
    fields.optional("offset_scales", offsetScales);
    fields.optional("heads", heads);
  }

  void check() const override {
    require(levels() >= 1 && levels() <= kMaxAttentionLevels, "points must have 1 to ",
            kMaxAttentionLevels, " values");
    for (const int count : points) {
      require(count >= 1 && count <= kMaxAttentionPoints, "points must be 1 to ",
              kMaxAttentionPoints);
    }
    require(levelSizes.empty() || levelSizes.size() == 2 * points.size(),
            "level_sizes must have a height and a width for each level");
    for (const int side : levelSizes) {
      require(side >= 1 && side <= kMaxAttentionSide, "level_sizes must be 1 to ",
              kMaxAttentionSide);
    }
    require(offsetScales.empty() || offsetScales.size() == points.size(),
            "offset_scales must have a value for each level");
    for (const float scale : offsetScales)
      require(std::isfinite(scale), "offset_scales must be finite");
    require(chosenReference() != Reference::kNone || offsetScales.empty(),
            "offset_scales needs reference");
    require(heads.empty() || (heads.size() == 2 && heads[0] >= 0 && heads[0] < heads[1]),
            "heads must be a start of 0 or more, and a larger end");
  }

  void signature(Signature& signature) const override {
    signature.input("values", kFloats, 4);
    signature.input("locations", kFloats, 5);
    signature.input("weights", kFloats, 4);
    if (chosenReference() != Reference::kNone) signature.input("references", kFloats, 4);
    if (levelSizes.empty()) signature.input("level_sizes", kInt32 | kInt64, 2);
    signature.output("output", sameAs(0));
  }

  Shapes outputShapes(const ShapeCall& call) const override {
    return {Shape{call.in[0][0], call.in[1][1], call.in[1][2], call.in[0][3]}};
  }

  void describeValues(const Tensor& values, AttentionArgs& args) const {
    args.images = values.dim32(0);
    args.cells = values.dim32(1);
    args.heads = args.cellHeads = values.dim32(2);
    args.headWidth = values.dim32(3);
    require(args.cells <= kMaxAttentionCells, "values has over ", kMaxAttentionCells, " cells");
    toInt(values.size(1), "the size of one image's values");
    args.values = floats(values);
    if (heads.empty()) return;
    require(heads[1] <= args.cellHeads, "heads ends at ", heads[1], ", but values has ",
            args.cellHeads);
    args.heads = heads[1] - heads[0];
    const int64_t skipped = int64_t{heads[0]} * args.headWidth * values.elementSize();
    args.values.data = static_cast<const char*>(values.data) + skipped;
  }

  void describeLevels(const Call& call, AttentionArgs& args) const {
    args.levelCount = levels();
    int64_t cells = 0;
    for (int i = 0; i < levels(); ++i) {
      AttentionLevel& level = args.levels[i];
      level.pointsEnd = args.points += points[i];
      level.offsetScale = offsetScales.empty() ? 1.0f : offsetScales[i];
      if (levelSizes.empty()) continue;
      level.height = levelSizes[2 * i];
      level.width = levelSizes[2 * i + 1];
      cells += int64_t{level.height} * level.width;
    }
    require(cells <= args.cells, "the levels have ", cells, " cells, but values has ", args.cells);
    if (!levelSizes.empty()) return;
    call.in.back().expect("level_sizes", {levels(), 2});
    args.levelSizes = call.in.back().data;
    args.levelSizes64 = call.in.back().type == DataType::Int64;
  }

  void describeReferences(const Tensor& references, AttentionArgs& args) const {
    args.references = floats(references);
    args.referenceImages = references.dim(0) == 1 ? 1 : args.images;
    args.referenceLevels = references.dim(2) == 1 ? 1 : levels();
    references.expect("references", {args.referenceImages, args.queries, args.referenceLevels,
                                     args.reference == Reference::kBox ? 4 : 2});
  }

  void run(const Call& call) const override {
    const Tensor &locations = call.in[1], &weights = call.in[2];
    AttentionArgs args{};
    describeValues(call.in[0], args);
    args.queries = locations.dim32(1);
    describeLevels(call, args);
    locations.expect("locations", {args.images, args.queries, args.heads, args.points, 2});
    weights.expect("weights", {args.images, args.queries, args.heads, args.points});
    args.locations = floats(locations);
    args.weights = floats(weights);
    args.softmax = softmax;
    args.reference = chosenReference();
    if (args.reference != Reference::kNone) describeReferences(call.in[3], args);
    args.output = call.out[0].data;
    deformableAttention(args, call.stream);
  }
};

REGISTER_OP(DeformableAttention);

}  // namespace
}  // namespace onnx2trt_plugins
