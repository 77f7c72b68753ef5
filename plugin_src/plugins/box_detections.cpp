#include "kernels/boxes/raw_head.h"
#include "plugins/box_head.h"

namespace onnx2trt_plugins {
namespace {

enum class Background { kNone, kFirst, kLast };
enum class Select { kPairs, kRows, kBest };

// All the values of a tensor [images, rows, values], or of one with the last two axes swapped.
Columns columnsOf(const Tensor& tensor, bool transposed) {
  const size_t line = tensor.dim32(2);
  return {tensor.data,
          size_t(tensor.size(1)),
          transposed ? 1 : line,
          transposed ? line : 1,
          0,
          unsigned(tensor.dim32(transposed ? 1 : 2))};
}

struct BoxDetections : SuppressingOp {
  std::string background = "none", select = "pairs";
  bool countInput = false;
  bool packed = false, transposed = false, objectness = false, centerBoxes = false;
  int classes = 0;
  std::vector<int> columns;

  BoxDetections() { plainNms.slots = 100; }

  bool hasClasses() const override { return true; }

  void fields(Fields& fields) override {
    SuppressingOp::fields(fields);
    fields.optional("max_detections", plainNms.slots);
    fields.optional("background", background);
    fields.optional("select", select);
    fields.optional("count_input", countInput);
    fields.optional("packed", packed);
    fields.optional("transposed", transposed);
    fields.optional("objectness", objectness);
    fields.optional("center_boxes", centerBoxes);
    fields.optional("classes", classes);
    fields.optional("columns", columns);
  }

  void check() const override {
    SuppressingOp::check();
    requireAtLeast("max_detections", plainNms.slots, 1);
    require(levels == 1 || !countInput, "count_input needs a single level");
    backgroundColumn(1);
    requireAtLeast("classes", classes, 0);
    require(packed || !(objectness || classes), "objectness and classes need packed");
    if (!columns.empty()) {
      require(columns.size() == 2, "columns must hold 2 values");
      for (int count : columns) requireAtLeast("columns", count, 1);
      require(columns[0] % 4 == 0, "columns must give four deltas a box");
      require(decoding().layout == Layout::kRows && levels == 1 && !takesBest(),
              "columns needs layout rows, a single level, and select pairs or rows");
    }
    if (!takesBest()) {
      require(!packed && !transposed && !centerBoxes,
              "packed, transposed and center_boxes need select best");
      return;
    }
    require(decoding().layout == Layout::kRows && levels == 1,
            "select best needs layout rows and a single level");
    require(shortlisting().activation != Activation::kSoftmax, "select best takes no softmax");
    require(nms().grouping != Grouping::kOffsets || !nms().tiesByGroup,
            "select best takes no ordered_offsets");
    require(!centerBoxes || decoding().coding == Coding::kNone, "center_boxes needs coding none");
  }

  Select selection() const { return choose<Select>("select", select, {"pairs", "rows", "best"}); }
  bool takesBest() const { return selection() == Select::kBest; }
  int firstScore() const { return packed ? 4 + objectness : 0; }

  int64_t backgroundColumn(int64_t classes) const {
    const auto kind = choose<Background>("background", background, {"none", "first", "last"});
    if (kind == Background::kNone) return -1;
    return kind == Background::kFirst || classes == 0 ? 0 : classes - 1;
  }

  Shortlisting classShortlisting() const {
    Shortlisting settings = shortlisting();
    settings.wholeRows = selection() == Select::kRows;
    settings.scoreTestFirst = !settings.wholeRows;
    if (takesBest()) settings.activation = Activation::kNone;  // it is the RawHead's
    return settings;
  }

  GroupedNms classNms() const {
    GroupedNms settings = nms();
    if (takesBest()) settings.tiesByGroup = false;
    return settings;
  }

  void signature(Signature& signature) const override {
    if (packed || !columns.empty()) {
      signature.input("head", kFloats, 3);
      inputsAfterDeltas(signature);
    } else {
      headInputs(signature);
    }
    if (countInput) signature.input("count", kInt32);
    signature.output("boxes", kFloat32);
    signature.output("scores", kFloat32);
    signature.output("labels", kInt32);
    signature.output("rows", kInt32);
    signature.output("count", kInt32);
    if (classes) signature.output("extras", kFloat32);
  }

