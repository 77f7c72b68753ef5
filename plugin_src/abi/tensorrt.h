// The part of TensorRT's binary interface that a plugin needs, for TensorRT 10, 11 and RTX.
// Only sizes, offsets, enum values and the order of virtual functions matter; `make abi-check`
// checks each of them against an SDK's headers.
#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;

namespace onnx2trt_plugins::trt {

constexpr int kMaxRank = 8;

enum class DataType : int32_t {
  Float32 = 0,
  Float16 = 1,
  Int8 = 2,
  Int32 = 3,
  Bool = 4,
  UInt8 = 5,
  Float8 = 6,
  BFloat16 = 7,
  Int64 = 8,
};
enum class FieldType : int32_t {
  Float32 = 1,
  Float64 = 2,
  Int32 = 5,
  Char = 6,
  Unknown = 8,
  Int64 = 10,
};
enum class Operation : int32_t { Sum, Product, Max, Min, Sub, Equal, Less, FloorDiv, CeilDiv };
enum class Format : int32_t { Linear = 0 };
enum class Phase : int32_t { Build, Runtime };
enum class CapabilityType : int32_t { Core, Build, Runtime };
enum class Language : int32_t { Cpp = 0 };

struct Dims {
  int32_t rank;
  int64_t d[kMaxRank];
};

struct TensorDesc {
  Dims dims;
  DataType type;
  Format format;
  float scale;
};

struct DynamicTensorDesc {
  TensorDesc desc;
  Dims min, max, opt;
};

struct Field {
  const char* name;
  const void* data;
  FieldType type;
  int32_t length;
};

struct FieldCollection {
  int32_t count;
  const Field* fields;
};

struct InterfaceInfo {
  const char* kind;
  int32_t major, minor;
};

// TensorRT hands out its own objects as a shell around the implementation that has the methods.
template <typename Implementation>
struct Shell {
  virtual ~Shell() = default;
  Implementation* impl = nullptr;
};

struct ExprImpl {
  virtual ~ExprImpl() = default;
  virtual bool isConstant() const = 0;
  virtual int64_t getConstantValue() const = 0;
  virtual bool isSizeTensor() const = 0;
};
using Expr = Shell<ExprImpl>;

struct ExprBuilderImpl {
  virtual ~ExprBuilderImpl() = default;
  virtual const Expr* constant(int64_t value) = 0;
  virtual const Expr* operation(Operation, const Expr& left, const Expr& right) = 0;
  virtual const Expr* declareSizeTensor(int32_t output, const Expr& opt, const Expr& upper) = 0;
};
using ExprBuilder = Shell<ExprBuilderImpl>;

struct DimsExprs {
  int32_t rank;
  const Expr* d[kMaxRank];
};

struct Versioned {
  virtual Language getAPILanguage() const noexcept { return Language::Cpp; }
  virtual InterfaceInfo getInterfaceInfo() const noexcept = 0;
  virtual ~Versioned() = default;
};

struct Capability : Versioned {};

struct Plugin : Versioned {
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN", 1, 0}; }
  virtual Capability* getCapabilityInterface(CapabilityType) noexcept = 0;
  virtual Plugin* clone() noexcept = 0;
};

struct Core : Capability {
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_CORE", 1, 0}; }
  virtual const char* getPluginName() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const char* getPluginNamespace() const noexcept = 0;
};

struct Build : Capability {
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_BUILD", 1, 0}; }
  virtual int32_t configurePlugin(const DynamicTensorDesc* in, int32_t inputs,
                                  const DynamicTensorDesc* out, int32_t outputs) noexcept = 0;
  virtual int32_t getOutputDataTypes(DataType* out, int32_t outputs, const DataType* in,
                                     int32_t inputs) const noexcept = 0;
  virtual int32_t getOutputShapes(const DimsExprs* in, int32_t inputs, const DimsExprs* shapeIn,
                                  int32_t shapeInputs, DimsExprs* out, int32_t outputs,
                                  ExprBuilder&) noexcept = 0;
  virtual bool supportsFormatCombination(int32_t position, const DynamicTensorDesc* inOut,
                                         int32_t inputs, int32_t outputs) noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
  virtual size_t getWorkspaceSize(const DynamicTensorDesc* in, int32_t inputs,
                                  const DynamicTensorDesc* out, int32_t outputs) const noexcept = 0;
  virtual int32_t getValidTactics(int32_t*, int32_t) noexcept { return 0; }
  virtual int32_t getNbTactics() noexcept { return 0; }
  virtual const char* getTimingCacheID() noexcept { return nullptr; }
  virtual int32_t getFormatCombinationLimit() noexcept { return 100; }
  virtual const char* getMetadataString() noexcept { return nullptr; }
};

struct Runtime : Capability {
  InterfaceInfo getInterfaceInfo() const noexcept override {
    return {"PLUGIN_V3ONE_RUNTIME", 1, 0};
  }
  virtual int32_t setTactic(int32_t) noexcept { return 0; }
  virtual int32_t onShapeChange(const TensorDesc* in, int32_t inputs, const TensorDesc* out,
                                int32_t outputs) noexcept = 0;
  virtual int32_t enqueue(const TensorDesc* in, const TensorDesc* out, const void* const* inputs,
                          void* const* outputs, void* workspace, CUstream_st*) noexcept = 0;
  virtual Plugin* attachToContext(void* resourceContext) noexcept = 0;
  virtual const FieldCollection* getFieldsToSerialize() noexcept = 0;
};

struct Creator : Versioned {
  InterfaceInfo getInterfaceInfo() const noexcept override {
    return {"PLUGIN CREATOR_V3ONE", 1, 0};
  }
  virtual Plugin* createPlugin(const char* layer, const FieldCollection*, Phase) noexcept = 0;
  virtual const FieldCollection* getFieldNames() noexcept = 0;
  virtual const char* getPluginName() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const char* getPluginNamespace() const noexcept = 0;
};

// The registry's slots moved in 11.0, so its one method that we call is found by number.
// TensorRT numbers its versions from 100000 (10.0), TensorRT-RTX from 10000 (1.0).
using RegisterCreator = bool (*)(void* registry, Creator&, const char* pluginNamespace);
constexpr int registerCreatorSlot(int32_t version) { return version / 10000 == 10 ? 12 : 8; }
constexpr bool registryIsKnown(int32_t version) {
  return version / 10000 == 10 || version / 10000 == 11 || (version >= 10700 && version < 20000);
}

}  // namespace onnx2trt_plugins::trt
