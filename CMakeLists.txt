cmake_minimum_required(VERSION 3.24)
project(onnx2trt_plugins LANGUAGES CXX)
include(plugin_src/base/base.cmake)

set(ONLY "" CACHE STRING "Build only the plugin and kernel files whose paths match this regex")

file(GLOB_RECURSE ops CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}"
  plugin_src/plugins/*.cpp plugin_src/plugins/*.cu plugin_src/kernels/*.cpp plugin_src/kernels/*.cu)
if(ONLY)
  list(FILTER ops INCLUDE REGEX "^plugin_src/[a-z]+/.*(${ONLY})")
endif()
file(GLOB host CONFIGURE_DEPENDS plugin_src/host/*.cpp plugin_src/host/*.cu)
add_plugin_library(onnx2trt_plugins ${ops} ${host})

file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX REPLACE "version = \"(.*)\"" "\\1" version "${version}")
set_target_properties(onnx2trt_plugins PROPERTIES OUTPUT_NAME "onnx2trt_plugins-${version}")
install(TARGETS onnx2trt_plugins DESTINATION onnx2trt_plugins/lib)
