cmake_minimum_required(VERSION 3.24)
project(onnx2trt_plugins LANGUAGES CXX)
include(plugin_src/base/base.cmake)

set(ONLY "" CACHE STRING "Build only the plugin and kernel files whose paths match this regex")
set(TENSORRT_INCLUDE_DIR "" CACHE PATH "The SDK headers for the abi_check target")

file(GLOB_RECURSE ops CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}"
  plugin_src/plugins/*.cpp plugin_src/plugins/*.cu plugin_src/kernels/*.cpp plugin_src/kernels/*.cu)
if(ONLY)
  list(FILTER ops INCLUDE REGEX "^plugin_src/[a-z]+/.*(${ONLY})")
endif()
file(GLOB host CONFIGURE_DEPENDS plugin_src/host/*.cpp plugin_src/host/*.cu)
set(cuda_sources ${ops} ${host})
set(cpp_sources ${ops} ${host})
list(FILTER cuda_sources INCLUDE REGEX "\\.cu$")
list(FILTER cpp_sources INCLUDE REGEX "\\.cpp$")

# Compiled once for both libraries.
add_library(kernels OBJECT ${cuda_sources})
compile_as_plugin(kernels)

add_plugin_library(onnx2trt_plugins ${cpp_sources} $<TARGET_OBJECTS:kernels>)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX REPLACE "version = \"(.*)\"" "\\1" version "${version}")
set_target_properties(onnx2trt_plugins PROPERTIES OUTPUT_NAME "onnx2trt_plugins-${version}")
install(TARGETS onnx2trt_plugins DESTINATION onnx2trt_plugins/lib)

# For the fuzzer.
add_plugin_library(onnx2trt_plugins_asan ${cpp_sources} $<TARGET_OBJECTS:kernels>)
set_target_properties(onnx2trt_plugins_asan PROPERTIES EXCLUDE_FROM_ALL ON)
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
target_compile_options(onnx2trt_plugins_asan PRIVATE ${sanitizers} -O0 -g1 -D_GLIBCXX_ASSERTIONS)
target_link_options(onnx2trt_plugins_asan PRIVATE ${sanitizers})

if(TENSORRT_INCLUDE_DIR)
  add_executable(abi_check EXCLUDE_FROM_ALL plugin_src/abi/check.cpp)
  compile_as_plugin(abi_check)
  target_include_directories(abi_check SYSTEM PRIVATE "${TENSORRT_INCLUDE_DIR}")
  target_compile_options(abi_check PRIVATE -fno-access-control -Wno-invalid-offsetof)
endif()
