// NonZero in one launch, for inputs so small that a second launch would cost more than the work.
#pragma once

#include <algorithm>

#include "kernels/cluster_mailbox.cuh"
#include "kernels/launch.cuh"
#include "kernels/nonzero_bits.cuh"
#include "kernels/nonzero_output.cuh"

namespace onnx2trt_plugins::nonzero {

constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kClusterBlocks = 8;  // the portable limit
constexpr int kChunksPerThread = 2;
constexpr int64_t kClusterValues = 1 << 18;  // more indices than this want more blocks

// Up to 16 KB. A thread writes one element's index. Each block counts the whole input, a chunk a
// thread, sooner than it could hear from the others.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    tiny(NonZeroBits<T> in, const __grid_constant__ Output out) {
  constexpr uint32_t kPerChunk = NonZeroBits<T>::kPerChunk;
  const uint32_t start = blockIdx.x * blockDim.x, position = start + threadIdx.x;
  const uint32_t chunkStart = threadIdx.x * kPerChunk, loose = in.loosePosition(threadIdx.x);
  const uint4 chunk = in.wholeChunk(chunkStart);
  const T mine = in.element(position), looseElement = in.element(loose);
  const Coordinates coordinates(out, position - in.first);  // while the loads are in flight

  const uint32_t count = __popc(in.bits(chunk)), looseCount = in.isSet(looseElement);
  const Place share{(chunkStart < start ? count : 0) + (loose < start ? looseCount : 0),
                    count + looseCount};
  const uint32_t votes = __ballot_sync(kAllLanes, in.isSet(mine));
  const Place place = placeWarp(share, __popc(votes));
  if (position == 0) *out.count = place.total;
  if (in.isSet(mine)) {
    coordinates.write(out, place.before + __popc(votes & lanesBelow()), out.slots(place.total));
  }
  if (out.padded) clearUnused(out, place.total);
}

// Up to 128 KB. One cluster, whose blocks take `chunks` chunks each and tell each other their
// counts through shared memory.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    small(NonZeroBits<T> in, uint32_t chunks, const __grid_constant__ Output out) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  constexpr uint32_t kPerChunk = NonZeroBits<T>::kPerChunk;
  __shared__ uint16_t offsets[kMaxThreads * kPerChunk];
  __shared__ uint32_t warpCounts[32];
  __shared__ ClusterMailbox<kClusterBlocks> blockCounts;
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const uint32_t start = blockIdx.x * chunks * kPerChunk;
  const uint32_t offset = threadIdx.x * kChunksPerThread * kPerChunk;
  uint32_t starts[kChunksPerThread];
  uint4 loaded[kChunksPerThread];
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    const bool mine = threadIdx.x * kChunksPerThread + i < chunks;
    starts[i] = mine ? start + offset + i * kPerChunk : in.kNowhere;
    loaded[i] = in.wholeChunk(starts[i]);
  }
  const T loose = in.element(in.loosePosition(lane));
  blockCounts.open();
  const uint32_t looseBits = __ballot_sync(kAllLanes, in.isSet(loose));
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    const uint32_t first = starts[i] == 0 ? looseBits & 0xffff : 0;
    const uint32_t last = starts[i] == in.lastChunk() ? looseBits >> 16 : 0;
    bits |= (in.bits(loaded[i]) | first | last) << i * kPerChunk;
  }

  const uint32_t upTo = warpInclusiveSum(__popc(bits));
  if (lane == 31) warpCounts[warp] = upTo;
  __syncthreads();
  const uint32_t warpCount = lane < blockDim.x / 32 ? warpCounts[lane] : 0;
  const uint32_t found = warpSum(warpCount);
  blockCounts.sendToAll(found);
  listBits(bits, offset, offsets + warpSum(lane < warp ? warpCount : 0) + upTo);
  __syncthreads();
  if (warp * 32 > found && !out.padded) return;

  const uint32_t blockCount = blockCounts.receive();
  const uint32_t total = warpSum(blockCount), before = warpSum(lane < blockIdx.x ? blockCount : 0);
  if (blockIdx.x + threadIdx.x == 0) *out.count = total;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < found; i += blockDim.x) {
    Coordinates(out, start + offsets[i] - in.first).write(out, before + i, out.slots(total));
  }
  if (out.padded) clearUnused(out, total);
#endif
}

// Enough for each to read a chunk and, within reason, to write an index.
inline uint32_t threadsFor(int64_t chunks, int64_t elements) {
  return ceilDiv(std::max(chunks, std::clamp<int64_t>(elements, 1, 256)), 32) * 32;
}

template <typename T>
bool fitsOneLaunch(const NonZeroBits<T>& in, const Output& out) {
  const int64_t chunks = ceilDiv(in.end, in.kPerChunk);
  return chunks <= kMaxThreads ||
         (chunks <= kMaxThreads * kClusterBlocks && out.elements * out.rank <= kClusterValues &&
          CUDART_VERSION >= 12010 && compiledFor90(small<T>));
}

template <typename T>
cudaError_t launchOne(const NonZeroBits<T>& in, const Output& out, cudaStream_t stream) {
  const int64_t chunks = ceilDiv(in.end, in.kPerChunk);
  if (chunks > kMaxThreads) {
    const uint32_t perBlock = ceilDiv(chunks, kClusterBlocks);
    const uint32_t threads = threadsFor(ceilDiv(perBlock, kChunksPerThread), in.end);
    return launchCluster(small<T>, kClusterBlocks, threads, stream, in, perBlock, out);
  }
  const uint32_t threads = threadsFor(chunks, in.end);
  tiny<<<std::max<int64_t>(ceilDiv(in.end, threads), 1), threads, 0, stream>>>(in, out);
  return cudaGetLastError();
}

}  // namespace onnx2trt_plugins::nonzero
