// Warpgroup matrix products, which need sm_90a.
#pragma once

#include "ptx/sm90.cuh"

namespace pyops {

// Before a wgmma whose registers other instructions have touched.
PYOPS_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

PYOPS_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
PYOPS_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This keeps uses of its registers on their side of a wait.
template <int kN8Tiles>
PYOPS_DEVICE void fence_operand(float (&accumulator)[kN8Tiles][4]) {
#pragma unroll
  for (auto& c : accumulator) asm volatile("" : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])::"memory");
}

template <int kCount>
PYOPS_DEVICE void fence_operand(uint32_t (&operands)[kCount][4]) {
#pragma unroll
  for (auto& a : operands) asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

// Describes a shared matrix of 128-byte rows with the 128-byte swizzle, whose atoms start on 1024 bytes.
// Groups of eight rows lie 1024 bytes apart.
struct GmmaDesc {
  uint32_t low;

  PYOPS_DEVICE static GmmaDesc at(uint32_t address) { return {(address & 0x3ffff) >> 4}; }
  PYOPS_DEVICE GmmaDesc operator+(int bytes) const { return {low + (bytes >> 4)}; }
  // Slice i of 16 columns, of a matrix whose swizzle atoms lie that far apart.
  PYOPS_DEVICE GmmaDesc slice(int i, int atom_bytes) const { return *this + (i % 4 * 32 + i / 4 * atom_bytes); }
  // For a matrix whose rows run over K and are wider than one swizzle atom.
  PYOPS_DEVICE GmmaDesc with_atoms_apart(int bytes) const { return {low + (bytes >> 4 << 16)}; }
  PYOPS_DEVICE uint64_t descriptor() const { return low | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62; }
};

// clang-format off
// The first n columns of an accumulator, as PTX names them and as operands.
#define PYOPS_NAMES_8 "%0, %1, %2, %3"
#define PYOPS_NAMES_16 PYOPS_NAMES_8 ", %4, %5, %6, %7"
#define PYOPS_NAMES_24 PYOPS_NAMES_16 ", %8, %9, %10, %11"
#define PYOPS_NAMES_32 PYOPS_NAMES_24 ", %12, %13, %14, %15"
#define PYOPS_NAMES_40 PYOPS_NAMES_32 ", %16, %17, %18, %19"
#define PYOPS_NAMES_48 PYOPS_NAMES_40 ", %20, %21, %22, %23"
#define PYOPS_NAMES_56 PYOPS_NAMES_48 ", %24, %25, %26, %27"
#define PYOPS_NAMES_64 PYOPS_NAMES_56 ", %28, %29, %30, %31"
#define PYOPS_NAMES_72 PYOPS_NAMES_64 ", %32, %33, %34, %35"
#define PYOPS_NAMES_80 PYOPS_NAMES_72 ", %36, %37, %38, %39"
#define PYOPS_NAMES_88 PYOPS_NAMES_80 ", %40, %41, %42, %43"
#define PYOPS_NAMES_96 PYOPS_NAMES_88 ", %44, %45, %46, %47"
#define PYOPS_NAMES_112 PYOPS_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define PYOPS_NAMES_128 PYOPS_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define PYOPS_NAMES_144 PYOPS_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define PYOPS_NAMES_160 PYOPS_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define PYOPS_NAMES_176 PYOPS_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define PYOPS_NAMES_192 PYOPS_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define PYOPS_N8_TILE(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define PYOPS_SUMS_8 PYOPS_N8_TILE(0)
#define PYOPS_SUMS_16 PYOPS_SUMS_8, PYOPS_N8_TILE(1)
#define PYOPS_SUMS_24 PYOPS_SUMS_16, PYOPS_N8_TILE(2)
#define PYOPS_SUMS_32 PYOPS_SUMS_24, PYOPS_N8_TILE(3)
#define PYOPS_SUMS_40 PYOPS_SUMS_32, PYOPS_N8_TILE(4)
#define PYOPS_SUMS_48 PYOPS_SUMS_40, PYOPS_N8_TILE(5)
#define PYOPS_SUMS_56 PYOPS_SUMS_48, PYOPS_N8_TILE(6)
#define PYOPS_SUMS_64 PYOPS_SUMS_56, PYOPS_N8_TILE(7)
#define PYOPS_SUMS_72 PYOPS_SUMS_64, PYOPS_N8_TILE(8)
#define PYOPS_SUMS_80 PYOPS_SUMS_72, PYOPS_N8_TILE(9)
#define PYOPS_SUMS_88 PYOPS_SUMS_80, PYOPS_N8_TILE(10)
#define PYOPS_SUMS_96 PYOPS_SUMS_88, PYOPS_N8_TILE(11)
#define PYOPS_SUMS_112 PYOPS_SUMS_96, PYOPS_N8_TILE(12), PYOPS_N8_TILE(13)
#define PYOPS_SUMS_128 PYOPS_SUMS_112, PYOPS_N8_TILE(14), PYOPS_N8_TILE(15)
#define PYOPS_SUMS_144 PYOPS_SUMS_128, PYOPS_N8_TILE(16), PYOPS_N8_TILE(17)
#define PYOPS_SUMS_160 PYOPS_SUMS_144, PYOPS_N8_TILE(18), PYOPS_N8_TILE(19)
#define PYOPS_SUMS_176 PYOPS_SUMS_160, PYOPS_N8_TILE(20), PYOPS_N8_TILE(21)
#define PYOPS_SUMS_192 PYOPS_SUMS_176, PYOPS_N8_TILE(22), PYOPS_N8_TILE(23)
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
PYOPS_DEVICE void wgmma(float (*c)[4], const uint32_t (&a)[4], GmmaDesc b) {
  static_assert(kN % (kN <= 96 ? 8 : 16) == 0 && kN <= 192);
#define PYOPS_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "n"(int{kAdd}), "n"(int{kRowsAreK})
  PYOPS_WIDTH(8, "{%4, %5, %6, %7}, %8, %9, 1, 1, %10;");
  PYOPS_WIDTH(16, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14;");
  PYOPS_WIDTH(24, "{%12, %13, %14, %15}, %16, %17, 1, 1, %18;");
  PYOPS_WIDTH(32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22;");
  PYOPS_WIDTH(40, "{%20, %21, %22, %23}, %24, %25, 1, 1, %26;");
  PYOPS_WIDTH(48, "{%24, %25, %26, %27}, %28, %29, 1, 1, %30;");
  PYOPS_WIDTH(56, "{%28, %29, %30, %31}, %32, %33, 1, 1, %34;");
  PYOPS_WIDTH(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;");
  PYOPS_WIDTH(72, "{%36, %37, %38, %39}, %40, %41, 1, 1, %42;");
  PYOPS_WIDTH(80, "{%40, %41, %42, %43}, %44, %45, 1, 1, %46;");
  PYOPS_WIDTH(88, "{%44, %45, %46, %47}, %48, %49, 1, 1, %50;");
  PYOPS_WIDTH(96, "{%48, %49, %50, %51}, %52, %53, 1, 1, %54;");
  PYOPS_WIDTH(112, "{%56, %57, %58, %59}, %60, %61, 1, 1, %62;");
  PYOPS_WIDTH(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70;");
  PYOPS_WIDTH(144, "{%72, %73, %74, %75}, %76, %77, 1, 1, %78;");
  PYOPS_WIDTH(160, "{%80, %81, %82, %83}, %84, %85, 1, 1, %86;");
  PYOPS_WIDTH(176, "{%88, %89, %90, %91}, %92, %93, 1, 1, %94;");
  PYOPS_WIDTH(192, "{%96, %97, %98, %99}, %100, %101, 1, 1, %102;");
#undef PYOPS_INPUTS
}

// The same with a in shared memory too.
template <typename T, int kN, bool kAdd = true>
PYOPS_DEVICE void wgmma(float (*c)[4], GmmaDesc a, GmmaDesc b) {
  static_assert(kN % 16 == 0 && kN != 48 && kN <= 128);
#define PYOPS_INPUTS "l"(a.descriptor()), "l"(b.descriptor()), "n"(int{kAdd})
  PYOPS_WIDTH(16, "%8, %9, %10, 1, 1, 0, 0;");
  PYOPS_WIDTH(32, "%16, %17, %18, 1, 1, 0, 0;");
  PYOPS_WIDTH(64, "%32, %33, %34, 1, 1, 0, 0;");
  PYOPS_WIDTH(80, "%40, %41, %42, 1, 1, 0, 0;");
  PYOPS_WIDTH(96, "%48, %49, %50, 1, 1, 0, 0;");
  PYOPS_WIDTH(112, "%56, %57, %58, 1, 1, 0, 0;");
  PYOPS_WIDTH(128, "%64, %65, %66, 1, 1, 0, 0;");
#undef PYOPS_INPUTS
}
// clang-format on

}  // namespace pyops
