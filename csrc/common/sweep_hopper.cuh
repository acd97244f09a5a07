// A sweep (sweep.cuh) on Hopper. A producer warpgroup fills the pipeline, and two consumer warpgroups own 64 rows each,
// so that one's arithmetic overlaps the other's products.
#pragma once

#include "common/pipeline.cuh"
#include "common/sweep.cuh"
#include "ptx/wgmma.cuh"

namespace pyops {

constexpr int kSweepConsumers = 2 * kWarpgroupThreads;
constexpr int kSweepThreads = kSweepConsumers + kLoaderThreads;
constexpr int kEvenRegisters = 168;  // a thread's at launch

template <typename Sweep>
struct SweepMemory {
  typename Sweep::Shared shared;
  Pipeline<Sweep::kStages> pipeline;
};

template <typename Sweep>
__global__ void __launch_bounds__(kSweepThreads, 1)
    sweep_hopper_kernel(const __grid_constant__ typename Sweep::Params p) {
  extern __shared__ __align__(1024) char memory[];
  auto& [shared, pipeline] = *reinterpret_cast<SweepMemory<Sweep>*>(memory);
  if (threadIdx.x == 0) pipeline.init(2 * kLoaderThreads, kSweepConsumers);  // a loader's copies, and its stores
  __syncthreads();
  pdl_wait(), pdl_trigger();
  const Sweep sweep(p, shared);
  if (!sweep.exists) return;

  PipelineState<Sweep::kStages> state;
  if (__shfl_sync(kAllLanes, threadIdx.x, 0) >= kSweepConsumers) {
    if constexpr (Sweep::kRegisters > kEvenRegisters) setmaxnreg_dec<3 * kEvenRegisters - 2 * Sweep::kRegisters>();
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
  static constexpr int kRows = kSweepConsumers / 32 * 16;
  static constexpr int kUnitRows = 64;
  static constexpr bool kIsHopper = true;

  template <bool kRowsAreK, bool kAdd>
  static PYOPS_DEVICE void multiply(Sums& c, const Operand& a, uint32_t atom) {
    const GmmaDesc b = GmmaDesc::at(atom);
    wgmma<T, kAtomSide, kAdd, kRowsAreK>(c, a[0], b);
#pragma unroll
    for (int slice = 1; slice < 4; ++slice)
      wgmma<T, kAtomSide, true, kRowsAreK>(c, a[slice], b + slice * (kRowsAreK ? kGroupBytes : 32));
  }

  static PYOPS_DEVICE void begin(auto&... registers) { (fence(registers), ...), wgmma_fence(); }
  static PYOPS_DEVICE void commit() { wgmma_commit(); }
  template <int kPending>
  static PYOPS_DEVICE void wait(auto&... registers) {
    wgmma_wait<kPending>(), (fence(registers), ...);
  }

  template <typename Sweep>
  static Status launch(const typename Sweep::Params& params, int num_blocks, Stream stream) {
    constexpr int kBytes = sizeof(SweepMemory<Sweep>);
    static_assert(kBytes <= kHopperSharedBytes);
    if (num_blocks == 0) return cudaSuccess;
    return launch_kernel<sweep_hopper_kernel<Sweep>, kBytes>({static_cast<unsigned>(num_blocks), kSweepThreads, kBytes},
                                                             stream, params);
  }

 private:
  // Sums, an Operand, or an array of either.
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
