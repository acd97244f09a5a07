// The grouped GEMV, with a cp.async pipeline that all the threads fill together.

#include "experts/grouped_gemv.cuh"

namespace pyops {
namespace {

using namespace grouped_gemv;

class CpAsyncLoader {
 public:
  static constexpr int kStages = 3;

  static PYOPS_DEVICE void prepare() {}

  PYOPS_DEVICE CpAsyncLoader(const ExpertsParams& p, const GemvPass& pass, const GemvPass&, const GemvGroups& groups,
                             const TileScheduler& tiles, uint32_t stages)
      : p_(p), pass_(pass), groups_(groups), stages_(stages), tiles_(tiles) {}

  // A stage is free only after the next barrier, so one stays out of use until wait().
  PYOPS_DEVICE void fill(int count) {
#pragma unroll 1
    while (unread_ < min(count, kStages - 1)) load();
  }

  PYOPS_DEVICE uint32_t wait() {
    cp_async_wait<kStages - 2>();
    __syncthreads();
    load();
    return stages_ + next_stage_ * tile_bytes(pass_.matrix);  // in a full pipeline, the oldest
  }

  PYOPS_DEVICE void release() { --unread_; }

 private:
  PYOPS_DEVICE void load() {
    const Projection& matrix = pass_.matrix;
    if (tiles_.left > 0) {
      const TileSource source = tiles_.take(p_, pass_, groups_);
      const uint32_t tile = stages_ + next_stage_ * tile_bytes(matrix);
      const int own_byte = 16 * threadIdx.x;
#pragma unroll
      for (int i = 0, byte = own_byte; i < 2 * kSteps; ++i, byte += 16 * blockDim.x) {
        if (byte < block_bytes(matrix)) cp_async(tile + byte, source.blocks + byte);
      }
      if (own_byte < scale_bytes(matrix)) cp_async(tile + block_bytes(matrix) + own_byte, source.scales + own_byte);
    }
    cp_async_commit();
    ++unread_;
    if (++next_stage_ == kStages) next_stage_ = 0;
  }

  const ExpertsParams& p_;
  const GemvPass& pass_;
  const GemvGroups& groups_;
  uint32_t stages_;
  TileScheduler tiles_;
  int next_stage_ = 0;
  int unread_ = 0;
};

}  // namespace

Status launch_grouped_gemv(const ExpertsParams& p, const Pass& gate_up, const Pass& down, Stream stream) {
  return launch<CpAsyncLoader, kPortableSharedBytes>(p, gate_up, down, stream);
}

}  // namespace pyops
