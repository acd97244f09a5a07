// The frame of the backward kernels, with mma.sync. sweep_hopper.cuh has the same with wgmma.
//
// In a sweep, each warp owns 16 rows of a result, and multiplies them by operands that pass through shared memory a
// step at a time, in atoms of 64 columns. What is loaded and what is summed is up to a class, written once for both
// frames:
//
//   Params, Shared, kStages      its arguments, and its shared memory with that many stages
//   kRows, kRegisters            a block's rows, which are 64 in this frame, and what a Consumer needs in the other
//   Sweep(params, shared)        the whole block finds its work: `exists`, and `num_steps`
//   Loader(sweep).load(step, stage)          kLoaderThreads threads start to fill a stage, for each step in turn
//   Consumer(sweep).consume(step, stage)     a warp uses it, and after the last calls finish()
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/swizzle.cuh"

namespace pyops {

constexpr int kLoaderThreads = 128;
constexpr int kAtomSide = 64;
constexpr int kSquareAtomBytes = kAtomSide * kAtomRowBytes;

// A warp's 16 rows by 64 columns: as the accumulators of mma, and as its left operands.
using Sums = float[8][4];
using Operand = uint32_t[4][4];

// Where a lane's element `i` of the n8 tile `n8` lies in them.
PYOPS_DEVICE int row_of_element(int i) { return lane_id() / 4 + i / 2 * 8; }
PYOPS_DEVICE int column_of_element(int n8, int i) { return n8 * 8 + lane_id() % 4 * 2 + i % 2; }

PYOPS_DEVICE int first_row_of_warp() { return uniform(threadIdx.x / 32) * 16; }

PYOPS_DEVICE void load_operand(Operand& operand, uint32_t rows) {
#pragma unroll
  for (int slice = 0; slice < 4; ++slice) ldmatrix_x4(operand[slice], slice_address(fragment_address(rows), slice, 0));
}

template <typename T, int kSlices>
PYOPS_DEVICE void round_operand(uint32_t (&operand)[kSlices][4], const float (&sums)[2 * kSlices][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kSlices; ++i)
    operand[i / 4][i % 4] = pack<T>(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
}

// The loader's threads start to copy kAtoms atoms of kRows rows: `count` from `address(row)`, and then zeros.
template <int kRows, int kAtoms>
PYOPS_DEVICE void copy_rows(uint32_t tile, int count, auto address) {
  const int chunk = threadIdx.x % 8, first = threadIdx.x % kLoaderThreads / 8;
#pragma unroll
  for (int i = 0; i < kRows / 16 * kAtoms; ++i) {
    const int atom = i % kAtoms, skipped = i / kAtoms * 16;
    cp_async_or_zeros(chunk_address(tile, first, chunk) + (atom * kRows + skipped) * kAtomRowBytes,
                      address(first + skipped) + atom * kAtomRowBytes + chunk * 16, first + skipped < count);
  }
}

// Every warp both loads and consumes, with one barrier a step.
template <typename Sweep>
__global__ void __launch_bounds__(kLoaderThreads, 2) sweep_kernel(const __grid_constant__ typename Sweep::Params p) {
  constexpr int kStages = Sweep::kStages;
  extern __shared__ __align__(1024) char memory[];
  pdl_wait(), pdl_trigger();
  const Sweep sweep(p, *reinterpret_cast<typename Sweep::Shared*>(memory));
  if (!sweep.exists) return;

  typename Sweep::Loader loader(sweep);
  const auto load = [&](int step) {
    if (step < sweep.num_steps) loader.load(step, step % kStages);
    cp_async_commit();
  };
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) load(step);
  typename Sweep::Consumer consumer(sweep);
#pragma unroll 1
  for (int step = 0; step < sweep.num_steps; ++step) {
    cp_async_wait<kStages - 2>();
    __syncthreads();  // this step has landed, and every warp has left the last one's stage
    load(step + kStages - 1);
    consumer.consume(step, step % kStages);
  }
  consumer.finish();
}

template <typename T_>
struct MmaProducts {
  using T = T_;
  static constexpr int kUnitRows = 16;  // whose warps must multiply together
  static constexpr bool kIsHopper = false;

  // c += a times the atom's transpose or, with kRowsAreK, times the atom itself.
  template <bool kRowsAreK, int kSlices, int kN8Tiles>
  static PYOPS_DEVICE void add(float (&c)[kN8Tiles][4], const uint32_t (&a)[kSlices][4], uint32_t atom) {
#pragma unroll
    for (int i = 0; i < kSlices * kN8Tiles / 2; ++i) {
      const int slice = i / (kN8Tiles / 2), group = i % (kN8Tiles / 2);
      uint32_t b[4];
      if constexpr (kRowsAreK) {
        ldmatrix_x4_trans(b, slice_address(fragment_address(atom), group, 0) + slice * kGroupBytes);
      } else {
        ldmatrix_x4(b, slice_address(fragment_address(atom), slice, 0) + group * kGroupBytes);
      }
      mma<T>(c[2 * group], a[slice], b[0], b[kRowsAreK ? 1 : 2]);
      mma<T>(c[2 * group + 1], a[slice], b[kRowsAreK ? 2 : 1], b[3]);
    }
  }

  // c = a times the transpose of b. Both are in shared memory: `a` is the unit's part of atoms of kRows rows.
  template <int kRows, int kAtoms, int kN8Tiles>
  static PYOPS_DEVICE void multiply(float (&c)[kN8Tiles][4], uint32_t a, uint32_t b) {
#pragma unroll
    for (int i = 0; i < kN8Tiles * 4; ++i) c[i / 4][i % 4] = 0;
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      Operand rows;
      load_operand(rows, a + atom * kRows * kAtomRowBytes);
      add<false>(c, rows, b + atom * kN8Tiles * 8 * kAtomRowBytes);
    }
  }

  // These frame a batch of asynchronous products, and name the registers that it touches.
  static PYOPS_DEVICE void begin(auto&...) {}
  static PYOPS_DEVICE void commit() {}
  template <int kPending = 0>
  static PYOPS_DEVICE void wait(auto&...) {}

  template <typename Sweep>
  static Status launch(const typename Sweep::Params& params, unsigned num_blocks, Stream stream) {
    constexpr int kBytes = sizeof(typename Sweep::Shared);
    static_assert(kBytes <= kPortableSharedBytes && Sweep::kRows == kLoaderThreads / 32 * 16);
    return launch_kernel<sweep_kernel<Sweep>, kBytes>({num_blocks, kLoaderThreads, kBytes}, stream, params);
  }
};

}  // namespace pyops
