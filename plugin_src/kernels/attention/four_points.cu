// A team of neighbouring lanes computes one head of one query. Each lane locates the four points of
// one level for the whole team, and each sums 16 bytes of channels. A block has a multiprocessor to
// itself, and keeps to one cache line of each cell and to queries that lie close together, so that
// most loads hit in L1.
//
// A sample at the edge is moved into the map, where the corners that it does not touch have no
// weight. That spares every test, and is right while those corners are finite. A sum that is not
// finite is done again, carefully.
#include <algorithm>

#include "kernels/attention/sampling.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/special_cases.h"
#include "kernels/channels.cuh"
#include "kernels/chunks.cuh"
#include "kernels/launch.cuh"

namespace onnx2trt_plugins {
namespace {

constexpr int kPoints = 4;
constexpr int kLanesPerQuery = 8;  // one cache line of values: a wide head or two narrow ones
constexpr int kQueriesPerWarp = 32 / kLanesPerQuery;
constexpr int kThreads = 1024;  // 768 are 2% slower, two blocks of 512 8%
constexpr int kBatch = 2;  // points that a thread loads at once; with 1, decoders are 7% slower
constexpr int kStripRows = 12;  // the queries under way are a square of cells; 4 is 4% slower
constexpr int kMaxBlockQueries = 1000;         // their list takes 4 KB from L1
constexpr int kEnoughThreads = 1 << 15;        // with fewer, sharing out the points is faster
constexpr int kEnoughSharedBytes = 160 << 10;  // a smaller multiprocessor would have no L1 left

// The samples of one level, each as a window of 2x2 cells. Cells are counted in chunks.
struct Windows {
  uint4 firstCells;
  float4 weights[kPoints];
};

// What the lanes of one query have located. The gap keeps teams in different banks.
struct QueryWindows {
  Windows ofLane[kLanesPerQuery];
  uint4 gap;
};

struct Plan {
  uint32_t blockQueries;  // whole warps
  uint32_t cellChunks;
  bool queriesAreCells;  // as in an encoder
  bool prefetches;
};

// The two rows or the two columns of a window.
struct Neighbours {
  uint32_t first;
  float shares[2];
  bool sampled[2];

  __device__ Neighbours(float at, int side) {
    first = min(__float2uint_rd(at), max(side, 2) - 2);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      shares[i] = __saturatef(1.0f - fabsf(at - static_cast<int>(first) - i));
      const float cell = static_cast<int>(first) + i;
      sampled[i] = at >= cell - 1.0f && at < cell + 1.0f && cell < side;
    }
  }
};

// A careful sum reads no corner whose weight is -0 or NaN.
__device__ float carefulWeight(float weight, bool sampled) {
  return sampled ? weight + 0.0f : -fabsf(weight * 0.0f);
}

__device__ bool isRead(float weight) { return !isnan(weight) && (weight != 0 || !signbit(weight)); }

template <int Count>
__device__ void loadRow(FloatInput input, uint32_t row, float (&values)[Count]) {
  if (input.half) {
    using Bits = std::conditional_t<Count == 4, uint2, uint4>;
    const Bits bits = __ldg(static_cast<const Bits*>(input.data) + row);
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = reinterpret_cast<const __half*>(&bits)[i];
    return;
  }
#pragma unroll
  for (int i = 0; i < Count; i += 4) {
    reinterpret_cast<float4&>(values[i]) =
        __ldg(static_cast<const float4*>(input.data) + uint64_t{row} * (Count / 4) + i / 4);
  }
}

// A block's queries, where they are the cells; `cells` stands for none. It gets an equal share of
// each level, as the queries of coarse levels miss more in L1, and runs through it in strips.
__device__ uint32_t cellAt(const AttentionArgs& args, const ValueLevel* levels, uint32_t position) {
  uint32_t end = 0;
  for (int i = 0; i < args.levelCount; ++i) {
    const ValueLevel level = levels[i];
    const uint32_t cells = level.height * level.width, share = (cells + gridDim.x - 1) / gridDim.x;
    end += cells;
    if (position >= share) {
      position -= share;
      continue;
    }
    const uint32_t cell = blockIdx.x * share + position;
    if (cell >= cells) return args.cells;
    const uint32_t top = cell / (kStripRows * level.width) * kStripRows;
    const uint32_t rows = min(kStripRows, level.height - top), inStrip = cell - top * level.width;
    return end - cells + (top + inStrip % rows) * level.width + inStrip / rows;
  }
  return min(end + position * gridDim.x + blockIdx.x, args.cells);  // the cells of no level
}

// The last quarter of an image's values holds its coarse levels, nearly all of which is sampled.
// Its blocks fetch that while they wait for their locations. By one thread of each.
__device__ void prefetchCoarseLevels(const AttentionArgs& args, uint32_t cellChunks) {
  const uint32_t cells = args.cells / 4, blocks = gridDim.x * gridDim.y;
  const uint32_t share = (cells + blocks - 1) / blocks;
  const uint32_t first = args.cells - cells + (blockIdx.y * gridDim.x + blockIdx.x) * share;
  if (first >= args.cells) return;
  prefetchRange(
      static_cast<const uint4*>(args.values.data) + (blockIdx.z * args.cells + first) * cellChunks,
      min(share, args.cells - first) * cellChunks * kChunkBytes);
}

template <typename T, int Lanes>
struct Team {
  static constexpr int kCount = kChunkBytes / sizeof(T);
  using Sums = ChannelSums<T, kCount>;

