#include "base/error.h"
#include "kernels/boxes/decode.cuh"
#include "kernels/chunks.cuh"
#include "kernels/launch.cuh"

namespace onnx2trt_plugins {
namespace {

constexpr int kMostAnchorsInTile = 16;  // a warp each; the usual 3, 9 or 15 fit one tile
constexpr int kUsualAnchors = 32;       // fewer base anchors make the kernel parameters shorter
constexpr int kRowThreads = 256;
constexpr int64_t kGridLimit = 65535;  // CUDA's, for the y and z axes

template <bool kUsual>
using MapDecoder = SizedDecoder<1, kUsual ? kUsualAnchors : kMaxBaseAnchors>;

// A block's x axis runs over cells and its y axis over anchors. So do the grid's, then images.
struct Tiling {
  float* boxes;
  float* scores;
  unsigned cells, anchors;
  unsigned rowsPerCell, rowsPerAnchor;
  size_t firstImage;
  Divisor<uint32_t> tileAnchors;
  bool transposes;

  __device__ Site site(unsigned x, unsigned y) const {
    const unsigned cell = blockIdx.x * blockDim.x + x, anchor = blockIdx.y * blockDim.y + y;
    return {firstImage + blockIdx.z, 0, cell * rowsPerCell + anchor * rowsPerAnchor, anchor, cell};
  }
  __device__ bool holds(const Site& site) const {
    return site.cell < cells && site.anchor < anchors;
  }
};

// Reads a tile of a map along its planes and writes it cell by cell, so both are coalesced.
// Instructions bound it sooner than memory does, so the usual forms get kernels of their own.
template <bool kUsual, bool kHalf = false, bool kScored = true>
__global__ void __launch_bounds__(32 * kMostAnchorsInTile)
    decodeTiles(const __grid_constant__ Tiling tiling,
                const __grid_constant__ MapDecoder<kUsual> decoder) {
  // Lines of odd length avoid bank conflicts.
  constexpr int kRoom = 32 * (kMostAnchorsInTile + 1);
  __shared__ Box tileBoxes[kRoom];
  __shared__ float tileScores[kRoom];
  const bool scored = kScored && tiling.scores;
  const HeadForm form =
      kUsual ? decoder.form.template asUsual<Layout::kPlanar, kHalf>() : decoder.form;

  // Past the map's edge a thread repeats a site, which costs less than a branch.
  Site site = tiling.site(threadIdx.x, threadIdx.y);
  site.cell = min(site.cell, tiling.cells - 1);
  site.anchor = min(site.anchor, tiling.anchors - 1);
  site.row = min(site.row, decoder.rows - 1);
  float deltas[4];
  decoder.loadDeltas(form, site, 0, deltas);
  float score = scored ? decoder.rawScore(form, site, 0) : 0;
  const ImageInfo info = decoder.imageInfo(site.image);

  // While the loads are in flight: the place that this thread writes.
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, line = blockDim.y | 1;
  const unsigned x = tiling.transposes ? tiling.tileAnchors.divide(thread) : threadIdx.x;
  const unsigned y = tiling.transposes ? thread - x * blockDim.y : threadIdx.y;
  const Site target = tiling.site(x, y);
  const size_t at = target.image * decoder.rows + target.row;
  const Box anchor = decoder.loadAnchor(form, site);
  // Else the output's address would be translated only once the result is ready.
  if (thread == 0) prefetch(tiling.boxes + 4 * at);
  // This branch also keeps the compiler from moving the above behind the wait for the loads.
  if (!tiling.transposes && !tiling.holds(target)) return;

  Box box = decodeBox(form, anchor, deltas, info);
  if (scored && !passesSizeTest(form, box, info)) score = -INFINITY;
  if (tiling.transposes) {
    tileBoxes[threadIdx.x * line + threadIdx.y] = box;
    if (scored) tileScores[threadIdx.x * line + threadIdx.y] = score;
    __syncthreads();
    box = tileBoxes[x * line + y];
    if (scored) score = tileScores[x * line + y];
  }
  if (!tiling.holds(target)) return;
  storeBox(tiling.boxes, at, box);
  if (scored) tiling.scores[at] = score;
}

// For channels last, where the rows are read in the order in which they are written.
template <bool kUsual, bool kHalf = false>
__global__ void __launch_bounds__(kRowThreads)
    decodeRows(float* boxes, float* scores, size_t firstImage,
               const __grid_constant__ MapDecoder<kUsual> decoder) {
  const HeadForm form =
      kUsual ? decoder.form.template asUsual<Layout::kChannelsLast, kHalf>() : decoder.form;
  const unsigned row = blockIdx.x * kRowThreads + threadIdx.x;
  if (row >= decoder.rows) return;
  const Site site = decoder.site(firstImage + blockIdx.y, row);
  float deltas[4];
  decoder.loadDeltas(form, site, 0, deltas);
  const float score = scores ? decoder.rawScore(form, site, 0) : 0;
  const ImageInfo info = decoder.imageInfo(site.image);
  const size_t at = site.image * decoder.rows + row;
  if (threadIdx.x == 0) prefetch(boxes + 4 * at);
  const Box box = decodeBox(form, decoder.loadAnchor(form, site), deltas, info);
  storeBox(boxes, at, box);
  if (scores) scores[at] = passesSizeTest(form, box, info) ? score : -INFINITY;
}

bool isUsual(const Head& head) {
  const HeadForm form{head.decoding, head.half, head.halfDeltas, head.baseAnchors != nullptr};
  return form.isUsual() && head.levels[0].anchorsPerCell <= kUsualAnchors;
}

void decodeChannelsLast(const Head& head, float* boxes, float* scores, cudaStream_t stream) {
  const auto launch = [&](auto kernel, const auto& decoder) {
    for (int64_t first = 0; first < head.images; first += kGridLimit) {
      const dim3 grid(ceilDiv(head.rows(), kRowThreads), std::min(head.images - first, kGridLimit));
      kernel<<<grid, kRowThreads, 0, stream>>>(boxes, scores, first, decoder);
    }
  };
  if (isUsual(head)) {
    launch(head.half ? decodeRows<true, true> : decodeRows<true, false>, MapDecoder<true>(head));
  } else {
    launch(decodeRows<false>, MapDecoder<false>(head));
  }
}

auto usualKernel(bool half, bool scored) {
  if (half) return scored ? decodeTiles<true, true, true> : decodeTiles<true, true, false>;
  return scored ? decodeTiles<true, false, true> : decodeTiles<true, false, false>;
}

}  // namespace

void decodeAnchors(const Head& head, float* boxes, float* scores, cudaStream_t stream) {
  const Level& level = head.levels[0];
  if (level.rows() == 0) return;
  if (head.decoding.layout == Layout::kChannelsLast)
    return decodeChannelsLast(head, boxes, scores, stream);
  const unsigned cells = level.cells(), anchors = level.anchorsPerCell;
  require(anchors <= kGridLimit * kMostAnchorsInTile, "a cell has ", anchors,
          " anchors; the limit is ", kGridLimit * kMostAnchorsInTile);
  const unsigned anchorTiles = ceilDiv(anchors, kMostAnchorsInTile),
                 tileAnchors = ceilDiv(anchors, anchorTiles);
  // About eight warps a block, however few the anchors.
  const dim3 block(32 * std::max(8 / tileAnchors, 1u), tileAnchors);
  const bool cellFirst = head.decoding.anchorOrder == AnchorOrder::kCellFirst;
  Tiling tiling{boxes,
                scores,
                cells,
                anchors,
                cellFirst ? anchors : 1,
                cellFirst ? 1 : cells,
                0,
                Divisor<uint32_t>(tileAnchors),
                cellFirst && tileAnchors > 1};
  const auto launch = [&](auto kernel, const auto& decoder) {
    for (int64_t first = 0; first < head.images; first += kGridLimit) {
      const dim3 grid(ceilDiv(cells, block.x), anchorTiles,
                      std::min(head.images - first, kGridLimit));
      tiling.firstImage = first;
      kernel<<<grid, block, 0, stream>>>(tiling, decoder);
    }
  };
  if (isUsual(head)) {
    launch(usualKernel(head.half, scores), MapDecoder<true>(head));
  } else {
    launch(decodeTiles<false>, MapDecoder<false>(head));
  }
}

}  // namespace onnx2trt_plugins
