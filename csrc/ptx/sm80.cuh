// Every line of inline assembly that the portable kernels use. All need sm_80 unless they say otherwise.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#define PYOPS_DEVICE __device__ __forceinline__

#ifdef __maxnreg__  // from CUDA 12.4
#define PYOPS_MAX_REGISTERS(threads, registers) __maxnreg__(registers)
#else
#define PYOPS_MAX_REGISTERS(threads, registers) __launch_bounds__(threads, 1)
#endif

namespace pyops {

constexpr unsigned kAllLanes = 0xffffffff;

// Lane 0's value. The compiler then knows that a whole warp has the same, and can keep it in a uniform register.
PYOPS_DEVICE auto uniform(auto value) { return __shfl_sync(kAllLanes, value, 0); }

PYOPS_DEVICE int lane_id() { return threadIdx.x % 32; }
PYOPS_DEVICE int warp_id() { return uniform(threadIdx.x / 32); }

// ---- Programmatic dependent launch (sm_90; nothing before it) ----

// Waits until the stream's earlier kernels have finished and their writes are visible. Before this, a kernel may touch
// tensors only as load_early() and the prefetches do.
PYOPS_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel's blocks take their places. It must follow pdl_wait(): load_early() relies on that.
PYOPS_DEVICE void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// How an op's later kernels may read the op's inputs, which none of its kernels writes, before their own wait:
//
// 1. This kernel starts only once every block of the one before it has triggered or ended, and each does so after its
//    wait. So that wait has returned, which PTX defines to mean that the inputs' writers have finished and that their
//    writes are performed. They are then in L2, which all SMs share.
// 2. Nothing promises that this SM's L1 is fresh before our own wait, so the load goes past it, as ld.relaxed.gpu must.
//    Bulk copies and cp.async.cg do too.
//
// An op's first kernel may not: what comes before it may be anyone's, and trigger before it waits. It may only guess
// with what it reads, as for a prefetch. gemm/gemv.cuh has the one exception.
PYOPS_DEVICE int load_early(const int* address) {
  int value;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// Safe before the wait: L2 is where the earlier kernels' writes land too.
PYOPS_DEVICE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The same for a run of bytes, whose ends lie on 16. A whole warp calls this.
PYOPS_DEVICE void prefetch_l2_range(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x % 32 == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#else
  for (int i = threadIdx.x % 32 * 64; i < bytes; i += 32 * 64) prefetch_l2(static_cast<const char*>(address) + i);
#endif
}

// Makes the compiler work out an address here, and not where it is first used.
template <typename T>
PYOPS_DEVICE const T* settled(const T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// The other way about: what depends on the result is worked out no sooner than here.
PYOPS_DEVICE int settled(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A kernel's first use of each 64 bytes of its parameters misses the constant cache. Called before the wait, this
// takes those misses while the previous kernel still runs. The prefetch, of any valid address, only keeps the reads
// alive.
template <typename Params>
PYOPS_DEVICE void warm_up(const Params& params, const void* address) {
  const auto* words = reinterpret_cast<const uint32_t*>(&params);
  uint32_t mixed = words[sizeof(Params) / 4 - 1];
#pragma unroll
  for (size_t i = 0; i < sizeof(Params) / 4 - 1; i += 16) mixed ^= words[i];
  if (mixed == 0x9e3779b9) prefetch_l2(address);
}

// ---- Barriers ----

// bar.sync among `num_threads` of a block. Barrier 0 is __syncthreads().
PYOPS_DEVICE void named_barrier_sync(int barrier, int num_threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(num_threads) : "memory");
}

// bar.red.or: the same, and tells them all whether any has `value`.
PYOPS_DEVICE bool named_barrier_or(int barrier, int num_threads, bool value) {
  int any = value;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
               : "+r"(any)
               : "r"(barrier), "r"(num_threads)
               : "memory");
  return any;
}

// ---- Memory ----

PYOPS_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A load that leaves nothing in L1.
PYOPS_DEVICE uint4 ld_global_no_allocate(const uint4* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

// cp.async: 16 aligned bytes from global to shared memory, past L1.
PYOPS_DEVICE void cp_async(uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}

// The same, and L2 fetches the whole 256 bytes around them: for rows too short to use memory well on their own.
PYOPS_DEVICE void cp_async_l2_256b(uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}

// The same, or zeros, in which case the source may be anything.
PYOPS_DEVICE void cp_async_or_zeros(uint32_t destination, const void* source, bool exists) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, ignore; }" ::
          "r"(destination),
      "l"(source), "r"(int{exists})
      : "memory");
}

PYOPS_DEVICE void cp_async_8_bytes(uint32_t destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(destination), "l"(source) : "memory");
}