  const AttentionArgs& args;
  const ValueLevel* levels;
  Windows* windows;  // of each level
  const T* values;   // this lane's channels of the first cell
  uint32_t cellChunks;
  int firstLevel;

  template <bool kCareful>
  __device__ __forceinline__ void locate(uint32_t query, uint32_t item) const {
    const int lane = threadIdx.x % Lanes, levelIndex = min(lane, args.levelCount - 1);
    alignas(16) float given[2 * kPoints], weights[kPoints];
    loadRow(args.locations, item * args.levelCount + levelIndex, given);
    loadRow(args.weights, item * args.levelCount + levelIndex, weights);
    const ValueLevel level = levels[levelIndex];
    const Frame frame = frameOf<true>(args, query, levelIndex, level);
    if (args.softmax) softmaxAcross(weights, Lanes, lane == levelIndex);
    __syncwarp();
    uint32_t cells[kPoints];
#pragma unroll
    for (int point = 0; point < kPoints; ++point) {
      const float2 at = frame.place({given[2 * point], given[2 * point + 1]});
      const Neighbours x(at.x, level.width), y(at.y, level.height);
      cells[point] = (level.firstCell + y.first * level.width + x.first) * cellChunks;
      const auto corner = [&](int row, int column) {
        const float weight = weights[point] * y.shares[row] * x.shares[column];
        return kCareful ? carefulWeight(weight, y.sampled[row] && x.sampled[column]) : weight;
      };
      windows[lane].weights[point] = {corner(0, 0), corner(0, 1), corner(1, 0), corner(1, 1)};
    }
    windows[lane].firstCells = {cells[0], cells[1], cells[2], cells[3]};
    __syncwarp();
  }

  template <bool kCareful>
  __device__ __forceinline__ void addLevel(Sums& sums, int levelIndex) const {
    constexpr int kAtOnce = kCareful ? 1 : kBatch;
    const Windows& located = windows[levelIndex];
    const uint4 firstCells = located.firstCells;
    const uint32_t cells[] = {firstCells.x, firstCells.y, firstCells.z, firstCells.w};
    const uint32_t rowChunks = levels[levelIndex].width * cellChunks;
    const T* right = values + cellChunks * kCount;
    asm("" : "+l"(right));  // or the compiler redoes this sum for every load
#pragma unroll
    for (int first = 0; first < kPoints; first += kAtOnce) {
      Channels<T, kCount> corners[kAtOnce][4];
      alignas(16) float weights[kAtOnce][4];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        reinterpret_cast<float4&>(weights[i]) = located.weights[first + i];
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          if (kCareful && !isRead(weights[i][k])) continue;
          corners[i][k].load(k % 2 ? right : values, cells[first + i] + k / 2 * rowChunks);
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll
        for (int k = 0; k < 4; ++k) sums.add(weights[i][k], corners[i][k]);
      }
    }
  }