  Shapes outputShapes(const ShapeCall& call) const override {
    const Dim images = call.in[0][0], slots = plainNms.slots;
    const Shape list{images, slots};
    Shapes shapes{Shape{images, slots, 4}, list, list, list, Shape{images}};
    if (classes)
      shapes.push_back({images, slots, call.in[0][transposed ? 1 : 2] - firstScore() - classes});
    return shapes;
  }

  size_t workspaceSize(const Call& call) const override {
    Head head = measure(takesBest() ? reduced(call) : unpacked(call));
    head.packedWidth = packedWidth(call);
    head.shared.rowCounts.given = countInput;
    if (takesBest()) return detectBestWorkspaceBytes(head, classShortlisting(), classNms());
    head.background = backgroundColumn(head.classes);
    return detectWorkspaceBytes(head, classShortlisting(), classNms());
  }

  void run(const Call& call) const override {
    const Detections out{call.out[0].as<float>(), call.out[1].as<float>(),
                         call.out[4].as<int32_t>(), call.out[2].as<int32_t>(),
                         call.out[3].as<int32_t>()};
    if (takesBest())
      return detectBest(rawHead(call), bindCounted(reduced(call)), classShortlisting(), classNms(),
                        out, classes ? call.out[5].as<float>() : nullptr, call.workspace,
                        call.stream);
    Head head = bindCounted(unpacked(call));
    head.packedWidth = packedWidth(call);
    require(columns.empty() || head.packedWidth >= int64_t{columns[0]} + columns[1], "a row has ",
            head.packedWidth, " values, which are fewer than columns asks for");
    head.background = backgroundColumn(head.classes);
    const int64_t groups = head.deltaGroups, foreground = head.classes - (head.background >= 0);
    require(groups == 1 || groups == head.classes || groups == foreground, "a row has deltas for ",
            groups, " boxes, which fits neither one box nor its ", head.classes, " scores");
    detect(head, classShortlisting(), classNms(), out, call.workspace, call.stream);
  }

  Head bindCounted(const Call& call) const {
    Head head = bind(call);
    if (countInput) head.shared.rowCounts = rowCountsOf(call.in.back(), head.images);
    return head;
  }

  int64_t packedWidth(const Call& call) const { return columns.empty() ? 0 : call.in[0].dim32(2); }

  // The call with scores and deltas in place of a tensor that holds both.
  Call unpacked(Call call) const {
    if (columns.empty()) return call;
    const Tensor both = call.in[0];
    const auto part = [&](int64_t first, int64_t count) {
      char* const data = both.data ? both.as<char>() + first * both.elementSize() : nullptr;
      return Tensor{{3, {both.dim(0), both.dim(1), count}}, both.type, data};
    };
    call.in[0] = part(0, columns[0]);
    call.in.insert(call.in.begin(), part(columns[0], columns[1]));
    return call;
  }

  // The call with one score and one box a row in place of the raw head.
  Call reduced(const Call& call) const {
    const int64_t images = call.in[0].dim(0), rows = call.in[0].dim(transposed ? 2 : 1);
    Call plain{{{{3, {images, rows, 1}}, DataType::Float32, nullptr},
                {{3, {images, rows, 4}}, DataType::Float32, nullptr}},
               call.out};
    plain.in.insert(plain.in.end(), call.in.begin() + (packed ? 1 : 2), call.in.end());
    return plain;
  }

  RawHead rawHead(const Call& call) const {
    const Tensor& first = call.in[0];
    const Columns all = columnsOf(first, transposed);
    const int64_t given = int64_t{all.count} - firstScore(), scores = classes ? classes : given;
    const int64_t skipped = backgroundColumn(1) >= 0;
    require(scores > skipped && scores <= given, "a row has ", all.count,
            " values, which leaves too few for the class scores");
    RawHead raw;
    raw.images = first.dim32(0);
    raw.rows = first.dim32(transposed ? 2 : 1);
    if (!packed) call.in[1].expect("deltas", {raw.images, raw.rows, 4});
    raw.boxes = packed ? all.part(0, 4) : columnsOf(call.in[1], false);
    raw.objectness = all.part(4, objectness);
    raw.firstLabel = backgroundColumn(scores) == 0;
    raw.scores = all.part(firstScore() + raw.firstLabel, scores - skipped);
    raw.extras = all.part(firstScore() + scores, given - scores);
    raw.activation = shortlisting().activation;
    raw.half = first.isHalf();
    raw.centerBoxes = centerBoxes;
    return raw;
  }
};

REGISTER_OP(BoxDetections);

}  // namespace
}  // namespace onnx2trt_plugins
