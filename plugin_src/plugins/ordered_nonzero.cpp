#include <algorithm>

#include "base/op.h"
#include "kernels/nonzero.h"

namespace onnx2trt_plugins {
namespace {

struct OrderedNonZero : Op {
  bool transposed = false, int32Indices = false, padded = false;
  int typicalSize = 0;

  void fields(Fields& fields) override {
    fields.optional("transposed", transposed);
    fields.optional("int32_indices", int32Indices);
    fields.optional("padded", padded);
    fields.optional("typical_size", typicalSize);
  }

  void signature(Signature& signature) const override {
    signature.input("x", kAnyType | kFloat8);
    signature.output("indices", int32Indices ? kInt32 : kInt64);
    signature.output("count", kInt32);
  }

  Shapes outputShapes(ShapeCall const& call) const override {
    Dim const elements = call.in[0].volume(), rank = std::max(call.in[0].rank(), 1);
    if (auto const known = elements.known()) toInt(*known, "the number of elements");
    Dim const slots = padded ? elements : call.sizeTensor(1, typicalSize, elements);
    return {transposed ? Shape{slots, rank} : Shape{rank, slots}, Shape{}};
  }

  size_t workspaceSize(Call const& call) const override {
    return nonZeroWorkspaceBytes(toInt(call.in[0].size(), "the number of elements"));
  }

  void run(Call const& call) const override {
    Tensor const& x = call.in[0];
    toInt(x.size(), "the number of elements");
    NonZeroProblem problem{};
    problem.input = x.data;
    problem.elementBytes = x.elementSize();
    problem.floating = (kFloats | kBFloat16 | kFloat8).mask & only(x.type).mask;
    problem.rank = std::max(x.rank(), 1);
    problem.shape[0] = 1;
    std::copy_n(x.dims.d, x.rank(), problem.shape);
    problem.transposed = transposed;
    problem.int32Indices = int32Indices;
    problem.padded = padded;
    problem.indices = call.out[0].data;
    problem.count = call.out[1].as<int32_t>();
    checkCuda(nonZero(problem, call.workspace, call.stream));
  }
};

REGISTER_OP(OrderedNonZero);

}  // namespace
}  // namespace onnx2trt_plugins
