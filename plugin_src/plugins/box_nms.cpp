#include "kernels/boxes/box_nms.h"
#include "plugins/box_fields.h"

namespace onnx2trt_plugins {
namespace {

struct BoxNms : Op {
  BoxNmsProblem plain{};  // the settings that need no translation
  std::string scoreTest = "none";
  bool maxInput = false, iouInput = false, scoreInput = false, countInput = false;
  int typicalSize = 0;

  BoxNms() {
    plain.maxPerClass = INT32_MAX;
    plain.iouThreshold = 0.5f;
    plain.classColumn = true;
  }

  void fields(Fields& fields) override {
    fields.optional("center_point_box", plain.centerAndSize);
    fields.optional("max_per_class", plain.maxPerClass);
    fields.optional("iou_threshold", plain.iouThreshold);
    fields.optional("score_test", scoreTest);
    fields.optional("score_threshold", plain.scoreThreshold);
    fields.optional("max_input", maxInput);
    fields.optional("iou_input", iouInput);
    fields.optional("score_input", scoreInput);
    fields.optional("count_input", countInput);
    fields.optional("int32_indices", plain.int32Indices);
    fields.optional("class_column", plain.classColumn);
    fields.optional("padded", plain.padded);
    fields.optional("typical_size", typicalSize);
  }

  void check() const override {
    requireAtLeast("max_per_class", plain.maxPerClass, 0);
    requireIouThreshold(plain.iouThreshold);
    require(chooseTest("score_test", scoreTest) != Test::kNone || !scoreInput,
            "score_input needs a score_test");
  }

  void signature(Signature& signature) const override {
    signature.input("boxes", kFloats, 3);
    signature.input("scores", sameAs(0), 3);
    if (maxInput) signature.input("max_per_class", kInt64);
    if (iouInput) signature.input("iou_threshold", kFloat32);
    if (scoreInput) signature.input("score_threshold", kFloat32);
    if (countInput) signature.input("count", kInt32);
    signature.output("indices", plain.int32Indices ? kInt32 : kInt64);
    signature.output("count", kInt32);
  }

  Shapes outputShapes(ShapeCall const& call) const override {
    Shape const& scores = call.in[1];
    Dim const bound = scores[0] * scores[1] * min(scores[2], plain.maxPerClass);
    Dim const rows = plain.padded ? bound : call.sizeTensor(1, typicalSize, bound);
    return {Shape{rows, 2 + plain.classColumn}, Shape{}};
  }

  BoxNmsProblem measure(Call const& call) const {
    Tensor const& scores = call.in[1];
    BoxNmsProblem problem = plain;
    problem.images = scores.dim32(0);
    problem.classes = scores.dim32(1);
    problem.length = scores.dim32(2);
    int64_t const segments = toInt(scores.size(0, 2), "images times classes");
    toInt(segments * std::min<int64_t>(problem.length, problem.maxPerClass),
          "the most boxes that may be selected");
    return problem;
  }

  size_t workspaceSize(Call const& call) const override {
    return boxNmsWorkspaceBytes(measure(call));
  }

  void run(Call const& call) const override {
    BoxNmsProblem problem = measure(call);
    call.in[0].expect("boxes", {problem.images, problem.length, 4});
    problem.boxes = call.in[0].data;
    problem.scores = call.in[1].data;
    problem.half = call.in[0].isHalf();
    problem.scoreTest = chooseTest("score_test", scoreTest);
    size_t next = 2;
    auto const scalar = [&](char const* name) -> Tensor const& {
      require(call.in[next].size() == 1, name, " must have one element");
      return call.in[next++];
    };
    if (maxInput) problem.maxPerClassInput = scalar("max_per_class").as<int64_t const>();
    if (iouInput) problem.iouThresholdInput = scalar("iou_threshold").as<float const>();
    if (scoreInput) problem.scoreThresholdInput = scalar("score_threshold").as<float const>();
    if (countInput) problem.rowCounts = rowCountsOf(call.in[next], problem.images);
    problem.indices = call.out[0].data;
    problem.count = call.out[1].as<int32_t>();
    boxNms(problem, call.workspace, call.stream);
  }
};

REGISTER_OP(BoxNms);

}  // namespace
}  // namespace onnx2trt_plugins
