// The grouped GEMV, with a pipeline that TMA fills. The warps then need not keep step, so one's waits hide behind
// another's decoding.

#include "common/pipeline.cuh"
#include "experts/grouped_gemv.cuh"

namespace pyops {
namespace {

using namespace grouped_gemv;

// The last warp, which has the fewest columns, makes the copies.
class TmaLoader {
 public:
  static constexpr int kStages = 4;

  static PYOPS_DEVICE void prepare() {
    if (threadIdx.x == 0) pipeline().init(1, blockDim.x);
  }

  PYOPS_DEVICE TmaLoader(const ExpertsParams& p, const GemvPass& pass, const GemvPass& next_pass,
                         const GemvGroups& groups, const TileScheduler& tiles, uint32_t stages)
      : p_(p), pass_(pass), next_pass_(next_pass), groups_(groups), stages_(stages), tiles_(tiles) {
    const bool copies = warp_id() == blockDim.x / 32 - 1;
    copies_left_ = copies ? tiles_.left + pass.is_gate_up : 0;
  }

  PYOPS_DEVICE void fill(int count) {
#pragma unroll 1
    for (; copies_left_ > 0 && unread_ < count; --copies_left_, ++unread_) tiles_.left > 0 ? load() : look_ahead();
  }

  PYOPS_DEVICE uint32_t wait() {
    pipeline().consumer_wait(read_state_);
    return stages_ + read_state_.stage * tile_bytes(pass_.matrix);
  }

  PYOPS_DEVICE void release() {
    pipeline().consumer_release(read_state_);
    read_state_.advance();
    --unread_;
  }

 private:
  static PYOPS_DEVICE TmaPipeline<kStages>& pipeline() {
    __shared__ TmaPipeline<kStages> pipeline;
    return pipeline;
  }

  PYOPS_DEVICE void load() {
    const Projection& matrix = pass_.matrix;
    const TileSource source = tiles_.take(p_, pass_, groups_);
    const uint32_t tile = stages_ + write_state_.stage * tile_bytes(matrix);
    pipeline().producer_acquire(write_state_);
    if (threadIdx.x % 32 == 0) {
      pipeline().tma_load_1d(write_state_, tile + block_bytes(matrix), source.scales, scale_bytes(matrix));
      pipeline().tma_load_1d(write_state_, tile, source.blocks, block_bytes(matrix));
      pipeline().producer_commit(write_state_);
    }
    __syncwarp();
    write_state_.advance();
  }

  // Memory would idle between the two launches, so it brings the second's first tiles to L2.
  PYOPS_DEVICE void look_ahead() const {
    const Projection& matrix = next_pass_.matrix;
    TileScheduler tiles(p_, next_pass_, groups_);
#pragma unroll 1
    for (int i = min(tiles.left, kStages - 1); i > 0; --i) {
      const TileSource source = tiles.take(p_, next_pass_, groups_);
      prefetch_l2_range(source.scales, scale_bytes(matrix));
      prefetch_l2_range(source.blocks, block_bytes(matrix));
    }
  }

  const ExpertsParams& p_;
  const GemvPass& pass_;
  const GemvPass& next_pass_;
  const GemvGroups& groups_;
  uint32_t stages_;
  TileScheduler tiles_;
  PipelineState<kStages> write_state_, read_state_;
  int copies_left_;
  int unread_ = 0;
};

}  // namespace

Status launch_grouped_gemv_hopper(const ExpertsParams& p, const Pass& gate_up, const Pass& down, Stream stream) {
  return launch<TmaLoader, kHopperSharedBytes>(p, gate_up, down, stream);
}

}  // namespace pyops
