// A stable sort by target lists each target's updates in their own order, and a thread then folds
// them into 16 bytes of the data, with no atomics. So that no thread is left with a million, long
// lists first get a tree of partial results: a tile of level n stands for kFanIn^n sorted updates.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <type_traits>

#include "base/workspace.h"
#include "kernels/chunks.cuh"
#include "kernels/divisor.cuh"
#include "kernels/launch.cuh"
#include "kernels/scatter/scatter_reduce.h"
#include "kernels/scatter/sorted_lists.cuh"

namespace onnx2trt_plugins {
namespace {

// Few enough that atomics end sooner than a sort would, even if all meet in one place (heuristic).
constexpr int64_t kFewAtomics = 1 << 15;
// A list of up to this many is folded one by one, and so rounds as ONNX Runtime's does.
constexpr uint32_t kLongestInOrder = 512;
// A thread folds under 2 * kFanIn items of each level. Each level costs a launch.
constexpr int kFanInBits = 6, kFanIn = 1 << kFanInBits;
constexpr int kMaxLevels = 30 / kFanInBits;

struct Scratch : SortScratch {
  int levels = 0;
  void* partials[kMaxLevels] = {};

  Scratch(Workspace& workspace, const ScatterArgs& args) : SortScratch(workspace, args) {
    // A partial product can overflow where the running one, having met a zero, does not.
    const bool integers =
        args.element == ScatterElement::kInt32 || args.element == ScatterElement::kInt64;
    if (args.rows <= int(kLongestInOrder) || (args.reduction == Reduction::kMul && !integers))
      return;
    for (int64_t tiles = args.rows / kFanIn; tiles > 0; tiles /= kFanIn) {
      // An element of a Partial takes at most 8 bytes.
      partials[levels++] = workspace.take<int64_t>(args.outer * tiles * args.width);
    }
  }
};

template <typename T, int Size>
struct alignas(sizeof(T) * Size) Vector {
  T values[Size];
};

// Size neighbouring elements of a target, so far. Half precision is rounded once, at the end.
template <typename T, int Size>
struct Partial {
  static constexpr bool kFloat = !std::is_integral_v<T>;
  using Value = std::conditional_t<kFloat, float, T>;
  // A minimum or maximum is ONNX Runtime's: a NaN replaces what came before, and the next update
  // replaces the NaN. So a partial result that has met one replaces what came before too.
  struct Float {
    float value;
    bool metNan;
  };
  struct Integer {
    T value;
  };
  using Element = std::conditional_t<kFloat, Float, Integer>;
  static_assert(sizeof(Element) <= sizeof(int64_t));

  Element elements[Size];

  Partial() = default;
  __device__ explicit Partial(const Vector<T, Size>& vector) {
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      elements[i].value = Value(vector.values[i]);
      if constexpr (kFloat) elements[i].metNan = isnan(elements[i].value);
    }
  }

  // `Item` is a Vector of updates or a Partial.
  template <Reduction kReduction, typename Item>
  __device__ void append(const Item& item) {
    const Partial later(item);
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      Element& a = elements[i];
      const Element& b = later.elements[i];
      if constexpr (kReduction == Reduction::kMin || kReduction == Reduction::kMax) {
        bool stays = kReduction == Reduction::kMin ? a.value < b.value : a.value > b.value;
        if constexpr (kFloat) {
          stays &= !b.metNan;
          a.metNan |= b.metNan;
        }
        a.value = stays ? a.value : b.value;
      } else if constexpr (kFloat) {
        a.value = kReduction == Reduction::kAdd ? a.value + b.value : a.value * b.value;
      } else {
        const std::make_unsigned_t<T> x = a.value, y = b.value;  // these wrap around
        a.value = kReduction == Reduction::kAdd ? x + y : x * y;
      }
    }
  }

  __device__ Vector<T, Size> rounded() const {
    Vector<T, Size> vector;
#pragma unroll
    for (int i = 0; i < Size; ++i) vector.values[i] = T(elements[i].value);
    return vector;
  }
};

// A thread's place in a grid over [outer, items, columns].
struct Site {
  uint64_t outer, column;
  uint32_t item;
};

// The tensors as columns of vectors.
template <typename T, int Size, Reduction kReduction>
struct Folder {
  using Row = Vector<T, Size>;
  using Result = Partial<T, Size>;
  // Loads of a thread. Measured on an H100: eight chunks are 3% slower than four, and single
  // elements differ by under 12% either way between 4 and 16.
  static constexpr int kInFlight = Size == 1 ? 16 : 4;

