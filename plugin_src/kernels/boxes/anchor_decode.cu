#include "base/error.h"
#include "kernels/boxes/decode.cuh"
#include "kernels/launch.cuh"

namespace onnx2trt_plugins {
namespace {

constexpr int kMostAnchorsInTile = 16;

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

struct Decoded {
  Box box;
  float score;
};

__device__ Decoded decodeOwn(const Tiling& tiling, const Decoder& decoder, const HeadForm& form,
                             bool scored) {
  // Past the map's edge a thread repeats a site, which costs less than a branch.
  Site site = tiling.site(threadIdx.x, threadIdx.y);
  site.cell = min(site.cell, tiling.cells - 1);
  site.anchor = min(site.anchor, tiling.anchors - 1);
  site.row = min(site.row, decoder.rows - 1);
  float deltas[4];
  decoder.loadDeltas(form, site, 0, deltas);
  const float score = scored ? decoder.rawScore(form, site, 0) : 0;
  const ImageInfo info = decoder.imageInfo(site.image);
  const Box box = decodeBox(form, decoder.loadAnchor(form, site), deltas, info);
  return {box, scored && !passesSizeTest(form, box, info) ? -INFINITY : score};
}

// Reads a tile of a map along its planes and writes it cell by cell, so both are coalesced.
// Instructions bound it sooner than memory does, so the usual forms get kernels of their own.
template <bool kUsual, bool kHalf = false, bool kScored = true>
__global__ void __launch_bounds__(32 * kMostAnchorsInTile)
    decodeTiles(const __grid_constant__ Tiling tiling, const __grid_constant__ Decoder decoder) {
  // Lines of odd length avoid bank conflicts.
  constexpr int kRoom = 32 * (kMostAnchorsInTile + 1);
  __shared__ Box tileBoxes[kRoom];
  __shared__ float tileScores[kRoom];
  const unsigned line = blockDim.y | 1;
  const bool scored = kScored && tiling.scores;
  Decoded own =
      decodeOwn(tiling, decoder, kUsual ? decoder.form.asUsual<kHalf>() : decoder.form, scored);

  unsigned x = threadIdx.x, y = threadIdx.y;
  if (tiling.transposes) {
    tileBoxes[x * line + y] = own.box;
    if (scored) tileScores[x * line + y] = own.score;
    __syncthreads();
    const unsigned thread = y * blockDim.x + x;
    x = tiling.tileAnchors.divide(thread);
    y = thread - x * blockDim.y;
    own.box = tileBoxes[x * line + y];
    if (scored) own.score = tileScores[x * line + y];
  }
  const Site site = tiling.site(x, y);
  if (!tiling.holds(site)) return;
  const size_t at = site.image * decoder.rows + site.row;
  storeBox(tiling.boxes, at, own.box);
  if (scored) tiling.scores[at] = own.score;
}

auto kernelFor(const HeadForm& form, bool scored) {
  if (!form.isUsual()) return decodeTiles<false>;
  if (form.half) return scored ? decodeTiles<true, true, true> : decodeTiles<true, true, false>;
  return scored ? decodeTiles<true, false, true> : decodeTiles<true, false, false>;
}

}  // namespace

void decodeAnchors(const Head& head, float* boxes, float* scores, cudaStream_t stream) {
  constexpr int64_t kGridLimit = 65535;
  const Level& level = head.levels[0];
  if (level.rows() == 0) return;
  const unsigned cells = level.cells(), anchors = level.anchorsPerCell;
  require(anchors <= kGridLimit * kMostAnchorsInTile, "a cell has ", anchors,
          " anchors; the limit is ", kGridLimit * kMostAnchorsInTile);
  const unsigned anchorTiles = ceilDiv(anchors, kMostAnchorsInTile),
                 tileAnchors = ceilDiv(anchors, anchorTiles);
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
  const Decoder decoder(head);
  const auto kernel = kernelFor(decoder.form, scores);
  for (int64_t first = 0; first < head.images; first += kGridLimit) {
    const dim3 grid(ceilDiv(cells, block.x), anchorTiles,
                    std::min(head.images - first, kGridLimit));
    tiling.firstImage = first;
    kernel<<<grid, block, 0, stream>>>(tiling, decoder);
  }
}

}  // namespace onnx2trt_plugins
