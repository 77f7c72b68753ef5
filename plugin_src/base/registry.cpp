// The two ways in which TensorRT learns of our ops: it loads the library and calls getCreators,
// or somebody else loads the library, which then registers them itself.
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "base/boundary.h"
#include "base/plugin.h"

namespace onnx2trt_plugins {
namespace {

// Never destroyed: TensorRT may still use its creators while the process exits.
std::vector<trt::Creator*>& creators() {
  static auto* list = new std::vector<trt::Creator*>;
  return *list;
}

bool isTensorRt(std::string_view path) {
  path.remove_prefix(path.rfind('/') + 1);
  for (std::string_view name : {"libnvinfer.so", "libnvinfer_lean.so", "libtensorrt_rtx.so"}) {
    if (path.substr(0, name.size()) == name) return true;
  }
  return false;
}

// When TensorRT is the loader it registers the creators next, and fails if they are there already.
bool loadedByTensorRt() {
  void* frames[32];
  return std::any_of(frames, frames + backtrace(frames, std::size(frames)), [](void* frame) {
    Dl_info info;
    return dladdr(frame, &info) && info.dli_fname && isTensorRt(info.dli_fname);
  });
}

// By name, because Python loads TensorRT without making its symbols global.
std::vector<std::string> loadedRuntimes() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* found) {
        if (isTensorRt(object->dlpi_name)) {
          static_cast<std::vector<std::string>*>(found)->push_back(object->dlpi_name);
        }
        return 0;
      },
      &paths);
  return paths;
}

// Polygraphy opens plugin libraries before it imports TensorRT. So load TensorRT, as a library
// that is linked to it would: from the wheels beside our own, or else from the loader's path.
void loadRuntimes() {
  Dl_info self;
  std::string const path =
      dladdr(reinterpret_cast<void*>(&loadRuntimes), &self) ? self.dli_fname : "";
  size_t const package = path.rfind("/onnx2trt_plugins/lib/");
  auto const load = [&](char const* wheel, char const* name) {
    std::string const installed = path.substr(0, package) + wheel + name;
    return (package != path.npos && dlopen(installed.c_str(), RTLD_LAZY)) ||
           dlopen(name, RTLD_LAZY);
  };
  if (!load("/tensorrt_libs/", "libnvinfer.so.11")) load("/tensorrt_libs/", "libnvinfer.so.10");
  if (!load("/tensorrt_rtx_libs/", "libtensorrt_rtx.so.1")) {
    dlopen("libtensorrt_rtx.so", RTLD_LAZY);  // the link that its parser needs
  }
}

std::vector<std::string> runtimesToRegisterWith() {
  if (loadedByTensorRt()) return {};
  if (loadedRuntimes().empty()) loadRuntimes();
  return loadedRuntimes();
}

void registerWith(std::string const& path, trt::Creator& creator) {
  void* runtime = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!runtime) return;
  auto const getVersion = reinterpret_cast<int32_t (*)()>(dlsym(runtime, "getInferLibVersion"));
  auto const getRegistry = reinterpret_cast<void* (*)()>(dlsym(runtime, "getPluginRegistry"));
  require(getVersion && getRegistry && trt::registryIsKnown(getVersion()),
          "cannot register itself with this version of ", path,
          "; load the library with IPluginRegistry::loadLibrary");
  void* registry = getRegistry();
  auto const* slots = *static_cast<trt::RegisterCreator const**>(registry);
  slots[trt::registerCreatorSlot(getVersion())](registry, creator, creator.getPluginNamespace());
}

}  // namespace

bool registerOp(char const* name, OpFactory factory) {
  return guarded(name, false, [&] {
    creators().push_back(new OpCreator(name, factory));
    static auto const runtimes = runtimesToRegisterWith();
    for (auto const& path : runtimes) registerWith(path, *creators().back());
    return true;
  });
}

ONNX2TRT_EXPORT trt::Creator* const* getCreators(int32_t& count) noexcept {
  count = static_cast<int32_t>(creators().size());
  return creators().data();
}

ONNX2TRT_EXPORT void setLoggerFinder(void*) noexcept {}

}  // namespace onnx2trt_plugins