  const Row* data;
  const Row* updates;
  Row* output;
  Lists lists;
  Divisor<uint64_t> columns;
  uint64_t outer;
  uint32_t targets, rows;
  int levels;
  Result* partials[kMaxLevels];

  __device__ Site site(uint64_t thread, const Divisor<uint64_t>& items) const {
    const uint64_t line = columns.divide(thread), slice = items.divide(line);
    return {slice, thread - line * columns.value, uint32_t(line - slice * items.value)};
  }

  __device__ Row update(const Site& site, uint32_t row) const {
    return updates[(site.outer * rows + row) * columns.value + site.column];
  }

  __device__ Result& partial(const Site& site, int level, uint32_t tile) const {
    const uint32_t tiles = rows >> level * kFanInBits;
    return partials[level - 1][(site.outer * tiles + tile) * columns.value + site.column];
  }

  // Appends the sorted updates, or the tiles of a level, from `begin` to `end`.
  __device__ void fold(Result& result, const Site& site, int level, uint32_t begin,
                       uint32_t end) const {
    if (level > 0) {
#pragma unroll 4
      for (uint32_t tile = begin; tile < end; ++tile) {
        result.template append<kReduction>(partial(site, level, tile));
      }
      return;
    }
    // Each step loads the numbers of the next step's rows, so it waits for memory only once.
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
        if (at + i < end) result.template append<kReduction>(loaded[i]);
      }
    }
  }
};

// Folds each tile of the level that lies wholly inside a long list.
template <typename Folder>
__global__ void __launch_bounds__(kThreads)
    foldTiles(const __grid_constant__ Folder folder, int level, Divisor<uint64_t> tiles) {
  const Site site = folder.site(uint64_t{blockIdx.x} * kThreads + threadIdx.x, tiles);
  triggerDependentLaunch();
  waitForPreviousKernel();
  if (site.outer >= folder.outer) return;
  const uint32_t size = 1u << level * kFanInBits, start = site.item * size;
  const uint32_t key = folder.lists.keys[start];
  if (key != folder.lists.keys[start + size - 1] || key == folder.targets) return;
  const uint2 span = folder.lists.spans[key];
  if (span.y - span.x <= kLongestInOrder) return;
  using Result = typename Folder::Result;
  const uint32_t first = site.item * kFanIn;
  Result result = level == 1 ? Result(folder.update(site, folder.lists.rows[first]))
                             : folder.partial(site, level - 1, first);
  folder.fold(result, site, level - 1, first + 1, first + kFanIn);
  folder.partial(site, level, site.item) = result;
}

template <typename Folder>
__global__ void __launch_bounds__(kThreads)
    foldLists(const __grid_constant__ Folder folder, Divisor<uint64_t> targets) {
  const uint64_t thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const Site site = folder.site(thread, targets);
  waitForPreviousKernel();
  if (site.outer >= folder.outer) return;
  const uint2 span = folder.lists.spans[site.item];
  const typename Folder::Row data = folder.data[thread];
  typename Folder::Result result(data);
  const int levels = span.y - span.x > kLongestInOrder ? folder.levels : 0;
  // Takes the largest tiles that start here and fit, up to where a larger one could start.
  for (uint32_t at = span.x; at < span.y;) {
    const int aligned = __clz(__brev(at)), fitting = 31 - __clz(span.y - at);
    const int level = min(min(aligned, fitting) / kFanInBits, levels), bits = level * kFanInBits;
    const uint32_t begin = at >> bits;
    const uint32_t end = min(span.y >> bits, level < levels ? (begin | (kFanIn - 1)) + 1 : ~0u);
    folder.fold(result, site, level, begin, end);
    at = end << bits;
  }
  folder.output[thread] = span.x == span.y ? data : result.rounded();
}