  template <bool kCareful>
  __device__ __forceinline__ Sums sum(uint32_t query, uint32_t item) const {
    locate<kCareful>(query, item);
    Sums sums;
    int levelIndex = firstLevel;
#pragma unroll 1
    for (int left = args.levelCount; left > 0; --left) {
      addLevel<kCareful>(sums, levelIndex);
      if (++levelIndex == args.levelCount) levelIndex = 0;
    }
    return sums;
  }

  __device__ __forceinline__ Sums attend(uint32_t query, uint32_t item, bool windowsFit) const {
    if (windowsFit) {
      const Sums sums = sum<false>(query, item);
      if (__all_sync(kAllLanes, sums.finite())) return sums;
    }
    return sum<true>(query, item);
  }
};

// The grid is ranges of queries by cache lines of a cell by images.
template <typename T, int Lanes>
__global__ void __launch_bounds__(kThreads, 1)
    attend(const Plan plan, const __grid_constant__ AttentionArgs args) {
  constexpr int kCount = Team<T, Lanes>::kCount;
  __shared__ ValueLevel levels[kMaxAttentionLevels];
  __shared__ uint32_t queries[kMaxBlockQueries], taken;
  extern __shared__ QueryWindows windows[];
  const uint32_t inQuery = threadIdx.x % kLanesPerQuery, lane = threadIdx.x % Lanes;
  const uint32_t chunk = blockIdx.y * kLanesPerQuery + inQuery;
  const uint32_t firstItem = blockIdx.z * args.queries * args.heads + chunk / Lanes;
  const uint32_t atOnce = blockDim.x / kLanesPerQuery, firstQuery = blockIdx.x * plan.blockQueries;
  uint32_t position = threadIdx.x / kLanesPerQuery;
  if (!plan.queriesAreCells) {
    const uint32_t item = firstItem + min(firstQuery + position, args.queries - 1) * args.heads;
    prefetch(FloatRow(args.locations, item, 2 * args.points).first);
    prefetch(FloatRow(args.weights, item, args.points).first);
  }
  if (threadIdx.x == 0) {
    if (plan.prefetches) prefetchCoarseLevels(args, plan.cellChunks);
    taken = atOnce;
  }
  if (threadIdx.x < 32) tabulateLevels(args, levels);
  if (plan.queriesAreCells) __syncthreads();
  for (uint32_t i = threadIdx.x; i < plan.blockQueries; i += blockDim.x)
    queries[i] = plan.queriesAreCells ? cellAt(args, levels, i) : firstQuery + i;
  __syncthreads();

  const ValueLevel level = levels[min(inQuery, args.levelCount - 1)];
  const bool windowsFit = __all_sync(kAllLanes, min(level.height, level.width) >= 2);
  const T* values = static_cast<const T*>(args.values.data) +
                    (uint64_t{blockIdx.z} * args.cells * plan.cellChunks + chunk) * kCount;
  asm("" : "+l"(values));  // or the compiler redoes this sum for every load
  // Warps that all start together take the levels in different orders, so that memory is kept busy
  // with the finest while the caches serve the others.
  const bool once = plan.blockQueries == atOnce;
  const int firstLevel = once ? threadIdx.x / 32 % args.levelCount : 0;
  Windows* const own = windows[position].ofLane + (inQuery - lane);
  const Team<T, Lanes> team{args, levels, own, values, plan.cellChunks, firstLevel};
  while (position < plan.blockQueries) {
    // Spare teams repeat the last query, as their warp must stay together.
    const uint32_t wanted = queries[position], query = min(wanted, args.queries - 1);
    const uint32_t item = firstItem + query * args.heads;
    const auto sums = team.attend(query, item, windowsFit);
    if (wanted == query)
      sums.store(static_cast<T*>(args.output) + (uint64_t{item} * Lanes + lane) * kCount);
    if (once) break;
    // Taking the next that is free is 6% faster than fixed turns, and changes no result.
    uint32_t next = 0;
    if (threadIdx.x % 32 == 0) next = atomicAdd(&taken, kQueriesPerWarp);
    position = __shfl_sync(kAllLanes, next, 0) + position % kQueriesPerWarp;
  }
}

