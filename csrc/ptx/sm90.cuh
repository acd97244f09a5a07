// Inline assembly that needs sm_90a.
#pragma once

#include "ptx/sm80.cuh"

namespace pyops {

constexpr int kWarpgroupThreads = 128;

// setmaxnreg: every warp of a warpgroup must make the same call.
template <int kRegisters>
PYOPS_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
PYOPS_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// elect.sync: true in one lane of a whole warp. Unlike a test of the lane, it keeps a bulk copy's operands uniform.
PYOPS_DEVICE bool elect_one() {
  uint32_t is_chosen;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.b32 %0, 1, 0, chosen; }" : "=r"(is_chosen));
  return is_chosen;
}

// stmatrix: the reverse of ldmatrix_x4.
PYOPS_DEVICE void stmatrix_x4(uint32_t row_address, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address), "r"(m[0]),
               "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

PYOPS_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %cluster_ctarank;" : "=r"(rank));
  return rank;
}

PYOPS_DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Where block `rank` of the cluster has what this one has at `pointer`.
PYOPS_DEVICE uint32_t mapa(int rank, const void* pointer) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// mbarrier, in shared memory. Its phase flips each time that `count` arrivals have come.
class Mbarrier {
 public:
  PYOPS_DEVICE void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }

  PYOPS_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives once this thread's cp_async calls so far have landed.
  PYOPS_DEVICE void cp_async_arrive() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // cp.async.bulk: copies a run of bytes, whose ends lie on 16, from global memory. The phase lasts until they land.
  // The caller must still arrive, after this.
  PYOPS_DEVICE void tma_load_1d(uint32_t destination, const void* source, int bytes) {
    asm volatile(
        "mbarrier.expect_tx.shared.b64 [%0], %3;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(
            shared_address(this)),
        "r"(destination), "l"(source), "r"(bytes)
        : "memory");
  }

  // The phase then lasts until that many bytes have been sent here, before this call or after it.
  PYOPS_DEVICE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // These two write to block `rank` of the cluster, and count the bytes on its copy of this barrier.
  PYOPS_DEVICE void st_async(int rank, float* destination, float value) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(mapa(rank, destination)),
        "f"(value), "r"(mapa(rank, this))
        : "memory");
  }

  // To another block only.
  PYOPS_DEVICE void tma_copy_to_cluster(int rank, void* destination, const void* source, int bytes) {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     mapa(rank, destination)),
                 "r"(shared_address(source)), "r"(bytes), "r"(mapa(rank, this))
                 : "memory");
  }

  // Waits for the phase of this parity to end. On a new barrier, parity 1 counts as ended.
  PYOPS_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// wgmma and bulk copies use the asynchronous proxy. This orders ordinary loads and stores, and cp.async, before them.
PYOPS_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for global memory.
PYOPS_DEVICE void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace pyops
