#include "kernels/boxes/box_nms.cuh"
#include "kernels/boxes/nms.cuh"
#include "kernels/chunks.cuh"
#include "kernels/launch.cuh"

namespace onnx2trt_plugins {
namespace {

// The boxes kept in each class of each image, before they are packed.
struct KeptBoxes {
  NmsScratch scratch;
  int32_t* counts;
  unsigned* indices;

  KeptBoxes(Workspace& workspace, const BoxNmsProblem& problem) {
    const int64_t segments = problem.images * problem.classes;
    scratch = NmsScratch::carve(workspace, segments, problem.length, problem.maxPerClass);
    counts = workspace.take<int32_t>(segments);
    indices = workspace.take<unsigned>(segments * scratch.keptEach);
  }
};

// A Job (see nms.cuh) with a segment for each class of each image.
struct SuppressClasses : KeptBoxes {
  int64_t segments;
  Scores scores;
  BoxNmsProblem problem;

  struct Segment {
    const SuppressClasses& job;
    unsigned number, image;
    Scores source;
    Range<unsigned> ordinals;
    bool filtered;
    unsigned limit, groupLimit;
    IouTest iouTest;

    __device__ Candidate candidate(Key64 key, Details& details) const {
      const BoxNmsProblem& problem = job.problem;
      const unsigned index = source.format.index(key);
      details = {{}, 0, index, 0};
      const Box box = loadBox(problem.boxes, problem.half, image * problem.length + index);
      return {cornersOf(problem, box), 0};
    }

    __device__ void keep(unsigned slot, const Details& details) const {
      if (job.packed())
        storeRow(job.problem, slot, 0, 0, details.row);
      else
        job.indices[size_t{number} * job.scratch.keptEach + slot] = details.row;
    }

    __device__ void finish(const Team& team, unsigned count) const {
      if (team.thread() == 0) (job.packed() ? *job.problem.count : job.counts[number]) = count;
    }
  };

  // Whether NMS can write the result itself.
  __host__ __device__ bool packed() const { return segments == 1 && !problem.padded; }

  // A few boxes are worth fetching while their scores are still being ranked.
  __device__ void prefetchBoxes(unsigned image) const {
    if (problem.length > 2 * kMaxThreads) return;
    const unsigned bytes = problem.length * (problem.half ? 8 : 16), at = 128 * threadIdx.x;
    const char* const line = static_cast<const char*>(problem.boxes) + size_t{image} * bytes + at;
    if (at < bytes) prefetch(line);
  }

  __device__ Segment segment(unsigned number) const {
    const unsigned image = number / unsigned(problem.classes);
    Scores source = scores.advanced(size_t{number} * scores.length);
    source.length = existingRows(problem.rowCounts, image, scores.length);
    prefetchBoxes(image);
    const unsigned limit = keptLimit(problem, scratch.keptEach);
    const float least = scoreThresholdOf(problem);
    return {*this,
            number,
            image,
            source,
            passingOrdinals(problem.scoreTest, least),
            problem.scoreTest != Test::kNone && least > 0,
            limit,
            limit,
            iouTestOf(problem)};
  }
};

constexpr int kPackThreads = 256, kMaxPackBlocks = 256;

// Each block packs a run of segments, and first adds up the counts before them for itself.
// With few segments, the grid's y axis shares each among several blocks.
__global__ void __launch_bounds__(kPackThreads)
    packRows(const __grid_constant__ SuppressClasses job, unsigned segmentsEach) {
  const unsigned segments = job.segments, each = job.scratch.keptEach;
  const unsigned first = blockIdx.x * segmentsEach, end = min(first + segmentsEach, segments);
  waitForPreviousKernel();
  unsigned before = 0, all = 0;
#pragma unroll 4
  for (unsigned number = threadIdx.x; number < segments; number += kPackThreads) {
    const unsigned count = job.counts[number];
    all += count;
    if (number < first) before += count;
  }
  unsigned row = blockPrefix(before).total;
  const unsigned total = blockPrefix(all).total;
  if (first == 0 && blockIdx.y == 0 && threadIdx.x == 0) *job.problem.count = total;

  const unsigned thread = blockIdx.y * kPackThreads + threadIdx.x,
                 threads = gridDim.y * kPackThreads;
  const unsigned classes = job.problem.classes;
  for (unsigned number = first; number < end; ++number) {
    const unsigned count = job.counts[number];
    for (unsigned slot = thread; slot < count; slot += threads)
      storeRow(job.problem, row + slot, number / classes, number % classes,
               job.indices[size_t{number} * each + slot]);
    row += count;
  }
  if (!job.problem.padded) return;
  for (unsigned unused = max(first * each, total) + thread; unused < end * each; unused += threads)
    storeRow(job.problem, unused, 0, 0, 0);
}

}  // namespace

size_t boxNmsWorkspaceBytes(const BoxNmsProblem& problem) {
  return std::max(workspaceBytes<KeptBoxes>(problem), shortNmsWorkspaceBytes(problem));
}

void boxNms(const BoxNmsProblem& problem, void* memory, cudaStream_t stream) {
  Workspace workspace(memory);
  const SuppressClasses job{{workspace, problem},
                            problem.images * problem.classes,
                            scoresAt(problem.scores, floatEncoding(problem.half), problem.length),
                            problem};
  if (job.segments == 0 || job.scratch.keptEach == 0)
    return checkCuda(cudaMemsetAsync(problem.count, 0, sizeof(int32_t), stream));
  if (tryShortNms(problem, memory, stream)) return;
  launchNms(job, problem.length, stream);
  if (job.packed()) return;
  const unsigned segmentsEach = (job.segments - 1) / kMaxPackBlocks + 1;
  const unsigned runs = (job.segments - 1) / segmentsEach + 1;
  const unsigned sharers =
      std::min((job.scratch.keptEach - 1) / kPackThreads + 1, kMaxPackBlocks / runs);
  checkCuda(launchEarly(packRows, dim3(runs, sharers), kPackThreads, 0, stream, job, segmentsEach));
}

}  // namespace onnx2trt_plugins
