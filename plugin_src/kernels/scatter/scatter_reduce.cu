// A stable sort by target lists each target's updates in their own order, and those are then folded
// into the data, with no atomics. So that no thread is left with a million, long lists first get a
// tree of partial results.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "base/workspace.h"
#include "kernels/chunks.cuh"
#include "kernels/divisor.cuh"
#include "kernels/launch.cuh"
#include "kernels/scatter/folder.cuh"
#include "kernels/scatter/scatter_reduce.h"
#include "kernels/scatter/sorted_lists.cuh"

namespace onnx2trt_plugins {
namespace {

// Few enough that atomics end sooner than a sort would, even if all meet in one place (heuristic).
constexpr int64_t kFewAtomics = 1 << 15;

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
      // A Partial takes at most 8 bytes.
      partials[levels++] = workspace.take<int64_t>(args.outer * tiles * args.width);
    }
  }
};

// Folds each tile of the level that lies wholly inside a long list.
template <typename Folder>
__global__ void __launch_bounds__(kThreads)
    foldTiles(const __grid_constant__ Folder folder, int level, Divisor<uint64_t> tiles) {
  const Site site = folder.site(tiles);
  triggerDependentLaunch();
  waitForPreviousKernel();
  if (site.outer >= folder.outer) return;
  const uint32_t size = 1u << level * kFanInBits, start = site.item * size;
  const uint32_t key = folder.lists.keys[start];
  if (key != folder.lists.keys[start + size - 1] || key == folder.targets) return;
  const uint2 span = folder.lists.spans[key];
  if (span.y - span.x <= kLongestInOrder) return;
  const uint32_t first = site.item * kFanIn;
  auto result = level == 1 ? Folder::widened(folder.update(site, folder.lists.rows[first]))
                           : folder.tile(site, level - 1, first);
  folder.fold(result, site, level - 1, first + 1, first + kFanIn);
  folder.store(folder.tileOf(site, level, site.item), site, result);
}

// The items are the targets. Where `sparse`, they are the sorted updates, of which the first of
// each list does the work, and the output already holds the data.
template <typename Folder>
__global__ void __launch_bounds__(kThreads, Folder::kBlocksPerSm)
    foldLists(const __grid_constant__ Folder folder, Divisor<uint64_t> items, bool sparse) {
  const Site site = folder.site(items);
  waitForPreviousKernel();
  if (site.outer >= folder.outer) return;
  const uint32_t target = sparse ? folder.lists.keys[site.item] : site.item;
  if (target == folder.targets) return;
  const uint2 span = folder.lists.spans[target];
  const auto data = folder.load(folder.rowOf(folder.data, site, folder.targets, target), site);
  if (sparse && span.x != site.item) return;
  auto result = Folder::widened(data);
  folder.foldList(result, site, span);
  folder.store(folder.rowOf(folder.output, site, folder.targets, target), site,
               span.x == span.y ? data : Folder::rounded(result));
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

// The limits in these three are about where the times cross on an H100.

// With few updates to a large tensor, a copy is faster than a thread for each target.
bool isSparse(const ScatterArgs& args) {
  return args.rows <= args.targets / 4 && args.outer * args.targets * args.width >= 1 << 21;
}

// A thread alone waits for memory after every few updates of a list. A warp loads many at once, but
// repeats the arithmetic in all lanes, so it needs a GPU that would otherwise be idle.
bool suitsWarps(const ScatterArgs& args) {
  return args.rows >= 16 && args.outer * args.targets * args.width <= 1 << 14;
}

// Very many short lists, with a thread for each element, keep too few bytes under way.
bool suitsStrides(const ScatterArgs& args) {
  return args.width >= 8 && args.rows / args.targets < 16 &&
         args.outer * args.targets * args.width >= 1 << 22;
}

template <typename T, Reduction kReduction, Column kColumn>
auto folderOf(const ScatterArgs& args, const Scratch& scratch, const Lists& lists) {
  using F = Folder<T, kReduction, kColumn>;
  F folder{static_cast<const T*>(args.data),
           static_cast<const T*>(args.updates),
           static_cast<T*>(args.output),
           lists,
           Divisor<uint64_t>(ceilDiv(args.width, F::kSize)),
           uint64_t(args.outer),
           uint32_t(args.width),
           uint32_t(args.targets),
           uint32_t(args.rows),
           scratch.levels};
  for (int i = 0; i < scratch.levels; ++i)
    folder.partials[i] = static_cast<typename F::Element*>(scratch.partials[i]);
  return folder;
}

template <typename Folder>
unsigned blocksFor(const Folder& folder, int64_t items) {
  return blocksFor(folder.outer * items * folder.columns.value * Folder::kLanes);
}

template <typename T, Reduction kReduction, Column kColumn>
void launchFoldLists(const ScatterArgs& args, const Scratch& scratch, const Lists& lists,
                     cudaStream_t stream) {
  const auto folder = folderOf<T, kReduction, kColumn>(args, scratch, lists);
  const int64_t items = isSparse(args) ? args.rows : args.targets;
  launchDependent(foldLists<Folder<T, kReduction, kColumn>>, blocksFor(folder, items), kThreads, 0,
                  stream, folder, Divisor<uint64_t>(items), isSparse(args));
}

template <typename T, Reduction kReduction, Column kColumn>
void launchFolds(const ScatterArgs& args, const Scratch& scratch, const Lists& lists,
                 cudaStream_t stream) {
  const auto folder = folderOf<T, kReduction, kColumn>(args, scratch, lists);
  for (int level = 1; level <= scratch.levels; ++level) {
    const int64_t tiles = args.rows >> level * kFanInBits;
    launchDependent(foldTiles<Folder<T, kReduction, kColumn>>, blocksFor(folder, tiles), kThreads,
                    0, stream, folder, level, Divisor<uint64_t>(tiles));
  }
  auto last = launchFoldLists<T, kReduction, kColumn>;
  if constexpr (kColumn == Column::kElement && sizeof(T) <= 4) {
    if (suitsStrides(args)) last = launchFoldLists<T, kReduction, Column::kStrided>;
  }
  if (suitsWarps(args)) last = launchFoldLists<T, kReduction, Column::kShared>;
  last(args, scratch, lists, stream);
}

template <typename T, Column kColumn>
auto foldsOf(Reduction reduction) {
  switch (reduction) {
    case Reduction::kAdd: return launchFolds<T, Reduction::kAdd, kColumn>;
    case Reduction::kMul: return launchFolds<T, Reduction::kMul, kColumn>;
    case Reduction::kMin: return launchFolds<T, Reduction::kMin, kColumn>;
    default: return launchFolds<T, Reduction::kMax, kColumn>;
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
  if (isSparse(args)) copyData();
  const Lists lists = sortUpdates(args, isSparse(args) ? 0 : args.targets, scratch, stream);
  const bool chunks =
      args.width * sizeof(T) % kChunkBytes == 0 &&
      (misalignment(args.data) | misalignment(args.updates) | misalignment(args.output)) == 0;
  const auto folds = chunks ? foldsOf<T, Column::kChunk>(args.reduction)
                            : foldsOf<T, Column::kElement>(args.reduction);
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