// Sums, minima and maxima of integers are the same in any order. The output holds the data.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    reduceAtomically(const __grid_constant__ ScatterArgs args) {
  using Signed = std::conditional_t<sizeof(T) == 4, int, long long>;
  using Unsigned = std::make_unsigned_t<Signed>;
  const uint32_t i = blockIdx.x * kThreads + threadIdx.x, width = args.width;
  const uint32_t line = i / width, outer = line / args.rows;
  if (outer >= args.outer) return;
  const uint32_t target = targetOf(args.indices, line % args.rows, args.targets);
  if (target == args.targets) return;
  const Signed update = static_cast<const Signed*>(args.updates)[i];
  Signed* const to = static_cast<Signed*>(args.output) +
                     ((size_t{outer} * args.targets + target) * width + i % width);
  switch (args.reduction) {
    case Reduction::kMin: atomicMin(to, update); break;
    case Reduction::kMax: atomicMax(to, update); break;
    default: atomicAdd(reinterpret_cast<Unsigned*>(to), Unsigned(update));
  }
}

template <typename T, int Size, Reduction kReduction>
void launchFolds(const ScatterArgs& args, const Scratch& scratch, const Lists& lists,
                 cudaStream_t stream) {
  using F = Folder<T, Size, kReduction>;
  const int64_t columns = args.width / Size;
  F folder{static_cast<const typename F::Row*>(args.data),
           static_cast<const typename F::Row*>(args.updates),
           static_cast<typename F::Row*>(args.output),
           lists,
           Divisor<uint64_t>(columns),
           uint64_t(args.outer),
           uint32_t(args.targets),
           uint32_t(args.rows),
           scratch.levels};
  for (int level = 1; level <= scratch.levels; ++level) {
    const int64_t tiles = args.rows >> level * kFanInBits;
    folder.partials[level - 1] = static_cast<typename F::Result*>(scratch.partials[level - 1]);
    launchDependent(foldTiles<F>, blocksFor(args.outer * tiles * columns), kThreads, 0, stream,
                    folder, level, Divisor<uint64_t>(tiles));
  }
  launchDependent(foldLists<F>, blocksFor(args.outer * args.targets * columns), kThreads, 0, stream,
                  folder, Divisor<uint64_t>(args.targets));
}

template <typename T, int Size>
auto foldsOf(Reduction reduction) {
  switch (reduction) {
    case Reduction::kAdd: return launchFolds<T, Size, Reduction::kAdd>;
    case Reduction::kMul: return launchFolds<T, Size, Reduction::kMul>;
    case Reduction::kMin: return launchFolds<T, Size, Reduction::kMin>;
    default: return launchFolds<T, Size, Reduction::kMax>;
  }
}

template <typename T>
void scatterAs(const ScatterArgs& args, void* memory, cudaStream_t stream) {
  const size_t bytes = args.outer * args.targets * args.width * sizeof(T);
  if (bytes == 0) return;
  const auto copyData = [&] {
    checkCuda(cudaMemcpyAsync(args.output, args.data, bytes, cudaMemcpyDeviceToDevice, stream));
  };
  if (args.rows == 0) return copyData();
  if constexpr (std::is_integral_v<T>) {
    const int64_t updates = args.outer * args.rows * args.width;
    if (args.reduction != Reduction::kMul && updates <= kFewAtomics) {
      copyData();
      reduceAtomically<T><<<blocksFor(updates), kThreads, 0, stream>>>(args);
      return;
    }
  }
  Workspace workspace(memory);
  Scratch scratch(workspace, args);
  const Lists lists = sortUpdates(args, scratch, stream);
  constexpr int kPerChunk = kChunkBytes / sizeof(T);
  const bool chunks =
      args.width % kPerChunk == 0 &&
      (misalignment(args.data) | misalignment(args.updates) | misalignment(args.output)) == 0;
  const auto folds = chunks ? foldsOf<T, kPerChunk>(args.reduction) : foldsOf<T, 1>(args.reduction);
  folds(args, scratch, lists, stream);
}

}  // namespace

size_t scatterWorkspaceBytes(const ScatterArgs& args) { return workspaceBytes<Scratch>(args); }

void scatterReduce(const ScatterArgs& args, void* workspace, cudaStream_t stream) {
  switch (args.element) {
    case ScatterElement::kFloat32: return scatterAs<float>(args, workspace, stream);
    case ScatterElement::kFloat16: return scatterAs<__half>(args, workspace, stream);
    case ScatterElement::kBFloat16: return scatterAs<__nv_bfloat16>(args, workspace, stream);
    case ScatterElement::kInt32: return scatterAs<int32_t>(args, workspace, stream);
    case ScatterElement::kInt64: return scatterAs<int64_t>(args, workspace, stream);
  }
}

}  // namespace onnx2trt_plugins
