// Presents an Op to TensorRT as an IPluginV3 creator.
#pragma once

#include "base/op.h"

namespace onnx2trt_plugins {

// Raise this when a field changes its meaning, so that older engines are refused.
constexpr int kFormatVersion = 1;

class OpCreator final : public trt::Creator {
 public:
  OpCreator(char const* name, OpFactory factory);

  trt::Plugin* createPlugin(char const*, trt::FieldCollection const*, trt::Phase) noexcept override;
  trt::FieldCollection const* getFieldNames() noexcept override { return &collection_; }
  char const* getPluginName() const noexcept override { return name_; }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }

 private:
  char const* name_;
  OpFactory factory_;
  std::vector<trt::Field> fields_;
  trt::FieldCollection collection_;
};

}  // namespace onnx2trt_plugins
