// Inline assembly that needs sm_90a.
#pragma once

#include "common/ptx.cuh"

namespace pyops {

constexpr int kWarpgroupThreads = 128;

// setmaxnreg: every warp of a warpgroup must make the same call.
template <int kRegisters>
PYOPS_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
PYOPS_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// bar.sync among `num_threads` of a block. Barrier 0 is __syncthreads().
PYOPS_DEVICE void sync_named(int barrier, int num_threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(num_threads) : "memory");
}

// stmatrix: the reverse of load_matrices.
PYOPS_DEVICE void store_matrices(uint32_t row_address, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address), "r"(m[0]),
               "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

PYOPS_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %cluster_ctarank;" : "=r"(rank));
  return rank;
}

PYOPS_DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Where block `rank` of the cluster has what this one has at `pointer`.
PYOPS_DEVICE uint32_t cluster_address(int rank, const void* pointer) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// mbarrier, in shared memory. Its phase flips each time that `count` arrivals have come.
class Barrier {
 public:
  PYOPS_DEVICE void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }

  PYOPS_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives once this thread's copy_async calls so far have landed.
  PYOPS_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // cp.async.bulk: copies a run of bytes, whose ends lie on 16, from global memory. The phase lasts until they land.
  // The caller must still arrive, after this.
  PYOPS_DEVICE void copy_bulk(uint32_t destination, const void* source, int bytes) {
    asm volatile(
        "mbarrier.expect_tx.shared.b64 [%0], %3;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(
            shared_address(this)),
        "r"(destination), "l"(source), "r"(bytes)
        : "memory");
  }

  // The phase then lasts until that many bytes have been sent here, before this call or after it.
  PYOPS_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // These two write to block `rank` of the cluster, and count the bytes on its copy of this barrier.
  PYOPS_DEVICE void send(int rank, float* destination, float value) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                     cluster_address(rank, destination)),
                 "f"(value), "r"(cluster_address(rank, this))
                 : "memory");
  }

  // To another block only.
  PYOPS_DEVICE void send_bulk(int rank, void* destination, const void* source, int bytes) {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     cluster_address(rank, destination)),
                 "r"(shared_address(source)), "r"(bytes), "r"(cluster_address(rank, this))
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
PYOPS_DEVICE void fence_shared_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Before a wgmma whose registers other instructions have touched.
PYOPS_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

PYOPS_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
PYOPS_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This keeps uses of its registers on their side of a wait.
template <int kOctets>
PYOPS_DEVICE void pin_registers(float (&accumulator)[kOctets][4]) {
#pragma unroll
  for (auto& c : accumulator) asm volatile("" : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])::"memory");
}

template <int kCount>
PYOPS_DEVICE void pin_registers(uint32_t (&operands)[kCount][4]) {
#pragma unroll
  for (auto& a : operands) asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

// Describes a shared matrix of 128-byte rows with the 128-byte swizzle, whose panel starts on 1024 bytes.
// Groups of eight rows lie 1024 bytes apart.
struct SharedMatrix {
  uint32_t low;

  PYOPS_DEVICE static SharedMatrix at(uint32_t address) { return {(address & 0x3ffff) >> 4}; }
  PYOPS_DEVICE SharedMatrix operator+(int bytes) const { return {low + (bytes >> 4)}; }
  PYOPS_DEVICE uint64_t descriptor() const { return low | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62; }
};

// clang-format off
// The first n columns of an accumulator, as PTX names them and as operands.
#define PYOPS_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PYOPS_NAMES_32 PYOPS_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PYOPS_NAMES_48 PYOPS_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define PYOPS_NAMES_64 PYOPS_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define PYOPS_NAMES_80 PYOPS_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define PYOPS_NAMES_96 PYOPS_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define PYOPS_NAMES_112 PYOPS_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define PYOPS_NAMES_128 PYOPS_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define PYOPS_NAMES_144 PYOPS_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define PYOPS_NAMES_160 PYOPS_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define PYOPS_NAMES_176 PYOPS_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define PYOPS_NAMES_192 PYOPS_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define PYOPS_OCTET(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define PYOPS_SUMS_16 PYOPS_OCTET(0), PYOPS_OCTET(1)
#define PYOPS_SUMS_32 PYOPS_SUMS_16, PYOPS_OCTET(2), PYOPS_OCTET(3)
#define PYOPS_SUMS_48 PYOPS_SUMS_32, PYOPS_OCTET(4), PYOPS_OCTET(5)
#define PYOPS_SUMS_64 PYOPS_SUMS_48, PYOPS_OCTET(6), PYOPS_OCTET(7)
#define PYOPS_SUMS_80 PYOPS_SUMS_64, PYOPS_OCTET(8), PYOPS_OCTET(9)
#define PYOPS_SUMS_96 PYOPS_SUMS_80, PYOPS_OCTET(10), PYOPS_OCTET(11)
#define PYOPS_SUMS_112 PYOPS_SUMS_96, PYOPS_OCTET(12), PYOPS_OCTET(13)
#define PYOPS_SUMS_128 PYOPS_SUMS_112, PYOPS_OCTET(14), PYOPS_OCTET(15)
#define PYOPS_SUMS_144 PYOPS_SUMS_128, PYOPS_OCTET(16), PYOPS_OCTET(17)
#define PYOPS_SUMS_160 PYOPS_SUMS_144, PYOPS_OCTET(18), PYOPS_OCTET(19)
#define PYOPS_SUMS_176 PYOPS_SUMS_160, PYOPS_OCTET(20), PYOPS_OCTET(21)
#define PYOPS_SUMS_192 PYOPS_SUMS_176, PYOPS_OCTET(22), PYOPS_OCTET(23)
#define PYOPS_WGMMA(n, type, inputs)                                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" PYOPS_NAMES_##n "}, " inputs \
               : PYOPS_SUMS_##n                                                                                  \
               : PYOPS_INPUTS)
