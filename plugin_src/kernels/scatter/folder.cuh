// Folds a list of updates in its order. A tile of level n stands for kFanIn^n sorted updates.
#pragma once

#include <algorithm>

#include "kernels/chunks.cuh"
#include "kernels/divisor.cuh"
#include "kernels/scatter/partial.cuh"
#include "kernels/scatter/sorted_lists.cuh"

namespace onnx2trt_plugins {
namespace {

// A list of up to this many is folded one by one, and so rounds as ONNX Runtime's does.
constexpr uint32_t kLongestInOrder = 512;
// A thread folds under 2 * kFanIn items of each level. Each level costs a launch.
constexpr int kFanInBits = 6, kFanIn = 1 << kFanInBits;
constexpr int kMaxLevels = 30 / kFanInBits;

// Which elements of a row make one column, and who folds it.
enum class Column {
  kChunk,    // 16 aligned bytes, by a thread
  kElement,  // one, by a thread
  kStrided,  // four that lie a quarter of the row apart, by a thread
  kShared,   // one, by a warp
};

// A place in a grid over [outer, items, columns].
struct Site {
  uint64_t outer;
  uint32_t item, column;
};

template <typename T, Reduction kReduction, Column kColumn>
struct Folder {
  static constexpr bool kStrided = kColumn == Column::kStrided;
  static constexpr int kLanes = kColumn == Column::kShared ? 32 : 1;
  static constexpr int kUnchunked = kStrided ? 4 : 1;
  static constexpr int kSize = kColumn == Column::kChunk ? kChunkBytes / sizeof(T) : kUnchunked;
  // Loads of a thread. Measured on an H100: eight chunks are 3% slower than four, and single
  // elements differ by under 12% either way between 4 and 16.
  static constexpr int kInFlight = kColumn == Column::kElement ? 16 : 4;
  // Strided columns are 15% slower with three. 0 leaves it to the compiler.
  static constexpr int kBlocksPerSm = kStrided ? 4 : 0;

  template <typename U>
  struct alignas(kStrided ? sizeof(U) : std::min<size_t>(kSize * sizeof(U), kChunkBytes)) Vector {
    U values[kSize];
  };
  using Element = Partial<T, kReduction>;
  using Row = Vector<T>;
  using Result = Vector<Element>;
  static_assert(sizeof(Element) <= sizeof(int64_t));

  const T* data;
  const T* updates;
  T* output;
  Lists lists;
  Divisor<uint64_t> columns;
  uint64_t outer;
  uint32_t width, targets, rows;
  int levels;
  Element* partials[kMaxLevels];

  __device__ Site site(const Divisor<uint64_t>& items) const {
    const uint64_t index = (uint64_t{blockIdx.x} * kThreads + threadIdx.x) / kLanes;
    const uint64_t line = columns.divide(index), slice = items.divide(line);
    return {slice, uint32_t(line - slice * items.value), uint32_t(index - line * columns.value)};
  }

  // One of the `count` rows that each outer slice of a tensor has.
  template <typename U>
  __device__ U* rowOf(U* tensor, const Site& site, uint32_t count, uint32_t row) const {
    return tensor + site.outer * count * width + uint64_t{row} * width;
  }

  __device__ Element* tileOf(const Site& site, int level, uint32_t tile) const {
    return rowOf(partials[level - 1], site, rows >> level * kFanInBits, tile);
  }

  __device__ uint32_t elementOf(const Site& site, int i) const {
    return site.column + i * uint32_t(columns.value);
  }

  template <typename U>
  __device__ Vector<U> load(const U* row, const Site& site) const {
    if constexpr (kStrided) {
      // Elements past the end repeat the last, and are not stored.
      Vector<U> vector;
#pragma unroll
      for (int i = 0; i < kSize; ++i) vector.values[i] = row[min(elementOf(site, i), width - 1)];
      return vector;
    } else {
      return reinterpret_cast<const Vector<U>*>(row)[site.column];
    }
  }

