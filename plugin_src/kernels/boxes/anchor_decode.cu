#include "base/error.h"
#include "kernels/boxes/decode.cuh"

namespace onnx2trt_plugins {
namespace {

constexpr int kTileSites = 512;

// A block reads a tile of a map along its planes and writes it cell by cell, so both are coalesced.
// Its x axis runs over cells and its y axis over anchors. The grid's axes are the same, and images.
template <bool kUsual, bool kHalf = false>
__global__ void __launch_bounds__(kTileSites)
    decodeTiles(float* boxes, float* scores, unsigned cells, unsigned anchors, bool cellFirst,
                size_t firstImage, Divisor<uint32_t> tileAnchors,
                const __grid_constant__ Decoder decoder) {
  const HeadForm form = kUsual ? decoder.form.asUsual<kHalf>() : decoder.form;
  // Lines of odd length avoid bank conflicts.
  __shared__ Box tileBoxes[kTileSites * 3 / 2];
  __shared__ float tileScores[kTileSites * 3 / 2];
  const unsigned line = blockDim.y | 1;
  const size_t image = firstImage + blockIdx.z;
  const auto siteAt = [&](unsigned x, unsigned y) {
    const unsigned cell = blockIdx.x * blockDim.x + x, anchor = blockIdx.y * blockDim.y + y;
    return Site{image, 0, cellFirst ? cell * anchors + anchor : anchor * cells + cell, anchor, cell};
  };

  Site site = siteAt(threadIdx.x, threadIdx.y);
  Box box{};
  float score = 0;
  if (site.cell < cells && site.anchor < anchors) {
    const ImageInfo info = decoder.imageInfo(image);
    if (scores) score = decoder.rawScore(form, site, 0);
    box = decoder.box(form, site, 0, info);
    if (scores && !passesSizeTest(form, box, info)) score = -INFINITY;
  }
  if (cellFirst && blockDim.y > 1) {
    tileBoxes[threadIdx.x * line + threadIdx.y] = box;
    tileScores[threadIdx.x * line + threadIdx.y] = score;
    __syncthreads();
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    const unsigned x = tileAnchors.divide(thread), y = thread - x * blockDim.y;
    site = siteAt(x, y);
    box = tileBoxes[x * line + y];
    score = tileScores[x * line + y];
  }
  if (site.cell >= cells || site.anchor >= anchors) return;
  const size_t at = image * decoder.rows + site.row;
  storeBox(boxes, at, box);
  if (scores) scores[at] = score;
}

}  // namespace

void decodeAnchors(const Head& head, float* boxes, float* scores, cudaStream_t stream) {
  constexpr int64_t kGridLimit = 65535, kTileAnchors = kTileSites / 32;
  const Level& level = head.levels[0];
  if (level.rows() == 0) return;
  const int64_t anchors = level.anchorsPerCell, anchorTiles = (anchors - 1) / kTileAnchors + 1;
  require(anchorTiles <= kGridLimit, "a cell has ", anchors, " anchors; the limit is ",
          kGridLimit * kTileAnchors);
  const unsigned tileAnchors = (anchors - 1) / anchorTiles + 1;
  const dim3 block(32 * std::max(8 / tileAnchors, 1u), tileAnchors);
  const Decoder decoder(head);
  const bool cellFirst = head.decoding.anchorOrder == AnchorOrder::kCellFirst;
  const auto kernel = !decoder.form.isUsual() ? decodeTiles<false> : head.half ? decodeTiles<true, true> : decodeTiles<true>;
  for (int64_t first = 0; first < head.images; first += kGridLimit) {
    const dim3 grid((level.cells() - 1) / block.x + 1, anchorTiles,
                    std::min(head.images - first, kGridLimit));
    kernel<<<grid, block, 0, stream>>>(boxes, scores, level.cells(), anchors, cellFirst, first,
                                            Divisor<uint32_t>(tileAnchors), decoder);
  }
}

}  // namespace onnx2trt_plugins
