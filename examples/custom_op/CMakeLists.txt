cmake_minimum_required(VERSION 3.24)
project(scaled_clip LANGUAGES CXX)
include(../../plugin_src/base/base.cmake)
add_plugin_library(scaled_clip scaled_clip.cu)
