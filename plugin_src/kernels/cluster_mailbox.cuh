// Each block of a cluster tells all the others one number. Needs compute capability 9.0 and CUDA
// 12.1. Asynchronous stores spare the memory fence that a cluster barrier would bring.
#pragma once

#include <cstdint>

namespace onnx2trt_plugins {

// Lives in shared memory, and serves once. The grid is one cluster.
template <int Blocks>
class ClusterMailbox {
#if __CUDA_ARCH__ >= 900
 public:
  // Every thread calls this, then sendToAll.
  __device__ void open() {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;"
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(address(&barrier_)),
          "n"(Blocks * 4)
          : "memory");
    }
    __syncwarp();
    __cluster_barrier_arrive_relaxed();
  }

  __device__ void sendToAll(uint32_t number) {
    __cluster_barrier_wait();  // every block's mailbox is open
    if (threadIdx.x >= Blocks) return;
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                     inBlock(numbers_ + blockIdx.x, threadIdx.x)),
                 "r"(number), "r"(inBlock(&barrier_, threadIdx.x))
                 : "memory");
  }

  // Block i's number in lane i, and 0 in the other lanes. A block must not end before one of its
  // warps has called this.
  __device__ uint32_t receive() {
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;"
          "selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(address(&barrier_))
          : "memory");
    }
    return threadIdx.x % 32 < Blocks ? numbers_[threadIdx.x % 32] : 0;
  }

 private:
  static __device__ uint32_t address(const void* shared) {
    return __cvta_generic_to_shared(shared);
  }

  static __device__ uint32_t inBlock(const void* shared, uint32_t block) {
    uint32_t mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address(shared)), "r"(block));
    return mapped;
  }
#endif
  uint64_t barrier_;
  uint32_t numbers_[Blocks];
};

}  // namespace onnx2trt_plugins
