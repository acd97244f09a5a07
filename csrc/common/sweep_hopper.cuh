// A sweep (sweep.cuh) on Hopper. A producer warpgroup fills the pipeline, and two or three consumer warpgroups own 64
// rows each, so that one's arithmetic overlaps the others' products.
#pragma once

#include "common/pipeline.cuh"
#include "common/sweep.cuh"
#include "ptx/wgmma.cuh"

namespace pyops {

template <typename Sweep>
constexpr int kSweepThreads = Sweep::kRows / 16 * 32 + kLoaderThreads;

template <typename Sweep>
struct SweepMemory {
  typename Sweep::Shared shared;
  Pipeline<Sweep::kStages> pipeline;
};

template <typename Sweep>
__global__ void __launch_bounds__(kSweepThreads<Sweep>, 1)
    sweep_hopper_kernel(const __grid_constant__ typename Sweep::Params p) {
  constexpr int kConsumers = kSweepThreads<Sweep> - kLoaderThreads;
  constexpr int kEvenRegisters = 65536 / kSweepThreads<Sweep> / 8 * 8;  // a thread's at launch
  constexpr int kLoaderRegisters = kEvenRegisters - (Sweep::kRegisters - kEvenRegisters) * kConsumers / kLoaderThreads;
  extern __shared__ __align__(1024) char memory[];
  auto& [shared, pipeline] = *reinterpret_cast<SweepMemory<Sweep>*>(memory);
  if (threadIdx.x == 0) pipeline.init(2 * kLoaderThreads, kConsumers);  // a loader's copies, and its stores
  __syncthreads();
  pdl_wait(), pdl_trigger();
  const Sweep sweep(p, shared);
  if (!sweep.exists) return;

  PipelineState<Sweep::kStages> state;
  if (uniform(threadIdx.x) >= kConsumers) {
    if constexpr (Sweep::kRegisters > kEvenRegisters) setmaxnreg_dec<kLoaderRegisters>();
    typename Sweep::Loader loader(sweep);
#pragma unroll 1
    for (int step = 0; step < sweep.num_steps; ++step, state.advance()) {
      pipeline.producer_acquire(state);
      loader.load(step, state.stage);
      pipeline.producer_commit(state), pipeline.producer_commit_cp_async(state);
    }
    cp_async_commit();
    cp_async_wait<0>();
  } else {
    if constexpr (Sweep::kRegisters > kEvenRegisters) setmaxnreg_inc<Sweep::kRegisters>();
    typename Sweep::Consumer consumer(sweep);
    fence_proxy_async();  // for what that has stored
    named_barrier_sync(1 + threadIdx.x / kWarpgroupThreads, kWarpgroupThreads);
#pragma unroll 1
    for (int step = 0; step < sweep.num_steps; ++step, state.advance()) {
      pipeline.consumer_wait(state);
      fence_proxy_async();
      consumer.consume(step, state.stage);
      pipeline.consumer_release(state);
    }
    consumer.finish();
  }
}

// As MmaProducts.
template <typename T_>
struct WgmmaProducts {
  using T = T_;
  static constexpr int kUnitRows = 64;
  static constexpr bool kIsHopper = true;

  template <bool kRowsAreK, int kSlices>
  static PYOPS_DEVICE void add(Sums& c, const uint32_t (&a)[kSlices][4], uint32_t atom) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      wgmma<T, kAtomSide, true, kRowsAreK>(c, a[slice], GmmaDesc::at(atom) + slice * (kRowsAreK ? kGroupBytes : 32));
  }

  template <int kRows, int kAtoms, int kN8Tiles>
  static PYOPS_DEVICE void multiply(float (&c)[kN8Tiles][4], uint32_t a, uint32_t b) {
    const GmmaDesc left = GmmaDesc::at(a), right = GmmaDesc::at(b);
    wgmma<T, kN8Tiles * 8, false>(c, left, right);
#pragma unroll
    for (int i = 1; i < 4 * kAtoms; ++i)
      wgmma<T, kN8Tiles * 8>(c, left.slice(i, kRows * kAtomRowBytes), right.slice(i, kN8Tiles * 8 * kAtomRowBytes));
  }

  static PYOPS_DEVICE void begin(auto&... registers) { (fence(registers), ...), wgmma_fence(); }
  static PYOPS_DEVICE void commit() { wgmma_commit(); }
  template <int kPending = 0>
  static PYOPS_DEVICE void wait(auto&... registers) {
    wgmma_wait<kPending>(), (fence(registers), ...);
  }

  template <typename Sweep>
  static Status launch(const typename Sweep::Params& params, unsigned num_blocks, Stream stream) {
    constexpr int kBytes = sizeof(SweepMemory<Sweep>);
    static_assert(kBytes <= kHopperSharedBytes);
    return launch_kernel<sweep_hopper_kernel<Sweep>, kBytes>({num_blocks, kSweepThreads<Sweep>, kBytes}, stream,
                                                             params);
  }

 private:
  // Accumulators, operands, or an array of either.
  template <typename Registers>
  static PYOPS_DEVICE void fence(Registers& registers) {
    if constexpr (std::rank_v<Registers> == 2) {
      fence_operand(registers);
    } else {
#pragma unroll
      for (auto& part : registers) fence(part);
    }
  }
};

}  // namespace pyops