PYOPS_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest kPending groups. Other threads' copies need a barrier as well.
template <int kPending>
PYOPS_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The same for a number that is known only at run time, up to kMost.
template <int kMost>
PYOPS_DEVICE void cp_async_wait(int pending) {
  if constexpr (kMost > 0) {
    if (pending < kMost) return cp_async_wait<kMost - 1>(pending);
  }
  cp_async_wait<kMost>();
}

// For a pointer that came through shared memory or a shuffle, which the compiler no longer knows to be global.
template <typename V>
PYOPS_DEVICE void st_global(void* address, V value) {
  __builtin_assume(__isGlobal(address));
  *static_cast<V*>(address) = value;
}

PYOPS_DEVICE void st_shared(uint32_t address, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

PYOPS_DEVICE void st_shared_v4(uint32_t address, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

PYOPS_DEVICE uint32_t ld_shared_u8(uint32_t address) {
  uint32_t value;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

PYOPS_DEVICE uint4 ld_shared_v4(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

// atom.inc: numbers `total` callers from 0, and the last leaves the counter at 0 again.
PYOPS_DEVICE uint32_t atom_inc(uint32_t* counter, uint32_t total) { return atomicInc(counter, total - 1); }

// The same, telling only whether this caller was the last. After a block barrier it releases the block's writes, and
// the last caller acquires all the others'.
PYOPS_DEVICE bool arrive_last(uint32_t* counter, uint32_t total) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(total - 1)
               : "memory");
  return before == total - 1;
}

// The same for a whole block, which needs no barrier before or after.
PYOPS_DEVICE bool block_arrives_last(uint32_t* counter, uint32_t total) {
  __syncthreads();
  return total == 1 || __syncthreads_or(threadIdx.x == 0 && arrive_last(counter, total));
}

// red.release and ld.acquire: who reads a count sees the writes that came before those additions.
PYOPS_DEVICE void red_release_add(int* counter, int value) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

PYOPS_DEVICE int ld_acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// A zeroed word as a mailbox for one float, which is its own signal, and so needs no fence.
PYOPS_DEVICE void post(uint32_t* box, float value) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(box), "r"(max(~__float_as_uint(value), 1u)) : "memory");
}

// Waits for it, and leaves the word zero.
PYOPS_DEVICE float collect(uint32_t* box) {
  uint32_t word;
  do asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(box) : "memory");
  while (word == 0);
  *box = 0;
  return __uint_as_float(~word);
}

// ---- Tensor cores ----
// A warp holds an 8x8 matrix of 16-bit values in one register a lane: row lane / 4, columns 2 * (lane % 4) and the
// next.

// ldmatrix: four such matrices. Lanes 8i to 8i + 7 give the addresses of matrix i's 16-byte rows.
PYOPS_DEVICE void ldmatrix_x4(uint32_t (&m)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row_address)
               : "memory");
}

PYOPS_DEVICE void ldmatrix_x4_trans(uint32_t (&m)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row_address)
               : "memory");
}

// movmatrix
PYOPS_DEVICE uint32_t movmatrix_trans(uint32_t m) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m));
  return m;
}

// mma.m16n8k16: c[16x8] += a[16x16] * b[16x8].
// a is its four 8x8 quarters, down then across. b0 and b1 are the halves of b transposed: a row per column of c.
// c[0..1] lie in row lane / 4, at columns 2 * (lane % 4) and the next; c[2..3] eight rows below.
template <typename T>
PYOPS_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define PYOPS_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    PYOPS_MMA("f16");
  } else {
    PYOPS_MMA("bf16");
  }
#undef PYOPS_MMA
}

// ---- Arithmetic ----

// prmt: each nibble of the selector picks a byte or, with 8 added, eight copies of its sign, which __byte_perm cannot.
PYOPS_DEVICE uint32_t prmt(uint32_t bytes, uint32_t selector) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(bytes) : "r"(selector));
  return bytes;
}

// mov: the upper 16 bits. Unlike a shift, this folds into the cvt that takes them.
PYOPS_DEVICE uint16_t high_half(uint32_t word) {
  uint16_t high;
  asm("mov.b32 {_, %0}, %1;" : "=h"(high) : "r"(word));
  return high;
}

// lop3: the bits of `set` where the mask has ones, and of `clear` elsewhere. The compiler would rewrite it as more.
PYOPS_DEVICE uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  asm("lop3.b32 %0, %1, %0, %2, 0xca;" : "+r"(set) : "r"(mask), "r"(clear));
  return set;
}

PYOPS_DEVICE float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

PYOPS_DEVICE float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// 2^x to 2 ulp in one instruction. Results below 2^-126 become 0.
PYOPS_DEVICE float ex2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Likewise 1 / x and log2(x), for x that is not subnormal.
PYOPS_DEVICE float rcp_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

PYOPS_DEVICE float lg2_approx(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace pyops