  template <typename U>
  __device__ void store(U* row, const Site& site, const Vector<U>& vector) const {
    if constexpr (kStrided) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (elementOf(site, i) < width) row[elementOf(site, i)] = vector.values[i];
      }
    } else if (threadIdx.x % kLanes == 0) {
      reinterpret_cast<Vector<U>*>(row)[site.column] = vector;
    }
  }

  __device__ Row update(const Site& site, uint32_t row) const {
    return load(rowOf(updates, site, rows, row), site);
  }

  __device__ Result tile(const Site& site, int level, uint32_t tile) const {
    return load(tileOf(site, level, tile), site);
  }

  __device__ static Result widened(const Row& row) {
    Result result;
#pragma unroll
    for (int i = 0; i < kSize; ++i) result.values[i] = Element(row.values[i]);
    return result;
  }

  __device__ static Row rounded(const Result& result) {
    Row row;
#pragma unroll
    for (int i = 0; i < kSize; ++i) row.values[i] = T(result.values[i].value);
    return row;
  }

  __device__ static void append(Result& result, const Result& later) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) result.values[i].append(later.values[i]);
  }

  // Appends the sorted updates, or the tiles of a level, from `begin` to `end`.
  __device__ void fold(Result& result, const Site& site, int level, uint32_t begin,
                       uint32_t end) const {
    if constexpr (kLanes > 1) {
      const auto tiles = [&](uint32_t n) { return tile(site, level, n); };
      const auto sorted = [&](uint32_t n) { return widened(update(site, lists.rows[n])); };
      level > 0 ? foldAsWarp(result, begin, end, tiles) : foldAsWarp(result, begin, end, sorted);
    } else if (level > 0) {
#pragma unroll 4
      for (uint32_t n = begin; n < end; ++n) append(result, tile(site, level, n));
    } else {
      foldUpdates(result, site, begin, end);
    }
  }

  // Each step loads the numbers of the next step's rows, so it waits for memory only once.
  __device__ void foldUpdates(Result& result, const Site& site, uint32_t begin,
                              uint32_t end) const {
    uint32_t next[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) next[i] = begin + i < end ? lists.rows[begin + i] : 0;
#pragma unroll 1
    for (uint32_t at = begin; at < end; at += kInFlight) {
      Row loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i < end) loaded[i] = update(site, next[i]);
        if (at + kInFlight + i < end) next[i] = lists.rows[at + kInFlight + i];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i < end) append(result, widened(loaded[i]));
      }
    }
  }

  // The lanes load different items, and each appends them all.
  template <typename Item>
  __device__ static void foldAsWarp(Result& result, uint32_t begin, uint32_t end, Item item) {
#pragma unroll 1
    for (uint32_t at = begin; at < end; at += 32 * kInFlight) {
      Element loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        loaded[i] = item(min(at + 32 * i + threadIdx.x % 32, end - 1)).values[0];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int count = min(int(end - at) - 32 * i, 32);
#pragma unroll 8
        for (int lane = 0; lane < count; ++lane) result.values[0].append(loaded[i].ofLane(lane));
      }
    }
  }

  // Takes the largest tiles that start here and fit, up to where a larger one could start.
  __device__ void foldList(Result& result, const Site& site, uint2 span) const {
    const int top = span.y - span.x > kLongestInOrder ? levels : 0;
    for (uint32_t at = span.x; at < span.y;) {
      const int aligned = __clz(__brev(at)), fitting = 31 - __clz(span.y - at);
      const int level = min(min(aligned, fitting) / kFanInBits, top), bits = level * kFanInBits;
      const uint32_t begin = at >> bits;
      const uint32_t end = min(span.y >> bits, level < top ? (begin | (kFanIn - 1)) + 1 : ~0u);
      fold(result, site, level, begin, end);
      at = end << bits;
    }
  }
};

}  // namespace
}  // namespace onnx2trt_plugins