#define PYOPS_WIDTH(n, inputs)                                                       \
  if constexpr (kN == n && std::is_same_v<T, __half>) PYOPS_WGMMA(n, "f16", inputs); \
  else if constexpr (kN == n) PYOPS_WGMMA(n, "bf16", inputs)

// wgmma.m64nNk16: c[64 x kN] = a[64 x 16] * b[16 x kN], plus c if kAdd. Each warp holds 16 rows of a and c, laid out
// as for mma. The rows of b in shared memory run over N, or with kRowsAreK over the 16.
template <typename T, int kN, bool kAdd, bool kRowsAreK>
PYOPS_DEVICE void wgmma(float (*c)[4], const uint32_t (&a)[4], SharedMatrix b) {
  static_assert(kN % 16 == 0 && kN <= 192);
#define PYOPS_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "n"(int{kAdd}), "n"(int{kRowsAreK})
  PYOPS_WIDTH(16, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14;");
  PYOPS_WIDTH(32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22;");
  PYOPS_WIDTH(48, "{%24, %25, %26, %27}, %28, %29, 1, 1, %30;");
  PYOPS_WIDTH(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;");
  PYOPS_WIDTH(80, "{%40, %41, %42, %43}, %44, %45, 1, 1, %46;");
  PYOPS_WIDTH(96, "{%48, %49, %50, %51}, %52, %53, 1, 1, %54;");
  PYOPS_WIDTH(112, "{%56, %57, %58, %59}, %60, %61, 1, 1, %62;");
  PYOPS_WIDTH(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70;");
  PYOPS_WIDTH(144, "{%72, %73, %74, %75}, %76, %77, 1, 1, %78;");
  PYOPS_WIDTH(160, "{%80, %81, %82, %83}, %84, %85, 1, 1, %86;");
  PYOPS_WIDTH(176, "{%88, %89, %90, %91}, %92, %93, 1, 1, %94;");
  PYOPS_WIDTH(192, "{%96, %97, %98, %99}, %100, %101, 1, 1, %102;");
#undef PYOPS_INPUTS
}

// c += a * b, with a in shared memory too.
template <typename T, int kN>
PYOPS_DEVICE void wgmma(float (*c)[4], SharedMatrix a, SharedMatrix b) {
  static_assert(kN == 16 || kN == 32 || kN == 64 || kN == 128);
#define PYOPS_INPUTS "l"(a.descriptor()), "l"(b.descriptor())
  PYOPS_WIDTH(16, "%8, %9, 1, 1, 1, 0, 0;");
  PYOPS_WIDTH(32, "%16, %17, 1, 1, 1, 0, 0;");
  PYOPS_WIDTH(64, "%32, %33, 1, 1, 1, 0, 0;");
  PYOPS_WIDTH(128, "%64, %65, 1, 1, 1, 0, 0;");
#undef PYOPS_INPUTS
}
// clang-format on

}  // namespace pyops
