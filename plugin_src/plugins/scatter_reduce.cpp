#include "kernels/scatter/scatter_reduce.h"

#include "base/op.h"

namespace onnx2trt_plugins {
namespace {

ScatterElement elementOf(DataType type) {
  switch (type) {
    case DataType::Float16: return ScatterElement::kFloat16;
    case DataType::BFloat16: return ScatterElement::kBFloat16;
    case DataType::Int32: return ScatterElement::kInt32;
    case DataType::Int64: return ScatterElement::kInt64;
    default: return ScatterElement::kFloat32;
  }
}

struct ScatterReduce : Op {
  std::string reduction = "add";
  bool nd = false, countInput = false, countsData = false;
  int axis = 0, outerAxes = 0, countAxis = 0;

  void fields(Fields& fields) override {
    fields.optional("reduction", reduction);
    fields.optional("nd", nd);
    fields.optional("axis", axis);
    fields.optional("outer_axes", outerAxes);
    fields.optional("count_input", countInput);
    fields.optional("count_axis", countAxis);
    fields.optional("counts_data", countsData);
  }

  Reduction chosenReduction() const {
    return choose<Reduction>("reduction", reduction, {"add", "mul", "min", "max"});
  }

  void check() const override {
    chosenReduction();
    for (const int each : {axis, outerAxes, countAxis}) {
      require(each >= 0 && each < kMaxRank, "axis, outer_axes and count_axis must be from 0 to 7");
    }
    require(!nd || (axis == 0 && outerAxes == 0), "nd takes no axis or outer_axes");
    require(countInput || !countsData, "counts_data needs count_input");
  }

  void signature(Signature& signature) const override {
    signature.input("data", kFloats | kBFloat16 | kInt32 | kInt64);
    signature.input("indices", kInt32 | kInt64);
    signature.input("updates", sameAs(0));
    if (countInput) signature.input("count", kInt32);
    signature.output("output", sameAs(0));
  }

  Shapes outputShapes(const ShapeCall& call) const override { return {call.in[0]}; }

  // The axes that the indices have in common with the updates.
  int listAxes(const Call& call) const { return call.in[1].rank() - nd; }
  // The axes of the data that a target has coordinates on.
  int targetAxes(const Call& call) const { return nd ? call.in[1].dim32(-1) : listAxes(call); }

  ScatterArgs measure(const Call& call) const {
    const Tensor &data = call.in[0], &indices = call.in[1];
    const int inner = outerAxes + std::min(targetAxes(call), kMaxRank + 1);
    require(inner <= data.rank(), "the indices are for more axes than the data has");
    return {chosenReduction(),
            elementOf(data.type),
            data.data,
            call.in[2].data,
            call.out[0].data,
            data.size(0, outerAxes),
            toInt(data.size(inner), "the size of an update"),
            toInt(data.size(outerAxes, inner), "the number of targets"),
            toInt(indices.size(0, listAxes(call)), "the number of indices"),
            {}};
  }

  ScatterIndices describeIndices(const Call& call) const {
    const Tensor &data = call.in[0], &indices = call.in[1];
    ScatterIndices described{};
    described.values = indices.data;
    described.int64 = indices.type == DataType::Int64;
    described.rank = targetAxes(call);
    described.axis = nd ? -1 : checkedAxis(axis, described.rank);
    for (int i = 0; i < described.rank; ++i) {
      described.targetShape[i] = data.dim32(outerAxes + i);
      if (!nd) described.updateShape[i] = indices.dim32(i);
    }
    if (!countInput) return described;
    require(call.in[3].size() == 1, "count must have one element");
    described.count = call.in[3].as<const int32_t>();
    described.countSize = indices.dim32(checkedAxis(countAxis, listAxes(call)));
    described.countStride =
        toInt(indices.size(countAxis + 1, listAxes(call)), "a slice of the indices");
    described.countsTargets = countsData;
    return described;
  }

  size_t workspaceSize(const Call& call) const override {
    return scatterWorkspaceBytes(measure(call));
  }

  void run(const Call& call) const override {
    ScatterArgs args = measure(call);
    args.indices = describeIndices(call);
    const Tensor& data = call.in[0];
    std::vector<int64_t> shape(data.dims.d, data.dims.d + outerAxes);
    for (int i = 0; i < listAxes(call); ++i) shape.push_back(call.in[1].dim(i));
    for (int i = outerAxes + targetAxes(call); i < data.rank(); ++i) shape.push_back(data.dim(i));
    call.in[2].expect("updates", shape);
    scatterReduce(args, call.workspace, call.stream);
  }
};

REGISTER_OP(ScatterReduce);

}  // namespace
}  // namespace onnx2trt_plugins