int headChunks(const AttentionArgs& args) {
  return args.headWidth / (kChunkBytes / (args.values.half ? 2 : 4));
}

bool valuesFitInL2(const AttentionArgs& args) {
  const int64_t chunks = int64_t{args.images} * args.cells * args.heads * headChunks(args);
  return chunks * kChunkBytes <= deviceAttribute(cudaDevAttrL2CacheSize);
}

// The fewest ranges of at most `longest` queries whose blocks fill nine tenths of their waves.
int64_t rangesFor(int64_t queries, int64_t longest, int64_t blocksPerRange) {
  const int64_t wave = deviceAttribute(cudaDevAttrMultiProcessorCount);
  for (int64_t waves = ceilDiv(ceilDiv(queries, longest) * blocksPerRange, wave);; ++waves) {
    const int64_t ranges = waves * wave / blocksPerRange;
    if (10 * ranges * blocksPerRange >= 9 * waves * wave) return ranges;
  }
}

template <typename T, int Lanes>
void launch(const AttentionArgs& args, cudaStream_t stream) {
  Plan plan{};
  plan.cellChunks = args.cellHeads * Lanes;
  plan.queriesAreCells = args.queries == args.cells;
  plan.prefetches = args.cellHeads == args.heads && valuesFitInL2(args) &&
                    int64_t{args.queries} * args.points >= args.cells / 4;
  const int lines = args.heads * Lanes / kLanesPerQuery;
  // A share of each level is rounded up.
  const int spare = plan.queriesAreCells ? args.levelCount : 0;
  const int64_t ranges =
      rangesFor(args.queries, kMaxBlockQueries - spare, int64_t{lines} * args.images);
  const int64_t length = ceilDiv(args.queries, ranges);
  plan.blockQueries = ceilDiv(length + spare, kQueriesPerWarp) * kQueriesPerWarp;
  const dim3 grid(ceilDiv(args.queries, plan.blockQueries - spare), lines, args.images);
  constexpr int kMostAtOnce = kThreads / kLanesPerQuery;
  const int atOnce = std::min<int>(plan.blockQueries, kMostAtOnce);
  checkCuda(cudaFuncSetAttribute(attend<T, Lanes>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 kMostAtOnce * sizeof(QueryWindows)));
  attend<T, Lanes>
      <<<grid, atOnce * kLanesPerQuery, atOnce * sizeof(QueryWindows), stream>>>(plan, args);
}

template <typename T>
void launchFor(const AttentionArgs& args, cudaStream_t stream) {
  (headChunks(args) == 4 ? launch<T, 4> : launch<T, 8>)(args, stream);
}

}  // namespace

bool suitsFourPoints(const AttentionArgs& args) {
  for (int i = 0; i < args.levelCount; ++i) {
    if (args.levels[i].pointsEnd != (i + 1) * kPoints) return false;
  }
  const int lanes = headChunks(args);
  const bool fillsLines = lanes == 8 || (lanes == 4 && args.heads % 2 == 0);
  if (!fillsLines || args.levelCount > lanes || misalignment(args.weights.data) != 0) return false;
  const int64_t threads = int64_t{args.images} * args.queries * args.heads * lanes;
  if (threads < kEnoughThreads || threads > INT32_MAX) return false;
  if (std::max(args.images, args.heads) > kMaxGridSide) return false;
  // Queries that sample anywhere need L2 to hold every image that is under way.
  if (args.queries != args.cells && !valuesFitInL2(args)) return false;
  return deviceAttribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) >= kEnoughSharedBytes;
}

void attendFourPoints(const AttentionArgs& args, cudaStream_t stream) {
  (args.values.half ? launchFor<__half> : launchFor<float>)(args, stream);
}

}  // namespace onnx2trt_plugins
