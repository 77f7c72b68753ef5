// Attributes and inputs that several box ops share.
#pragma once

#include <initializer_list>
#include <string>

#include "base/op.h"
#include "kernels/boxes/box.h"

namespace onnx2trt_plugins {

// `words` are in the order of the enumeration.
template <typename Enumeration>
Enumeration choose(char const* field, std::string const& word,
                   std::initializer_list<char const*> words) {
  int position = 0;
  std::string known;
  for (char const* candidate : words) {
    if (word == candidate) return static_cast<Enumeration>(position);
    known += (position++ ? ", " : "") + std::string(candidate);
  }
  fail(field, " must be one of ", known, ", not '", word, "'");
}

inline Test chooseTest(char const* field, std::string const& word) {
  return choose<Test>(field, word, {"none", "ge", "gt", "not_lt", "not_le"});
}

inline void requireAtLeast(char const* field, int value, int least) {
  require(value >= least, field, " must be at least ", least, ", not ", value);
}

inline void requireIouThreshold(float value) {
  require(value >= 0 && value <= 1, "iou_threshold must be from 0 to 1, not ", value);
}

inline RowCounts rowCountsOf(Tensor const& count, int64_t images) {
  require(count.size() == 1 || count.size() == images,
          "count must have one element, or one for each of the ", images, " images");
  return {true, count.as<int32_t const>(), count.size() > 1};
}

}  // namespace onnx2trt_plugins
